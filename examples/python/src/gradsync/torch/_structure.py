"""A module's parameters, and a quick test of whether they are still the ones that were wrapped."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from gradsync.errors import UsageError
from gradsync.torch import _process
from gradsync.torch._experts import expert_names


def ignored_names(module: nn.Module) -> set[str]:
    # DDP also accepts a leading dot on the root's own parameters.
    names = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return {name.removeprefix(".") for name in names} | expert_names(module)


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """Each parameter that is not ignored, once."""
    ignored = ignored_names(module)
    tied = {id(p) for name, p in module.named_parameters(remove_duplicate=False) if name in ignored}
    return {name: p for name, p in module.named_parameters() if id(p) not in tied}


def sparse_tables(module: nn.Module) -> set[int]:
    """The ids of the parameters that only sparse embeddings hold."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for layer in module.modules():
        is_sparse = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        (sparse if is_sparse else dense).update(map(id, layer.parameters(recurse=False)))
    return sparse - dense


def _state_of(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), gradient._version)


class Structure:
    """Follows a module's layers, and raises once a parameter that is new has got a gradient."""

    def __init__(self, module: nn.Module, known: Collection[torch.Tensor]) -> None:
        self._module = module
        self._wrapped = {id(p): p for p in known}  # so that their ids stay theirs
        self._known = frozenset(map(id, known))
        self._strangers: dict[int, tuple[str, nn.Parameter, tuple[int, int] | None]] = {}
        self._scan(in_pass=False)

    @property
    def stranger_ids(self) -> Collection[int]:
        return self._strangers.keys()

    def know(self, ids: frozenset[int]) -> None:
        """Only these are synchronised."""
        self._known = ids
        self._scan(in_pass=False)

    def _contents(self) -> list[Any]:
        return [item for table in self._tables for item in table.values()]

    def _scan(self, in_pass: bool) -> None:
        self.layers = list(self._module.named_modules())
        self._tables = [t for _, m in self.layers for t in (m._parameters, m._modules)]
        self._kept = self._contents()
        self._ids = list(map(id, self._kept))
        # `functional_call` puts plain tensors in for a while. Their gradients flow on to others.
        self._strangers = {
            id(p): self._strangers.get(id(p), (name, p, None if in_pass else _state_of(p.grad)))
            for name, p in parameters_of(self._module).items()
            if id(p) not in self._known and isinstance(p, nn.Parameter)
        }

    def refresh(self, in_pass: bool = False) -> None:
        if list(map(id, self._contents())) != self._ids:
            self._scan(in_pass)

    def check(self) -> None:
        """After a backward pass. A gradient that a parameter came with does not count."""
        self.refresh(in_pass=True)
        if names := [entry[0] for entry in self._strangers.values() if self._is_stray(*entry[1:])]:
            raise UsageError(
                f"{names[0]!r} has a gradient that nothing synchronises: it was added or replaced "
                "after the module was wrapped, or was frozen and shared with another process "
                "group. Wrap the module again.",
                parameters=names,
            )

    def _is_stray(self, parameter: nn.Parameter, before: tuple[int, int] | None) -> bool:
        if id(parameter) in self._wrapped:  # left to a wrapper on another group, as it was frozen
            return parameter.requires_grad
        has_wrapper = any(id(parameter) in engine.ids for engine in _process.engines())
        return not has_wrapper and _state_of(parameter.grad) not in (None, before)
