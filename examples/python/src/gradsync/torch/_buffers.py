"""Finds a module's buffers anew for each step, with their rules."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from gradsync.errors import UsageError
from gradsync.torch._structure import Structure, ignored_names
from gradsync.torch._subclasses import plain_parts

RULES = ("broadcast", "mean", "sum_of_changes", "local")  # in the order of the C++ enum
BROADCAST, MEAN, SUM_OF_CHANGES, LOCAL = range(len(RULES))
Named = list[tuple[str, torch.Tensor, int]]


def _is_held_elsewhere(buffer: torch.Tensor) -> bool:
    """Whether a live graph may have saved it, or a view of it."""
    storage = buffer.untyped_storage()  # which is itself one holder
    return buffer._use_count() > 1 or torch._C._storage_Use_Count(storage._cdata) > 2


class Buffers:
    def __init__(self, module: nn.Module, structure: Structure, rules: Mapping[str, str]) -> None:
        self._structure = structure
        self._ignored = ignored_names(module)
        self._patterns = dict(rules)
        self._rules: dict[str, int | None] = {}
        names = [name for name, _, _ in self._places()]
        self.exist = bool(names)
        for pattern, rule in rules.items():
            if rule not in RULES:
                raise UsageError(f"the rule for {pattern!r} is {rule!r}, not one of {RULES}.")
            if not any(fnmatchcase(name, pattern) for name in names):
                raise UsageError(f"{pattern!r} has a rule, but matches no buffer's name.")

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        for prefix, layer in self._structure.layers:
            table = layer._buffers
            for key in list(table.keys()):
                yield f"{prefix}.{key}" if prefix else key, table, key

    def _rule(self, name: str) -> int | None:
        if name not in self._rules:
            matches = [RULES.index(r) for p, r in self._patterns.items() if fnmatchcase(name, p)]
            self._rules[name] = LOCAL if name in self._ignored else next(iter(matches), None)
        return self._rules[name]

    def collect(self, broadcast_by_default: bool, about_to_write: tuple[int, ...] = ()) -> Named:
        """Each buffer that is not local, once.

        One whose rule is in `about_to_write`, and that something else holds, is first replaced in
        the module by a copy, so that a live graph keeps the values that it saved.
        """
        found: Named = []
        current: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for name, table, key in self._places():
            rule, buffer = self._rule(name), table[key]
            if rule is None:
                rule = BROADCAST if broadcast_by_default else LOCAL
            if buffer is None or rule == LOCAL:
                continue
            if id(buffer) not in current:
                spare = rule in about_to_write and buffer.layout == torch.strided
                kept = buffer.detach().clone() if spare and _is_held_elsewhere(buffer) else buffer
                current[id(buffer)] = buffer, kept
                found.append((name, kept, rule))
            if (kept := current[id(buffer)][1]) is not buffer:
                table[key] = kept
        return plain_parts(found)
