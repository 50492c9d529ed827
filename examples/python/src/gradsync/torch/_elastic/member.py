"""Keeps a wrapper's reducer in step with its job's membership."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from gradsync import _C
from gradsync.errors import UsageError
from gradsync.torch._elastic.change import MembershipChange
from gradsync.torch._elastic.group import MembersGroup
from gradsync.torch._elastic.iterations import Iterations
from gradsync.torch._elastic.place import Place
from gradsync.torch._elastic.scaler import allow_dropped_steps
from gradsync.torch._elastic.state import JobState
from gradsync.torch._elastic.transfer import Parcel, Setup
from gradsync.torch._report import StepReport, dropped_report
from gradsync.torch._setup import Options
from gradsync.torch._structure import sparse_tables

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_SHARED_OPTIONS = (
    *("caps", "main_grad", "wire_dtype", "weighted", "shared_memory"),
    *("broadcasts_buffers", "buffer_rules", "check_replicas", "init_sync"),
)


class Member:
    """Until it has joined, and after it has stopped, its engine's reducer has no peers."""

    def __init__(self, options: Options) -> None:
        """It takes the place of the options' process group."""
        options.deadline = options.seconds
        self.origin = options.process_group
        self._place = Place.find(self.origin, options.deadline, options.shared_memory)
        self.rank = self._place.rank
        self.group = options.process_group = MembersGroup(self, self.rank, self._place.size)
        self.state = JobState()
        self.callbacks: list[Callable[[MembershipChange], object]] = []
        self.ranks: list[int] = []
        self.has_joined = False
        self.has_dropped_step = False
        self.marks_iterations = False
        # False on a newcomer that has not read the step, whose loop may run past the job's end.
        self.knows_progress = True
        self._iterations = Iterations()
        self._saved = b""  # the last complete reducer's state
        self._is_complete = False
        self._report: StepReport | None = None  # of a step whose reducer has been replaced
        allow_dropped_steps()

    def start(self, engine: "Engine", buffers_at_start: bool) -> None:
        """Collective if the job is new. A running one is joined when the loop begins."""
        self._engine: Engine = weakref.proxy(engine)
        self._buffers_at_start = buffers_at_start
        options = engine.options
        try:
            self.membership = _C.Membership(
                self._place, options.min_ranks or 0, options.seconds, _facts(engine)
            )
            self.membership.enter(True)
            self.is_newcomer = self.membership.is_newcomer()
            self._set_ranks(sorted({*self.membership.ranks(), self.rank}))
            if not self.is_newcomer:
                self._set_up()
        except BaseException:
            engine.close("its wrapper could not be built", has_finished=False)
            raise

    def close(self, has_finished: bool) -> None:
        if hasattr(self, "membership"):
            self.membership.close(has_finished)

    def join(self, stop: int | None = None) -> None:
        self.membership.throw_if_ended()
        if not self.has_joined:
            self.state.prepare(self._engine, stop)
            self.membership.enter(False)
            self._set_up()

    def require_joined(self, what: str) -> None:
        self.membership.throw_if_ended()
        if not self.has_joined:
            raise UsageError(
                f"this rank has come to a running job, and cannot take part in {what} before it "
                "has joined, which it does in membership.range or at its first forward. Leave out "
                "what the others did at their start: see membership.is_newcomer."
            )

    def before_training(self, is_marked: bool = False) -> None:
        """Joins, or at the top of an iteration admits those who wait. The loop may mark that."""
        if not self.has_joined:
            self.knows_progress = False
        if not (self.has_joined or self.state.has_registered()):
            warnings.warn(
                "this rank joins a running job, but its loop has not asked how far that has come. "
                "Count with membership.range or membership.step, or it gets a MembershipError when "
                "the others finish.",
                stacklevel=2,
            )
        self.join()
        if self.marks_iterations and not is_marked:
            return
        is_top = self._iterations.take_top(self._engine.parameters, is_marked)
        if is_top and self.membership.has_applicant():
            self._report = self._engine.report()
            self.state.main_grads.take(self._engine)
            self.membership.admit()
            self._set_up()

    def after_step(self, was_reduced: bool) -> None:
        self._report, self.has_dropped_step = None, False
        self._iterations.note_step(self._engine.parameters, was_reduced)
        if self.membership.owes_set_up():
            self.has_dropped_step = True
            self._report = dropped_report(self.membership.steps() - 1)
            self.state.incomplete.note_drop(self._engine, self._report.step)
            self._set_up()
        elif was_reduced:
            self.state.incomplete.note_reduced_step(self._engine, self.group)
        else:
            self.state.incomplete.note_step_without_gradients()

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._iterations.note_update(optimizer)

    def report(self, own: Callable[[], StepReport | None]) -> StepReport | None:
        """`own` gives the reducer's, which numbers the ranks by their positions."""
        if self._report is not None or (report := own()) is None:
            return self._report
        abandoned_by = [self.ranks[index] for index in report.abandoned_by]
        text = _C.renumber(report.text, self.ranks)
        return dataclasses.replace(
            report, ranks=list(self.ranks), abandoned_by=abandoned_by, text=text
        )

    def _set_ranks(self, ranks: list[int]) -> None:
        self.ranks = ranks
        self.group.set_ranks(list(ranks))

    def _set_up(self) -> None:
        try:
            fields = self.membership.set_up(lambda *setup: self._build(Setup(*setup)))
            if not self.knows_progress:
                self.membership.stop_if_a_lost_rank_finished()
        except BaseException:
            self._is_complete = False
            self._engine.replace_reducer(None)
            raise
        if fields is not None:
            change = MembershipChange(*fields)
            self.state.main_grads.hand_over(self._engine)
            self.has_joined = True
            self._set_ranks(list(change.ranks))
            for callback in self.callbacks:
                callback(change)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _build(self, setup: Setup) -> None:
        """Collective. It may be cut short, and is then run again for other members."""
        engine, membership = self._engine, self.membership
        if self._is_complete:
            self._saved = engine.handle.save_replicated(membership.steps())
        self._is_complete = False
        if setup.has_newcomers:
            parcel = self.state.pack(engine) if setup.is_source else Parcel()
            states = parcel.exchange(membership, setup)
            if setup.is_newcomer:
                self.state.load(states)

        # Ranks may freeze a parameter at different times, but must describe it alike.
        own = bytes(p.requires_grad for p in engine.parameters)
        _set_trained(engine, membership.share(own))
        try:
            engine.replace_reducer(membership)
        finally:
            if not setup.is_newcomer:
                _set_trained(engine, own)
        if not setup.has_founders:
            engine.broadcast_buffers(setup.source)  # a broadcast that failed may have torn them
        elif engine.options.init_sync:
            engine.broadcast_state(setup.source, self._buffers_at_start)
        engine.take_over(membership.share(self._saved))
        self._is_complete = True


def _set_trained(engine: "Engine", flags: bytes) -> None:
    for parameter, flag in zip(engine.parameters, flags, strict=False):
        if parameter.requires_grad != bool(flag):
            parameter.requires_grad_(bool(flag))


def _facts(engine: "Engine") -> list[tuple[str, str]]:
    """What a newcomer must have in common with the job, each with its parameter, if any."""
    tables = sparse_tables(engine.module)
    facts = [(f"{name}={getattr(engine.options, name)!r}", "") for name in _SHARED_OPTIONS]
    for name, p in zip(engine.names, engine.parameters, strict=True):
        text = f"parameter {name!r} {list(p.shape)} {p.dtype} on {p.device.type}"
        if p.layout == torch.strided and not p.is_contiguous():
            text += f" with the strides {list(p.stride())}"
        facts.append((text + (" with sparse gradients" if id(p) in tables else ""), name))
    return facts
