"""With `min_ranks`, a process joins a running job and gets its state, or is refused by name."""

import collections
import gc
import os
import time

import numpy as np
import pytest
import ranks
import torch
import torch.distributed as dist
from elastic_job import FORK, Job, batch, bits, checked_step, die, twin_of, wrap
from gradsync import DriftError, MembershipError, MismatchError, UsageError
from gradsync.torch import MasterWeights
from ranks import D, linear, loss, mlp
from torch import nn
from torch.optim import lr_scheduler


class Ending:
    """Ends all members' loops at one step: a few after `awaited` has become true on any."""

    def __init__(self, model, awaited):
        self._model, self._awaited = model, awaited
        self.state = {"left": 3}
        model.membership.register(ending=self.state)

    def is_due(self):
        flag = torch.tensor(bool(self._awaited()), device="cpu")
        dist.all_reduce(flag, dist.ReduceOp.MAX, group=self._model.process_group)
        self.state["left"] -= int(flag)
        time.sleep(0.01)
        return self.state["left"] == 0


class WideMomentum(torch.optim.Optimizer):
    """Its state is wider than its parameters, which `load_state_dict` does not expect."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                state = self.state[p]
                state["sum"] = state.get("sum", 0) * 0.9 + p.grad.double()
                p -= self.param_groups[0]["lr"] * state["sum"].float()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("history", torch.zeros(0), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.history = torch.arange(self.calls % 5 + 1.0)
        return x

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_restarted_rank_gets_all_state_and_costs_no_step(shared_memory):
    def main(rank):
        module = nn.Sequential(linear(), nn.BatchNorm1d(D), Counter(), linear(), linear())
        module[4].requires_grad_(False)
        optimizers = [
            torch.optim.AdamW(module[:2].parameters()),
            WideMomentum(module[2:].parameters()),
        ]
        model = wrap(module, shared_memory=shared_memory)
        parts = [lr_scheduler.LinearLR(optimizers[0]), lr_scheduler.MultiStepLR(optimizers[0], [4])]
        schedulers = [
            lr_scheduler.SequentialLR(optimizers[0], parts, [2]),
            lr_scheduler.LambdaLR(optimizers[1], lambda step: np.cos(step / 1000)),
        ]
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=3, growth_factor=1.01)
        average, log, changes = torch.zeros(D), [], []
        counts = collections.OrderedDict(steps=0, nested=[average])
        gc.freeze()
        membership = model.membership
        membership.register(log=log, counts=counts)
        membership.on_change(changes.append)
        ending = Ending(model, lambda: membership.is_newcomer)
        for step in membership.range(10**6):
            if (rank, step) == (0, 4) and not membership.is_newcomer:
                die()
            if step == 2:
                module[4].requires_grad_(True)
            model.zero_grad()
            scaler.scale(loss(model(batch(rank, step)))).backward()
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                scaler.step(optimizer)
                scheduler.step()
            scaler.update()
            counts[next(iter(counts))] += 1
            average.lerp_(module[4].bias.detach(), 0.1)
            log.append((step, model.report().step, model.report().outcome, model.report().ranks))
            if ending.is_due():
                break
        states = [one.state_dict() for one in (module, *optimizers, *schedulers, scaler)]
        return log, changes[-1], bits(states, counts, average, module[2].history)

    with Job(3) as job:
        processes = job.start_all(main)
        job.await_death(processes[0])
        log, change, _ = job.common_result([job.start(main, 0), *processes[1:]])
    assert (change.ranks, change.lost, change.joined) == ([0, 1, 2], [], [0])
    assert [entry[:2] for entry in log] == [(step, step) for step in range(change.step + 3)]
    assert [step for step, _, outcome, _ in log if outcome != "reduced"] == [4]
    assert [step for step, *_, members in log if members == [1, 2]] == [*range(5, change.step)]


def plain_main(awaited, started=None, build=mlp, prepare=lambda _model: None, **options):
    """A loop that knows nothing of newcomers, but for reading the step."""

    def main(_rank):
        module = build()
        twin, model = twin_of(module), wrap(module, **options)
        optimizer = torch.optim.Adam(model.parameters())
        prepare(model)
        ending, log = Ending(model, lambda: awaited(model)), []
        while not log or not ending.is_due():
            log.append(checked_step(model, model.membership.step, twin))
            optimizer.step()
            if started is not None and len(log) == 3:
                started.set()
        assert {outcome for _, outcome, _ in log} == {"reduced"}
        return log[-1], bits(module.state_dict(), optimizer.state_dict())

    return main


@pytest.mark.any_device
def test_a_new_rank_joins_a_plain_loop():
    started = FORK.Event()
    main = plain_main(lambda model: model.membership.is_newcomer, started)
    with Job(2) as job:
        processes = job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        (_, _, members), _ = job.common_result([*processes, job.start(main, 7)])
    assert members == [0, 1, 7]


@pytest.mark.parametrize("finishes", [True, False])
def test_a_newcomer_that_never_asked_for_the_step_outlives_a_death_but_not_the_end(finishes):
    started = FORK.Event()

    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module, min_ranks=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        members, outcomes = [], []
        while members != ([0, 1] if rank == 0 else [1]):
            try:
                _, outcome, members = checked_step(model, 0, twin)
            except MembershipError as error:
                assert "rank 0 has finished" in str(error)
                return bits(module.state_dict())
            outcomes.append(outcome)
            optimizer.step()
            started.set()
        if rank == 1:
            return outcomes
        model.close() if finishes else die()
        return bits(module.state_dict())

    with Job(1) as job:
        [founder] = job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        result = job.result(job.start(main, 1))
        assert result == (job.result(founder) if finishes else ["reduced", "dropped", "reduced"])


@pytest.mark.parametrize(
    "loop", ["accumulating", "by hand", "closure", "two optimizers", "masters"]
)
def test_a_newcomer_falls_in_at_the_top_of_an_iteration(loop):
    started = FORK.Event()

    def main(rank):
        module = mlp().to(torch.bfloat16 if loop == "masters" else torch.float32)
        model = wrap(module, weighted=True, main_grad=loop == "masters")
        masters = MasterWeights(model) if loop == "masters" else None
        parts = [module[:2], module[2:]] if loop == "two optimizers" else [masters or module]
        optimizers = [torch.optim.Adam(part.parameters()) for part in parts if loop != "by hand"]
        ending, count = Ending(model, lambda: model.membership.is_newcomer), 0

        def backward():
            model.set_weight(rank + 1)
            loss(model(batch(rank, 0).to(module[0].weight.dtype))).backward()
            assert model.report().total_weight == sum(r + 1 for r in model.report().ranks)

        while count == 0 or not ending.is_due():
            if loop != "by hand":  # which so adds each step's gradient to all the earlier ones
                model.zero_grad()
            if loop == "closure":
                optimizers[0].step(backward)
            elif loop == "by hand":
                backward()
                with torch.no_grad():
                    for p in module.parameters():
                        p -= 1e-4 * p.grad
            else:
                for optimizer in optimizers:
                    for _ in range(3):
                        backward()
                    masters.step(optimizer) if masters else optimizer.step()
            if (count := count + 1) == 3:
                started.set()
        gradients = [p.grad for p in module.parameters()]
        wide = [*masters.parameters()] if masters else []
        return bits(module.state_dict(), [one.state_dict() for one in optimizers], gradients, wide)

    with Job(2) as job:
        processes = job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        job.common_result([*processes, job.start(main, 2)])


@pytest.mark.any_device
def test_main_grads_that_are_not_cleared_outlast_a_join():
    """The bias is never cleared, and the weight only after the forward at which ranks join."""
    started = FORK.Event()

    def main(_rank):
        module = linear().bfloat16()
        model = wrap(module, main_grad=True)
        ending = Ending(model, lambda: model.membership.is_newcomer)
        for step in model.membership.range(10**6):
            output = model(torch.ones(1, D, dtype=torch.bfloat16))
            module.weight.main_grad = None
            (output.sum() * (1 + 2**-7)).backward()
            ranks.assert_close(module.weight.main_grad, torch.full((D, D), 1 + 2**-7), 1e-6)
            total = torch.full((D,), (step + 1) * (1 + 2**-7))
            ranks.assert_close(module.bias.main_grad, total, 1e-5, f"step {step}")
            with torch.no_grad():
                module.weight.mul_(0.5)
            if step == 2:
                started.set()
            if ending.is_due():
                break
        return bits(module.bias.main_grad), model.report().ranks

    with Job(2) as job:
        processes = job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        assert job.common_result([*processes, job.start(main, 2)])[1] == [0, 1, 2]


def test_a_newcomer_begins_in_the_jobs_epoch_or_is_refused():
    started, length, epochs = FORK.Event(), 3, 10**6

    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.99)
        membership = model.membership
        ending = Ending(model, lambda: 3 in membership.ranks)
        if rank == 2:
            with pytest.raises(UsageError, match="would skip a range that ends at 3"):
                next(membership.range(length))
            return None
        if rank == 4:
            with pytest.raises(MismatchError, match="range ends at 1000000, and the job's at"):
                next(membership.range(epochs))
            return None
        for epoch in range(membership.iteration // length, epochs):
            for iteration in membership.range(epoch * length, (epoch + 1) * length):
                assert checked_step(model, iteration, twin)[:2] == (iteration, "reduced")
                optimizer.step()
            scheduler.step()
            started.set()
            if ending.is_due():
                break
        return epoch, bits(module.state_dict(), scheduler.state_dict())

    with Job(2) as job:
        processes = job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        for rank in (2, 4):
            job.result(job.start(main, rank))
        job.common_result([*processes, job.start(main, 3)])


@pytest.mark.parametrize(("size", "kind"), [(1, DriftError), (2, DriftError), (2, MismatchError)])
def test_a_newcomer_with_another_loop_leaves_alone(size, kind):
    started = FORK.Event()

    def main(rank):
        module = mlp()
        twin, model = twin_of(module), wrap(module, min_ranks=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in model.membership.range(10**6):
            try:
                _, outcome, _ = checked_step(model, step, twin, tol=1)
                if rank == 5 and kind is MismatchError:
                    loss(model(batch(rank, step))).backward()
            except MismatchError as error:
                return type(error)
            if outcome == "dropped":
                return checked_step(model, step, twin)[1:]
            if rank == 5:
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()
            started.set()
        return None

    with Job(size) as job:
        processes = job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        assert job.result(job.start(main, 5)) is kind
        assert job.common_result(processes) == ("reduced", list(range(size)))


def test_no_rank_is_admitted_where_only_some_run_their_optimizer():
    started = FORK.Event()

    def main(rank):
        module = mlp()
        model = wrap(module)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ending = Ending(model, lambda: model.membership.is_newcomer)
        for step in model.membership.range(10**6):
            optimizer.zero_grad()
            if rank == 0 and step % 10 > 0:
                model.abandon()
            else:
                loss(model(batch(rank, step))).backward()
                optimizer.step()
            assert model.report().outcome != "dropped"
            started.set()
            if ending.is_due():
                break
        return model.membership.ranks, bits(module.state_dict())

    with Job(2) as job:
        processes = job.start_all(main)
        assert started.wait(ranks.PATIENCE)
        assert job.common_result([*processes, job.start(main, 2)])[0] == [0, 1, 2]


class Trap:
    """Unpickling it would make a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_newcomers_that_are_refused_or_die_cost_the_job_no_step(tmp_path, monkeypatch):
    started, done, armed = FORK.Event(), FORK.Event(), FORK.Event()
    trap = tmp_path / "trap"

    class Notes:
        def state_dict(self):
            return {"note": Trap(str(trap)) if armed.is_set() else 1}

        def load_state_dict(self, _state):
            die()

    def notes(model):
        model.membership.register(notes=Notes())

    def trusting(model):  # a sender that does not check what it sends
        from gradsync.torch._elastic import transfer

        load = transfer._load
        monkeypatch.setattr(
            transfer,
            "_load",
            lambda data: None if b"mkdir" in data and b"the module" not in data else load(data),
        )
        notes(model)

    def refused(kind, **how):
        def main(rank):
            with pytest.raises(kind) as caught:
                plain_main(lambda _: False, **how)(rank)
            return str(caught.value), caught.value.parameters

        return job.result(job.start(main, 2))

    def barrier(model):
        dist.barrier(model.process_group)

    with Job(2) as job:
        processes = job.start_all(plain_main(lambda _: done.is_set(), started, prepare=trusting))
        assert started.wait(ranks.PATIENCE)
        text, names = refused(
            MismatchError, build=lambda: nn.Sequential(linear(), nn.Tanh(), nn.Linear(D, 3))
        )
        assert names == ["2.weight"]
        assert "[3, 8]" in text
        assert "where the running job has parameter '2.weight' [8, 8]" in text
        assert "min_ranks 1 where" in refused(MismatchError, min_ranks=1)[0]
        assert "broadcasts_buffers=False" in refused(MismatchError, broadcast_buffers=False)[0]
        assert "the running job has the registered 'notes'" in refused(MismatchError)[0]
        assert "is_newcomer" in refused(UsageError, prepare=barrier)[0]
        job.await_death(job.start(plain_main(lambda _: False, prepare=notes), 2))

        def arm(model):
            notes(model)
            armed.set()

        assert "not plain data" in refused(UsageError, prepare=arm)[0]
        done.set()
        (_, _, members), _ = job.common_result(processes)
    assert members == [0, 1]
    assert not trap.exists()
