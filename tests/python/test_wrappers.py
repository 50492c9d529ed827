"""Wrappers that share a module, and those that are copied, dropped or closed."""

import atexit
import contextlib
import copy
import io
import multiprocessing
import weakref
from types import SimpleNamespace

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import D, Net, assert_close, linear, loss, mlp, on_ranks
from torch import nn


def assert_local(r, model, net):
    net.zero_grad()
    loss(model(r.batch(1))).backward()
    (wanted,) = torch.autograd.grad(loss(net(r.batch(1))), net[0].weight)
    assert_close(net[0].weight.grad, wanted, 1e-6)


def assert_accumulates(r, model, twin):
    """With a number of micro-batches that differs by rank."""
    for one in (model, twin):
        one.zero_grad()
        for seed in range(r.rank + 2):
            with model.no_sync() if seed <= r.rank else contextlib.nullcontext():
                loss(one(r.batch(seed))).backward()
    r.assert_reduced(model, twin)


@on_ranks(2)
def test_a_temporary_wrapper_leaves_the_older_one_working(r):
    model, twin = r.pair(mlp())
    for step in range(3):
        r.step(r.wrap(model.module), twin, step)
        r.step(model.module if step == 1 else model, twin, step)
    assert model.report().step == 2


@on_ranks(2)
def test_a_wrapper_can_be_wrapped(r):
    inner, twin = r.pair(mlp())
    outer = r.wrap(inner)
    for step, model in enumerate([outer, inner, outer]):
        for one in (model, twin):
            one.zero_grad()
        for _ in range(r.rank):
            with model.no_sync():
                loss(model(r.batch(9))).backward()
            loss(twin(r.batch(9))).backward()
        for one in (model, twin):
            loss(one(r.batch(step))).backward()
        r.assert_reduced(model, twin)


@on_ranks(3)
def test_one_module_can_be_on_two_groups_in_turns(r):
    group, net = dist.new_group([0, 1]), linear()
    models = [r.wrap(net), r.wrap(net, process_group=group) if r.rank < 2 else None]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for model, mean in 3 * list(zip(models, [1, 0.5], strict=True)):
        if model is not None:
            net.zero_grad()
            (model(torch.zeros(D)).sum() * r.rank).backward()
            assert net.bias.grad.tolist() == pytest.approx([mean] * D)
            optimizer.step()
    if r.rank < 2:
        earlier, _ = (model(torch.zeros(D)).sum() for model in models)
        with pytest.raises(gradsync.UsageError, match="another process group"):
            earlier.backward()


@on_ranks(2)
def test_two_wrappers_can_share_a_layer(r):
    shared = linear()
    both = nn.Sequential(nn.Sequential(shared, linear()), nn.Sequential(shared, linear()))
    twin = copy.deepcopy(both)
    r.step(nn.Sequential(r.wrap(both[0]), r.wrap(both[1])), twin, 0)


@pytest.mark.parametrize("sync_bare_module", [None, False])
@on_ranks(2)
def test_a_shared_layer_follows_whichever_wrapper_runs_it(r, sync_bare_module):
    shared, options = linear(), {"sync_bare_module": sync_bare_module, "deadline": 20}
    first = r.wrap(nn.Sequential(shared, linear()), **options).eval()
    second, twin = r.pair(nn.Sequential(shared, linear()).train(), **options)
    for _ in range(2):
        assert_accumulates(r, second, twin)
    assert first.module[1].weight.grad is None


@on_ranks(2)
def test_a_forked_child_trains_the_module_alone(r):
    model, twin = r.pair(mlp(), deadline=20)
    r.step(model, twin, 0)
    child = multiprocessing.get_context("fork").Process(
        target=assert_local, args=(r, model, model.module), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0
    r.step(model, twin, 1)


@on_ranks(2)
def test_a_layer_can_be_shared_across_groups_while_it_is_frozen(r):
    shared, group = linear().requires_grad_(False), dist.new_group()
    first = r.wrap(nn.Sequential(shared, linear()))
    second, twin = r.pair(nn.Sequential(shared, linear()), process_group=group)
    r.step(second, twin, 0)
    shared.requires_grad_(True)
    with pytest.raises(gradsync.UsageError, match="shared with another process group"):
        loss(second(r.batch(0))).backward()
    assert first.module[0] is shared


@on_ranks(2)
def test_a_dropped_wrapper_lets_go_of_its_module(r):
    net = mlp()
    model = r.wrap(net)
    loss(model(r.batch(0))).backward()
    del model
    assert_local(r, net, net)
    weight = weakref.ref(net[0].weight)
    del net
    assert weight() is None


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.any_device
@on_ranks(2)
def test_a_copy_evaluates_on_one_rank_and_trains_on_all(r):
    model, twin = r.pair(mlp(), deadline=20)
    ways = [copy.deepcopy, reloaded] if model.device.type != "sim" else [copy.deepcopy]
    for make in ways:
        if r.rank == 0:
            other = make(model)
            assert torch.equal(other(r.batch(0)), twin(r.batch(0)))
            assert_local(r, other.module.eval(), other.module)
        other = make(make(model))
        for step in range(2):
            r.step(other, twin, step)
    r.step(model, twin, 0)


@on_ranks(2)
def test_a_copy_synchronises_in_eval_mode_and_with_hidden_outputs(r):
    model, twin = r.pair(mlp())
    r.step(copy.deepcopy(model).eval(), twin, 0)

    model, twin = r.pair(Net(lambda m, x: SimpleNamespace(y=m.a(x)), a=linear()))
    other = copy.deepcopy(model)
    for one in (other, twin):
        loss(one(r.batch(0)).y).backward()
    r.assert_reduced(other, twin)


@on_ranks(2)
def test_a_shallow_copy_is_the_same_wrapper(r):
    model, twin = r.pair(mlp())
    assert_accumulates(r, copy.copy(model), twin)


@pytest.mark.parametrize("shared_memory", [True, False])
@on_ranks(2)
def test_a_peer_hears_at_once_of_a_wrapper_that_was_closed(r, shared_memory):
    model, twin = r.pair(mlp(), deadline=3600, shared_memory=shared_memory)
    r.step(model, twin, 0)
    if r.rank == 0:
        model.close()
        with model.no_sync():
            assert_local(r, model, model.module)
        assert_local(r, model, model.module)
    else:
        with pytest.raises(gradsync.PeerError, match="its wrapper was closed"):
            loss(model(r.batch(1))).backward()


@on_ranks(2)
def test_a_wrapper_stops_with_its_group_and_evaluates_at_exit(r):
    group, outputs = dist.new_group(), []
    atexit._clear()
    atexit.register(lambda: outputs.append(last(r.batch(0))))
    first, second = (r.wrap(mlp(), process_group=group) for _ in "ab")
    last, twin = r.pair(mlp())
    dist.destroy_process_group(group)
    if r.rank == 0:
        assert_local(r, first, first.module)
        assert_local(r, second.module, second.module)
    atexit._run_exitfuncs()
    assert torch.equal(outputs[0], twin(r.batch(0)))
