"""Keeps an optimizer from stepping on an accumulation whose first passes went with a dropped step.

Without `no_sync` each pass is a step of its own, so a drop may fall in the middle of one. The sign
of that is a loop that has called neither its optimizer nor `zero_grad` since the drop.
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from gradsync.torch import _process
from gradsync.torch._optimizers import parameter_ids, parameters_in

if TYPE_CHECKING:
    from gradsync.torch._elastic.group import MembersGroup
    from gradsync.torch._engine import Engine


class IncompleteGradients:
    """The parameters that have been neither updated nor cleared since a step was dropped."""

    def __init__(self) -> None:
        self._indices: set[int] = set()
        # Every rank has the same values in these, so they can decide on a collective.
        self._any_rank_has_some = False
        self._ranks_may_differ = False
        self._dropped_step = 0  # in the warnings, of which Python would hide a repeated text
        self._is_new_drop = False

    def state_dict(self) -> dict[str, Any]:
        shared = self._any_rank_has_some, self._ranks_may_differ, self._dropped_step
        return {"indices": sorted(self._indices), "shared": shared}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._mark(state["indices"])
        self._any_rank_has_some, self._ranks_may_differ, self._dropped_step = state["shared"]

    def note_drop(self, engine: "Engine", step: int) -> None:
        """Frozen parameters count too, since they may have had gradients from earlier passes."""
        self._mark(range(len(engine.parameters)))
        self._any_rank_has_some = self._ranks_may_differ = self._is_new_drop = True
        self._dropped_step = step

    def note_step_without_gradients(self) -> None:
        """After such a step, some ranks may run their optimizer or `zero_grad` and others not."""
        self._ranks_may_differ = self._any_rank_has_some

    def note_reduced_step(self, engine: "Engine", group: "MembersGroup") -> None:
        """Collective. A gradient that is incomplete on one rank is now so on all."""
        if not self._ranks_may_differ:
            return
        own = [(i in self._indices, p.requires_grad) for i, p in enumerate(engine.parameters)]
        rows = group.gather_rows(
            torch.tensor(own, device="cpu"), "the check for incomplete gradients"
        )
        is_marked, is_trained = rows.any(0).unbind(1)
        self._mark(is_marked.nonzero().flatten().tolist())
        self._any_rank_has_some = bool(self._indices)
        # One rank alone may yet clear what is left. Frozen parameters can stay marked for good.
        self._ranks_may_differ = bool((is_marked & is_trained).any())
        if self._is_new_drop:
            self._is_new_drop = False
            self._warn_of_updates_by_hand(engine)

    def _warn_of_updates_by_hand(self, engine: "Engine") -> None:
        held = engine.optimizers.held_ids()
        if any(
            engine.parameters[i].requires_grad and _id_in_optimizer(engine, i) not in held
            for i in self._indices
        ):
            warnings.warn(
                f"step {self._dropped_step} was dropped, and with it the gradients that had been "
                "accumulated. If the loop accumulates, and updates parameters without an "
                "optimizer, skip this update or accumulate under no_sync.",
                stacklevel=2,
            )

    def note_cleared(self, engine: "Engine", parameters: Iterable[torch.Tensor]) -> None:
        if self._indices:
            ids = set(map(id, parameters))
            self._indices = {i for i in self._indices if id(engine.parameters[i]) not in ids}

    def discard(self, engine: "Engine", optimizer: torch.optim.Optimizer) -> None:
        """Sets the optimizer's incomplete gradients to `None`, just before it reads them."""
        if not self._indices:
            return
        ids = parameter_ids(optimizer)
        own = {i for i in self._indices if _id_in_optimizer(engine, i) in ids}
        self._indices -= own
        had_any = False
        for index in own:
            parameter = engine.parameters[index]
            had_any |= parameter.grad is not None
            parameter.grad = None
            if engine.options.main_grad:
                had_any |= engine.main_grad(index) is not None
                engine.assign_main_grad(index, None)
        if had_any:
            warnings.warn(
                f"this update of the {type(optimizer).__name__} is skipped, since its first passes "
                f"may have gone with the dropped step {self._dropped_step}. If the loop does not "
                "accumulate, or counts its passes from zero after a dropped step, call zero_grad "
                "there.",
                stacklevel=2,
            )

    def _mark(self, indices: Iterable[int]) -> None:
        self._indices = set(indices)
        if self._indices:
            _watch_zero_grad()


def _id_in_optimizer(engine: "Engine", index: int) -> int:
    return id(engine.masters.get(index, engine.parameters[index]))


@functools.cache
def _watch_zero_grad() -> None:
    """The gradients are `None` after a drop, so `zero_grad` leaves no trace in them."""

    def watch(owner: Any, parameters_of: Callable[[Any], Iterable[torch.Tensor]]) -> None:
        zero_grad = owner.zero_grad

        @functools.wraps(zero_grad)
        def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
            for engine in _process.engines():
                if engine.member is not None:
                    engine.member.state.incomplete.note_cleared(engine, parameters_of(self))
            return zero_grad(self, *args, **kwargs)

        owner.zero_grad = torch.compiler.disable(watched)

    watch(torch.optim.Optimizer, parameters_in)
    watch(torch.nn.Module, torch.nn.Module.parameters)
