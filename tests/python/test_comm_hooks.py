"""PyTorch's communication hooks."""

import logging
from unittest import mock

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import BoomError, D, Net, assert_close, linear, loss, mlp, on_ranks, reentrant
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


@on_ranks(2)
def test_late_parts_pass_through_the_hook_in_a_bucket_that_is_not_the_last(r):
    def forward(m, x, repeats):
        x = m.stem(x)
        for _ in range(repeats):
            x = reentrant(m.cell, x)
        return x

    def keep_local(seen, bucket):
        seen.append(bucket.is_last())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    net = Net(forward, stem=linear(), cell=linear())
    (model, twin), seen = r.pair(net, bucket_cap_mb=0.0002), []
    model.register_comm_hook(seen, keep_local)
    for step, repeats in enumerate([1, 1, 3]):
        seen.clear()
        with mock.patch.object(logging.getLogger("gradsync"), "warning") as warning:
            for one in (model, twin):
                one.zero_grad()
                loss(one(r.batch(step), repeats)).backward()
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(p.grad, q.grad, 1e-5)
        assert seen.count(True) == 1
        assert warning.call_count == (step == 2)
    assert model.report().late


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
        assert bool(model.report().late) == (hidden and step == 3)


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
    with pytest.raises(gradsync.UsageError, match="only once"):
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
