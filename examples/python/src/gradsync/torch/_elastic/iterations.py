"""Finds the top of the training loop, which is the only place where a newcomer can fall in."""

import weakref

import torch

_STEPS_TO_RULE_OUT_AN_OPTIMIZER = 64  # until then, the steps may be its first micro-batches


class Iterations:
    """An iteration ends with an update. With several optimizers, it ends with the last one's."""

    def __init__(self) -> None:
        self._order = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._successors: dict[int, int] = {}
        self._optimizers = 0
        self._last: int | None = None
        self._steps = 0
        self._has_stepped = False
        self._has_updated = False
        self._version = 0

    def note_step(self, parameters: list[torch.nn.Parameter], was_reduced: bool) -> None:
        """After a step with no gradients, ranks may differ in whether they run the optimizer."""
        self._steps += 1
        self._has_stepped, self._has_updated = was_reduced, False
        if self._last is None:
            self._version = sum(p._version for p in parameters)

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._order:
            self._order[optimizer] = self._optimizers
            self._optimizers += 1
        if self._last is not None:
            self._successors[self._last] = self._order[optimizer]
        self._last = self._order[optimizer]
        self._has_updated = True

    def take_top(self, parameters: list[torch.nn.Parameter], is_marked: bool) -> bool:
        """Whether an iteration has ended since the last call. The loop may have marked its top."""
        if not self._has_stepped:
            return False
        if self._last is None:  # updates by hand, which through `.data` leave no trace
            is_top = (
                is_marked
                or self._steps >= _STEPS_TO_RULE_OUT_AN_OPTIMIZER
                or sum(p._version for p in parameters) != self._version
            )
        else:
            wraps_around = self._successors.get(self._last, self._optimizers) <= self._last
            is_top = self._has_updated and (is_marked or wraps_around)
        self._has_stepped = not is_top
        return is_top
