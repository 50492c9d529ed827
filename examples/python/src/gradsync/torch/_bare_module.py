"""Backward passes that go around the wrapper, and updates that follow from them."""

import warnings
from collections import deque
from typing import Any

import torch
from torch import nn

from gradsync.errors import DriftError
from gradsync.torch._setup import Options


class BarePasses:
    """Decides whether a pass stays local if none of the wrapper's outputs is in its graph."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module = module
        self._choice = options.sync_bare_module
        self._warns = self._choice is None and options.size > 1
        self.last_forward_trained = True
        """Whether the wrapper's last forward with gradients was in training mode."""

    def is_local(self, had_forward: bool) -> bool:
        training = self._module.training
        # The loss may come from a forward of the wrapper without passing through its outputs.
        if self._choice or (had_forward and (training or not self.last_forward_trained)):
            return False
        if self._choice is False or not training:
            return True
        if self._warns:
            self._warns = False
            warnings.warn(
                "gradsync: a backward pass went through the bare module and not its wrapper, and "
                "its gradients are averaged over the ranks. DDP would leave them local, as an "
                "inner loop needs. For that, run it under no_sync() or pass "
                "sync_bare_module=False. Pass sync_bare_module=True if the average is meant.",
                stacklevel=1,
            )
        return False


class LocalUpdates:
    """The replica check for a loop that never makes a step, since it bypasses the wrapper.

    Ranks may make different numbers of such updates, so they cannot meet in a collective. Each
    leaves digests of its recent values of one parameter in the store instead. Ranks that average
    by hand, at each update or now and then, have some of those in common.
    """

    WINDOW = 96

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._peer = store, rank, (rank + 1) % size
        self._digests = deque[torch.Tensor](maxlen=8 * self.WINDOW)
        self._step = -1
        self._count = 0

    def note(self, step: int, name: str, parameter: torch.Tensor) -> None:
        """Before an update from local gradients. `step` counts the wrapper's steps."""
        if step != self._step:  # the replicas start out equal, so that digest says nothing
            self._step, self._count = step, 0
            self._digests.clear()
            return
        values, wide = parameter.detach(), torch.promote_types(parameter.dtype, torch.float32)
        self._digests.append(torch.linalg.vector_norm(values, dtype=wide))
        self._count += 1
        if self._count % self.WINDOW == 0:
            self._store.set(self._key(self._rank), " ".join([str(step), *self._recent()]))
        if self._count > self.WINDOW and self._count % self.WINDOW in (2, 16, 64):
            self._compare(name)

    def _compare(self, name: str) -> None:
        if not self._store.check([self._key(self._peer)]):
            return
        step, *theirs = self._store.get(self._key(self._peer)).decode().split(" ")
        if step == str(self._step) and set(theirs).isdisjoint(self._recent()):
            raise DriftError(
                f"the replicas have drifted apart: {name!r} has differed between ranks "
                f"{self._rank} and {self._peer} in {self._count} optimizer steps on gradients that "
                "were never synchronised. The loop probably calls .module, and not the wrapper. If "
                "the ranks are meant to differ, use no_sync() or pass check_replicas=False.",
                self._step,
                sorted([self._rank, self._peer]),
                [name],
            )

    def _recent(self) -> list[str]:
        return [value.hex() for value in torch.stack(list(self._digests)).double().tolist()]

    @staticmethod
    def _key(rank: int) -> str:
        return f"digests/{rank}"
