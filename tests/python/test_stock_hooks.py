"""PyTorch's own hooks and optimizers give what they give under DDP."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import D, assert_close, linear, loss, mlp, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    ddp_zero_hook,
    debugging_hooks,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as Stock


def train(r, model, optimizer=None, batch=None, steps=5):
    for step in range(steps):
        model.zero_grad()
        loss(model((batch or r.batch)(step))).backward()
        if optimizer is not None:
            optimizer.step()


def assert_same_parameters(model, reference, name, tol=1e-5):
    for p, q in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(p, q, tol, name)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def power_state():
    return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)


def local_state():
    return post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False)


def no_state():
    return None


@on_ranks(2)
def test_each_hook_trains_as_under_ddp(r):
    alone, _ = dist.new_subgroups(1)
    cast = default_hooks.fp16_compress_wrapper
    # With whether the replicas may differ, and whether DDP takes a sparse gradient through it.
    for hook, state, may_diverge, sparse in [
        (default_hooks.allreduce_hook, no_state, False, True),
        (default_hooks.allreduce_hook, lambda: alone, True, True),
        (default_hooks.fp16_compress_hook, no_state, False, False),
        (cast(default_hooks.allreduce_hook), no_state, False, False),
        (cast(powerSGD_hook.powerSGD_hook), power_state, False, False),
        (powerSGD_hook.powerSGD_hook, power_state, False, False),
        (quantization_hooks.quantization_pertensor_hook, no_state, False, False),
        (quantization_hooks.quantization_perchannel_hook, no_state, False, False),
        (post_localSGD_hook.post_localSGD_hook, local_state, True, True),
        (debugging_hooks.noop_hook, no_state, True, True),
    ]:
        net = nn.Sequential(nn.Embedding(8, D, sparse=sparse), mlp())
        # Under DDP the hooks that chain collectives can cross them with another bucket's.
        cap = 0.0003 if sparse else 25
        reference = Stock(copy.deepcopy(net), bucket_cap_mb=cap)
        model = r.wrap(net, bucket_cap_mb=cap)
        for one in (model, reference):
            one.register_comm_hook(state(), hook)
            train(r, one, sgd(one), lambda step: torch.tensor([r.rank, step]))
        assert_same_parameters(model, reference, hook.__name__)
        assert model._engine._hook.may_diverge == may_diverge


@on_ranks(2)
def test_powersgd_leaves_sparse_gradients_their_exact_mean(r):
    model, twin = r.pair(nn.Sequential(nn.Embedding(8, D, sparse=True), linear()))
    state = power_state()
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for one in (model, twin):
        train(r, one, batch=lambda step: torch.tensor([r.rank, step]), steps=4)
    assert_close(model.module[0].weight.grad, r.means([twin[0].weight.grad])[0], 1e-6)
    assert state.iter == 4


def with_zero(wrap, model, **how):
    zero = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, overlap_with_ddp=True, lr=0.01
    )
    # PyTorch refuses Gloo, where DDP's buckets could cross the hook's broadcasts.
    with mock.patch.object(dist, "get_backend"):
        model.register_comm_hook(None, wrap(default_hooks.allreduce_hook, model, zero, **how))


@on_ranks(2)
def test_optimizers_inside_hooks_train_as_under_ddp(r):
    stepwise = functools.partial(with_zero, ddp_zero_hook.hook_with_zero_step)
    interleaved = functools.partial(with_zero, ddp_zero_hook.hook_with_zero_step_interleaved)

    def fused(model):
        model._register_fused_optim(torch.optim.Adam, 0.01)

    for name, ours, theirs, options in [
        ("fused", fused, fused, {}),
        ("ZeRO", stepwise, stepwise, {}),
        ("static graph", stepwise, stepwise, {"static_graph": True}),
        ("one bucket", stepwise, stepwise, {"bucket_cap_mb": 25}),
        ("interleaved", functools.partial(interleaved, shard_buckets=True), stepwise, {}),
    ]:
        net, options = mlp(), {"bucket_cap_mb": 0.0003, **options}
        before = copy.deepcopy(net)
        reference, model = Stock(copy.deepcopy(net), **options), r.wrap(net, **options)
        ours(model)
        theirs(reference)
        for one in (model, reference):
            train(r, one, steps=6)
        assert_same_parameters(model, reference, name)
        assert not torch.equal(net[0].weight, before[0].weight)


@on_ranks(2)
def test_zero_under_join_updates_a_joined_ranks_shard_with_the_mean(r):
    """Under DDP that shard is updated with the rank's last gradients, so a twin is the judge."""

    def counted(lasts, bucket):
        lasts.append(bucket.is_last())
        return default_hooks.allreduce_hook(None, bucket)

    (model, twin), lasts = r.pair(mlp()), []
    model.register_comm_hook(lasts, counted)
    zero = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, parameters_as_bucket_view=True, lr=0.1
    )
    with Join([model, zero]):
        train(r, model, zero, steps=3 + 2 * r.rank)
    for step in range(5):
        twin.zero_grad()
        (loss(twin(r.batch(step))) * (step < 3 + 2 * r.rank)).backward()
        for q, mean in zip(
            twin.parameters(), r.means([q.grad for q in twin.parameters()]), strict=True
        ):
            q.grad.copy_(mean)
        sgd(twin).step()
    assert_same_parameters(model, twin, "ZeRO")
    assert sum(lasts) == 5


@on_ranks(2)
def test_optimizers_that_are_applied_in_backward_step_on_the_mean(r):
    net = mlp()
    reference, model = Stock(copy.deepcopy(net)), r.wrap(net)
    _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.1})
    train(r, model)
    train(r, reference, sgd(reference))
    assert_same_parameters(model, reference, "in backward")
    assert all(p.grad is None for p in net.parameters())


@on_ranks(2)
def test_a_hook_may_use_grad_as_a_view_of_its_bucket(r):
    def masking(_optimizers, bucket):
        for p in bucket.parameters():
            p.grad[0].zero_()
        return default_hooks.allreduce_hook(None, bucket)

    def stepping(optimizers, bucket):
        def step(future):
            for p in bucket.parameters():
                if p in optimizers:
                    optimizers[p].step()
            return future.value()

        return default_hooks.allreduce_hook(None, bucket).then(step)

    def images(step):
        return r.batch(step, 2, 3, 4, D + 1)

    def stepping_later(model):
        optimizers = {}
        model.register_comm_hook(optimizers, stepping)
        train(r, model, steps=2)
        optimizers.update({p: torch.optim.SGD([p]) for p in model.parameters()})
        train(r, model)

    for hook in (masking, stepping):
        net = nn.Sequential(nn.Conv2d(3, 2, 2), mlp()).to(memory_format=torch.channels_last)
        reference = Stock(copy.deepcopy(net), bucket_cap_mb=0.0003, gradient_as_bucket_view=True)
        model = r.wrap(net)
        for one in (model, reference):
            one.register_comm_hook({p: torch.optim.SGD([p], 0.1) for p in one.parameters()}, hook)
            train(r, one, sgd(one) if hook is masking else None, images)
        assert_same_parameters(model, reference, hook.__name__)
    with pytest.raises(RuntimeError, match="optimizer's step inside a communication hook"):
        stepping_later(r.wrap(mlp()))
