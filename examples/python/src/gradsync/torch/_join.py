"""Ranks that run out of data at different times."""

import weakref
from types import TracebackType

from torch.distributed.algorithms.join import JoinHook

from gradsync.torch._engine import Engine

is_under_join: weakref.WeakKeyDictionary[Engine, bool] = weakref.WeakKeyDictionary()
"""It has an entry for each engine that has ever been."""


class Joining(JoinHook):
    """A context manager of its own, and a hook for PyTorch's `Join`.

    On its own it needs no collectives but the steps, so it has their deadline.
    """

    def __init__(self, engine: Engine, as_zeros: bool, enable: bool = True) -> None:
        self._engine = engine
        self._as_zeros = as_zeros
        self._enable = enable
        if enable:
            is_under_join[engine] = True

    def __enter__(self) -> None:
        return None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._enable and kind is None:
            self.post_hook(is_last_joiner=False)

    def main_hook(self) -> None:
        self._engine.handle.step_joined(self._as_zeros)

    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self._engine
        is_under_join[engine] = False
        while not engine.handle.step_joined(self._as_zeros):
            pass
        engine.broadcast_state(
            engine.handle.last_rank_with_data(), engine.options.broadcasts_buffers
        )
