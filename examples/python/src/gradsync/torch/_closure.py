"""An optimizer's closure, whose gradients do not exist yet when the optimizer's step begins."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdRef

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine


class WatchedClosure:
    """Tells the engines of gradients that the closure has computed without making a step."""

    def __init__(
        self, closure: Callable[..., Any], optimizer: torch.optim.Optimizer, engines: list["Engine"]
    ) -> None:
        self.__wrapped__ = closure
        self._optimizer = optimizer
        self._engines = engines

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = self._states()
        result = self.__wrapped__(*args, **kwargs)
        self._tell_engines(before)
        return result

    @torch.compiler.disable
    def _states(self) -> list[tuple[int, list[Any]]]:
        return [(engine.steps, _gradients_of(engine)) for engine in self._engines]

    @torch.compiler.disable
    def _tell_engines(self, before: list[tuple[int, list[Any]]]) -> None:
        for engine, (steps, gradients) in zip(self._engines, before, strict=True):
            if engine.steps == steps and engine.is_open() and _gradients_of(engine) != gradients:
                engine.before_optimizer_step(self._optimizer, has_closure=False)
            else:
                engine.before_update(self._optimizer)


def _gradients_of(engine: "Engine") -> list[Any]:
    """What tells old gradients from new ones. One that is held strongly would cost a copy."""
    if engine.closed:
        return []
    gradients = (p.grad for p in engine.parameters)
    return [
        engine.handle.passes(),
        *((WeakIdRef(g), g._version) for g in gradients if g is not None),
    ]
