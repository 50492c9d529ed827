"""Digests of the gradients, by which the ranks find edits that only some of them have made."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from gradsync import _C
from gradsync.torch._engine import Engine
from gradsync.torch._sharded.partial import Part
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.split import laid_out_like

Digests = list[tuple[str | None, str]]
"""Each with its parameter's name, or with `None` if it stands for all whole gradients."""


@dataclass
class _Copy:
    """Digests on their way from a GPU to the host."""

    names: list[str | None]
    values: torch.Tensor
    done: torch.Event


class GradientCheck:
    """A GPU's host must not wait, so what only the device knows is compared in a later update."""

    def __init__(self) -> None:
        self._copies = deque[_Copy]()
        self._newest: _Copy | None = None

    def digests(self, engine: Engine, gradients: Mapping[Shard, torch.Tensor | Part]) -> Digests:
        """Those that the host knows now. It starts to copy the others."""
        self._newest = None
        known: Digests = []
        on_device: dict[str | None, torch.Tensor] = {}
        whole = []
        for shard, gradient in gradients.items():
            if not shard.is_checked:
                continue
            if isinstance(gradient, Part):
                if isinstance(gradient.marker, torch.Tensor):
                    on_device[shard.name] = gradient.marker
                    known.append((shard.name, "scaled on the device"))
                else:
                    known.append((shard.name, repr(gradient.marker)))
            elif gradient.layout != torch.strided:
                continue  # each rank updates its own copy, which the replica check sees
            elif gradient.device.type == "cpu":
                digest = _C.hash_of(laid_out_like(shard.parameter, gradient))
                known.append((shard.name, hex(digest)))
            else:
                whole.append(laid_out_like(shard.parameter, gradient))
                known.append((shard.name, "whole"))
        if whole:
            on_device[None] = engine.handle.squared_norm(whole)
        if on_device:
            self._newest = _start_copy(on_device, engine.device)
        return known

    def keep_newest(self) -> None:
        """Once the ranks have agreed on the update, so that all of them have the same queue."""
        if self._newest is not None:
            self._copies.append(self._newest)

    def oldest(self) -> Digests | None:
        """Of the earliest update that is yet to be compared, if they have arrived."""
        if not self._copies or not self._copies[0].done.query():
            return None
        copy = self._copies[0]
        return list(zip(copy.names, map(repr, copy.values.tolist()), strict=True))

    def drop_oldest(self) -> None:
        self._copies.popleft()

    def drop_all(self) -> int:
        """Returns how many updates there were."""
        count = len(self._copies)
        self._copies.clear()
        return count


def _start_copy(digests: dict[str | None, torch.Tensor], device: torch.device) -> _Copy:
    values = torch.stack(list(digests.values()))
    on_host = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    on_host.copy_(values, non_blocking=True)
    done = torch.Event(device)
    done.record(torch.accelerator.current_stream(device))
    return _Copy(list(digests), on_host, done)
