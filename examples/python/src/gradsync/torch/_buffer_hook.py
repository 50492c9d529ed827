"""DDP's buffer hooks, which take the place of the buffers' broadcast."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from gradsync.errors import UsageError
from gradsync.torch._join import is_under_join


@dataclass
class BufferHook:
    """Runs in the forward passes in which DDP would run it."""

    hook: Callable[..., Any]
    state: object
    before_forward: bool
    enabled: bool

    @contextlib.contextmanager
    def around_forward(self, wrapper: Any) -> Iterator[None]:
        is_due = self.enabled and wrapper.require_forward_param_sync
        if is_due and self.before_forward:
            self._run(wrapper)
        yield
        if is_due and not self.before_forward:
            self._run(wrapper)
        syncs = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        wrapper.require_forward_param_sync = syncs

    def _run(self, wrapper: Any) -> None:
        buffers = wrapper.named_module_buffers
        if not buffers:
            return
        if is_under_join.get(wrapper._live):
            raise UsageError(
                "gradsync does not support a buffer hook under join, since a rank without data "
                "would not run it. Use buffer_rules."
            )
        # As in DDP, the graph that has saved a buffer is not told of the write.
        keep_versions = _unsafe_preserve_version_counter(tuple(buffers.values()))
        with torch.no_grad(), keep_versions:
            for future in self.hook(self.state, buffers) or []:
                future.wait()
