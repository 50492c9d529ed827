"""Whole steps in `torch.cuda.graph`."""

import copy
import gc

import gradsync
import pytest
import torch
from ranks import BoomError, D, Net, assert_close, boom, linear, loss, mlp, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

pytestmark = pytest.mark.any_accelerator


def use_a_side_stream(r):
    """PyTorch cannot capture the accumulation into a parameter that was on the default stream."""
    side = r.gpu.Stream()
    side.wait_stream(r.gpu.current_stream())
    r.gpu.set_stream(side)


def warmed_up(r, net, *args, tol=1e-5, hook=None, **options):
    use_a_side_stream(r)
    model, twin = r.pair(net, **options)
    if hook:
        model.register_comm_hook(None, hook)
    get = (lambda p: p.main_grad) if options.get("main_grad") else (lambda p: p.grad)
    for step in range(4):
        r.step(model, twin, step, *args, tol=tol, get=get)
    model.zero_grad()
    return model, twin, get


def captured(r, work):
    graph = r.gpu.CUDAGraph()
    with r.gpu.graph(graph):
        work()
    return graph


def backward(one, *batches):
    one.zero_grad()
    for x in batches:
        loss(one(x)).backward()


FORMS = {
    "default": {},
    "copies": {"gradient_as_bucket_view": False},
    "main grad": {"main_grad": True},
    "int8": {"wire_dtype": torch.int8, "tol": 3e-2},
    "hook": {"hook": allreduce_hook},
}


@pytest.mark.parametrize("form", FORMS)
@on_ranks(2)
def test_replays_and_ordinary_steps_take_turns(r, form):
    model, twin, get = warmed_up(r, mlp(), **FORMS[form])
    x, tol = r.batch(0), FORMS[form].get("tol", 1e-5)
    graph = captured(r, lambda: backward(model, x))
    gradients = {p: get(p) for p in model.parameters()}
    assert any(bucket.overlapped for bucket in model.report().buckets)
    for step in range(4, 10):
        if step % 3 == 0:
            r.step(model, twin, step, tol=tol, get=get)
            continue
        x.copy_(r.batch(step))
        graph.replay()
        backward(twin, x)
        r.assert_reduced(model, twin, tol=tol, get=gradients.get)


@on_ranks(2)
def test_a_graph_trains_with_accumulation_buffers_and_an_optimizer(r):
    net = Net(lambda m, x: m.b(m.a(x) + m.shift.add_(x.mean(0))), a=linear(), b=linear())
    net.register_buffer("shift", torch.zeros(D))
    use_a_side_stream(r)
    models = [r.wrap(net), r.wrap(copy.deepcopy(net))]
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in models]
    first, second = r.batch(0), r.batch(1)

    def step(i):
        optimizers[i].zero_grad()
        with models[i].no_sync():
            loss(models[i](first)).backward()
        loss(models[i](second)).backward()
        optimizers[i].step()

    for i in (0, 1) * 4:
        step(i)
    shift = net.shift.detach()  # a holder, which must not make the buffer move
    graph = captured(r, lambda: step(0))
    for seed in range(2, 6):
        first.copy_(r.batch(seed))
        graph.replay()
        step(1)
    for ours, eager in zip(*(m.state_dict().values() for m in models), strict=True):
        assert_close(ours, eager, 1e-6)
    r.assert_same_bits([shift, *net.parameters()])


@on_ranks(2)
def test_a_graph_outlives_a_new_plan_and_its_wrapper(r):
    model, twin, _ = warmed_up(r, mlp())
    net, x = model.module, r.batch(0)
    graph = captured(r, lambda: backward(model, x))
    gradients = {p: p.grad for p in net.parameters()}
    for one in (net, twin):
        one[0].requires_grad_(False)
    for step in range(2):
        r.step(model, twin, step)
    twin.requires_grad_(True)
    model = None
    gc.collect()
    graph.replay()
    backward(twin, x)
    r.assert_reduced(net, twin, get=gradients.get)


@pytest.mark.parametrize("fault", ["another layer", "an exception"])
@on_ranks(2)
def test_training_goes_on_after_a_capture_that_failed(r, fault):
    def forward(m, x, fault=None):
        x = m.a(x)
        return m.b(m.c(x) if fault == "another layer" else boom(x) if fault else x)

    model, twin, _ = warmed_up(r, Net(forward, a=linear(), b=linear(), c=linear()))
    x, graph = r.batch(0), r.gpu.CUDAGraph()
    with r.gpu.graph(graph):
        with pytest.raises((gradsync.UsageError, BoomError)) as caught:
            loss(model(x, fault if r.rank else None)).backward()
        # Autograd's thread may still be ending that pass. It runs this one only afterwards.
        x.clone().requires_grad_().sum().backward()
    assert caught.type is BoomError or "must repeat" in str(caught.value)
    for step in range(2):
        r.step(model, twin, step)


@on_ranks(2)
def test_what_a_replay_cannot_do_is_refused_by_name(r):
    use_a_side_stream(r)
    table, dense = r.wrap(nn.Embedding(5, D, sparse=True)), r.wrap(mlp(), weighted=True)
    x, rows, graph = r.batch(0), torch.zeros(2, dtype=torch.long), r.gpu.CUDAGraph()
    twin = copy.deepcopy(dense.module)
    backward(twin, x)  # cuBLAS cannot start within a capture
    with r.gpu.graph(graph):
        with pytest.raises(gradsync.UsageError, match="Run a few steps first"):
            backward(dense, x)
        with pytest.raises(gradsync.UsageError, match="no backward pass"):
            dense.take_part(1)
    for _ in range(3):
        backward(dense, x)
        backward(table, rows)
    with r.gpu.graph(r.gpu.CUDAGraph()):
        with pytest.raises(gradsync.UsageError, match=r"weight.*sparse"):
            backward(table, rows)
    graph = captured(r, lambda: backward(dense, x))
    with pytest.raises(gradsync.UsageError, match="keeps the weight"):
        dense.set_weight(2)


@on_ranks(2)
def test_a_capture_on_one_rank_only_is_named(r):
    model, _, _ = warmed_up(r, mlp(), deadline=5)
    x = r.batch(0)

    def step():
        with pytest.raises(gradsync.MismatchError, match="capture its CUDA graphs at the same"):
            backward(model, x)

    try:
        captured(r, step) if r.rank else step()
    except RuntimeError as error:  # a reducer that has failed does not rejoin its stream
        assert "capture" in str(error)
