"""Runs DDP's communication hooks."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

from gradsync.errors import AbortedError, DeadlineError, UsageError

_LINEAR_HOOKS = (
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
    default_hooks.bf16_compress_hook,
)


def _real_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    return (*parameter.shape, 2) if parameter.is_complex() else tuple(parameter.shape)


class Bucket:
    """The interface of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(
        self, index: int, is_last: bool, buffer: torch.Tensor, parameters: list[torch.Tensor]
    ) -> None:
        self._index = index
        self._is_last = is_last
        self._buffer = buffer
        self._parameters = parameters

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[torch.Tensor]:
        return list(self._parameters)

    def gradients(self) -> list[torch.Tensor]:
        shapes = [torch.Size(_real_shape(p)) for p in self._parameters]
        parts = self._buffer.split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class HookRunner:
    """The extension calls it for each bucket, one at a time, in the same order on every rank."""

    def __init__(self, hook: Callable[..., Any], state: object, options: Any) -> None:
        deadline = getattr(options, "seconds", options)
        self.may_diverge = hook not in _LINEAR_HOOKS
        self._hook = hook
        self._state = state
        self._deadline = deadline
        self.parameters: list[torch.Tensor] = []
        # PowerSGD counts steps by its calls, and divides by zero on a bucket that is mostly empty.
        # It approximates the mean, so a plain all-reduce of late parts serves it.
        self.takes_late_parts = not isinstance(state, PowerSGDState)
        self._warns_of_late_parts = hook not in _LINEAR_HOOKS

    def __call__(
        self,
        index: int,
        is_last: bool,
        is_repair: bool,
        ids: list[int],
        count: int,
        dtype: torch.dtype,
        gather: Callable[[torch.Tensor], None],
        scatter: Callable[[torch.Tensor], None],
        gave_up: Callable[[], bool],
    ) -> None:
        parameters = [self.parameters[i] for i in ids]
        device = parameters[0].device
        if is_repair and self._warns_of_late_parts:
            self._warns_of_late_parts = False
            logging.getLogger("gradsync").warning(
                "gradsync: the communication hook runs a second time on bucket %d, with gradients "
                "that came after it had left. If it needs whole buckets, pass overlap=False.",
                index,
            )
        with torch.no_grad():
            padded = torch.empty(count, dtype=dtype, device=device)
            gather(padded)
            values = padded[: sum(torch.Size(_real_shape(p)).numel() for p in parameters)]
            future = self._hook(self._state, Bucket(index, is_last, values, parameters))
            result = self._wait(future, index, gave_up)
            if not isinstance(result, torch.Tensor) or result.numel() != values.numel():
                raise UsageError(
                    f"the communication hook's future must hold a tensor of {values.numel()} "
                    f"elements, like bucket {index}."
                )
            values.copy_(result.reshape(-1))
            scatter(padded)

    def runs_optimizer_step(self) -> bool:
        """Whether the step that an optimizer is about to take is the hook's."""
        return False

    def _wait(self, future: Any, index: int, gave_up: Callable[[], bool]) -> Any:
        if not hasattr(future, "add_done_callback"):
            raise UsageError(f"the communication hook returned {type(future)}, not a future.")
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        limit = time.monotonic() + self._deadline
        while not done.wait(0.05):
            if gave_up():
                raise AbortedError("this rank gave up")
            if time.monotonic() > limit:
                raise DeadlineError(
                    f"the communication hook did not complete bucket {index} within the deadline "
                    f"of {self._deadline:g} s. Every rank must finish the same number of steps."
                )
        return future.wait()
