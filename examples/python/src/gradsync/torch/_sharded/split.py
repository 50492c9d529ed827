"""Which rank owns which part of a parameter."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

LEAST_SHARD = 1024  # elements. A tensor with less than this for each rank stays whole.


@dataclass(frozen=True)
class Split:
    """Rank `r` owns the rows from `rows[r]` to `rows[r + 1]` of the dimension `dim`.

    That is the outermost dimension in memory, so a shard is both one range of addresses, which a
    collective needs, and one box of indices, which a distributed checkpoint needs. With no `dim`
    the whole tensor is one row.
    """

    dim: int | None
    rows: tuple[int, ...]
    numel: int

    @staticmethod
    def whole(tensor: torch.Tensor, owner: int, ranks: int) -> "Split":
        return Split(None, tuple(int(r > owner) for r in range(ranks + 1)), tensor.numel())

    @staticmethod
    def even(tensor: torch.Tensor, ranks: int) -> "Split | None":
        """`None` for a tensor that is better left whole."""
        long = [d for d, extent in enumerate(tensor.shape) if extent > 1]
        if not long or ranks == 1 or tensor.numel() < LEAST_SHARD * ranks:
            return None
        dim = max(long, key=tensor.stride)
        rows = tuple(tensor.shape[dim] * r // ranks for r in range(ranks + 1))
        return Split(dim, rows, tensor.numel())

    @cached_property
    def bounds(self) -> list[int]:
        """The same in elements, in the order of memory."""
        return [row * (self.numel // self.rows[-1]) for row in self.rows]

    @cached_property
    def counts(self) -> list[int]:
        return [end - begin for begin, end in itertools.pairwise(self.bounds)]

    def is_held_by(self, rank: int) -> bool:
        return self.rows[rank + 1] > self.rows[rank]

    def shard(self, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        """A view, or an empty tensor on a rank that holds nothing."""
        if not self.is_held_by(rank):
            return nothing_of(tensor)
        if self.dim is None:
            return tensor
        return tensor.narrow(self.dim, self.rows[rank], self.rows[rank + 1] - self.rows[rank])

    def offsets(self, ndim: int, rank: int) -> list[int]:
        return [self.rows[rank] if d == self.dim else 0 for d in range(ndim)]


def nothing_of(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """It keeps the number of dimensions, which some optimizers check."""
    shape = (0,) * max(tensor.dim(), 1)
    return torch.empty(shape, dtype=dtype or tensor.dtype, device=tensor.device)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one range of memory, in any order of dimensions."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


def laid_out_like(
    tensor: torch.Tensor, gradient: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The gradient, or a copy with the tensor's strides and with `dtype`. Fused kernels, gathers
    and hashes take elements in the order of their addresses."""
    dtype = dtype or gradient.dtype
    if gradient.is_sparse or (gradient.dtype == dtype and gradient.stride() == tensor.stride()):
        return gradient
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=tensor.device)
    return copy.copy_(gradient)


class Dealer:
    """Splits tensors, and gives those that stay whole to the rank that has least so far."""

    def __init__(self, ranks: int, elementwise: bool) -> None:
        self._ranks = ranks
        self._elementwise = elementwise
        self._loads = {trained: [0] * ranks for trained in (False, True)}

    def deal(self, tensors: Sequence[torch.Tensor]) -> list[Split]:
        splits = {}
        for index, tensor in sorted(enumerate(tensors), key=lambda pair: -pair[1].numel()):
            loads = self._loads[tensor.requires_grad]
            split = Split.even(tensor, self._ranks) if self._elementwise else None
            splits[index] = split or Split.whole(tensor, loads.index(min(loads)), self._ranks)
            loads[:] = map(sum, zip(loads, splits[index].counts, strict=True))
        return [splits[index] for index in range(len(tensors))]
