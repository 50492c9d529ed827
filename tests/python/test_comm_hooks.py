"""PyTorch's communication hooks."""

import contextlib
import functools
import operator
from unittest import mock

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import BoomError, D, Net, assert_close, boom, linear, loss, mlp, on_ranks, reentrant
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook


@pytest.mark.parametrize("overlap", [None, True, False])
@on_ranks(3)
def test_the_stock_fp16_hook_runs_and_late_parts_are_still_repaired(r, overlap):
    def forward(m, x, repeats):
        x = m.stem(x)
        for _ in range(repeats):
            x = reentrant(m.cell, x)
        return x

    net = Net(forward, stem=linear(), cell=linear(), dead=linear())
    model, twin = r.pair(net, overlap=overlap, weighted=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    for step in range(3):
        r.step(model, twin, step, 1, tol=2e-3)
    assert torch.equal(net.cell.weight.grad, net.cell.weight.grad.half().float())
    model.set_weight(r.rank + 1)
    r.step(model, twin, 3, 1 + r.rank, tol=2e-3, weight=r.rank + 1)
    assert bool(model.report().late) == (overlap is not False)


def squashed(calls, bucket):
    """Not linear, so it gives another result if it sees a gradient in parts."""
    calls.append((bucket.index(), bucket.is_last()))
    assert len(bucket.gradients()) == len(bucket.parameters()) * (not bucket.buffer().is_sparse)
    bucket.set_buffer(bucket.buffer().to_dense().mul(30).tanh())
    return default_hooks.allreduce_hook(None, bucket)


def assert_squashed(r, model, twin, calls, scale=1, get=lambda p: p.grad):
    grads = [q.grad for q in twin.parameters()]
    wanted = r.means([None if g is None else g.to_dense().mul(30 * scale).tanh() for g in grads])
    for (name, p), want in zip(model.named_parameters(), wanted, strict=True):
        assert_close(get(p), want, 1e-4, name)
    assert_one_round(calls)


def assert_one_round(calls):
    assert calls == [(i, i == len(calls) - 1) for i in range(max(len(calls), 1))]
    calls.clear()


def irregular(m, x, repeats=1, uses_spare=False, collective=False):
    x = m.stem(x + m.rows(torch.tensor([dist.get_rank()])) if hasattr(m, "rows") else x)
    x = x.clone().requires_grad_()
    for _ in range(repeats):
        x = reentrant(m.cell, x)
    x = m.head(reentrant(m.spare, x) if uses_spare else x)
    if collective:
        x.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
    return x


@pytest.mark.any_device
@on_ranks(2)
def test_a_hook_gets_each_gradient_once_and_whole_however_the_steps_vary(r):
    plain = [{}] * 3
    programs = [
        [*plain, {"collective": True}, {}],
        [*plain, {"repeats": 3}, {"repeats": 2 + r.rank}, {"repeats": 4, "collective": True}],
        [*plain, {"uses_spare": r.rank == 1}, {"repeats": 0, "uses_spare": True}],
        [*plain, {"freeze": "head"}, *plain * 3, {"thaw": "head"}, {"uses_spare": True}],
        [*plain, {"thaw": "cold"}, {"thaw": "stem"}, {}],
    ]
    for number, program in enumerate(programs):
        layers = {name: linear() for name in ("spare", "cold", "stem", "cell", "head")}
        net = Net(lambda m, x, how: irregular(m, x, **how), **layers)
        net.cold.requires_grad_(False)
        net.stem.requires_grad_(number != 4)
        options = {"main_grad": number == 4, "gradient_as_bucket_view": number != 1}
        (model, twin), calls = r.pair(net, deadline=20, **options), []
        model.register_comm_hook(calls, squashed)
        buckets = 0
        for step, how in enumerate(map(dict, program)):
            for key in how.keys() & {"freeze", "thaw"}:
                name = how.pop(key)
                for one in (net, twin):
                    getattr(one, name).requires_grad_(key == "thaw")
            for one in (model, twin):
                one.zero_grad()
                loss(one(r.batch(step), how)).backward()
            assert len(calls) >= buckets
            buckets = len(calls)
            get = operator.attrgetter("main_grad" if number == 4 else "grad")
            assert_squashed(r, model, twin, calls, get=get)
            assert step != 2 or model.report().buckets[0].overlapped


@on_ranks(2)
def test_a_hook_gets_the_sparse_gradients_last_also_from_ranks_without_data(r):
    rows, idle = nn.Embedding(4, D, sparse=True), nn.Embedding(4, D, sparse=True)
    cold = nn.Embedding(4, D, sparse=True).requires_grad_(False)
    net = Net(irregular, rows=rows, idle=idle, cold=cold, stem=linear(), cell=linear(), head=mlp())
    (model, twin), calls = r.pair(net, deadline=20), []
    model.register_comm_hook(calls, squashed)

    def step(seed, works=True):
        for one in (model, twin):
            one.zero_grad()
            if works:
                loss(one(r.batch(seed))).backward()

    for seed in range(3):
        step(seed)
        assert len(calls) == len(model.report().buckets) + 2
        assert_squashed(r, model, twin, calls)
    step(3, works=r.rank == 0)
    if r.rank == 1:
        model.take_part()
    assert_squashed(r, model, twin, calls, scale=2)

    step(4, works=r.rank == 0)
    if r.rank == 1:
        model.abandon()
    assert not calls
    with model.join():
        for seed in range(1 + 2 * r.rank):
            step(seed)
    rounds = len(calls) // 3
    assert calls[:rounds] * 3 == calls
    assert_one_round(calls[:rounds])


@on_ranks(2)
def test_a_hook_takes_mixed_dtypes_and_weights(r):
    def forward(m, x):
        return (m.phase * m.narrow(x.bfloat16())).abs() * m.gain

    phase, gain = nn.Parameter(torch.randn(D, dtype=torch.cfloat)), nn.Parameter(torch.ones(1))
    net = Net(forward, phase=phase, gain=gain, narrow=linear().bfloat16())
    model, twin = r.pair(net, weighted=True)
    model.register_comm_hook(None, functools.partial(default_hooks.allreduce_hook))
    for step, weight in enumerate([r.rank + 1, r.rank + 2, r.rank]):
        model.set_weight(weight)
        r.step(model, twin, step, tol=2e-2, weight=weight)


@on_ranks(2)
def test_a_step_that_throws_still_has_a_last_bucket(r):
    net = Net(lambda m, x, fails: m.b(boom(m.a(x)) if fails else m.a(x)), a=linear(), b=mlp())
    (model, twin), calls = r.pair(net, deadline=20), []
    model.register_comm_hook(calls, squashed)
    # A collective waits until the hook has had the buckets before it.
    net.b[0].weight.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
    for step in range(4):
        for one in (model, twin):
            one.zero_grad()
            with contextlib.suppress(BoomError):
                loss(one(r.batch(step), step == 2 and r.rank == 0)).backward()
        if step == 2:
            assert all(p.grad is None for p in net.parameters())
            assert_one_round(calls)
        else:
            assert_squashed(r, model, twin, calls)


@on_ranks(2)
def test_a_late_part_that_nothing_foretold_is_refused_by_name(r):
    def forward(m, x, name):
        x = reentrant(getattr(m, name), m.stem(x))
        x.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
        return m.head(x)

    for overlap in (False, True):
        net = Net(forward, stem=linear(), cell=linear(), head=linear(), spare=linear())
        (model, twin), calls = r.pair(net, overlap=overlap, deadline=20), []
        model.register_comm_hook(calls, squashed)
        for name in ["cell"] * 3 + ["spare"] * (not overlap):
            for one in (model, twin):
                one.zero_grad()
                loss(one(r.batch(0), name)).backward()
            assert_squashed(r, model, twin, calls)
    with pytest.raises(gradsync.Error, match=r"'spare\.bias' got a gradient after.*overlap=False"):
        loss(model(r.batch(0), "spare")).backward()


@on_ranks(2)
def test_a_hook_may_complete_its_futures_when_it_has_the_last_bucket(r):
    def all_at_once(waiting, bucket):
        future = torch.futures.Future()
        waiting.append((future, bucket.buffer()))
        if bucket.is_last():
            flat = torch.cat([values.to_dense().flatten() for _, values in waiting]) / r.world
            dist.all_reduce(flat)
            while waiting:
                promised, values = waiting.pop(0)
                promised.set_result(flat[: values.numel()].view(values.shape))
                flat = flat[values.numel() :]
        return future

    rows = nn.Embedding(4, D, sparse=True)
    model, twin = r.pair(Net(irregular, rows=rows, stem=linear(), cell=linear(), head=mlp()))
    with mock.patch("gradsync.torch._hook.PATIENCE", 0.05):
        model.register_comm_hook([], all_at_once)
    for step in range(3):
        r.step(model, twin, step)
    assert model.report().buckets[0].overlapped


@pytest.mark.parametrize("hidden", [False, True])
@on_ranks(2)
def test_powersgd_runs_once_a_bucket_when_a_layer_is_first_used(r, hidden):
    def forward(m, x, uses_a):
        if uses_a:
            x = reentrant(m.a, x.requires_grad_()) if hidden else m.a(x)
        return m.b(x)

    def counted(state, bucket):
        calls.append(bucket.index())
        return powerSGD_hook.powerSGD_hook(state, bucket)

    net = Net(forward, a=nn.Linear(D * 8, D * 8), b=nn.Linear(D * 8, 64))
    (model, twin), calls = r.pair(net, bucket_cap_mb_list=[100]), []
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=4)
    model.register_comm_hook(state, counted)
    for step in range(6):
        for one in (model, twin):
            one.zero_grad()
            loss(one(r.batch(0, 1, D * 8), step >= 3)).backward()
        r.assert_reduced(model, twin, tol=1e-3)
        assert len(calls) == state.iter == step + 1


@on_ranks(2)
def test_the_stock_powersgd_hook_compresses_and_counts_steps(r):
    net = Net(lambda m, x: m.a(x), dead=nn.Linear(64, 64), a=nn.Linear(D * 8, 64))
    model, twin = r.pair(net, bucket_cap_mb=0.01)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(14):  # long enough for the unused last bucket to be left out
        for one in (model, twin):
            one.zero_grad()
            loss(one(r.batch(0, 1, D * 8))).backward()
        # Two ranks with one sample each have a gradient of rank 2, which it can carry in full.
        r.assert_reduced(model, twin, tol=1e-3)
        assert state.iter == step + 1
    assert 0 < state.total_numel_after_compression < state.total_numel_before_compression / 4


@on_ranks(2)
def test_a_hook_sees_whole_tensors_and_its_result_is_the_gradient(r):
    model, seen = r.wrap(mlp()), []

    def hook(state, bucket):
        seen.append((bucket.index(), bucket.is_last()))
        assert [g.shape for g in bucket.gradients()] == [p.shape for p in bucket.parameters()]
        future = torch.futures.Future()
        future.set_result(torch.full_like(bucket.buffer(), state))
        return future

    model.register_comm_hook(7.0, hook)
    loss(model(r.batch(0))).backward()
    assert all((p.grad == 7).all() for p in model.parameters())
    assert seen == [(i, i == len(seen) - 1) for i in range(len(model.report().buckets))]
    with pytest.raises(gradsync.UsageError, match="only be called once"):
        model.register_comm_hook(7.0, hook)


@on_ranks(2)
def test_hooks_share_a_process_group_with_each_other_and_with_backward(r):
    def with_collective(x):
        x = x.clone()
        x.register_hook(lambda g: dist.all_reduce(torch.ones(3)) and None)
        return x

    pairs = [
        r.pair(Net(lambda m, x: m.b(with_collective(m.a(x))), a=linear(), b=mlp())) for _ in "ab"
    ]
    for model, _ in pairs:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    for step in range(4):
        for first, second in zip(*(pairs if r.rank else pairs[::-1]), strict=True):
            first.zero_grad()
            second.zero_grad()
            loss(second(first(r.batch(step)))).backward()
        for model, twin in pairs:
            r.assert_reduced(model, twin)


@on_ranks(2)
def test_an_exception_in_a_hook_leaves_backward_as_it_is(r):
    def hook(_state, _bucket):
        raise BoomError

    model = r.wrap(mlp())
    model.register_comm_hook(None, hook)
    with pytest.raises(BoomError):
        loss(model(r.batch(0))).backward()
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(gradsync.AbortedError, match="BoomError"):
        loss(model(r.batch(0))).backward()
