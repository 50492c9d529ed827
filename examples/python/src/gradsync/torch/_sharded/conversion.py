"""Shards the optimizer that a trainer has made."""

import inspect
import weakref
from typing import Any

import torch

from gradsync.errors import UsageError
from gradsync.torch._sharded import kinds
from gradsync.torch._sharded.optimizer import ShardedOptimizer

_KEPT = ("_optimizer_", "_opt_called")  # its hooks, and a scheduler's note


def check_option(option: object) -> None:
    if option not in (False, True, kinds.ELEMENTWISE, kinds.PER_TENSOR):
        raise UsageError(
            f"shard_optimizer is {option!r}, but it must be True, False, 'elementwise' or "
            "'per_tensor'."
        )


def shard_in_place(optimizer: Any, option: bool | str) -> None:
    """Collective. It stays the same object, since schedulers and the user's code hold it."""
    if not option or isinstance(optimizer, ShardedOptimizer):
        return
    kind, before = type(optimizer), vars(optimizer).copy()
    declared = option if isinstance(option, str) else None
    kinds.kind_of(kind, declared, "shard_optimizer")
    accepted = inspect.signature(kind).parameters
    arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    saved = optimizer.state_dict() if optimizer.state else None
    try:
        vars(optimizer).clear()
        optimizer.__class__ = ShardedOptimizer
        optimizer.__init__(before["param_groups"], kind, sharding=declared, **arguments)
        optimizer._inner.take_attributes(before)
        if saved is not None:
            optimizer.load_state_dict(saved)
    except BaseException:
        optimizer.__class__, optimizer.__dict__ = kind, before
        raise
    vars(optimizer).update({k: v for k, v in before.items() if k.startswith(_KEPT)})
    optimizer._inner.drop_hooks()
    if hasattr(before.get("step"), "_wrapped_by_lr_sched"):
        _tell_scheduler_of_steps(optimizer)


def _tell_scheduler_of_steps(optimizer: Any) -> None:
    """The scheduler's own wrapper of `step` would call the old class."""
    ref = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        alive: Any = ref()
        alive._opt_called = True
        return ShardedOptimizer.step(alive, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step


def consolidate(optimizer: torch.optim.Optimizer, on_every_rank: bool) -> None:
    """Collective, if it is sharded or is Accelerate's wrapper of one that is."""
    inner = getattr(optimizer, "optimizer", optimizer)
    if isinstance(inner, ShardedOptimizer):
        inner.consolidate_state_dict(None if on_every_rank else 0)
