"""Module state that forward changes."""

import gradsync
import pytest
import torch
from ranks import D, Net, linear, loss, on_ranks
from torch import nn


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
def test_a_buffer_that_a_live_graph_has_saved_is_not_overwritten(r, as_view):
    net = Net(lambda m, x: m.a(x) @ (m.features.detach() if as_view else m.features), a=linear())
    net.register_buffer("features", torch.zeros(D, D))
    net.a.register_buffer("tied", net.features)
    model, twin = r.pair(net)
    for one, inner in ((model, net), (twin, twin)):
        inner.features.copy_(r.batch(7, D, D))
        first, second = loss(one(r.batch(0))), loss(one(r.batch(1)))
        first.backward()
        second.backward()
    r.assert_reduced(model, twin)
    r.assert_same_bits([net.features])
    assert net.a.tied is net.features


@on_ranks(2)
def test_a_buffer_that_nothing_else_holds_stays_the_same_tensor(r):
    net = nn.Sequential(linear(), nn.BatchNorm1d(D))
    model, address = r.wrap(net), net[1].running_mean.data_ptr()
    loss(model(r.batch(0))).backward()
    r.assert_same_bits(list(net.buffers()))
    assert net[1].running_mean.data_ptr() == address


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
    with pytest.raises(gradsync.MismatchError, match=r"'cache' \[6, 2\].*'cache' \[7, 2\]"):
        loss(model(r.batch(0), 6 + r.rank)).backward()
