"""Tells what forward has done to a buffer from what the loop has done between steps."""

import warnings
from collections.abc import Iterable

import torch

_Marks = dict[str, tuple[int, int]]


def _marks(buffers: Iterable[tuple[str, torch.Tensor]]) -> _Marks:
    return {name: (id(b), 0 if b.is_inference() else b._version) for name, b in buffers}


class BufferEdits:
    """Finds the buffers that hold each rank's own statistics for the loop to collect.

    Those are written both in steps and between them, as an expert's load is counted and reset.
    """

    def __init__(self) -> None:
        self.collected: set[str] = set()
        self.saw_forward = False
        """Since the last step."""
        self._marks: _Marks = {}
        self._written_in_step: set[str] = set()
        self._suspects: set[str] = set()

    def _changed(self, buffers: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        before, self._marks = self._marks, _marks(buffers)
        return {name for name, mark in self._marks.items() if before.get(name) != mark}

    def before_forward(self, buffers: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.saw_forward = True
        both = self._changed(buffers) & self._written_in_step
        # Once may be a checkpoint that was loaded.
        if found := (both & self._suspects) - self.collected:
            self.collected |= found
            warnings.warn(
                f"gradsync: forward writes the buffer {min(found)!r}, and so does the loop between "
                "steps. So far it had rank 0's values when backward returned. From now on it keeps "
                "this rank's until the next forward, as under DDP. To have that from the start, "
                'give it the rule "before_forward" in buffer_rules.',
                stacklevel=1,
            )
        self._suspects = both

    def was_assigned_in_step(self, name: str, buffer: torch.Tensor) -> bool:
        return self.saw_forward and self._marks.get(name, (0, 0))[0] != id(buffer)

    def after_step(self, buffers: Iterable[tuple[str, torch.Tensor]]) -> None:
        changed = self._changed(buffers)
        self._written_in_step = changed if self.saw_forward else set()
        self.saw_forward = False
