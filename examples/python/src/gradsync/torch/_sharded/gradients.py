"""A wrapper's side of `shard_gradients=True`."""

import weakref
from typing import TYPE_CHECKING

import torch

from gradsync import _C
from gradsync.errors import UsageError
from gradsync.torch._sharded.partial import Part, PartialGradient
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.split import Split

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine


class ShardedGradients:
    """Shows the result of each step as `PartialGradient`s.

    The reducer cannot add to a sharded result. So a gradient that the loop has not cleared is
    carried beside the next passes, and added to the result of their step.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine: Engine = weakref.proxy(engine)
        self._ref = weakref.ref(engine)
        self.owned: dict[int, Split] = {}
        """By a parameter's index, as the sharded optimizers have dealt them."""
        self.splits: list[Split] = []
        """What the reducer has been told. It is empty while gradients are whole."""
        self._shown: dict[int, Part] = {}
        self._carried: dict[int, Part] = {}

    def plan(self) -> list[Split]:
        size = self._engine.options.size
        return [
            self.owned.get(i) or Split.even(p, size) or Split.whole(p, i % size, size)
            for i, p in enumerate(self._engine.parameters)
        ]

    def part_of(self, index: int) -> Part | None:
        """If the loop has not cleared or replaced it."""
        part = self._shown.get(index)
        if part is None or self._engine.options.main_grad:
            return part
        shown = self._engine.parameters[index].grad
        return part if isinstance(shown, PartialGradient) and shown.part is part else None

    def main_grad(self, index: int) -> torch.Tensor | None:
        """`None` if the reducer has the answer."""
        part = self._shown.get(index)
        if part is None or _C.in_backward():
            return None
        if self._engine.in_forward:  # a kernel is about to get the memory
            _leave_reducer(part)
            return None
        parameter = self._engine.parameters[index]
        return PartialGradient.of(
            part, parameter, torch.promote_types(parameter.dtype, torch.float32)
        )

    def settle(self) -> None:
        """Before gradients are cleared: ends a pass that threw, which shows the carried ones."""
        if self._carried and not _C.in_backward():
            self._engine.handle.prepare()

    def drop(self, index: int | None = None) -> None:
        for i in list(self._shown) if index is None else [index]:
            if (part := self._shown.pop(i, None)) is not None:
                part.expire()

    # What the engine calls

    @torch.no_grad()
    def before_pass(self) -> None:
        engine = self._engine
        for index in self._shown:
            if (part := self.part_of(index)) is None:
                continue
            carried = self._carried[index] = self._new_part(index)
            part.keep_shard(engine.options.rank)
            carried.stored, carried.marker = part.values(), part.marker
            if part.unreduced is None:
                _leave_reducer(carried)
            if not engine.options.main_grad:
                engine.parameters[index].grad = part.unreduced
        self.drop()

    def after_local_pass(self) -> None:
        engine = self._engine
        carried, self._carried = self._carried, {}
        for index, part in carried.items():
            if engine.options.main_grad:
                part.unreduced = engine.handle.main_grad(index, False)
            else:
                part.unreduced = engine.parameters[index].grad
            self._show(index, part)

    @torch.no_grad()
    def after_step(self, reduced: bool) -> None:
        engine = self._engine
        carried, self._carried = self._carried, {}
        if not reduced:
            return
        results = {i: t for i, t in enumerate(engine.handle.take_shards()) if t is not None}
        is_whole = bool(engine.joined.ranks)
        if is_whole:
            _refuse_carried([part.name for part in carried.values() if part.stored is not None])
            Peers(self._alive).gather([(t, self.splits[i]) for i, t in results.items()])
        for index in results.keys() | carried.keys():
            part = carried.get(index) or self._new_part(index)
            part.is_whole = is_whole
            if (result := results.get(index)) is not None:
                part.marker = part.marker + 1 if index in carried else 1.0
                new = result if is_whole else part.split.shard(result, engine.options.rank)
                part.stored = new if part.stored is None else new.add_(part.stored)
            self._show(index, part)

    @property
    def _alive(self) -> "Engine":
        engine = self._ref()
        assert engine is not None
        return engine

    def _new_part(self, index: int) -> Part:
        return Part(self._alive, self._engine.names[index], self.splits[index])

    def _show(self, index: int, part: Part) -> None:
        self._shown[index] = part
        if not self._engine.options.main_grad:
            parameter = self._engine.parameters[index]
            dtype = parameter.grad_dtype or parameter.dtype
            parameter.grad = PartialGradient.of(part, parameter, dtype)


def _leave_reducer(part: Part) -> None:
    if part.stored is not None:
        part.stored = part.stored.clone()


def _refuse_carried(names: list[str]) -> None:
    if names:
        raise UsageError(
            f"the gradient of {names[0]!r} was not cleared before this step, but a rank that has "
            "joined no longer has its shard of it. Under join() with shard_gradients=True, "
            "accumulate under no_sync().",
            parameters=names,
        )
