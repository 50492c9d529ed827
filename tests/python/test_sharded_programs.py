"""The random training loops with a sharded optimizer, against a twin with the stock one.

Each program starts on 1 to 4 ranks, saves at a random step, and goes on with another number.
GRADSYNC_TEST_SEEDS raises the number of programs. A failure names its seed.
"""

import os
import random
from dataclasses import dataclass

import pytest
import ranks
import torch
import torch.distributed as dist
from gradsync.torch import ShardedOptimizer
from ranks import assert_close, run_on_ranks
from sharding import (
    Lamb,
    assert_same_parameters,
    assert_same_state,
    average,
    consolidated,
    load_shards,
    save_shards,
    small_shards,  # noqa: F401
)
from test_random_programs import Program
from torch import nn

STEPS = 8
OPTIMIZERS = [
    (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.1}),
    # With a tiny eps, Adam makes a whole step of the rounding error in a gradient of zero.
    (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}),
    (Lamb, {}),
]


@dataclass
class RankOfSome(ranks.Rank):
    group: object = None
    keeps_sparse: bool = True

    def wrap(self, module, **options):
        for layer in module.modules():
            if isinstance(layer, nn.Embedding):
                layer.sparse = self.keeps_sparse
        return super().wrap(module, process_group=self.group, **options)


class ShardedProgram(Program):
    def __init__(self, r, seed, kinds):
        kind, settings = OPTIMIZERS[seed % 3]
        r.keeps_sparse = kind is not torch.optim.AdamW and ranks.DEVICE != "sim"
        super().__init__(r, seed, kinds)
        self.sharded = (seed + seed // 12) % 2 == 0  # 24 seeds have each start with each kind
        self.optimizer = ShardedOptimizer(
            parameters_of(self.models),
            kind,
            self.sharded,
            sharding="per_tensor" if kind is Lamb else None,
            **settings,
        )
        self.stock = kind(parameters_of(self.twins), **settings)
        self.optimizer.step()  # Until it has seen one, the replica check takes an edit for drift.

    def judge(self, model, twin, weight):
        average(self.r, twin, weight)

    def hold_gradients(self):
        if not self.sharded:
            super().hold_gradients()

    def change_wrappers(self):
        if not self.sharded:
            super().change_wrappers()

    def update(self):
        if self.draws(self.shared, 0.4, "clipped"):
            wanted = nn.utils.clip_grad_norm_(parameters_of(self.twins), 0.05)
            assert_close(self.optimizer.clip_grad_norm_(0.05), wanted, 2e-4)
        self.optimizer.step()
        self.stock.step()
        self.compare()

    def compare(self):
        for model, twin in zip(self.models, self.twins, strict=True):
            assert_same_parameters(self.r, model, twin, 2e-5)
            twin.load_state_dict(model.module.state_dict())

    def run_uneven_epoch(self):
        """Ranks that have joined cannot be asked, so the twin makes its steps afterwards."""
        lengths = [self.shared.randrange(4) for _ in range(self.r.world)]
        passes = [self.draw_pass() for _ in range(lengths[self.r.rank])]
        with self.models[0].join():
            for drawn in passes:
                self.optimizer.zero_grad()
                drawn.loss(self.r, self.models).backward()
                self.optimizer.clip_grad_norm_(0.05)
                self.optimizer.step()
        for step in range(max(lengths)):
            self.stock.zero_grad()
            if step < len(passes):
                passes[step].loss(self.r, self.twins).backward()
            average(self.r, self.twins[0])
            nn.utils.clip_grad_norm_(parameters_of(self.twins), 0.05)
            self.stock.step()
        self.stock.zero_grad()
        self.compare()

    def shards(self):
        """A distributed checkpoint has only the parameters that are being trained."""
        for one in self.models + self.twins:
            one.requires_grad_(True)
        return {"optimizer": self.optimizer.state_dict()}

    def save(self, folder, whole):
        saved = {"twins": [t.state_dict() for t in self.twins], "stock": self.stock.state_dict()}
        if whole:
            saved["optimizer"] = consolidated(self.optimizer)
        else:
            save_shards(self.shards(), folder / "shards", self.r.oracle)
        if self.r.rank == 0:
            folder.mkdir(exist_ok=True)
            torch.save(
                torch.utils._pytree.tree_map_only(torch.Tensor, on_cpu, saved), folder / "all"
            )

    def load(self, folder, whole):
        saved = torch.load(folder / "all")
        if not whole:
            saved |= load_shards(self.shards(), folder / "shards", self.r.oracle)
        self.optimizer.load_state_dict(saved["optimizer"])
        self.stock.load_state_dict(saved["stock"])
        for model, twin, state in zip(self.models, self.twins, saved["twins"], strict=True):
            model.module.load_state_dict(state)
            twin.load_state_dict(state)


def on_cpu(tensor):
    return tensor.cpu()


def parameters_of(models):
    return [p for model in models for p in model.parameters()]


@pytest.mark.any_device
def test_any_program_trains_as_the_unsharded_twin_through_a_resharded_load(tmp_path):
    most = 2 if ranks.DEVICE == "sim" else 4
    seeds = int(os.environ.get("GRADSYNC_TEST_SEEDS", 2 if ranks.DEVICE == "sim" else 6))

    def run(r, groups, seed, kinds):
        rng, reports = random.Random(seed), []
        first = most - seed % most
        worlds = first, rng.choice([world for world in groups if world != first])
        save_at, folder = rng.randrange(STEPS), tmp_path / str(seed)
        whole = seed.bit_count() % 2 == 0  # so that few seeds have both formats
        for phase, (world, steps) in enumerate(
            zip(worlds, [save_at, STEPS - save_at], strict=True)
        ):
            if r.rank < world:
                program = ShardedProgram(RankOfSome(r.rank, world, *groups[world]), seed, kinds)
                if phase == 1:
                    program.load(folder, whole)
                    program.shared.seed(-seed - 1)
                reports += [report for _ in range(steps) for report in program.run_step()]
                assert_same_state(consolidated(program.optimizer), program.stock.state_dict(), 5e-4)
                if phase == 0:
                    program.save(folder, whole)
            r.barrier()
        return reports

    def test(r):
        members = {world: list(range(world)) for world in range(1, most + 1)}
        groups = {
            w: (dist.new_group(m, backend="gloo"), dist.new_group(m)) for w, m in members.items()
        }
        reports, kinds = [], set()
        for seed in range(seeds):
            try:
                reports += run(r, groups, seed, kinds)
            except BaseException as error:
                raise AssertionError(f"seed {seed}") from error
        if r.rank == 0:  # The programs must have reached the paths that they are for.
            assert any(report.late for report in reports)
            assert any(report.unused for report in reports)
            assert ranks.DEVICE == "sim" or {"clipped", "uneven"} <= kinds

    run_on_ranks(test, most)
