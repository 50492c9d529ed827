"""A process group of a job's current members."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from gradsync import _C
from gradsync.errors import PeerError, UsageError
from gradsync.torch._elastic.transfer import bytes_of

if TYPE_CHECKING:
    from gradsync.torch._elastic.member import Member

_COMBINATIONS: dict[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    dist.ReduceOp.SUM: torch.add,
    dist.ReduceOp.AVG: torch.add,
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.MIN: torch.minimum,
    dist.ReduceOp.MAX: torch.maximum,
    dist.ReduceOp.BAND: torch.bitwise_and,
    dist.ReduceOp.BOR: torch.bitwise_or,
    dist.ReduceOp.BXOR: torch.bitwise_xor,
}


class MembersGroup(dist.ProcessGroup):
    """Its collectives go through the host, and are run again if a rank is lost in them.

    Its ranks change at the same point on every member: at a change of membership, or after a
    collective that fewer ranks have completed.
    """

    def __init__(self, member: "Member", rank: int, size: int) -> None:
        super().__init__(rank, max(size, rank + 1))
        self._member = weakref.ref(member)
        self._own = rank
        self._ranks = sorted({*range(size), rank})
        weakref.finalize(member, _numbering().pop, self, None)

    def set_ranks(self, ranks: list[int]) -> None:
        self._ranks = ranks
        _numbering()[self] = {rank: index for index, rank in enumerate(ranks)}

    def ranks(self) -> list[int]:
        return list(self._ranks)

    def rank(self) -> int:
        return self._ranks.index(self._own)

    def size(self) -> int:
        return len(self._ranks)

    @torch.no_grad()
    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        op = dist.ReduceOp.SUM if opts is None else opts.reduceOp.op
        if op not in _COMBINATIONS:
            _refuse(f"all_reduce with {op}")
        for tensor in tensors:
            if op == dist.ReduceOp.AVG and not tensor.is_floating_point():
                _refuse(f"the mean of {tensor.dtype}")
            rows = self.gather_rows(tensor, f"all_reduce with {op}")
            if tensor.is_floating_point():
                rows = rows.double()
            total = functools.reduce(_COMBINATIONS[op], rows)
            total = total / len(rows) if op == dist.ReduceOp.AVG else total
            tensor.copy_(total.to(tensor.dtype))
        return _done(tensors)

    @torch.no_grad()
    def broadcast(self, tensors: list[torch.Tensor], opts: Any) -> Any:  # type: ignore[override]
        if not 0 <= opts.rootRank < self.size():
            raise UsageError(f"a group of {self.size()} ranks has no rank {opts.rootRank}.")
        root = self._ranks[opts.rootRank]
        for tensor in tensors:
            call = _describe(f"broadcast with src={root}", tensor)
            ranks, result = self._membership().broadcast(bytes_of(tensor), root, call)
            self.set_ranks(ranks)
            if result is None:
                raise PeerError(f"rank {root} was lost before it could broadcast.", ranks=[root])
            tensor.copy_(result.view(tensor.dtype).view(tensor.shape))
        return _done(tensors)

    @torch.no_grad()
    def allgather(  # type: ignore[override]
        self, outputs: list[list[torch.Tensor]], tensors: list[torch.Tensor], opts: Any = None
    ) -> Any:
        for places, tensor in zip(outputs, tensors, strict=True):
            self._require_room(sum(one.numel() for one in places), tensor)
            for place, row in zip(places, self._gather_from_all(tensor), strict=True):
                place.copy_(row.view(place.shape))
        return _done(outputs[0])

    @torch.no_grad()
    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Any:
        self._require_room(output.numel(), tensor)
        output.copy_(self._gather_from_all(tensor).view(output.shape))
        return _done([output])

    _allgather_base = all_gather_single  # type: ignore[assignment]

    def barrier(self, opts: Any = None) -> Any:
        self.gather_rows(torch.empty(0, device="cpu"), "barrier")
        return _done([])

    def _membership(self) -> _C.Membership:
        if (member := self._member()) is None:
            raise UsageError("this process group has ended with its wrapper.")
        member.require_joined("a collective")
        return member.membership

    def gather_rows(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        ranks, rows = self._membership().gather(bytes_of(tensor), _describe(name, tensor))
        self.set_ranks(ranks)
        return bytes_of(rows).view(tensor.dtype).view(len(ranks), *tensor.shape)

    def _gather_from_all(self, tensor: torch.Tensor) -> torch.Tensor:
        expected = self._ranks
        rows = self.gather_rows(tensor, "all_gather")
        if lost := [rank for rank in expected if rank not in self._ranks]:
            raise PeerError(
                f"all_gather has no values of the lost ranks {lost}. Every member gets this "
                "error, and can call it again for the group's new size.",
                ranks=lost,
            )
        return rows

    def _require_room(self, elements: int, tensor: torch.Tensor) -> None:
        if elements != self.size() * tensor.numel():
            raise UsageError(
                f"all_gather was given room for {elements} elements, but the group has "
                f"{self.size()} ranks with {tensor.numel()} each."
            )


def _numbering() -> dict[Any, dict[int, int]]:
    """By which `torch.distributed` finds a `src` in a group."""
    return dist.distributed_c10d._world.pg_group_ranks


def _describe(name: str, tensor: torch.Tensor) -> str:
    return f"{name} of {tensor.numel()} {tensor.dtype}"


def _done(result: list[torch.Tensor]) -> Any:
    future = torch.futures.Future[Any]()
    future.set_result(result)
    return _create_work_from_future(future)


def _refuse(what: str, /, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise UsageError(
        f"with min_ranks the wrapper's process_group cannot do {what}. It has all_reduce, "
        "broadcast, all_gather and barrier."
    )


for _name in (
    *("reduce", "gather", "scatter", "send", "recv", "recv_anysource", "monitored_barrier"),
    *("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    *("alltoall", "alltoall_base", "all_to_all_single", "allreduce_coalesced"),
):
    setattr(MembersGroup, _name, staticmethod(functools.partial(_refuse, _name)))
