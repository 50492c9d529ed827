"""Copies that take a step's result in place of buffers that must not be written yet."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch


def is_held_elsewhere(buffer: torch.Tensor) -> bool:
    """Whether a live graph may have saved it, or a view of it."""
    if buffer.layout != torch.strided:
        return False
    storage = buffer.untyped_storage()  # which is itself one holder
    return buffer._use_count() > 1 or torch._C._storage_Use_Count(storage._cdata) > 2


@dataclass
class _StandIn:
    buffer: torch.Tensor
    result: torch.Tensor
    counted: torch.Tensor
    """The buffer's value when the result was taken."""
    is_sum: bool = False

    def value(self) -> torch.Tensor:
        """The result, with what has been done to the buffer since."""
        now, then = self.buffer.detach(), self.counted
        if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
            return now.clone()
        if self.is_sum and now.dtype != torch.bool:
            return self.result + (now - then)
        return torch.where((now == then).all(), self.result, now)


class StandIns:
    """By the ids of their buffers."""

    def __init__(self) -> None:
        self._entries: dict[int, _StandIn] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __contains__(self, buffer: torch.Tensor) -> bool:
        return id(buffer) in self._entries

    def target(self, buffer: torch.Tensor) -> torch.Tensor:
        """Where the buffer's result goes."""
        entry = self._entries.get(id(buffer))
        return buffer if entry is None else entry.result

    def add(self, buffer: torch.Tensor, is_sum: bool) -> None:
        earlier, counted = self._entries.get(id(buffer)), buffer.detach().clone()
        result = counted.clone() if earlier is None else earlier.value()
        self._entries[id(buffer)] = _StandIn(buffer, result, counted, is_sum)

    def replace_all(self, buffers: Iterable[torch.Tensor]) -> None:
        """With two kernels for each type, however many buffers there are."""
        self.clear()
        alike = defaultdict[tuple[torch.dtype, torch.device], list[torch.Tensor]](list)
        for buffer in buffers:
            if buffer.layout == torch.strided and buffer.numel() > 0:
                alike[buffer.dtype, buffer.device].append(buffer)
        for group in alike.values():
            flat = torch.cat([buffer.detach().reshape(-1) for buffer in group])
            results, counted = (
                torch._C._nn.unflatten_dense_tensors(one, group) for one in (flat.clone(), flat)
            )
            for entry in map(_StandIn, group, results, counted):
                self._entries[id(entry.buffer)] = entry

    def clear(self) -> None:
        self._entries.clear()

    def catch_up(self) -> None:
        while self._entries:
            _, stand_in = self._entries.popitem()
            # An expanded tensor cannot be written to, and seldom needs to be.
            if 0 not in stand_in.buffer.stride():
                with torch.inference_mode(stand_in.buffer.is_inference()):
                    stand_in.buffer.data.copy_(stand_in.value())
