"""Gradients that the loop or the optimizer's class edits, under a `ShardedOptimizer`."""

import gradsync
import pytest
import torch
from gradsync.torch import ShardedOptimizer
from ranks import assert_close, linear, loss, mlp, on_ranks
from sharding import Pair, average, small_shards  # noqa: F401
from torch import nn, optim

BOTH = (False, True)


def assert_same_gradients(pair):
    for (name, p), q in zip(pair.model.named_parameters(), pair.twin.parameters(), strict=True):
        assert_close(p.grad, q.grad, 1e-5, name)


class Editing(optim.Optimizer):
    """SGD that first calls `edit` with each parameter."""

    def __init__(self, params, edit):
        super().__init__(params, {})
        self.edit = edit

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            self.edit(p)
            if p.grad is not None:
                p.sub_(p.grad, alpha=0.1)


def consume(p):
    p.sub_(p.grad, alpha=0.1)
    p.grad = None


EDITS = {
    "in place": lambda p: p.grad.clamp_(-0.01, 0.01),
    "through .data": lambda p: p.grad.data.add_(p.data, alpha=0.5),
    "replaced": lambda p: setattr(p, "grad", p.grad + 0.5 * p),
    "cleared": consume,
}


@pytest.mark.any_device
@on_ranks(3)
def test_what_the_class_does_to_a_gradient_reaches_all_of_it(r):
    cases = [(optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True})]
    cases += [(Editing, {"edit": edit, "sharding": "elementwise"}) for edit in EDITS.values()]
    for kind, settings in cases:
        for sharded in BOTH:
            module = mlp()
            module[0].weight.data = module[0].weight.data.t()
            pair = Pair(r, module, kind, sharded, **settings)
            for seed in range(3):
                pair.backward(seed, clear=False)
                if seed == 2 and not sharded:  # a gradient with another layout than its parameter
                    module[0].weight.grad = module[0].weight.grad.contiguous()
                pair.step()
                if not sharded:
                    assert_same_gradients(pair)


@on_ranks(2)
def test_pytorchs_classes_leave_the_gradients_as_they_do_unsharded(r):
    names = "Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD Adafactor"
    cases = [(getattr(optim, name), {"foreach": True}) for name in names.split()]
    for way in ("foreach", "fused"):
        for decay in (0, 0.5):
            settings = {"momentum": 0.9, "nesterov": True, "weight_decay": decay, way: True}
            cases.append((optim.SGD, settings))
    model = r.wrap(linear())
    r.wrap = lambda module: model  # to save time
    for kind, settings in cases:
        model.zero_grad()
        pair = Pair(r, model.module, kind, **settings)
        pair.train(0, 1)
        assert_same_gradients(pair)


@on_ranks(2)
def test_a_class_that_clears_main_grads_needs_no_zero_grad(r):
    for sharded in BOTH:
        model, twin = r.pair(mlp(), main_grad=True)
        stock = Editing(twin.parameters(), consume)
        optimizer = ShardedOptimizer(
            model.parameters(), Editing, sharded, sharding="elementwise", edit=consume
        )
        for seed in range(2):
            for one in (model, twin):
                loss(one(r.batch(seed))).backward()
            average(r, twin)
            optimizer.step()
            stock.step()
        assert_close(model.module[0].weight, twin[0].weight, 1e-5)


def on_host(r):
    return 1.0 + r.rank


def on_device(r):
    return torch.full((), 1.0 + r.rank)


def step_until_refused(r, pair):
    """Returns the error, and how many updates came before it."""
    for updates in range(3):
        try:
            pair.optimizer.step()
        except gradsync.MismatchError as error:
            assert r.gather(updates) == [updates] * r.world
            return error, updates
        pair.backward(updates)  # its reference waits for the device
    pytest.fail("the ranks' gradients were mixed")


@pytest.mark.any_device
@on_ranks(2)
def test_one_edit_that_differs_by_rank_is_refused(r):
    is_cpu = torch.get_default_device().type == "cpu"
    cases = [  # whether gradients are sharded, the edit, and whether the host always knows of it
        (False, lambda g: g.data[-1].add_(r.rank), False),
        (True, lambda g: g.mul_(on_host(r)), True),
        (True, lambda g: g.data.div_(on_device(r)), False),
        (True, lambda g: g.zero_() if r.rank else None, True),
    ]
    for sharded, edit, is_known in cases:
        pair = Pair(r, mlp(), optim.SGD, sharded, lr=0.1)
        pair.train(0)
        pair.backward(1)
        edit(pair.model.module[2].bias.grad)
        error, updates = step_until_refused(r, pair)
        assert updates == (0 if is_cpu or is_known else 1)
        assert ("the last 1 of" if updates else "Nothing was updated") in str(error)
        assert error.parameters == (["2.bias"] if is_cpu or sharded else [])
        pair.twin.load_state_dict(pair.model.module.state_dict())
        pair.train(2, 3)


@pytest.mark.any_device
@on_ranks(2)
def test_sharded_gradients_that_only_one_rank_clears_or_unscales_are_refused(r):
    pair = Pair(r, mlp(), optim.SGD, True, lr=0.1)
    pair.train(0)
    pair.backward(1, clear=r.rank == 0)
    assert step_until_refused(r, pair)[1] == 0
    for fused in BOTH:
        pair = Pair(r, mlp(), optim.Adam, True, fused=fused)
        scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=8 << r.rank)
        with pytest.raises(gradsync.MismatchError, match="different gradients of '0.weight'"):
            for seed in range(2):
                pair.optimizer.zero_grad()
                scaler.scale(loss(pair.model(r.batch(seed)))).backward()
                scaler.step(pair.optimizer)
                assert scaler.get_scale()  # it waits for the device
                scaler.update()


@pytest.mark.any_device
@on_ranks(2)
def test_edits_that_come_to_the_same_are_accepted(r):
    pair = Pair(r, mlp(), optim.SGD, True, lr=0.1)
    for seed in range(3):
        pair.optimizer.zero_grad(set_to_none=r.rank == 0)
        pair.stock.zero_grad()
        with pair.model.no_sync():
            for one in (pair.model, pair.twin):
                loss(one(r.batch(seed + 10))).backward()
                for p in one.parameters():
                    p.grad.mul_(on_device(r))  # it is still this rank's own
        pair.backward(seed, clear=False)
        for p in nn.ModuleList([pair.model, pair.twin]).parameters():
            p.grad.mul_(0.5) if r.rank else p.grad.div_(2)
            p.grad.mul_(torch.full((), 3.0))
        pair.step()
