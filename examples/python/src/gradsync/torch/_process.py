"""What the wrappers of one process share."""

import atexit
import functools
import signal
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_engines: list["weakref.ref[Engine]"] = []


def engines() -> list["Engine"]:
    """Those that are open, oldest first, which is one order on every rank."""
    return [engine for ref in _engines if (engine := ref()) is not None and not engine.closed]


def register(engine: "Engine") -> None:
    _install_hooks()
    _engines[:] = [weakref.ref(other) for other in [*engines(), engine]]


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_optimizer_step))
    # While the interpreter is whole, since Gloo's threads may need it as they end.
    atexit.register(_close_all)


def _before_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
    for engine in engines():
        if any(id(p) in engine.ids for group in optimizer.param_groups for p in group["params"]):
            engine.before_optimizer_step(has_closure)


def _close_all() -> None:
    uncaught = getattr(sys, "last_value", None)
    for engine in engines():
        if uncaught is not None:
            engine.handle.leave(f"its process is ending with {uncaught!r}")
        engine.close()


def misses_ctrl_c() -> bool:
    """Whether Ctrl-C would raise `KeyboardInterrupt`, but not on this thread."""
    return (
        threading.current_thread() is not threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


def ranks_of(group_name: str) -> list[int]:
    """A process group's global ranks, ascending. Empty for a group that was built by hand."""
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        if name == group_name:
            return sorted(dist.get_process_group_ranks(group))
    return []
