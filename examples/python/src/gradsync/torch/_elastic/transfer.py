"""Sends nested data from a live rank to the newcomers, without running any code of the sender's."""

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from gradsync import _C
from gradsync.errors import UsageError

_VERSION = 1


class Setup(NamedTuple):
    """`Setup` of elastic/detail/transition.hpp."""

    source: int
    is_source: bool
    has_founders: bool
    has_newcomers: bool
    is_newcomer: bool


class Parcel:
    """Named states, ready to send. Their tensors travel apart, so that none is copied whole."""

    def __init__(self) -> None:
        self._outlines: dict[str, bytes] = {}
        self._tensors: list[torch.Tensor] = []
        self._refusal = ""

    @staticmethod
    def refusal(reason: str) -> "Parcel":
        """The newcomers raise it, and the job goes on."""
        parcel = Parcel()
        parcel._refusal = reason
        return parcel

    def add(self, name: str, state: Any) -> None:
        """Raises `UsageError` if the state is not plain data."""
        try:
            outline = _dump(tree_map(_stand_in, state))
            _load(outline)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise UsageError(
                f"the state of {name} is not plain data, so a rank that joins would not accept it. "
                "Keep to tensors, numbers, strings, lists and dicts, or let the ranks trust its "
                "classes with torch.serialization.add_safe_globals."
            ) from error
        self._outlines[name] = outline
        self._tensors += filter(_travels_apart, tree_leaves(state))

    def exchange(self, membership: _C.Membership, setup: Setup) -> dict[str, Any]:
        """Collective. Returns the source's states on a newcomer, with their tensors on the CPU."""
        sizes = [tensor.numel() * tensor.element_size() for tensor in self._tensors]
        header = _dump((_VERSION, self._refusal, self._outlines, sizes))
        version, refusal, outlines, sizes = _load(membership.share(header))
        if not setup.is_newcomer:
            for index, size in enumerate(sizes):
                membership.copy(bytes_of(self._tensors[index]) if setup.is_source else None, size)
            return {}
        if version != _VERSION or refusal:
            raise UsageError(f"this rank cannot join: {refusal or 'the job has another gradsync.'}")
        announced = iter(sizes)

        def receive(leaf: Any) -> Any:
            if not (isinstance(leaf, torch.Tensor) and leaf.is_meta):
                return leaf
            tensor = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
            if tensor.nbytes != next(announced, None):
                raise UsageError("this rank cannot join: the state that it was sent is damaged.")
            membership.copy(bytes_of(tensor), tensor.nbytes)
            if leaf.is_contiguous():
                return tensor
            return torch.empty_like(leaf, device="cpu").copy_(tensor)

        try:
            return {name: tree_map(receive, _load(outline)) for name, outline in outlines.items()}
        except pickle.UnpicklingError as error:
            raise UsageError("this rank cannot join: the job's state is not plain data.") from error


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU. It is a view if the tensor is there, and contiguous."""
    plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _travels_apart(leaf: Any) -> bool:
    is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and leaf.layout == torch.strided and not leaf.is_quantized


def _stand_in(leaf: Any) -> Any:
    if _travels_apart(leaf):
        return torch.empty_like(leaf, device="meta")
    # Schedules often compute with NumPy, and Python's own numbers hold these exactly.
    kind = type(leaf)
    if kind.__module__ == "numpy" and kind.__name__ in ("float64", "int64", "bool", "bool_"):
        return leaf.item()
    return leaf


def _dump(data: Any) -> bytes:
    torch.save(data, buffer := io.BytesIO())
    return buffer.getvalue()


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
