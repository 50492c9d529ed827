"""Runs DDP's communication hooks. csrc/hook_wire.hpp decides when, and on which buckets."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradsync.errors import AbortedError, DeadlineError, UsageError
from gradsync.torch._hook_grads import GradsInBuckets
from gradsync.torch._known_hooks import Kind, kind_of
from gradsync.torch._setup import Options

PATIENCE = 3.0
"""Seconds after which an unknown hook's future is taken to depend on the buckets after it."""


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
        if self._buffer.is_sparse:
            return []  # as in DDP
        shapes = [torch.Size(_real_shape(p)) for p in self._parameters]
        parts = self._buffer.split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclass
class _Call:
    """A call of the hook whose result has not been stored yet."""

    index: int
    future: Any
    done: threading.Event
    store: Callable[[torch.Tensor], None]


class HookRunner:
    """Calls the hook for one bucket at a time, in the same order on every rank.

    It waits for each future before the next call, so that the collectives which a hook chains to
    its first one cannot cross those of another bucket. DDP does not wait, and a hook may rely on
    that. So once a future has outlasted `PATIENCE`, they are all left until the end of the step.
    """

    def __init__(self, hook: Callable[..., Any], state: object, options: Options) -> None:
        self._hook = hook
        self._state = state
        self._options = options
        self._kind = kind_of(hook, state, options.process_group)
        self._patience = min(PATIENCE, options.seconds / 2)
        self._calls: list[_Call] = []
        self._grads = GradsInBuckets()
        self._is_running = False
        self._is_after_backward = False
        self.parameters: list[torch.Tensor] = []  # the dense ones, by the reducer's ids
        self.uses_grads = False  # and so must run after backward, as it does in its first step
        self.steps = 0  # that the hook has seen

    @property
    def may_diverge(self) -> bool:
        """Whether the replicas may differ by design."""
        return self._kind is Kind.UNKNOWN

    @property
    def is_linear(self) -> bool:
        """Whether it can run a second time on late parts, and skip buckets that are unused."""
        return self._kind is Kind.MEAN

    @property
    def takes_sparse(self) -> bool:
        """Otherwise they get the exact mean, which PyTorch's hooks give them too or fail to."""
        return self._kind is Kind.UNKNOWN

    @property
    def caps(self) -> list[int]:
        """DDP's, whose first bucket is smaller only by default."""
        options = self._options
        is_uniform = options.bucket_cap_mb is not None and not options.bucket_cap_mb_list
        return options.caps[-1:] if is_uniform else options.caps

    def run_dense(
        self,
        index: int,
        is_last: bool,
        ids: list[int],
        padded: torch.Tensor,
        gave_up: Callable[[], bool],
    ) -> bool:
        """Returns whether `padded` has the result. If not, it has after `end_step`."""
        parameters = [self.parameters[i] for i in ids]
        values = padded[: sum(torch.Size(_real_shape(p)).numel() for p in parameters)]
        bucket = Bucket(index, is_last, values, parameters)
        if self._is_after_backward and self.may_diverge and self._options.mode == "view":
            self._grads.show(parameters, bucket.gradients())
        return self._run(bucket, functools.partial(_store_dense, index, values), gave_up)

    def run_sparse(
        self,
        index: int,
        is_last: bool,
        table: torch.Tensor,
        scale: float,
        is_used: bool,
        gave_up: Callable[[], bool],
    ) -> None:
        """The table's `.grad` has the result after `end_step`, if any rank has used it."""
        if table.grad is None or scale == 0:
            values = _no_rows(table)
        else:
            values = table.grad.detach()
            values = (values if values.is_sparse else values.to_sparse(1)) * scale
        store = functools.partial(_store_sparse, index, table, is_used)
        self._run(Bucket(index, is_last, values, [table]), store, gave_up)

    def note_end_of_backward(self) -> None:
        """The step's remaining calls come from the thread that waits for it."""
        self._is_after_backward = True

    def end_step(self, gave_up: Callable[[], bool]) -> None:
        while self._calls:
            self._complete(self._calls.pop(0), gave_up)
        if self._grads.take_back():
            self.uses_grads = True
        self._is_after_backward = False
        self.steps += 1

    def runs_optimizer_step(self) -> bool:
        """Whether the step that an optimizer is about to take is the hook's, on any thread."""
        if not self._is_running and not self._calls:
            return False
        if not self._is_after_backward or self._options.main_grad:
            raise UsageError(
                "an optimizer's step inside a communication hook would not see the hook's result "
                "in .grad. That works only without main_grad, and for a hook that does it from its "
                "first step on. Update the parameters from bucket.gradients() instead."
            )
        self.uses_grads = True
        return True

    def _run(
        self, bucket: Bucket, store: Callable[[torch.Tensor], None], gave_up: Callable[[], bool]
    ) -> bool:
        self._is_running = True
        try:
            with torch.no_grad():
                future = self._hook(self._state, bucket)
            if not hasattr(future, "add_done_callback"):
                raise UsageError(
                    "DDP communication hook's callback must return a torch.futures.Future object, "
                    f"but got {type(future)}."
                )
            done = threading.Event()
            future.add_done_callback(lambda _: done.set())
            call = _Call(bucket.index(), future, done, store)
            may_need_others = self._kind is Kind.UNKNOWN and not bucket.is_last()
            if may_need_others and not _wait(done, self._patience, gave_up):
                self._patience = 0
                self._calls.append(call)
                return False
            self._complete(call, gave_up)
            return True
        finally:
            self._is_running = False

    def _complete(self, call: _Call, gave_up: Callable[[], bool]) -> None:
        if not _wait(call.done, self._options.seconds, gave_up):
            raise DeadlineError(
                f"the communication hook did not complete bucket {call.index} within the deadline "
                f"of {self._options.seconds:g} s. Every rank must finish the same number of steps."
            )
        with torch.no_grad():
            call.store(call.future.wait())


def _wait(done: threading.Event, seconds: float, gave_up: Callable[[], bool]) -> bool:
    limit = time.monotonic() + seconds
    while not done.wait(min(0.05, seconds)):
        if gave_up():
            raise AbortedError("this rank gave up")
        if time.monotonic() >= limit:
            return False
    return True


def _no_rows(table: torch.Tensor) -> torch.Tensor:
    rows = torch.empty(1, 0, dtype=torch.long, device=table.device)
    values = table.detach().new_empty(0, *table.shape[1:])
    return torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)


def _store_dense(index: int, values: torch.Tensor, result: torch.Tensor) -> None:
    # DDP ignores what follows the gradients, such as the padding of a compressed form.
    if not isinstance(result, torch.Tensor) or result.numel() < values.numel():
        raise UsageError(
            f"the communication hook's future must hold a tensor of {values.numel()} elements, "
            f"like bucket {index}."
        )
    values.copy_(result.reshape(-1)[: values.numel()])


def _store_sparse(index: int, table: torch.Tensor, is_used: bool, result: torch.Tensor) -> None:
    if not isinstance(result, torch.Tensor) or result.shape != table.shape:
        raise UsageError(
            f"the communication hook's future must hold a tensor of shape {list(table.shape)}, "
            f"like the sparse bucket {index}."
        )
    table.grad = result.to(table.dtype, copy=True) if is_used else None
