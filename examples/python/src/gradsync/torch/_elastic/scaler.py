"""Lets a `GradScaler` pass a dropped step. It asserts that an optimizer has some gradient."""

import functools
import weakref
from typing import Any

import torch

from gradsync.torch import _process


@functools.cache
def allow_dropped_steps() -> None:
    unscale = torch.amp.GradScaler._unscale_grads_
    update = torch.amp.GradScaler.update
    saw_drop = weakref.WeakSet[torch.amp.GradScaler]()

    @functools.wraps(unscale)
    def unscale_if_any(
        self: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        checks = unscale(self, optimizer, inv_scale, found_inf, allow_fp16)
        members = (engine.member for engine in _process.engines())
        if not checks and any(member and member.has_dropped_step for member in members):
            saw_drop.add(self)
            return {found_inf.device: found_inf}
        return checks

    @functools.wraps(update)
    def update_unless_dropped(self: Any, new_scale: Any = None) -> None:
        """Ranks may differ in whether they come here, so the step must not count for growth."""
        keeps_scale = new_scale is None and self in saw_drop
        saw_drop.discard(self)
        update(self, self._scale if keeps_scale else new_scale)

    torch.amp.GradScaler._unscale_grads_ = unscale_if_any  # type: ignore[method-assign]
    torch.amp.GradScaler.update = update_unless_dropped  # type: ignore[method-assign]
