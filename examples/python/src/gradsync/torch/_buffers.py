"""Finds a module's buffers anew for each step, with their rules."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import torch
from torch import nn

from gradsync.errors import UsageError
from gradsync.torch._buffer_edits import BufferEdits
from gradsync.torch._setup import Options
from gradsync.torch._stand_ins import StandIns, is_held_elsewhere
from gradsync.torch._structure import Structure, ignored_names
from gradsync.torch._subclasses import plain_parts

RULES = ("broadcast", "mean", "sum_of_changes", "local", "before_forward")
# The first four are the C++ enum. The last is the default rule with DDP's timing.
BROADCAST, MEAN, SUM_OF_CHANGES, LOCAL, DEFAULT = range(len(RULES))
Named = list[tuple[str, torch.Tensor, int]]


class Buffers:
    """A module's buffers stay the same tensors, so whoever holds one sees its values."""

    def __init__(self, module: nn.Module, structure: Structure, options: Options) -> None:
        self._structure = structure
        self._options = options
        self._ignored = ignored_names(module)
        self._rules: dict[str, int] = {}
        self._named_before_forward: set[str] = set()
        self._edits = BufferEdits()
        self.spared = StandIns()
        """For buffers that a live graph may need."""
        self.postponed = StandIns()
        """For buffers that keep this rank's values until the next forward."""
        names = [name for name, _, _ in self._places()]
        for pattern, rule in options.buffer_rules.items():
            if rule not in RULES:
                raise UsageError(f"the rule for {pattern!r} is {rule!r}, not one of {RULES}.")
            if not any(fnmatchcase(name, pattern) for name in names):
                raise UsageError(f"{pattern!r} has a rule, but matches no buffer's name.")

    def _places(self) -> Iterator[tuple[str, dict[str, torch.Tensor | None], str]]:
        for prefix, layer in self._structure.layers:
            for key in layer._buffers.keys():  # noqa: SIM118, a scripted module's has no __iter__
                yield f"{prefix}.{key}" if prefix else key, layer._buffers, key

    def _rule(self, name: str) -> int:
        if name not in self._rules:
            patterns = self._options.buffer_rules.items()
            rule = next((RULES.index(r) for p, r in patterns if fnmatchcase(name, p)), None)
            if rule == DEFAULT:
                self._named_before_forward.add(name)
            self._rules[name] = (
                LOCAL if name in self._ignored else DEFAULT if rule is None else rule
            )
        return self._rules[name]

    def _find(self, defaults: bool, others: bool) -> Named:
        """Each buffer under the default rule, or under another that is not local, once."""
        found: dict[int, tuple[str, torch.Tensor, int]] = {}
        for name, table, key in self._places():
            rule, buffer = self._rule(name), table[key]
            wanted = defaults if rule == DEFAULT else others and rule != LOCAL
            if wanted and buffer is not None:
                found.setdefault(id(buffer), (name, buffer, rule))
        return list(found.values())

    def everything(self, defaults: bool) -> Named:
        """To be written in place."""
        self.spared.catch_up()
        if defaults:
            self.postponed.clear()
        return plain_parts(self._find(defaults, others=True))

    def note_forward(self) -> None:
        if not (self._edits.saw_forward or self._options.postpones_buffers):
            self._edits.before_forward(self._watched(self._find(True, others=False)))

    def for_forward(self, graph_lives: bool) -> Named:
        self.postponed.clear()  # this broadcast is newer
        return self._spare(
            plain_parts(self._find(self._options.broadcasts_buffers, False)), graph_lives
        )

    def for_step(self, graph_lives: bool, in_cuda_graph: bool) -> Named:
        options = self._options
        found = self._find(options.broadcasts_buffers, others=True)
        if not (options.postpones_buffers or in_cuda_graph):
            if self._release_borrowed(found):
                found = self._find(options.broadcasts_buffers, others=True)
            self._edits.after_step(self._watched(found))
        late = [] if in_cuda_graph else plain_parts(filter(self._is_postponed, found))
        self.postponed.replace_all(buffer for _, buffer, _ in late)
        return self._spare(plain_parts(found), graph_lives)

    def _watched(self, found: Named) -> Iterator[tuple[str, torch.Tensor]]:
        return (
            (name, buffer)
            for name, buffer, rule in found
            if rule == DEFAULT
            and name not in self._named_before_forward
            and self._options.broadcasts_buffers
        )

    def _is_postponed(self, named: tuple[str, torch.Tensor, int]) -> bool:
        name, _, rule = named
        return rule == DEFAULT and (
            self._options.postpones_buffers
            or name in self._named_before_forward
            or name in self._edits.collected
        )

    def _release_borrowed(self, found: Named) -> bool:
        """A tensor that forward has assigned to a buffer may be the user's batch or output."""
        copies = {
            id(buffer): buffer.detach().clone()
            for name, buffer in self._watched(found)
            if self._edits.was_assigned_in_step(name, buffer) and not buffer.requires_grad
        }
        for _, table, key in self._places() if copies else ():
            table[key] = copies.get(id(table[key]), table[key])
        return bool(copies)

    def _spare(self, named: Named, graph_lives: bool) -> Named:
        """If `graph_lives`, copies stand in for the buffers that it may have saved."""
        if not graph_lives:
            self.spared.catch_up()
        for _, buffer, rule in named if graph_lives else ():
            if buffer not in self.postponed and (
                buffer in self.spared or is_held_elsewhere(buffer)
            ):
                self.spared.add(buffer, rule == SUM_OF_CHANGES)
        if not (self.spared or self.postponed):
            return named
        return [(n, self.spared.target(self.postponed.target(b)), rule) for n, b, rule in named]
