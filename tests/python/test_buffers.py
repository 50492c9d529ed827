"""Module state that forward changes."""

import warnings

import gradsync
import pytest
import torch
from ranks import D, Net, linear, loss, mlp, on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join


def counting_net(r, names, dtype=torch.float32):
    """Forward adds 2 to each buffer on rank 0, 4 on rank 1, and so on."""

    def forward(m, x):
        for name in names:
            getattr(m, name).add_(2 * r.rank + 2)
        return m.a(x)

    net = Net(forward, a=linear())
    for name in names:
        net.register_buffer(name, torch.full((3,), 10, dtype=dtype))
    return net


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.int64])
@on_ranks(3)
def test_each_rule_is_applied_when_a_step_ends(r, dtype):
    names = ["plain", "stat_mean", "count", "own", "ignored"]
    net = counting_net(r, names, dtype)
    net._ddp_params_and_buffers_to_ignore = ["ignored"]
    model = r.wrap(net, buffer_rules={"stat_*": "mean", "count": "sum_of_changes", "own": "local"})
    for steps in (1, 2):
        value = loss(model(r.batch(0)))
        assert net.plain[0] == 10 + 2 * steps + 2 * r.rank  # not in forward
        value.backward()
        own = 10 + steps * (2 * r.rank + 2)
        wanted = [10 + 2 * steps, 10 + 4 * steps, 10 + 12 * steps, own, own]
        assert [getattr(net, name)[0].item() for name in names] == wanted


@on_ranks(2)
def test_a_loaded_checkpoint_is_not_counted_as_a_change(r):
    net = counting_net(r, ["count"])
    model = r.wrap(net, buffer_rules={"count": "sum_of_changes"})
    model.load_state_dict({"module.count": torch.full((3,), 100.0)}, strict=False)
    loss(model(r.batch(0))).backward()
    assert net.count[0] == 106


@pytest.mark.parametrize(
    ("options", "at_start", "after_step"),
    [
        ({}, True, True),
        ({"broadcast_buffers": False}, False, False),
        ({"forward_sync_buffers": False}, True, False),
        ({"init_sync": False}, False, True),
    ],
)
@on_ranks(2)
def test_ddps_switches_choose_when_buffers_are_broadcast(r, options, at_start, after_step):
    net = counting_net(r, ["b"])
    net.b += r.rank
    model = r.wrap(net, **options)
    assert torch.equal(*r.gather(net.b)) == at_start
    loss(model(r.batch(0))).backward()
    assert torch.equal(*r.gather(net.b)) == after_step
    assert model.broadcast_buffers == after_step


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(2)
def test_a_buffer_that_a_live_graph_has_saved_catches_up_later(r, as_view):
    def forward(m, x, redraw):
        if redraw:
            m.features.copy_(r.batch(7, D, D))
        m.count += 1 + r.rank
        return m.a(x) @ (m.features.detach() if as_view else m.features)

    net = Net(forward, a=linear())
    net.register_buffer("features", torch.zeros(D, D))
    net.register_buffer("count", torch.zeros(1))
    model, twin = r.pair(net, buffer_rules={"count": "sum_of_changes"})
    held = net.state_dict()
    for one in (model, twin):
        first, second = loss(one(r.batch(0), True)), loss(one(r.batch(1), False))
        first.backward()
        second.backward(retain_graph=True)
    r.assert_reduced(model, twin)
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert torch.equal(held["features"], r.gather(twin.features)[0])
    assert held["count"] == net.count == 6


@pytest.mark.any_device
@on_ranks(2)
def test_whoever_holds_a_buffer_sees_its_values(r):
    net = nn.Sequential(linear(), nn.BatchNorm1d(D))
    model, buffer = r.wrap(net), net[1].running_mean
    holders = [net.state_dict()["1.running_mean"], buffer.view(2, -1), buffer.data]
    for step in range(3):
        loss(model(r.batch(step))).backward()
        r.assert_same_bits(list(net.buffers()))
        assert net[1].running_mean is buffer
        assert all(torch.equal(holder.flatten(), buffer) for holder in holders)


def masked():
    net = Net(lambda m, x: m.a(x) * m.mask, a=linear())
    net.register_buffer("mask", torch.ones(D))
    return net


@pytest.mark.any_device
@pytest.mark.parametrize("training", [True, False])
@on_ranks(2)
def test_what_is_written_between_steps_counts_as_rank_zeros(r, training):
    model, twin = r.pair(masked().train(training))
    for step, writers in enumerate([(), (0, 1), (0,), (1,)]):
        if r.rank in writers:
            model.module.mask.data.copy_(r.batch(step, D))
        twin.mask.copy_(r.gather(model.module.mask)[0])
        r.step(model, twin, step)


@on_ranks(2)
def test_the_broadcast_before_forward_lets_ranks_differ_in_their_forwards(r):
    model, twin = r.pair(masked(), deadline=20)
    if r.rank == 1:
        with torch.no_grad():
            model(r.batch(0))
        model.eval()(r.batch(0))
    r.barrier()
    for _ in range(3 * r.rank):
        model.train()(r.batch(0))
    r.step(model.train(), twin, 0)
    model.take_part() if r.rank == 0 else loss(model(r.batch(0))).backward()
    r.step(model.module if r.rank else model, twin, 1)
    with Join([model]):
        for step in range(1 + 2 * r.rank):
            model.module.mask.fill_(step + r.rank)
            loss(model(r.batch(step))).backward()
    assert model.module.mask.tolist() == [3] * D


@pytest.mark.parametrize("shared_memory", [True, False])
@on_ranks(2)
def test_the_broadcasts_of_two_wrappers_do_not_block_each_other(r, shared_memory):
    pairs = [r.pair(masked(), deadline=20, shared_memory=shared_memory) for _ in "ab"]
    models, twins = (nn.Sequential(*side) for side in zip(*pairs, strict=True))
    for model, twin in pairs:
        model.module.mask.fill_(2 + r.rank)
        twin.mask.fill_(2)
    for both in (models, twins):
        loss(both[:: 1 - 2 * r.rank](r.batch(0))).backward()
    r.assert_reduced(models, twins)
    if r.rank:
        loss(models(r.batch(1))).backward()
    for model in models if r.rank == 0 else ():
        model.take_part()
    assert [model.report().total_weight for model in models] == [1, 1]


@on_ranks(2)
def test_buffers_may_appear_grow_and_have_any_strides(r):
    def forward(m, x, length):
        m.cache = r.batch(length, 2, length).t()
        m.flags = r.batch(length, 64)[::2] > 0
        return m.a(x)

    net = Net(forward, a=linear())
    net.register_buffer("cache", None)
    net.register_buffer("flags", None)
    net.register_buffer("positions", torch.arange(4).expand(3, 4))
    model = r.wrap(net)
    for length in (2, 5):
        loss(model(r.batch(0), length)).backward()
        r.assert_same_bits(list(net.buffers()))
    loss(model(r.batch(0), 3 + r.rank)).backward()
    assert torch.equal(net.cache, r.batch(3 + r.rank, 2, 3 + r.rank).t())
    r.assert_same_bits([net.flags])
    model = r.wrap(net)
    net.cache = None
    model = r.wrap(net, buffer_rules={"cache": "broadcast"})
    with pytest.raises(gradsync.MismatchError, match=r"'cache' \[6, 2\].*'cache' \[7, 2\]"):
        loss(model(r.batch(0), 6 + r.rank)).backward()


@on_ranks(2)
def test_a_first_buffer_may_appear_after_wrapping(r):
    net = mlp()
    model = r.wrap(net)
    net[0].register_buffer("late", r.batch(0))
    loss(model(r.batch(0))).backward()
    r.assert_same_bits([net[0].late])


@pytest.mark.any_device
@pytest.mark.parametrize("how", ["rule", "patch", "learnt"])
@on_ranks(2)
def test_a_loop_can_collect_each_ranks_own_statistics_after_backward(r, how):
    net = counting_net(r, ["load"])
    if how == "patch":
        gradsync.patch()
        model = nn.parallel.DistributedDataParallel(net)
    else:
        model = r.wrap(net, buffer_rules={"load": "before_forward"} if how == "rule" else None)
    totals = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(4):
            net.load.zero_()
            loss(model(r.batch(step))).backward()
            torch.optim.SGD(net.parameters(), lr=0.1).step()
            totals.append(sum(r.gather(net.load))[0].item())
    assert totals == [4, 4, 6, 6] if how == "learnt" else totals == [6] * 4
    assert sum("before_forward" in str(one.message) for one in caught) == (how == "learnt")
    with torch.no_grad():
        model(r.batch(0))  # which begins with rank 0's values
    assert net.load[0] == 2 + (2 * r.rank + 2)


@on_ranks(2)
def test_a_batch_that_forward_keeps_in_a_buffer_is_not_overwritten(r):
    def forward(m, x):
        m.last = x
        return m.a(x)

    net = Net(forward, a=linear())
    net.register_buffer("last", None)
    model = r.wrap(net)
    for step in range(2):
        loss(model(x := r.batch(step))).backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        assert torch.equal(x, r.batch(step))
        assert torch.equal(net.last, r.gather(x)[0])
