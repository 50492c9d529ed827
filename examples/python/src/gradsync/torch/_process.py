"""What the wrappers of one process share."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsync import _C
from gradsync.torch._closure import WatchedClosure

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_engines: list["weakref.ref[Engine]"] = []
_copies: list["weakref.ref[Any]"] = []
_stepping = weakref.WeakSet[torch.optim.Optimizer]()


def engines() -> list["Engine"]:
    """Those that are open, oldest first, which is one order on every rank."""
    return [engine for ref in _engines if (engine := ref()) is not None and not engine.closed]


def register(engine: "Engine") -> None:
    _install_hooks()
    _engines[:] = [weakref.ref(other) for other in [*engines(), engine]]


def register_copy(wrapper: Any) -> None:
    """A wrapper that has no engine yet. It is asked to connect if an optimizer trains it."""
    _install_hooks()
    _copies[:] = [*(ref for ref in _copies if ref() is not None), weakref.ref(wrapper)]


def connect_copies_with(parameters: Iterable[torch.Tensor]) -> None:
    """Collective, if one of those has any of the parameters."""
    ids = set(map(id, parameters))
    for wrapper in (ref() for ref in _copies):
        if wrapper is not None and wrapper._engine is None:
            if not ids.isdisjoint(map(id, wrapper.module.parameters())):
                wrapper._connect()


def forget_step_of(optimizer: torch.optim.Optimizer) -> None:
    """For a step that raises, and so runs no hook afterwards."""
    _stepping.discard(optimizer)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_optimizer_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_optimizer_step))
    # While the interpreter is whole, since Gloo's threads may need it as they end.
    atexit.register(_close_all)
    os.register_at_fork(after_in_child=_leave_to_parent)


def _trained_by(optimizer: torch.optim.Optimizer) -> list["Engine"]:
    return [engine for engine in engines() if engine.is_trained_by(optimizer)]


def _before_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if optimizer in _stepping:  # a subclass has called its parent's step
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
    for ref in _copies:
        if (wrapper := ref()) is not None and wrapper._engine is None:
            wrapper._connect_if_trained_by(optimizer)
    trained = _trained_by(optimizer)
    for engine in trained:
        engine.before_optimizer_step(optimizer, has_closure)
    _stepping.add(optimizer)
    if not trained or not callable(closure):
        return None
    watched = WatchedClosure(closure, optimizer, trained)
    if len(args) > 1:
        return (args[0], watched, *args[2:]), kwargs
    return args, {**kwargs, "closure": watched}


def _after_optimizer_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    _stepping.discard(optimizer)
    for engine in engines():
        # One that has seen no optimizer may be trained through master weights.
        if engine.is_trained_by(optimizer) or not (engine.optimizers.any_seen or _C.in_backward()):
            engine.after_optimizer_step(optimizer)


def _leave_to_parent() -> None:
    """In a forked child a module works alone."""
    for engine in engines():
        engine.closed = True
        engine.handle.set_active(False, False)


def _close_all() -> None:
    uncaught = getattr(sys, "last_value", None)
    for engine in engines():
        reason = "its process is ending" + ("" if uncaught is None else f" with {uncaught!r}")
        engine.close(reason, has_finished=uncaught is None)


def ranks_of(group_name: str) -> list[int]:
    """A process group's global ranks, ascending. Empty for a group that was built by hand."""
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        if name == group_name:
            return sorted(dist.get_process_group_ranks(group))
    return []
