"""The parts of DDP that other libraries reach into, and those that have no counterpart."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from gradsync.errors import UsageError
from gradsync.torch._engine import Engine

_INSTEAD = {
    "delay_all_reduce_named_params": "Pass overlap=False to delay every bucket.",
    "param_to_hook_all_reduce": "Pass overlap=False to delay every bucket.",
    "mixed_precision": "Use autocast, or a 16-bit module with main_grad=True.",
    "lazy_bucket_allocation": "Buckets are the gradients' only memory, and are allocated at once.",
}


def refuse_arguments(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise UsageError(f"gradsync does not support {name}. {_INSTEAD[name]}")


def warn_of_deprecated(broadcast_buffers: bool | None, check_reduction: bool) -> None:
    """Where this version of DDP does, so that a script hears of it before PyTorch drops them."""
    is_renamed = "forward_sync_buffers" in inspect.signature(TorchDDP.__init__).parameters
    if broadcast_buffers is not None and is_renamed:
        warnings.warn(
            "`broadcast_buffers` is deprecated in PyTorch. `forward_sync_buffers` replaces it and "
            "overrides it, but always copies rank 0's buffers at construction.",
            FutureWarning,
            stacklevel=3,
        )
    if check_reduction:
        warnings.warn(
            "`check_reduction` is deprecated in PyTorch, and has no effect.",
            FutureWarning,
            stacklevel=3,
        )


def refusal(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise UsageError(f"gradsync does not support {name}. {advice}")

    return refuse


def choose_devices(
    device_ids: Any, output_device: Any, device: torch.device
) -> tuple[list[int] | None, int | None]:
    if not device_ids and output_device is None:
        return None, None
    if device.type == "cpu" or not device_ids or len(device_ids) > 1:
        raise UsageError(
            f"device_ids is {device_ids!r} and output_device is {output_device!r}, but the "
            f"module is on {device}. Name its one GPU, or leave both out."
        )
    index = torch._utils._get_device_index
    output_device = device_ids[0] if output_device is None else output_device
    return [index(device_ids[0], True)], index(output_device, True)


class ReducerStandIn:
    """What Lightning and PyTorch's pipelining call on `ddp.reducer`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.proxy(engine)

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        self._engine.handle.note_forward(True, outputs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return refusal(f"reducer.{name}", "It belongs to the insides of PyTorch's reducer.")
