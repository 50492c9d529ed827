"""Ranks that run out of data at different times."""

import functools
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from torch.distributed.algorithms.join import Join, JoinHook

from gradsync.errors import UsageError
from gradsync.torch._engine import Engine

is_under_join: weakref.WeakKeyDictionary[Engine, bool] = weakref.WeakKeyDictionary()
"""It has an entry for each engine that has ever been."""


def _require_one_wrapper(engine: Engine) -> None:
    """A rank that has joined listens for a sharded optimizer's steps on one channel only."""
    engines = {engine, *(e for e, on in is_under_join.items() if on and not e.closed)}
    if engine.joined.is_shared or (len(engines) > 1 and any(e.joined.followers for e in engines)):
        raise UsageError(
            "a ShardedOptimizer can be used under join with one wrapper only. Wrap the modules "
            "together, or let ranks without data call take_part()."
        )


@functools.cache
def prepare_join_for_shards() -> None:
    """A rank that runs out of data must release the listening ranks before `Join`'s own all-reduce,
    and `Join` has no hook there."""
    enter: Callable[..., Any] = Join.__enter__
    leave = Join.__exit__

    def sharding_engines(join: Join) -> list[Engine]:
        engines = (getattr(joinable, "_engine", None) for joinable in join._joinables)
        return [e for e in engines if isinstance(e, Engine) and e.joined.followers and join._enable]

    @functools.wraps(enter)
    def checked_enter(join: Join) -> Any:
        others = [one for one in join._joinables if not getattr(one, "_is_sharded", False)]
        if sharding_engines(join) and len(others) > 1:
            raise UsageError("beside a ShardedOptimizer, Join can take only its wrapper.")
        return enter(join)

    @functools.wraps(leave)
    def release_and_leave(join: Join, kind: Any, error: Any, traceback: Any) -> Any:
        for engine in sharding_engines(join) if kind is None else ():
            engine.handle.prepare()
            engine.joined.release()
        return leave(join, kind, error, traceback)

    Join.__enter__, Join.__exit__ = checked_enter, release_and_leave  # type: ignore[method-assign]


class Joining(JoinHook):
    """A context manager of its own, and a hook for PyTorch's `Join`.

    On its own it needs no collectives but the steps, so it has their deadline.
    """

    def __init__(self, engine: Engine, as_zeros: bool, enable: bool = True) -> None:
        self._engine = engine
        self._as_zeros = as_zeros
        self._enable = enable
        if enable:
            engine.refuse_with_min_ranks("join", "let a rank without data call take_part()")
            _require_one_wrapper(engine)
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
        self._step()

    def _step(self) -> bool:
        """Returns whether every rank has joined."""
        engine = self._engine
        engine.handle.prepare()
        engine.joined.release()
        engine.sharded.drop()
        all_joined = engine.handle.step_joined(self._as_zeros)
        engine.joined.listen()
        return all_joined

    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self._engine
        is_under_join[engine] = False
        while not self._step():
            pass
        engine.broadcast_state(
            engine.handle.last_rank_with_data(), engine.options.broadcasts_buffers
        )
