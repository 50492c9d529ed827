"""Finds the ordinary tensors that hold the values of a tensor subclass, such as an NF4 weight."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

Named = tuple[str, torch.Tensor, int]

_PLAIN_TYPES = (torch.Tensor, nn.Parameter)
# bitsandbytes keeps the scales of a quantised weight in these attributes.
_SCALES = ("quant_state.absmax", "quant_state.offset", "quant_state.state2.absmax", "SCB")


def plain_parts(tensors: Iterable[Named]) -> list[Named]:
    """The same names, tensors and rules, with each subclass replaced by its parts."""
    found: list[Named] = []
    for named in tensors:
        name, tensor, rule = named
        if type(tensor) in _PLAIN_TYPES:
            found.append(named)
        else:
            found += [(path, part, rule) for path, part in _parts(name, tensor)]
    return found


def _parts(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        yield name, tensor
        inner = _SCALES
    elif hasattr(tensor, "__tensor_flatten__"):
        inner = tensor.__tensor_flatten__()[0]
    else:
        inner = tuple(key for key, value in vars(tensor).items() if torch.is_tensor(value))
        if (own := _own_memory(tensor)) is not None:
            yield name, own
        elif not inner:
            yield name, tensor  # for the extension to refuse
    for path in inner:
        part = functools.reduce(lambda at, key: getattr(at, key, None), path.split("."), tensor)
        if isinstance(part, torch.Tensor):
            yield from _parts(f"{name}.{path}", part)


def _own_memory(tensor: torch.Tensor) -> torch.Tensor | None:
    """An ordinary view of the subclass's storage. One that only wraps other tensors has none."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.data_ptr() == 0:
            return None
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
