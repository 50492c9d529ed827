"""Decides whether buckets may leave while backward runs."""

import torch
from torch import nn

from gradsync.torch import _process


class Overlap:
    """On a GPU, ranks that order two communicators' collectives differently can deadlock.

    Buckets leave at times of each rank's own, so they wait for the end of backward once there is
    any sign of other collectives in it. One in forward is such a sign, and comes in time.
    """

    def __init__(self, module: nn.Module, device: torch.device, wanted: bool | None) -> None:
        self._wanted = wanted
        self.watches = wanted is None and device.type != "cpu"
        self._others_seen = any(isinstance(m, nn.SyncBatchNorm) for m in module.modules())
        self._count = 0

    def start_watching(self) -> None:
        if self.watches:
            self._count = _process.collectives_so_far()

    def stop_watching(self) -> None:
        if self.watches and _process.collectives_so_far() != self._count:
            self._others_seen = True

    def allowed(self, has_hook: bool) -> bool:
        if self._wanted is not None:
            return self._wanted
        if has_hook:  # its collectives are on a process group that anyone may use
            return False
        if not self.watches:
            return True
        return not self._others_seen and sum(e.device.type != "cpu" for e in _process.engines()) < 2
