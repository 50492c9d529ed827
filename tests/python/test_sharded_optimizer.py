"""`ShardedOptimizer` against the stock optimizer on an unwrapped twin."""

import copy
import functools
import os
import pickle

import gradsync
import pytest
import torch
from gradsync.torch import ShardedOptimizer
from gradsync.torch._sharded.conversion import shard_in_place
from ranks import D, Net, assert_close, linear, loss, mlp, on_ranks
from sharding import (
    Lamb,
    Pair,
    assert_same_state,
    average,
    consolidated,
    small_shards,  # noqa: F401
)
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.optim.optimizer import register_optimizer_step_post_hook

BOTH = (False, True)


def weights(module):
    return [p for p in module.parameters() if p.dim() == 2]


def refused(words, error=gradsync.UsageError):
    return pytest.raises(error, match=words)


@on_ranks(3)
def test_each_optimizer_of_pytorch_trains_as_it_does_unsharded(r):
    names = "Adam Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor Muon"
    cases = [(getattr(optim, name), {}) for name in names.split()]
    cases += [(optim.AdamW, {way: True}) for way in ("fused", "foreach", "amsgrad")]
    cases += [
        (optim.SGD, {"momentum": 0.9, "fused": True}),
        (optim.Adam, {"lr": torch.tensor(0.1)}),
    ]
    model = r.wrap(mlp())
    r.wrap = lambda module: model  # to save time
    for number, (kind, settings) in enumerate(cases):
        groups = weights if kind is optim.Muon else None
        model.zero_grad()
        pair = Pair(r, model.module, kind, number > 7, groups=groups, **settings)
        for seed in range(2):
            pair.backward(seed)
            pair.optimizer.step()
            pair.stock.step()
        pair.check(tol=1e-3 if kind is optim.Muon else 1e-5)  # it works in bf16
        assert_same_state(consolidated(pair.optimizer), pair.stock.state_dict(), 1e-3)
        held = r.gather(sum(map(torch.numel, weights_in(pair.optimizer.state))))
        assert max(held) <= 0.4 * sum(held), kind


def weights_in(state):
    return [value for one in state.values() for value in one.values() if value.dim() > 0]


@pytest.mark.any_device
@on_ranks(2)
def test_groups_schedulers_closures_and_frozen_tied_and_unused_parameters(r):
    def forward(m, x, uses_rare=False):
        return m.tied(m.frozen(m.late(m.first(m.rare(x) if uses_rare else x)).tanh()))

    def groups(m):
        return [
            {"params": m.first.parameters(), "lr": 0.03},
            {"params": [m.tied.bias, *m.frozen.parameters(), *m.rare.parameters()]},
        ]

    for sharded in BOTH:
        names = ("first", "tied", "frozen", "late", "rare")
        module = Net(forward, **{name: linear() for name in names})
        module.tied.weight = module.first.weight
        for layer in (module.frozen, module.late):
            layer.requires_grad_(False)
        pair = Pair(r, module, optim.AdamW, sharded, groups=groups, lr=0.01, weight_decay=0.5)
        sides = [(pair.model, module, pair.optimizer), (pair.twin, pair.twin, pair.stock)]
        schedulers = [optim.lr_scheduler.ExponentialLR(side[2], 0.8) for side in sides]
        for step in range(4):
            for _, inner, optimizer in sides if step == 2 else ():
                optimizer.add_param_group({"params": inner.late.requires_grad_().parameters()})
            arguments = (step, step == 1 and r.rank == 1)
            assert pair.optimizer.step(lambda a=arguments, p=pair: p.backward(*a) or 7) == 7
            pair.stock.step()
            pair.check()
            for scheduler in schedulers:
                scheduler.step()
        state = consolidated(pair.optimizer)
        assert_same_state(state, pair.stock.state_dict())
        assert state["param_groups"] == pair.stock.state_dict()["param_groups"]
        assert [int(one["step"]) for one in state["state"].values()] == [4, 4, 4, 1, 1, 2, 2]


@pytest.mark.any_device
@on_ranks(2)
def test_clipping_and_gradients_that_carry_over(r):
    for sharded in BOTH:
        # A large eps, or Adam would hardly feel the gradients' scale.
        pair = Pair(r, mlp(), optim.AdamW, sharded, lr=0.1, eps=0.1, fused=True)
        for step, order in enumerate([2, 2, 1, float("inf")]):
            pair.backward(step, clear=step != 1)
            wanted = nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.02, order)
            assert wanted > 0.02
            assert_close(pair.optimizer.clip_grad_norm_(0.02, order), wanted, 1e-5)
            pair.step()
        for model in (pair.model, pair.twin):
            for p in model.parameters():
                p.grad /= 2
                p.grad.data /= 2
        with pair.model.no_sync():
            pair.backward(4, clear=False)
        with refused("take_part"):
            pair.optimizer.step()
        pair.backward(5, clear=False)
        pair.step()
        pair.step()


@pytest.mark.any_device
@on_ranks(2)
def test_an_overflow_in_one_ranks_shard_skips_the_step_on_all(r):
    device = torch.get_default_device().type
    for sharded, fused, unscales in [
        (False, True, False),
        (True, True, False),
        (True, False, True),
    ]:
        pair = Pair(r, mlp(), optim.Adam, sharded, lr=0.1, eps=0.1, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        for step in range(3):
            pair.stock.zero_grad()
            pair.optimizer.zero_grad()
            overflow = pair.model.module[0].weight[0, 0] * (float("inf") if step == 1 else 0)
            scaler.scale(loss(pair.model(r.batch(step))) + overflow).backward()
            if unscales:
                scaler.unscale_(pair.optimizer)
            scaler.step(pair.optimizer)
            scaler.update()
            if step != 1:
                loss(pair.twin(r.batch(step))).backward()
                average(r, pair.twin)
                pair.stock.step()
            pair.check()
        assert scaler.get_scale() == 512


@pytest.mark.any_device
@on_ranks(2)
def test_master_weights_are_sharded_and_follow_a_loaded_or_edited_model(r):
    for sharded in BOTH:
        model, twin = r.pair(mlp().bfloat16(), main_grad=True)
        optimizer = ShardedOptimizer(model.parameters(), optim.AdamW, sharded, lr=1e-3)
        wide = copy.deepcopy(twin).float()
        stock = optim.AdamW(wide.parameters(), lr=1e-3)
        for step in range(4):
            if step == 2:
                for one in (model.module, twin, wide):
                    one[0].load_state_dict({"weight": torch.eye(D), "bias": torch.ones(D)})
                optimizer.load_state_dict(consolidated(optimizer))
            for one in (model.module, twin, wide) if step == 1 else ():
                one[2].weight.data[:, 3] = 0.5  # which leaves the version counter alone
            optimizer.zero_grad(set_to_none=step != 3)
            twin.zero_grad()
            for one in (model, twin):
                loss(one(r.batch(step).bfloat16())).backward()
            for w, mean in zip(
                wide.parameters(), r.means([q.grad for q in twin.parameters()]), strict=True
            ):
                w.grad = torch.empty_like(w).copy_(mean)
            optimizer.step()
            stock.step()
            twin.load_state_dict(model.module.state_dict())
        state = consolidated(optimizer)["state"]
        for index, (p, w) in enumerate(zip(model.parameters(), wide.parameters(), strict=True)):
            assert_close(state[index]["master"], w, 1e-6)
            assert torch.equal(p.cpu(), state[index]["master"].bfloat16())
        own = optimizer.state_dict()["state"][0]
        for key in ("master", "exp_avg", "exp_avg_sq"):
            assert own[key].local.untyped_storage().nbytes() == 4 * D * D // r.world
    scaler = torch.amp.GradScaler(torch.get_default_device().type)
    scaler.scale(r.batch(0))
    with refused("GradScaler cannot check the gradient of '0.weight'"):
        scaler.step(optimizer)
    model.module[2].bias.grad = torch.zeros_like(model.module[2].bias)
    with refused("'2.bias' has a .grad"):
        optimizer.step()


@pytest.mark.any_device
@on_ranks(3)
def test_ranks_that_have_joined_update_their_shards_as_the_others_do(r):
    lengths = [1, 3, 2]
    for sharded, context in [(False, lambda m, o: Join([m, o])), (True, lambda m, _: m.join())]:
        pair = Pair(r, mlp(), optim.SGD, sharded, lr=0.5, momentum=0.9)
        with context(pair.model, pair.optimizer):
            for step in range(lengths[r.rank]):
                pair.optimizer.zero_grad(set_to_none=False)
                pair.optimizer.param_groups[0]["lr"] = 0.5 / (step + 1)
                loss(pair.model(r.batch(step))).backward()
                if sharded:
                    pair.optimizer.clip_grad_norm_(0.05)
                else:
                    nn.utils.clip_grad_norm_(pair.model.parameters(), 0.05)
                pair.optimizer.step()
        for step in range(max(lengths)):
            pair.stock.zero_grad()
            pair.stock.param_groups[0]["lr"] = 0.5 / (step + 1)
            if step < lengths[r.rank]:
                loss(pair.twin(r.batch(step))).backward()
            average(r, pair.twin)
            nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.05)
            pair.stock.step()
        pair.check()
        pair.train(7)
    with refused("one wrapper only"):
        Join([pair.model, r.wrap(linear())])


@on_ranks(2)
def test_every_reader_sees_whole_new_parameters(r):
    """Large enough to be gathered in place, beside small ones that are packed."""
    module = nn.Sequential(nn.Linear(D, 20001), nn.Linear(20001, D))
    pair = Pair(r, module, optim.SGD, True, lr=0.1)
    views, seen = module.state_dict(), []

    def look(optimizer, *_):
        if optimizer is not pair.stock:
            seen.append([view.clone() for view in views.values()])

    register_optimizer_step_post_hook(look)
    stale = loss(pair.model(r.batch(0)))
    pair.train(0)
    assert len(seen) == 1
    for value, q in zip(seen[0], pair.twin.parameters(), strict=True):
        assert_close(value, q, 1e-5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(stale, module[0].weight)


@on_ranks(2)
def test_a_partial_gradient_refuses_every_read_by_name(r):
    pair = Pair(r, mlp(), optim.SGD, True, lr=0.1)
    pair.backward(0)
    p = pair.model.module[0].weight
    reads = [
        lambda: nn.utils.clip_grad_norm_(pair.model.parameters(), 1.0),
        lambda: nn.utils.clip_grad_value_(pair.model.parameters(), 1.0),
        lambda: p.grad.data.norm(),
        lambda: p.grad.cpu().numpy(),
        lambda: p.grad.double().sum(),
        lambda: p.grad[0],
        lambda: p.grad.mul_(torch.ones(D)),
        lambda: p.data.add_(p.grad),
        lambda: pickle.dumps(p.grad),
        lambda: setattr(p.grad, "data", torch.zeros(D, D)),
        optim.AdamW(pair.model.parameters()).step,
    ]
    for read in reads:
        with refused("'0.weight'.*clip_grad_norm_"):
            read()
    pair.step()
    old = p.grad
    copy.deepcopy(pair.model).eval()(r.batch(0))
    pair.train(1)
    with refused("'0.weight'"):
        old.mul_(2)
    pair.model.zero_grad()
    p.grad = flat = torch.zeros(D, D)
    with refused("'0.weight' has a gradient that the loop still holds"):
        pair.backward(2, clear=False)
    del flat


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused(r):
    model = r.wrap(mlp())

    def make(kind=optim.SGD, params=None, **settings):
        return ShardedOptimizer(params or model.parameters(), kind, **settings)

    with refused("whether Lamb can be sharded"):
        make(Lamb)
    with refused("LBFGS cannot be sharded"):
        make(optim.LBFGS, sharding="per_tensor")
    with refused("Adafactor needs whole tensors"):
        make(optim.Adafactor, sharding="elementwise")
    with refused("Wrap the module before"):
        make(params=linear().parameters())
    optimizer = make()
    with refused("'parameter 6' is not synchronised"):
        optimizer.add_param_group({"params": linear().parameters()})
    assert len(optimizer.param_groups) == 1
    with refused("cannot be pickled"):
        copy.deepcopy(optimizer)

    for p in model.parameters():
        p.grad = r.batch(0, *p.shape)
    with refused("take_part"):
        optimizer.clip_grad_norm_(1.0)
    before = copy.deepcopy(model.module)
    average(r, wanted := copy_with_gradients(model.module))
    optimizer.param_groups[0]["lr"] = 1 + r.rank
    with refused("differ in 'lr' of group 0", gradsync.MismatchError):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step()
    assert_close(model.module[0].weight, before[0].weight - wanted[0].weight.grad, 1e-6)
    loss(model(r.batch(0))).backward()
    if r.rank == 1:
        model.module[2].bias.grad = None
    with refused("such as '2.bias'", gradsync.MismatchError):
        optimizer.step()

    model.register_comm_hook(None, allreduce_hook)
    with refused("hook needs whole gradients"):
        make(shard_gradients=True)
    model.close()
    with refused("is closed"):
        optimizer.step()


@on_ranks(2)
def test_what_would_make_replicas_differ_is_refused_before_the_gather_hides_it(r):
    pair = Pair(r, mlp(), optim.Adam)
    old = consolidated(pair.optimizer)
    pair.train(0)
    pair.backward(1)
    nn.utils.clip_grad_norm_(pair.model.parameters(), 0.01 * (1 + r.rank))
    with refused("different gradients of '0.weight'", gradsync.MismatchError):
        pair.optimizer.step()
    pair.backward(1)
    pair.optimizer.clip_grad_norm_(100 + r.rank)
    with refused("optimizer's clip_grad_norm_", gradsync.MismatchError):
        pair.optimizer.step()
    pair.backward(1)
    pair.optimizer.clip_grad_norm_(100)
    pair.step()
    pair.backward(2)
    if r.rank == 0:
        pair.optimizer.load_state_dict(old)
    with refused("optimizer's load_state_dict", gradsync.MismatchError):
        pair.optimizer.step()

    module = mlp()
    module[2].weight.data = module[0].weight.data
    pair = Pair(r, module, Lamb, sharding="per_tensor")
    with refused("'0.weight' and '2.weight' are different parameters in the same memory"):
        pair.train(0)


class Particular(optim.Optimizer):
    """It has a hook, and reads names, a parameter's attribute and one of its own."""

    def __init__(self, params, lr=0.1, boost=1.0):
        super().__init__(params, {"lr": lr})
        self.boost = boost
        self.register_step_post_hook(Particular.decay)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for name, p in zip(group["param_names"], group["params"], strict=True):
                if p.grad is not None and "weight" in name:
                    p -= group["lr"] * self.boost * getattr(p, "share", 1) * p.grad

    def decay(self, *_):
        for p in self.param_groups[0]["params"]:
            p.data.mul_(0.9)


@on_ranks(2)
def test_a_class_of_the_users_sees_what_it_does_unsharded(r):
    how = {"groups": nn.Module.named_parameters, "sharding": "elementwise"}
    pair = Pair(r, mlp(), Particular, boost=3.0, **how)
    pair.model.module[0].weight.share = pair.twin[0].weight.share = 5
    pair.train(0)
    pair.optimizer = Particular(pair.model.named_parameters(), boost=3.0)
    shard_in_place(pair.optimizer, "elementwise")
    pair.train(1)
    pair.optimizer.load_state_dict(consolidated(pair.optimizer))
    with refused("keeps 'boost' outside"):
        shard_in_place(Particular(pair.model.named_parameters(), 0.1, torch.ones(())), "per_tensor")

    class Twice(optim.SGD):
        @functools.wraps(optim.SGD([torch.zeros(1)]).step.__func__)
        def step(self, closure=None):
            super().step()
            super().step()

    Pair(r, mlp(), Twice, lr=0.1, **how).train(0)


def copy_with_gradients(module):
    twin = copy.deepcopy(module)
    for p, q in zip(module.parameters(), twin.parameters(), strict=True):
        q.grad = p.grad.clone()
    return twin


@on_ranks(2, lost=[1])
def test_a_rank_that_dies_in_the_update_is_named(r):
    pair = Pair(r, mlp(), optim.SGD, lr=0.1)
    pair.train(0)
    pair.backward(1)
    if r.rank == 1:
        pair.optimizer._inner.step = lambda *_: os._exit(1)
    with pytest.raises(gradsync.PeerError, match="sharded optimizer") as caught:
        pair.optimizer.step()
    assert caught.value.ranks == [1]


@on_ranks(2)
def test_narrow_wires_shard_too(r):
    for wire in (torch.bfloat16, torch.int8):
        pair = Pair(r, mlp(), optim.SGD, True, wrap={"wire_dtype": wire}, lr=0.1)
        before = pair.twin[0].weight.detach().clone()
        pair.backward(0)
        pair.optimizer.step()
        assert_close(before - pair.model.module[0].weight, 0.1 * pair.twin[0].weight.grad, 0.05)


@on_ranks(1, grouped=False)
def test_it_works_with_no_process_group(r):
    model, twin = r.pair(mlp())
    optimizers = (
        ShardedOptimizer(model.parameters(), optim.Adam, True),
        optim.Adam(twin.parameters()),
    )
    for one, optimizer in zip((model, twin), optimizers, strict=True):
        loss(one(r.batch(0))).backward()
        optimizer.step()
    assert_close(model.module[0].weight, twin[0].weight, 0)
    assert_same_state(optimizers[0].state_dict(), optimizers[1].state_dict())
