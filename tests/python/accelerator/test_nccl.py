"""How the wrapper sets NCCL up, and what happens to a replay that cannot end."""

import os
import time
import types
from unittest import mock

import gradsync
import pytest
import simulated as sim
import torch
import torch.distributed as dist
from gradsync.torch import _gpu
from ranks import Net, linear, loss, mlp, on_ranks, reentrant
from test_graph_capture import backward, captured, warmed_up


def group_options():
    if not dist.is_nccl_available():
        return types.SimpleNamespace(config=types.SimpleNamespace())
    return dist.ProcessGroupNCCL.Options()


def count_of(name, work):
    sim.run_queued_work()
    before = sim.counts()[name]
    work()
    return sim.counts()[name] - before


@on_ranks(2)
def test_the_options_of_the_group_reach_the_communicator(r):
    wanted = {"min_ctas": 2, "max_ctas": 6, "cga_cluster_size": 4, "net_name": "Socket"}
    for urgent in (False, True):
        options = group_options()
        options.is_high_priority_stream = urgent
        for name, value in wanted.items():
            setattr(options.config, name, value)
        with mock.patch.object(_gpu, "_options_of", return_value=options):
            model, twin = r.pair(mlp())
        assert (count_of("urgent", lambda: r.step(model, twin, 0)) > 0) == urgent  # noqa: B023
        assert sim.nccl_config() == {name: str(value) for name, value in wanted.items()}


@pytest.mark.parametrize("variable", ["", "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"])
@on_ranks(2)
def test_buckets_are_registered_when_ddps_would_be(r, variable):
    os.environ.update({variable: "1"} if variable else {})
    model, twin = r.pair(mlp())
    assert (count_of("registered", lambda: r.step(model, twin, 0)) > 0) == bool(variable)


@on_ranks(2)
def test_the_host_waits_neither_for_a_late_gradient_nor_for_freeing_its_memory(r):
    def forward(m, x, repeats):
        x = m.stem(x)
        for _ in range(repeats):
            x = reentrant(m.cell, x)
        return x

    model, x, late = r.wrap(Net(forward, stem=mlp(), cell=linear())), r.batch(0), []

    def steps(repeats):
        for count in repeats:
            model.zero_grad()
            loss(model(x, count)).backward()
            late.extend(model.report().late)

    steps([1, 1, 1])
    assert count_of("syncs", lambda: steps([2] + [1] * 20)) == 0
    assert "cell.weight" in late


@on_ranks(2)
def test_a_step_ends_on_the_hosts_while_no_gpu_runs(r):
    """So the step record, and the flags of the buffers, are off the GPU's critical path."""
    net = mlp()
    net.register_buffer("seen", torch.zeros(1))
    model, twin = r.pair(net, deadline=10)
    for step in range(3):
        r.step(model, twin, step)
    x = r.batch(3)
    sim.pause(True)
    backward(model, x)
    sim.pause(False)
    backward(twin, x)
    r.assert_reduced(model, twin)


@on_ranks(2)
def test_a_replay_that_a_peer_misses_ends_at_the_deadline_and_trains_no_further(r):
    model, _, _ = warmed_up(r, mlp(), deadline=2)
    x = r.batch(0)
    graph = captured(r, lambda: backward(model, x))
    graph.replay()
    sim.synchronize()
    time.sleep(2.2)  # no replay is running, so this is no stall
    graph.replay()
    sim.synchronize()
    if r.rank == 1:
        return
    with r.logged() as lines, sim.collecting_faults() as faults:
        graph.replay()
        sim.synchronize()
    assert "trapped" in faults[0]
    assert any("replay of a captured step has failed" in line for line in lines)
    with pytest.raises(gradsync.DeadlineError):
        backward(model, x)
