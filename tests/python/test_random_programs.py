"""Seeded random training loops, each judged against an unwrapped twin after every step.

GRADSYNC_TEST_SEEDS raises the number of programs. A failure names its seed.
"""

import contextlib
import copy
import os
import random
from dataclasses import dataclass

import pytest
import ranks
import torch
from ranks import BoomError, D, boom, linear, loss, reentrant, run_on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

SEEDS = int(os.environ.get("GRADSYNC_TEST_SEEDS", "8"))
SIMULATED_SEEDS = int(os.environ.get("GRADSYNC_TEST_SEEDS", "4"))  # its operators are slow
STEPS = 14


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(x.view(-1, 2, 2, 2)).reshape(x.shape)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, D, sparse=True)

    def forward(self, x):
        return x + self.table((x[:, 0].detach().abs() * 7).long() % 20)


class Odd(nn.Module):
    """Parameters that are double, complex, without dimensions, and empty."""

    def __init__(self):
        super().__init__()
        self.double_ = nn.Parameter(torch.randn(D, dtype=torch.float64))
        self.complex_ = nn.Parameter(torch.randn(D, dtype=torch.complex64))
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 3))

    def forward(self, x):
        return (x * self.complex_).abs() * self.scalar + self.double_.float() + self.empty.sum()


def apply(layer, how, x):
    if how == "reentrant":
        return reentrant(layer, x)
    if how == "nested":
        return reentrant(lambda y: reentrant(layer, layer(y)), x)
    if how == "recomputed":
        return checkpoint(layer, x, use_reentrant=False)
    return layer(x)


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.stem = linear()
        kinds = [linear, linear, linear, Picture, Lookup, Odd]
        self.layers = nn.ModuleList(rng.choice(kinds)() for _ in range(rng.randint(2, 6)))
        plain = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        if len(plain) > 1 and rng.random() < 0.5:
            plain[1].weight = plain[0].weight
        for layer in self.layers:
            layer.requires_grad_(rng.random() < 0.8)

    def forward(self, x, route):
        for index, how in route:
            x = apply(self.stem if index < 0 else self.layers[index], how, x).tanh()
        return x


@dataclass
class Pass:
    """One rank's forward passes and the backward pass after them."""

    seed: int
    calls: list  # (which model, through its wrapper or not, route)
    throws_after: int | None = None

    def loss(self, r, models):
        x = r.batch(self.seed).requires_grad_()
        for position, (which, wrapped, route) in enumerate(self.calls):
            if position == self.throws_after:
                x = boom(x)
            model = models[which]
            x = (model if wrapped else getattr(model, "module", model))(x, route)
        return loss(x)


class Program:
    """`shared` draws what all ranks must agree on, and `own` everything else."""

    def __init__(self, r, seed):
        self.r = r
        self.shared = shared = random.Random(seed)
        self.own = random.Random(f"{seed} {r.rank}")
        torch.manual_seed(seed + r.rank)
        self.main_grad = shared.random() < 0.2
        self.weighted = shared.random() < 0.3
        self.habit = shared.choice([0, 0.7, 0.95])  # how often a rank repeats its last route
        options = {
            "bucket_cap_mb": shared.choice([0.00005, 0.0005, None]),
            "gradient_as_bucket_view": shared.random() < 0.7,
            "shared_memory": shared.random() < 0.8,
            "main_grad": self.main_grad,
            "weighted": self.weighted,
        }
        self.models = [r.wrap(Model(shared), **options) for _ in range(shared.choice([1, 1, 2]))]
        self.twins = [copy.deepcopy(model.module) for model in self.models]
        self.routes = [None] * len(self.models)
        self.optimizer = torch.optim.SGD([p for m in self.models for p in m.parameters()], lr=0.05)

    def route(self, which, wrapped):
        own, count = self.own, len(self.twins[which].layers)
        if self.routes[which] is None or own.random() > self.habit:
            hows = ["plain"] * 3 + ["reentrant", "nested", "recomputed"]
            length = own.randint(0, 5)
            self.routes[which] = [
                (own.randrange(-1, count), own.choice(hows)) for _ in range(length)
            ]
        # Around the wrapper, only a parameter can tell a reducer of the pass.
        return (
            self.routes[which] if wrapped and self.routes[which] else self.with_stem(which, wrapped)
        )

    def with_stem(self, which, wrapped):
        if wrapped and self.own.random() < 0.5:
            return [(0, "plain")]  # which may be frozen, so that no gradient comes at all
        return [*self.routes[which], (-1, self.own.choice(["plain", "reentrant"]))]

    def draw_pass(self):
        order = list(range(len(self.models)))
        if self.own.random() < 0.2:
            order.append(self.own.choice(order))
        self.own.shuffle(order)
        wrapped = [self.own.random() < 0.8 for _ in order]
        calls = [(m, w, self.route(m, w)) for m, w in zip(order, wrapped, strict=True)]
        return Pass(self.own.randrange(10**6), calls)

    def run_pass(self, drawn):
        for models in (self.models, self.twins):
            with pytest.raises(BoomError) if drawn.throws_after == 0 else contextlib.nullcontext():
                drawn.loss(self.r, models).backward()

    def accumulate(self):
        with contextlib.ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model.no_sync())
            self.run_pass(self.draw_pass())

    def look_without_training(self):
        model, x = self.own.choice(self.models), self.r.batch(0)
        with torch.no_grad():
            model(x, [(0, "plain")])
        torch.autograd.grad(loss(model.module(x, [(-1, "plain")])), model.module.stem.weight)

    def clear(self):
        to_none = self.main_grad or self.shared.random() < 0.8
        for model in self.models + self.twins:
            model.zero_grad(set_to_none=to_none)

    def toggle_freezing(self):
        which = self.shared.randrange(len(self.models))
        index, on = self.shared.randrange(len(self.twins[which].layers)), self.shared.random() < 0.5
        for model in (self.models[which].module, self.twins[which]):
            model.layers[index].requires_grad_(on)

    def reduce_once(self):
        r, shared, own = self.r, self.shared, self.own
        for _ in range(own.choice([0, 0, 1, 2])):
            self.accumulate()
        if own.random() < 0.1:
            self.look_without_training()
        thrower = shared.randrange(r.world) if shared.random() < 0.08 else None
        idler = shared.randrange(r.world) if shared.random() < 0.15 and r.world > 1 else None
        weight = own.choice([0.5, 1, 3]) if self.weighted else 1
        if r.rank == idler != thrower:
            weight = 0
            for model in self.models:
                model.take_part()
        else:
            for model in self.models:
                model.set_weight(weight)
            drawn = self.draw_pass()
            drawn.throws_after = 0 if r.rank == thrower else None
            self.run_pass(drawn)
        get = (lambda p: p.main_grad) if self.main_grad else (lambda p: p.grad)
        for model, twin in zip(self.models, self.twins, strict=True):
            if thrower is not None:
                twin.zero_grad()
                assert all(get(p) is None for p in model.parameters())
                assert model.report().abandoned_by == [thrower]
            r.assert_reduced(model, twin, tol=2e-4, get=get, weight=weight)
        return [model.report() for model in self.models]

    def update(self):
        if self.main_grad:
            with torch.no_grad():
                for p in self.optimizer.param_groups[0]["params"]:
                    if p.main_grad is not None:
                        p -= 0.05 * p.main_grad
        else:
            self.optimizer.step()
        for model, twin in zip(self.models, self.twins, strict=True):
            twin.load_state_dict(model.module.state_dict())

    def run(self):
        reports = []
        for _ in range(STEPS):
            self.clear()
            if self.shared.random() < 0.2:
                self.toggle_freezing()
            for _ in range(self.shared.choice([1, 1, 1, 2])):
                reports += self.reduce_once()
            self.update()
        for model in self.models:
            self.r.assert_same_bits(list(model.parameters()))
        return reports


@pytest.mark.any_device
@pytest.mark.parametrize("world", [1, 2, 3])
def test_any_program_gives_the_mean_of_the_twins(world):
    if ranks.DEVICE == "sim" and world != 2 and "GRADSYNC_TEST_SEEDS" not in os.environ:
        pytest.skip("to save time, unless GRADSYNC_TEST_SEEDS is set")

    def test(r):
        reports = []
        seeds = SIMULATED_SEEDS if ranks.DEVICE == "sim" else SEEDS
        for seed in range(1000 * world, 1000 * world + seeds):
            try:
                reports += Program(r, seed).run()
            except BaseException as error:
                raise AssertionError(f"seed {seed}") from error
        # The programs must have reached the paths that they are for.
        assert any(report.late for report in reports)
        assert any(report.unused for report in reports)
        assert any(report.abandoned_by for report in reports)
        assert any(bucket.overlapped for report in reports for bucket in report.buckets)

    run_on_ranks(test, world)
