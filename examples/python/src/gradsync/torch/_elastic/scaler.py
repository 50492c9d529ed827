"""Lets a `GradScaler` pass a dropped step. It asserts that an optimizer has some gradient."""

import functools
from typing import Any

import torch

from gradsync.torch import _process


@functools.cache
def allow_dropped_steps() -> None:
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def unscale_if_any(
        self: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        checks = unscale(self, optimizer, inv_scale, found_inf, allow_fp16)
        members = (engine.member for engine in _process.engines())
        if not checks and any(member and member.has_dropped_step for member in members):
            return {found_inf.device: found_inf}
        return checks

    torch.amp.GradScaler._unscale_grads_ = unscale_if_any  # type: ignore[method-assign]
