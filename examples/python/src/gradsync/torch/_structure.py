"""A module's parameters, and a quick test of whether they are still the ones that were wrapped."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from gradsync.errors import UsageError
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


class Structure:
    """Raises once a module has a trainable parameter that nothing synchronises."""

    def __init__(self, module: nn.Module, known: Collection[torch.Tensor]) -> None:
        self._module = module
        self._known = {id(p): p for p in known}
        self._scan()

    def _contents(self) -> list[Any]:
        return [item for table in self._tables for item in table.values()]

    def _scan(self) -> None:
        self.layers = list(self._module.named_modules())
        self._tables = [t for _, m in self.layers for t in (m._parameters, m._modules)]
        self._kept = self._contents()  # so that their ids stay theirs
        self._ids = list(map(id, self._kept))
        # `functional_call` puts plain tensors in for a while. Their gradients flow on to others.
        self._strangers = {
            name: p
            for name, p in parameters_of(self._module).items()
            if id(p) not in self._known and isinstance(p, nn.Parameter)
        }

    def check(self) -> None:
        if list(map(id, self._contents())) != self._ids:
            self._scan()
        names = [name for name, p in self._strangers.items() if p.requires_grad]
        if names:
            raise UsageError(
                f"{names[0]!r} was added or replaced after the module was wrapped, so its gradient "
                "would not be synchronised. Wrap the module again.",
                parameters=names,
            )
