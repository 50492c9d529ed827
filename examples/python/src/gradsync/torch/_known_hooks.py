"""What is known of PyTorch's own communication hooks. Any other hook may do anything."""

import enum
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    powerSGD_hook,
    quantization_hooks,
)


class Kind(enum.Enum):
    MEAN = enum.auto()
    """The mean over the wrapper's ranks. It has no state, and the sum of its results on two parts
    of a gradient is its result on the whole, but for rounding."""
    COMPRESSED_MEAN = enum.auto()
    """An estimate of that mean, the same on every rank, of dense gradients only."""
    UNKNOWN = enum.auto()


_MEANS = (
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
    default_hooks.bf16_compress_hook,
)
_QUANTIZERS = (
    quantization_hooks.quantization_pertensor_hook,
    quantization_hooks.quantization_perchannel_hook,
)
_POWER_SGD = (powerSGD_hook.powerSGD_hook, powerSGD_hook.batched_powerSGD_hook)
_CASTING_WRAPPERS = [
    wrap(default_hooks.allreduce_hook).__code__
    for wrap in (default_hooks.fp16_compress_wrapper, default_hooks.bf16_compress_wrapper)
]


def kind_of(hook: Callable[..., Any], state: Any, group: Any) -> Kind:
    """`group` is the wrapper's."""
    while inspect.isfunction(hook) and hook.__code__ in _CASTING_WRAPPERS:
        hook = inspect.getclosurevars(hook).nonlocals["hook"]
    if hook in _MEANS and _has_same_ranks(state, group):
        return Kind.MEAN
    if hook in _QUANTIZERS and _has_same_ranks(state, group):
        return Kind.COMPRESSED_MEAN
    if hook in _POWER_SGD and _has_same_ranks(getattr(state, "process_group", None), group):
        return Kind.COMPRESSED_MEAN
    return Kind.UNKNOWN


def _has_same_ranks(of_hook: Any, group: Any) -> bool:
    of_hook = dist.group.WORLD if of_hook is None else of_hook
    if of_hook is group:
        return True
    try:
        return {*dist.get_process_group_ranks(of_hook)} == {*dist.get_process_group_ranks(group)}
    except (KeyError, TypeError, ValueError):  # a group that torch.distributed has no record of
        return False
