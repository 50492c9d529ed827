"""The simulated device behaves as a GPU does, and finds what a GPU would get wrong in silence."""

import copy

import pytest
import simulated as sim
import torch
import torch.distributed as dist
from ranks import assert_close, loss, mlp, on_ranks
from torch.nn.parallel import DistributedDataParallel as StockDDP


def grown(before, *names):
    sim.run_queued_work()
    return [sim.counts()[name] - before[name] for name in names]


@pytest.mark.parametrize("schedule", sim.SCHEDULES)
@on_ranks(1, grouped=False)
def test_a_missing_wait_is_a_race_on_every_schedule(r, schedule):
    sim.configure(schedule)
    for waits in (True, False):
        with sim.collecting_faults() as faults:
            x, side = torch.ones(4), sim.Stream()
            if waits:
                side.wait_stream(sim.current_stream())
            with sim.stream(side):
                y = x * 2
            x.record_stream(side)
        assert [fault[:4] for fault in faults[:1]] == ([] if waits else ["race"])
        if waits:
            side.synchronize()
            assert y.tolist() == [2] * 4


@on_ranks(1, grouped=False)
def test_memory_is_reused_on_its_own_stream_unless_another_was_recorded(r):
    side = sim.Stream()

    def faults_of(record=False, wait=True):
        with sim.collecting_faults() as faults:
            torch.ones(4)
            x = torch.empty(4)
            if wait:
                side.wait_stream(sim.current_stream())
            with sim.stream(side):
                x.zero_()
            sim.run_queued_work()
            if record:
                x.record_stream(side)
            del x
        return " ".join(faults)

    before = sim.counts()
    assert faults_of(record=True) == ""
    assert "next user" in faults_of()
    assert "previous user" in faults_of(record=True, wait=False)
    assert grown(before, "syncs") == [0]


@on_ranks(1, grouped=False)
def test_operators_are_queued_and_only_a_result_on_the_host_is_waited_for(r):
    before = sim.counts()
    sim.pause(True)
    x = torch.arange(4.0).exp().index_select(0, torch.zeros(2, dtype=torch.long))
    sim.pause(False)
    assert grown(before, "syncs") == [0]
    assert (x.sum().item(), x.nonzero().shape) == (2, (2, 1))
    assert grown(before, "syncs") == [2]
    with pytest.raises(RuntimeError, match="one device"):
        x.dot(torch.ones(2, device="cpu"))


@on_ranks(1, grouped=False)
def test_with_sizes_only_operators_count_their_bytes(r):
    sim.configure(sizes_only=True)
    count = 1 << 36
    x = torch.empty(count, dtype=torch.bfloat16)
    before = sim.counts()
    x.float().mul_(2)
    assert grown(before, "kernels", "bytes_read", "bytes_written") == [2, 6 * count, 8 * count]


@on_ranks(1, grouped=False)
def test_a_graph_runs_only_when_it_is_replayed(r):
    net, x, graph = mlp(), r.batch(0), sim.Graph()
    twin = copy.deepcopy(net).cpu()
    with sim.graph(graph):
        loss(net(x)).backward()
    assert net[0].weight.grad.isnan().all()
    for seed in (1, 2):
        x.copy_(r.batch(seed))
        graph.replay()
        twin.zero_grad()
        loss(twin(x.cpu())).backward()
        assert_close(net[0].weight.grad, twin[0].weight.grad, 1e-6)
    with sim.collecting_faults() as faults, pytest.raises(RuntimeError), sim.graph(graph):
        x.sum().item()
    assert "being captured" in faults[0]


@on_ranks(2)
def test_collectives_give_their_results_and_are_ordered_by_their_work(r):
    mine = torch.arange(4.0) + r.rank
    total, largest, first = mine.clone(), mine.long(), mine.clone()
    both, half = torch.empty(8), torch.empty(2)
    future = dist.all_reduce(total, async_op=True).get_future().then(lambda f: f.value()[0] * 2)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.broadcast(first, 1, async_op=True).wait()
    dist.all_gather_into_tensor(both, mine)
    dist.reduce_scatter_tensor(half, mine)
    assert future.wait().tolist() == [2, 6, 10, 14]
    assert largest.tolist() == first.tolist() == [1, 2, 3, 4]
    assert both.tolist() == [0, 1, 2, 3, 1, 2, 3, 4]
    assert half.tolist() == [[1, 3], [5, 7]][r.rank]
    with sim.collecting_faults() as faults:
        dist.all_reduce(total, async_op=True)
        total.zero_()
        sim.synchronize()
    assert faults[0].startswith("race")


@pytest.mark.parametrize("find_unused", [False, True])
@on_ranks(2)
def test_pytorchs_own_ddp_runs(r, find_unused):
    net = mlp()
    twin = copy.deepcopy(net)
    model = StockDDP(net, find_unused_parameters=find_unused, gradient_as_bucket_view=True)
    for step in range(3):
        r.step(model, twin, step)
