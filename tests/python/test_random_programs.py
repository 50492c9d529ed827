"""Seeded random training loops, each judged against an unwrapped twin after every step.

GRADSYNC_TEST_SEEDS raises the number of programs. A failure names its seed.
"""

import contextlib
import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor

import gradsync
import pytest
import ranks
import torch
from random_models import Model, Pass
from ranks import BoomError, D, assert_close, loss, run_on_ranks

SEEDS = int(os.environ.get("GRADSYNC_TEST_SEEDS", "8"))
SIMULATED_SEEDS = int(os.environ.get("GRADSYNC_TEST_SEEDS", "4"))  # its operators are slow
STEPS = 14
HOLDERS = [lambda g: g, lambda g: g.detach(), lambda g: g.data, lambda g: g[None]]
KINDS = {
    "held",
    "nested",
    "concurrent",
    "buffer edit",
    "undone edit",
    "saliency",
    "uneven",
    "wrapper",
    "drift",
}


class Program:
    """`shared` draws what all ranks must agree on, and `own` everything else."""

    def __init__(self, r, seed, kinds):
        self.r = r
        self.kinds = kinds  # those that have come up
        self.held = []
        self.may_bypass = True
        self.shared = shared = random.Random(seed)
        self.own = random.Random(f"{seed} {r.rank}")
        torch.manual_seed(seed + r.rank)
        self.main_grad = shared.random() < 0.2
        self.weighted = shared.random() < 0.3
        self.habit = shared.choice([0, 0.7, 0.95])  # how often a rank repeats its last route
        self.options = options = {
            "bucket_cap_mb": shared.choice([0.00005, 0.0005, None]),
            "gradient_as_bucket_view": shared.random() < 0.7,
            "shared_memory": shared.random() < 0.8,
            "main_grad": self.main_grad,
            "weighted": self.weighted,
            "deadline": ranks.PATIENCE / 4,
        }
        self.models = [r.wrap(Model(shared), **options) for _ in range(shared.choice([1, 1, 2]))]
        self.twins = [copy.deepcopy(model.module) for model in self.models]
        self.routes = [None] * len(self.models)
        self.optimizer = torch.optim.SGD([p for m in self.models for p in m.parameters()], lr=0.05)

    def draws(self, rng, chance, kind):
        if drawn := rng.random() < chance:
            self.kinds.add(kind)
        return drawn

    def gradient(self, parameter):
        return parameter.main_grad if self.main_grad else parameter.grad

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
        wrapped = [self.own.random() < 0.8 or not self.may_bypass for _ in order]
        calls = [(m, w, self.route(m, w)) for m, w in zip(order, wrapped, strict=True)]
        return Pass(self.own.randrange(10**6), calls)

    def run_pass(self, drawn):
        nested = drawn.throws_after is None and self.draws(self.own, 0.1, "nested")
        for models in (self.models, self.twins):

            def backward(_gradient=None, models=models):
                with torch.enable_grad():
                    drawn.loss(self.r, models).backward()

            if nested and not self.has_buffers():  # a forward in backward broadcasts nothing
                stub = torch.zeros((), requires_grad=True)
                stub.register_hook(backward)
                stub.backward()
                continue
            with pytest.raises(BoomError) if drawn.throws_after == 0 else contextlib.nullcontext():
                backward()

    def has_buffers(self):
        return any(twin.gain is not None for twin in self.twins)

    def run_concurrent_passes(self):
        passes = [self.draw_pass() for _ in range(3)]
        with ThreadPoolExecutor(len(passes)) as pool:
            list(pool.map(torch.Tensor.backward, [one.loss(self.r, self.models) for one in passes]))
        for one in passes:
            one.loss(self.r, self.twins).backward()

    def accumulate(self):
        with contextlib.ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model.no_sync())
            if ranks.DEVICE == "cpu" and self.draws(self.own, 0.15, "concurrent"):
                self.run_concurrent_passes()
            else:
                self.run_pass(self.draw_pass())

    def look_without_training(self):
        model, x = self.own.choice(self.models), self.r.batch(0)
        with torch.no_grad():
            model(x, [(0, "plain")])
        torch.autograd.grad(loss(model.module(x, [(-1, "plain")])), model.module.stem.weight)

    def clear(self):
        to_none = self.main_grad or self.shared.random() < 0.8
        if to_none and not self.main_grad:
            self.hold_gradients()
        for model in self.models + self.twins:
            model.zero_grad(set_to_none=to_none)
        if to_none and self.draws(self.own, 0.1, "saliency"):
            module = self.own.choice(self.models).module
            loss(module.eval()(self.r.batch(0), [(-1, "plain")])).backward()
            for model in self.models:
                model.train().zero_grad()

    def hold_gradients(self):
        for holder, values in self.held:
            assert torch.equal(holder.cpu(), values)
        self.held = [pair for pair in self.held if self.own.random() < 0.5]
        for p in (p for model in self.models for p in model.parameters()):
            if p.grad is not None and not p.grad.is_sparse and self.draws(self.own, 0.1, "held"):
                holder = self.own.choice(HOLDERS)(p.grad)
                self.held.append((holder, holder.cpu().clone()))

    def edit_buffers(self):
        """They count as rank 0's from the next forward through the wrapper."""
        self.may_bypass = False
        for model, twin in zip(self.models, self.twins, strict=True):
            if twin.gain is not None:
                if self.own.random() < 0.7:
                    model.module.gain.copy_(1 + 0.1 * self.r.batch(self.own.randrange(99), D))
                twin.gain.copy_(self.r.gather(model.module.gain)[0])

    @contextlib.contextmanager
    def edited_for_a_while(self):
        weights = [self.models[0].module.stem.weight.data, self.twins[0].stem.weight.data]
        before = weights[0].clone()
        for weight in weights:
            weight += 0.1 * self.r.batch(1, D, D)
        yield
        for weight in weights:
            weight.copy_(before)

    def change_wrappers(self):
        which, how = self.shared.randrange(len(self.models)), self.shared.randrange(4)
        module = self.models[which].module
        if how == 0 and not self.main_grad:  # a temporary one
            self.r.wrap(module, **self.options)
        elif how == 1 and self.own.random() < 0.5:
            copy.deepcopy(self.models[which]).eval()(self.r.batch(0), [(0, "plain")])
        elif how > 1:
            for i, model in enumerate(self.models):  # all, since they take part by age
                if how == 2:
                    model.close()
                self.models[i] = self.r.wrap(model.module, **self.options)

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
        self.may_bypass, get = True, self.gradient
        for model, twin in zip(self.models, self.twins, strict=True):
            if thrower is not None:
                twin.zero_grad()
                assert all(get(p) is None for p in model.parameters())
                assert model.report().abandoned_by == [thrower]
            self.judge(model, twin, weight)
        return [model.report() for model in self.models]

    def judge(self, model, twin, weight):
        self.r.assert_reduced(model, twin, tol=2e-4, get=self.gradient, weight=weight)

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

    def run_uneven_epoch(self):
        """Ranks that have joined cannot be asked, so the steps are judged afterwards."""
        (model,), (twin,) = self.models, self.twins
        lengths = [self.shared.randrange(4) for _ in range(self.r.world)]
        steps = []
        with model.join():
            for _ in range(lengths[self.r.rank]):
                for one in (model, twin):
                    one.zero_grad()
                self.run_pass(self.draw_pass())
                results = [self.gradient(p) for p in model.parameters()]
                steps.append((copies(results), copies(q.grad for q in twin.parameters())))
                self.update()
        for step in range(max(lengths)):
            results, own = (
                steps[step] if step < len(steps) else ([], [None] * len(list(twin.parameters())))
            )
            for got, want in zip(results, self.r.means(own), strict=False):
                assert_close(got, want, 2e-4)
        twin.load_state_dict(model.module.state_dict())

    def run_step(self):
        self.clear()
        shared = self.shared
        if self.draws(shared, 0.1, "wrapper"):
            self.change_wrappers()
        if shared.random() < 0.2:
            self.toggle_freezing()
        if len(self.models) == 1 and self.draws(shared, 0.1, "uneven"):
            self.run_uneven_epoch()
            return []
        # On a GPU, wrappers that ranks reach in different orders leave that broadcast out.
        one_order = len(self.models) == 1 or ranks.DEVICE == "cpu"
        if self.has_buffers() and one_order and self.draws(shared, 0.3, "buffer edit"):
            self.edit_buffers()
        # With no optimizer to mark the update, edits in two steps in a row would count as drift.
        edits = not self.main_grad and self.draws(self.own, 0.15, "undone edit")
        with self.edited_for_a_while() if edits else contextlib.nullcontext():
            reports = [r for _ in range(shared.choice([1, 1, 1, 2])) for r in self.reduce_once()]
        self.update()
        return reports

    def drift(self):
        """An edit that stays must be refused by name."""
        model, culprit = self.models[0], self.shared.randrange(self.r.world)
        model.module.stem.bias.data[0] += 0.01 * (self.r.rank == culprit)
        with pytest.raises(gradsync.DriftError) as caught:
            for _ in range(30):
                for one in self.models:
                    one.zero_grad()
                loss(model(self.r.batch(0), [(-1, "plain")])).backward()
                self.update()
        assert caught.value.parameters == ["stem.bias"]
        assert self.r.world == 2 or caught.value.ranks == [culprit]

    def run(self):
        reports = [report for _ in range(STEPS) for report in self.run_step()]
        for model in self.models:
            self.r.assert_same_bits(list(model.parameters()))
        if self.r.world > 1 and self.draws(self.shared, 0.5, "drift"):
            self.drift()
        return reports


def copies(tensors):
    return [None if tensor is None else tensor.clone() for tensor in tensors]


@pytest.mark.any_device
@pytest.mark.parametrize("world", [1, 2, 3])
def test_any_program_gives_the_mean_of_the_twins(world):
    if ranks.DEVICE == "sim" and world != 2 and "GRADSYNC_TEST_SEEDS" not in os.environ:
        pytest.skip("to save time, unless GRADSYNC_TEST_SEEDS is set")

    def test(r):
        reports, kinds = [], set()
        seeds = SIMULATED_SEEDS if ranks.DEVICE == "sim" else SEEDS
        for seed in range(1000 * world, 1000 * world + seeds):
            try:
                reports += Program(r, seed, kinds).run()
            except BaseException as error:
                raise AssertionError(f"seed {seed}") from error
        # The programs must have reached the paths that they are for.
        assert ranks.DEVICE != "cpu" or kinds | {"drift"} == KINDS
        assert any(report.late for report in reports)
        assert any(report.unused for report in reports)
        assert any(report.abandoned_by for report in reports)
        assert any(bucket.overlapped for report in reports for bucket in report.buckets)

    run_on_ranks(test, world)
