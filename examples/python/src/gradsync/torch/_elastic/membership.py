"""What a training loop sees of its job's membership."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradsync.errors import MismatchError, UsageError
from gradsync.torch._elastic.change import MembershipChange
from gradsync.torch._elastic.member import Member
from gradsync.torch._elastic.state import require_jobs_range


class Membership:
    """The `membership` of a wrapper with `min_ranks`. docs/losing-ranks.md has the rules."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._last_stop: int | None = None

    @property
    def rank(self) -> int:
        """This rank's original number."""
        return self._member.rank

    @property
    def ranks(self) -> list[int]:
        """The members, as of the last change or collective. A newcomer counts itself in."""
        return self._member.group.ranks()

    @property
    def is_newcomer(self) -> bool:
        """Whether this process has come to a job that was running."""
        return self._member.is_newcomer

    @property
    def generation(self) -> int:
        return self._member.membership.generation()

    @property
    def step(self) -> int:
        """The next step's number. A newcomer joins to learn it."""
        self._learn_progress()
        return self._member.membership.steps()

    @property
    def iteration(self) -> int:
        """What `range` has reached. A newcomer joins to learn it."""
        self._learn_progress()
        return self._member.state.loop["iteration"]

    def on_change(self, callback: Callable[[MembershipChange], object]) -> None:
        """Members call it at the same point of their loops, and a newcomer when it has joined."""
        if not callable(callback):
            raise UsageError(f"on_change needs a function, and {callback!r} is none.")
        self._member.callbacks.append(callback)

    def register(self, **state: Any) -> None:
        """Adds to what a newcomer gets. Its own object of each name is changed in place.

        Each is a tensor, a dict, a list, or has `state_dict` and `load_state_dict`.
        """
        for name, holder in state.items():
            self._member.state.register(name, holder)

    def range(self, start: int, stop: int | None = None, /) -> Iterator[int]:
        """Counts the job's iterations, so a newcomer begins where the others are.

        Ranks join at the top of an iteration. A later range must go on from an earlier one.
        """
        start, stop = (0, start) if stop is None else (start, stop)
        if self._last_stop is not None and start < self._last_stop:
            raise UsageError(
                f"the job's iterations have reached {self._last_stop}, so a range cannot start at "
                f"{start}. Number them through all epochs."
            )
        return self._count(start, stop)

    def _learn_progress(self) -> None:
        if not self._member.has_joined:
            self._member.join()
        self._member.knows_progress = True

    def _require_same_range(self, start: int, stop: int) -> None:
        """The ranks that start a job may have read different checkpoints."""
        ranges = self._member.group.gather_rows(torch.tensor([start, stop], device="cpu"), "range")
        for rank, theirs in zip(self.ranks, ranges.tolist(), strict=True):
            if theirs != [start, stop]:
                raise MismatchError(
                    f"rank {self.rank} has range({start}, {stop}), but rank {rank} has "
                    f"range{tuple(theirs)}. Load a checkpoint after wrapping, when all have come.",
                    ranks=[rank],
                )

    def _count(self, start: int, stop: int) -> Iterator[int]:
        member, loop = self._member, self._member.state.loop
        member.join(stop)
        member.knows_progress = True
        if member.is_newcomer and self._last_stop is None:
            require_jobs_range(stop, loop)
        if self._last_stop is None and member.membership.steps() == 0:
            self._require_same_range(start, stop)
        loop["iteration"] = max(loop["iteration"], start)
        loop["stop"], self._last_stop = stop, start
        member.marks_iterations = True
        try:
            while loop["iteration"] < stop:
                member.before_training(is_marked=True)
                self._last_stop = loop["iteration"] + 1
                try:
                    yield loop["iteration"]
                finally:
                    loop["iteration"] = self._last_stop
        finally:
            member.marks_iterations = False
            loop["stop"] = 0
