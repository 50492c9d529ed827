"""Updates that a rank makes with no step of the wrapper."""

from collections import deque
from typing import Any

import torch

from gradsync.errors import DriftError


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
        self._first = torch.empty(())
        self._step = -1
        self._count = 0

    def note(self, step: int, name: str, parameter: torch.Tensor) -> None:
        """Before an update from local gradients. `step` counts the wrapper's steps."""
        if step != self._step:
            self._step, self._count = step, 0
            self._digests.clear()
            return
        values, wide = parameter.detach(), torch.promote_types(parameter.dtype, torch.float32)
        self._digests.append(torch.linalg.vector_norm(values, dtype=wide))
        if self._count == 0:
            self._first = self._digests[-1]
        self._count += 1
        if self._count % self.WINDOW == 0:
            self._store.set(self._key(self._rank), " ".join([str(step), *self._recent()]))
        if self._count > self.WINDOW and self._count % self.WINDOW in (2, 16, 64):
            self._compare(name)

    def _compare(self, name: str) -> None:
        if not self._store.check([self._key(self._peer)]):
            return
        step, *theirs = self._store.get(self._key(self._peer)).decode().split(" ")
        mine = self._recent()
        if step == str(self._step) and mine and theirs and set(theirs).isdisjoint(mine):
            raise DriftError(
                f"the replicas have drifted apart: {name!r} has differed between ranks "
                f"{self._rank} and {self._peer} in {self._count} updates from gradients that "
                "were never synchronised. The loop probably calls .module, and not the wrapper. If "
                "the ranks are meant to differ, use no_sync() or pass check_replicas=False.",
                self._step,
                sorted([self._rank, self._peer]),
                [name],
            )

    def _recent(self) -> list[str]:
        """Without the first value, which says nothing since the replicas start out equal."""
        first, *values = torch.stack([self._first, *self._digests]).double().tolist()
        return [value.hex() for value in values if value != first]

    @staticmethod
    def _key(rank: int) -> str:
        return f"digests/{rank}"
