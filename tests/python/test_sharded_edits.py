"""Gradients that the loop or the optimizer's class edits, under a `ShardedOptimizer`."""

import itertools

import gradsync
import pytest
import torch
from gradsync.torch import ShardedOptimizer
from ranks import D, Net, assert_close, linear, loss, mlp, on_ranks
from sharding import Pair, average, small_shards  # noqa: F401
from torch import nn, optim

BOTH = (False, True)


def assert_same_gradients(pair):
    for (name, p), q in zip(pair.model.named_parameters(), pair.twin.parameters(), strict=True):
        assert_close(p.grad, q.grad, 1e-5, name)


class Editing(optim.Optimizer):
    """SGD that first calls `edit` with each parameter and its state."""

    def __init__(self, params, edit):
        super().__init__(params, {})
        self.edit = edit

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            self.edit(p, self.state[p])
            if p.grad is not None:
                p.sub_(p.grad, alpha=0.1)


def consume(p, _state):
    p.sub_(p.grad, alpha=0.1)
    p.grad = None


def look_ahead(p, state):
    old = p.grad
    p.grad = 2 * old - state.get("last", old)
    state["last"] = old


EDITS = {
    "in place": lambda p, _: p.grad.clamp_(-0.01, 0.01),
    "through .data": lambda p, _: p.grad.data.add_(p.data, alpha=0.5),
    "new .data": lambda p, _: setattr(p.grad, "data", p.grad + 0.5 * p),
    "replaced, and the old one kept": look_ahead,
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
def test_a_class_may_replace_a_sparse_gradient_or_its_data(r):
    for edit in (
        lambda p, _: setattr(p, "grad", p.grad.to_dense()),
        lambda p, _: setattr(p.grad, "data", p.grad * 0.5),
    ):
        table = nn.Embedding(2, D, sparse=True)
        module = Net(lambda m, x: m.table((x > 0).long()), table=table)
        pair = Pair(r, module, Editing, edit=edit, sharding="elementwise")
        for seed in range(2):
            pair.backward(seed)
            pair.twin.table.weight.grad = pair.twin.table.weight.grad.to_sparse(1)
            pair.step()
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
def test_a_class_may_clear_or_replace_main_grads(r):
    for sharded, edit in itertools.product(BOTH, (consume, EDITS["new .data"])):
        model, twin = r.pair(mlp(), main_grad=True)
        stock = Editing(twin.parameters(), edit)
        optimizer = ShardedOptimizer(
            model.parameters(), Editing, sharded, sharding="elementwise", edit=edit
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


@on_ranks(2)
def test_whole_gradients_are_compared_by_element_and_for_each_wrapper_that_wants_it(r):
    unchecked, model = r.wrap(linear(), check_replicas=False), r.wrap(linear())
    optimizer = ShardedOptimizer([*unchecked.parameters(), *model.parameters()], optim.SGD)
    loss(model(unchecked(r.batch(0)))).backward()
    weight = model.module.weight
    if r.rank == 1:
        weight.grad = weight.grad.t()
    with pytest.raises(gradsync.MismatchError, match="different gradients of"):
        optimizer.step()
    if r.rank == 1:
        weight.grad = weight.grad.contiguous().t()  # the first values, in another layout
    optimizer.step()


@pytest.mark.any_device
@on_ranks(2)
def test_a_clip_that_differs_by_rank_is_refused_though_an_equal_one_follows(r):
    pair = Pair(r, mlp(), optim.SGD, True, lr=0.1)
    pair.backward(0)
    pair.optimizer.clip_grad_norm_(0.01 * (1 + r.rank))
    pair.optimizer.clip_grad_norm_(100)
    assert step_until_refused(r, pair)[1] <= 1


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
    def consume_and_zero(p, _state):
        p.sub_(p.grad, alpha=0.1)
        p.grad.zero_()

    pair = Pair(r, mlp(), Editing, True, edit=consume_and_zero, sharding="elementwise")
    for seed in range(3):
        if seed == 1:
            pair.optimizer.zero_grad(set_to_none=r.rank == 0)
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
