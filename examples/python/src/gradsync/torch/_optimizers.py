"""What a wrapper knows of the optimizers that train its parameters."""

import weakref
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from gradsync.errors import UsageError
from gradsync.torch._local_updates import LocalUpdates
from gradsync.torch._sharded.partial import Part

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_NO_GRADIENTS, _NEW_GRADIENTS, _UNKNOWN_GRADIENTS = range(3)  # AutogradReducer::Gradients


def parameters_in(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def parameter_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return set(map(id, parameters_in(optimizer)))


def _is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_is_sharded", False)


class Optimizers:
    """Decides what becomes of an optimizer's step on gradients that came from no step."""

    def __init__(self, engine: "Engine") -> None:
        self._engine: Engine = weakref.proxy(engine)
        self._steps_seen = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._local_pass_in_step: int | None = None
        self._passes_at_forward: int | None = None
        self._local_updates: LocalUpdates | None = None
        self.any_seen = False
        self.left_local = False
        """Whether the optimizer that is stepping has gradients that came from no step."""
        if engine.store is not None:
            group = engine.options.process_group
            self._local_updates = LocalUpdates(engine.store, group.rank(), group.size())

    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        engine, coverage = self._engine, 0
        leaves_local = engine.options.sync_bare_module is False
        gradients = _NO_GRADIENTS if has_closure else _NEW_GRADIENTS
        if not (has_closure or leaves_local):
            self._refuse_adaptation(optimizer)
        parts = self._parts_in(optimizer)
        if parts and not has_closure and not _is_sharded(optimizer):
            parts[0].refuse(type(optimizer).__name__)
        if not (has_closure or parts or self.has_step_for(optimizer)):
            has_any = engine.options.main_grad or any(
                p.grad is not None for p in parameters_in(optimizer)
            )
            gradients = _UNKNOWN_GRADIENTS if has_any else _NO_GRADIENTS
            held = parameter_ids(optimizer)
            coverage = zlib.crc32(bytes(id(p) in held for p in engine.parameters))
        self.left_local = engine.handle.before_optimizer_step(gradients, leaves_local, coverage)
        if self.left_local and not _is_sharded(optimizer):
            self._note_local_update(parameter_ids(optimizer))
        self._steps_seen[optimizer] = engine.steps
        self.any_seen = True

    def held_ids(self) -> set[int]:
        """The ids of the parameters in every optimizer that has stepped."""
        return {id(p) for optimizer in self._steps_seen for p in parameters_in(optimizer)}

    def has_step_for(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether there has been one since the optimizer last ran."""
        return self._steps_seen.get(optimizer, 0) != self._engine.steps

    def note_no_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """Of a new optimizer: what it finds before the next step has come from none."""
        self._steps_seen[optimizer] = self._engine.steps

    def _parts_in(self, optimizer: torch.optim.Optimizer) -> list[Part]:
        engine = self._engine
        if not engine.sharded.splits:
            return []
        held = parameter_ids(optimizer)
        found = (
            engine.sharded.part_of(i) for i, p in enumerate(engine.parameters) if id(p) in held
        )
        return [part for part in found if part is not None]

    def _refuse_adaptation(self, optimizer: torch.optim.Optimizer) -> None:
        """A new optimizer in an evaluation may be on one rank alone, so it must not communicate."""
        engine = self._engine
        if self._local_pass_in_step != engine.steps or optimizer in self._steps_seen:
            return
        trained = engine.steps in self._steps_seen.values() and engine.steps > 0
        if trained and engine.handle.has_local_gradients():
            raise UsageError(
                "a new optimizer was about to step on gradients that were never synchronised: "
                "they came from the bare module in eval() mode. If the update is meant to be "
                "local, as in test-time adaptation, run it under no_sync() or pass "
                "sync_bare_module=False. If it is not, pass sync_bare_module=True."
            )

    # Updates by hand show themselves only in a pass or a forward that leads to no step.

    def note_local_pass(self) -> None:
        self._local_pass_in_step = self._engine.steps
        if not self.any_seen:
            self._note_local_update(self._engine.ids)

    def note_forward(self) -> None:
        if not self.any_seen:
            passes = self._engine.handle.passes()
            if passes == self._passes_at_forward:
                self._note_local_update(self._engine.ids)
            self._passes_at_forward = passes

    def _note_local_update(self, ids: set[int] | frozenset[int]) -> None:
        engine = self._engine
        if self._local_updates is None or not engine.handle.checks_replicas():
            return
        # The last one is nearest to the loss, so it is the likeliest to get a gradient.
        for name, parameter in reversed(engine.claims.own.items()):
            if id(parameter) in ids and parameter.requires_grad:
                return self._local_updates.note(engine.steps, name, parameter)

    def states(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Their state for the wrapper's parameters, under names that are alike on all ranks."""
        for optimizer in (one for one in self._steps_seen if not _is_sharded(one)):
            for index, (name, parameter) in enumerate(self._engine.claims.own.items()):
                stepped = self._engine.masters.get(index, parameter)
                for key, value in optimizer.state.get(stepped, {}).items():
                    if type(value) is torch.Tensor and value.layout == torch.strided:
                        yield f"{type(optimizer).__name__}'s {key} of {name}", value
