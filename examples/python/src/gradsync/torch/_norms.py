"""Makes `clip_grad_norm_` count the parts of a model that other ranks hold.

With tensor-parallel shards or experts, each rank would otherwise clip by the norm of its own part,
and the parameters that the ranks share would drift apart.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class Spread:
    """Where the other parts of a parameter are."""

    groups: tuple[Any, ...] = ()
    """A sum over each of these process groups in turn reaches all parts."""
    copies: int = 1
    """How often that sum meets each part."""


# In the order of wrapping, which is the same on every rank. Parameters go by their names.
_notes: OrderedDict[int, tuple["weakref.ref[nn.Module]", dict[str, Spread]]] = OrderedDict()


def note_spreads(module: nn.Module, spreads: dict[str, Spread]) -> RemovableHandle:
    """It counts until the handle is removed. A second note on a parameter adds its groups."""
    _install()
    handle = RemovableHandle(_notes)
    _notes[handle.id] = weakref.ref(module, lambda _: handle.remove()), spreads
    return handle


def spread_parameters() -> set[int]:
    """The ids of all parameters of which other ranks hold other parts."""
    noted = [(module, spreads) for ref, spreads in _notes.values() if (module := ref()) is not None]
    return {id(p) for m, spreads in noted for name, p in m.named_parameters() if name in spreads}


@functools.cache
def _install() -> None:
    # `clip_grad_norm_` looks this name up in each call, however it was itself imported.
    names = vars(clip_grad)
    names["_get_total_norm"] = functools.partial(_total_norm, names["_get_total_norm"])


def _spreads_beside(gradients: list[torch.Tensor]) -> list[tuple[nn.Parameter, Spread]]:
    """The spread parameters of each module that one of the gradients belongs to.

    Going by the module brings in a rank whose own experts have no gradient.
    """
    given = set(map(id, gradients))
    found: dict[int, tuple[nn.Parameter, Spread]] = {}
    for ref, spreads in list(_notes.values()):
        module = ref()
        named = {} if module is None else dict(module.named_parameters(remove_duplicate=False))
        if not any(id(p.grad) in given for p in named.values()):
            continue
        for name, spread in spreads.items():
            if (parameter := named.get(name)) is not None:
                old = found.get(id(parameter), (parameter, Spread()))[1]
                groups = tuple(dict.fromkeys(old.groups + spread.groups))
                found[id(parameter)] = parameter, Spread(groups, max(old.copies, spread.copies))
    return list(found.values())


def _total_norm(
    local_norm: Callable[..., torch.Tensor],
    tensors: Iterable[torch.Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    gradients = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    spreads = _spreads_beside(gradients)
    if not spreads:
        return local_norm(gradients, norm_type, error_if_nonfinite, *args, **kwargs)

    order, device = float(norm_type), gradients[0].device
    dtype = torch.float64 if gradients[0].dtype == torch.float64 else torch.float32
    unspread = {id(gradient): gradient for gradient in gradients}
    parts: dict[tuple[Any, ...], dict[int, list[torch.Tensor]]] = {}  # by groups and copies
    for parameter, spread in spreads:
        part = parts.setdefault(spread.groups, {}).setdefault(spread.copies, [])
        if id(parameter.grad) in unspread:
            part.append(unspread.pop(id(parameter.grad)))
    parts[()] = {1: list(unspread.values())}

    def share_of(part: list[torch.Tensor], copies: int) -> torch.Tensor:
        norm = local_norm(part, order, False, *args, **kwargs).to(device, dtype)
        return norm if copies == 1 else norm / copies ** (1 / order)

    norms = []
    for groups, by_copies in parts.items():
        norm = local_norm([share_of(part, copies) for copies, part in by_copies.items()], order)
        for group in groups:
            norm = torch.linalg.vector_norm(_gather(norm, group), order)
        norms.append(norm)
    return local_norm(norms, order, error_if_nonfinite)


def _gather(value: torch.Tensor, group: Any) -> torch.Tensor:
    """Unlike an all-reduce, it serves any norm and never drops a NaN."""
    values = [value.new_empty(1) for _ in range(group.size())]
    dist.all_gather(values, value.reshape(1), group=group)
    return torch.cat(values)
