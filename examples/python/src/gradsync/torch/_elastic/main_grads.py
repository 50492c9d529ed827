"""Main grads live in the reducer, which a join replaces in the middle of their accumulation."""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine


class UnclearedMainGrads:
    """Holds them from the old reducer to the new one, and on their way to a newcomer."""

    def __init__(self) -> None:
        self._sums: list[torch.Tensor | None] = []

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = state["sums"]

    def take(self, engine: "Engine") -> None:
        indices = range(len(engine.parameters)) if engine.options.main_grad else ()
        shown = (engine.handle.main_grad(index, False) for index in indices)
        self._sums = [None if one is None else one.clone() for one in shown]

    def hand_over(self, engine: "Engine") -> None:
        sums, self._sums = self._sums, []
        for index, one in enumerate(sums):
            if one is not None:
                engine.handle.inherit_main_grad(index, one.to(engine.device))
