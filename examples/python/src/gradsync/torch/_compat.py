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
from gradsync.torch._experts import Experts


def refuse_arguments(
    mixed_precision: object,
    delay_all_reduce_named_params: object,
    param_to_hook_all_reduce: object,
    **_others: object,
) -> None:
    """The others only tell DDP when to allocate or send, and change no result."""
    if mixed_precision is not None:
        raise UsageError(
            "gradsync does not support mixed_precision. Use autocast, or a 16-bit module with "
            "main_grad=True."
        )
    if (delay_all_reduce_named_params is None) != (param_to_hook_all_reduce is None):
        raise UsageError(
            "delay_all_reduce_named_params and param_to_hook_all_reduce need to be set at the "
            "same time."
        )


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
    if device_ids is not None and len(device_ids) > 1:
        raise UsageError(
            f"device_ids can only be None or contain a single element, not {device_ids!r}."
        )
    if not device_ids and not output_device:
        return None, None
    if device.type == "cpu" or not device_ids:
        raise UsageError(
            f"device_ids is {device_ids!r} and output_device is {output_device!r}, but the "
            f"module is on {device}. DistributedDataParallel device_ids and output_device "
            "arguments only work with single-device/multiple-device GPU modules. Name its one "
            "GPU, or leave both out."
        )
    index = torch._utils._get_device_index
    output_device = device_ids[0] if output_device is None else output_device
    return [index(device_ids[0], True)], index(output_device, True)


class ReducerStandIn:
    """What DDP's own methods, Lightning, hooks and PyTorch's pipelining call on `ddp.reducer`."""

    def __init__(self, engine: Engine, experts: Experts) -> None:
        self._engine = weakref.proxy(engine)
        self._experts = weakref.proxy(experts)

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        self._engine.handle.note_forward(True, outputs)
        self._experts.prepare_for_backward(outputs)

    def _delay_all_reduce(self) -> None:
        """DDP puts off a static graph's first reduction until this call. We never do."""

    def _check_reducer_finalized(self) -> None:
        self._engine.handle.prepare()

    # A step always ends with its backward pass, so it is done by the time that the caller asks.
    _finalize_backward_manual = _check_reducer_finalized

    def _should_finalize_after_backward(self) -> bool:
        return True

    def _set_manual_finalization_required(self, _required: bool) -> None:
        pass

    def _set_ddp_runtime_logging_sample_rate(self, _rate: int) -> None:
        pass  # `report()` covers every step

    def _remove_autograd_hooks(self) -> None:
        self._engine.close()

    def _run_allreduce_hook(self, bucket: Any) -> Any:
        """The sum, and not the mean."""
        group = self._engine.options.process_group
        work = torch.distributed.all_reduce(bucket.buffer(), group=group, async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return refusal(f"reducer.{name}", "It belongs to the insides of PyTorch's reducer.")
