"""Finds a module's buffers anew for each step, with their rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from gradsync.errors import UsageError
from gradsync.torch._structure import Structure, ignored_names
from gradsync.torch._subclasses import plain_parts

RULES = ("broadcast", "mean", "sum_of_changes", "local")  # in the order of the C++ enum
BROADCAST, MEAN, SUM_OF_CHANGES, LOCAL, DEFAULT = range(len(RULES) + 1)
Named = list[tuple[str, torch.Tensor, int]]


def _is_held_elsewhere(buffer: torch.Tensor) -> bool:
    """Whether a live graph may have saved it, or a view of it."""
    storage = buffer.untyped_storage()  # which is itself one holder
    return buffer._use_count() > 1 or torch._C._storage_Use_Count(storage._cdata) > 2


@dataclass
class _StandIn:
    """Takes a step's result in place of a buffer whose values a live graph may need."""

    buffer: torch.Tensor
    rule: int
    result: torch.Tensor
    counted: torch.Tensor
    """The buffer's value when the result was taken."""

    def value(self) -> torch.Tensor:
        """The result, with what has been done to the buffer since."""
        now = self.buffer.detach()
        if (now.shape, now.dtype, now.device) != (
            self.counted.shape,
            self.counted.dtype,
            self.counted.device,
        ):
            return now.clone()
        if self.rule == SUM_OF_CHANGES and now.dtype != torch.bool:
            return self.result + (now - self.counted)
        return torch.where((now == self.counted).all(), self.result, now)


class Buffers:
    """A module's buffers always stay the same tensors, so whoever holds one sees its values."""

    def __init__(self, module: nn.Module, structure: Structure, rules: Mapping[str, str]) -> None:
        self._structure = structure
        self._ignored = ignored_names(module)
        self._patterns = dict(rules)
        self._rules: dict[str, int] = {}
        self.stand_ins: dict[int, _StandIn] = {}
        names = [name for name, _ in self._all()]
        for pattern, rule in rules.items():
            if rule not in RULES:
                raise UsageError(f"the rule for {pattern!r} is {rule!r}, not one of {RULES}.")
            if not any(fnmatchcase(name, pattern) for name in names):
                raise UsageError(f"{pattern!r} has a rule, but matches no buffer's name.")

    def _all(self) -> Iterator[tuple[str, torch.Tensor | None]]:
        for prefix, layer in self._structure.layers:
            for key, buffer in layer._buffers.items():
                yield f"{prefix}.{key}" if prefix else key, buffer

    def _rule(self, name: str) -> int:
        if name not in self._rules:
            matches = (RULES.index(r) for p, r in self._patterns.items() if fnmatchcase(name, p))
            self._rules[name] = LOCAL if name in self._ignored else next(matches, DEFAULT)
        return self._rules[name]

    def collect(self, defaults: bool, others: bool = True, graph_lives: bool = False) -> Named:
        """Each buffer under the default rule, or under another that is not local, once.

        If `graph_lives`, copies stand in for those that it may have saved, until `catch_up`.
        """
        if not graph_lives:
            self.catch_up()
        found: dict[int, tuple[str, torch.Tensor, int]] = {}
        for name, buffer in self._all():
            rule = self._rule(name)
            wanted = defaults if rule == DEFAULT else others and rule != LOCAL
            if wanted and buffer is not None:
                found.setdefault(id(buffer), (name, buffer, rule))
        named = plain_parts(found.values())
        return [(n, self._spare(b, rule), rule) for n, b, rule in named] if graph_lives else named

    def _spare(self, buffer: torch.Tensor, rule: int) -> torch.Tensor:
        earlier = self.stand_ins.get(id(buffer))
        if earlier is None and not (buffer.layout == torch.strided and _is_held_elsewhere(buffer)):
            return buffer
        counted = buffer.detach().clone()
        result = counted.clone() if earlier is None else earlier.value()
        self.stand_ins[id(buffer)] = _StandIn(buffer, rule, result, counted)
        return result

    def catch_up(self) -> None:
        while self.stand_ins:
            _, stand_in = self.stand_ins.popitem()
            # An expanded tensor cannot be written to, and seldom needs to be.
            if 0 not in stand_in.buffer.stride():
                with torch.inference_mode(stand_in.buffer.is_inference()):
                    stand_in.buffer.data.copy_(stand_in.value())
