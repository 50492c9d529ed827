"""What DistributedDataParallel does in a steady step. docs/gpu-budget.md has the derivation.

A step is a list of PyTorch's operations, by their own names.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from budget.cases import Case, Counts, most, total

MIB = 1 << 20
FP32 = 4
# MultiTensorApply.cuh, for two lists under CUDA 13. Older builds take 64 tensors and 320 chunks.
TENSORS_A_LAUNCH = 448
CHUNKS_A_LAUNCH = 2240
CHUNK = 65536


class Operation(NamedTuple):
    name: str
    counts: Counts


def kernel(name: str, read: int, written: int, launches: int = 1) -> Operation:
    return Operation(name, Counts(read, written, launches))


def all_reduce(size: int, ranks: int) -> Operation:
    sent = 2 * (ranks - 1) * size // ranks
    return Operation("allreduce_", Counts(size, size, launches=1, calls=1, sent=sent))


def broadcast(size: int, root: int, rank: int, ranks: int) -> Operation:
    read = size if rank == root else 0
    sent = 0 if (rank + 1) % ranks == root else size
    return Operation("broadcast_", Counts(read, size, launches=1, calls=1, sent=sent))


def assign_buckets(sizes: Sequence[int], order: Iterable[int]) -> list[list[int]]:
    """A bucket is closed once it holds its limit or more: 1 MiB for the first, then 25 MiB."""
    buckets: list[list[int]] = []
    room = 0
    for i in order:
        if room <= 0:
            room = 25 * MIB if buckets else MIB
            buckets.append([])
        buckets[-1].append(i)
        room -= sizes[i] * FP32
    return buckets


def buckets_of(case: Case) -> list[list[int]]:
    if finds_unused(case):  # then the buckets are never rebuilt in the order of arrival
        return assign_buckets(case.sizes, range(len(case.sizes)))[::-1]
    return assign_buckets(case.sizes, case.arrivals(0))


def finds_unused(case: Case) -> bool:
    return case.form in ("unused", "late")


def foreach_launches(sizes: Iterable[int]) -> int:
    launches = tensors = chunks = 0
    for size in sizes:
        full, chunks = divmod(chunks + -(-size // CHUNK), CHUNKS_A_LAUNCH)
        launches += full
        tensors = min(chunks, 1) if full else tensors + 1
        if tensors == TENSORS_A_LAUNCH:
            launches, tensors, chunks = launches + 1, 0, 0
    return launches + (chunks > 0)


def gradients(case: Case, rank: int, batched: bool) -> Iterator[Operation]:
    sizes, used = case.sizes, set(case.arrivals(rank))
    hooked = case.form == "bf16 wire"  # with a hook, the reducer does not divide
    for bucket in buckets_of(case):
        present = [sizes[i] for i in bucket if i in used]
        whole = FP32 * sum(sizes[i] for i in bucket)
        yield from (kernel("zero_", 0, FP32 * sizes[i]) for i in bucket if i not in used)
        if not batched:
            yield from (kernel("copy_" if hooked else "mul", FP32 * n, FP32 * n) for n in present)
        elif present:
            copied = FP32 * sum(present)
            yield kernel("_foreach_copy_", copied, copied, foreach_launches(present))
        if hooked:
            yield kernel("_to_copy", whole, whole // 2)
            yield kernel("div_", whole // 2, whole // 2)
            yield all_reduce(whole // 2, case.ranks)
            yield kernel("copy_", whole // 2, whole)
            continue
        if batched:
            yield kernel("div_", whole, whole)
        yield all_reduce(whole, case.ranks)


def used_map(case: Case, rank: int) -> Iterator[Operation]:
    size = 4 * len(case.sizes)
    yield kernel("upload", 0, size)
    yield all_reduce(size, case.ranks)
    if len(case.arrivals(rank)) < len(case.sizes):
        yield Operation("download", Counts(read=size, launches=1, waits=1, trips=1))


def buffers(case: Case, rank: int) -> Iterator[Operation]:
    statistics = [FP32 * channels for channels in case.batch_norms] * 2
    counters = [8] * len(case.batch_norms)
    for sizes in filter(None, (statistics, counters)):
        yield kernel("cat", sum(sizes), sum(sizes))
        yield broadcast(sum(sizes), 0, rank, case.ranks)
        yield from (kernel("copy_", size, size) for size in sizes)


def owned_bytes(case: Case) -> list[int]:
    """ZeroRedundancyOptimizer gives each tensor, largest first, to the rank that has least."""
    owned = [0] * case.ranks
    for size in sorted(case.sizes, reverse=True):
        owned[owned.index(min(owned))] += FP32 * size
    return owned


def parameter_shards(case: Case, rank: int) -> Iterator[Operation]:
    for root, size in enumerate(owned_bytes(case)):
        yield broadcast(size, root, rank, case.ranks)


def clipped_update(case: Case, rank: int) -> Iterator[Operation]:
    """The large passes of clip_grad_norm_ and a fused AdamW, in as few launches as they can."""

    def launches(size: int) -> int:
        return -(-size // (FP32 * CHUNK * CHUNKS_A_LAUNCH))

    whole, own = FP32 * sum(case.sizes), owned_bytes(case)[rank]
    yield kernel("_foreach_norm", whole, 0, launches(whole))
    yield kernel("_foreach_mul_", whole, whole, launches(whole))
    yield kernel("_fused_adamw_", 4 * own, 3 * own, launches(own))


def step(case: Case, rank: int, batched: bool) -> Iterator[Operation]:
    yield from buffers(case, rank)
    yield from gradients(case, rank, batched)
    if finds_unused(case):
        yield from used_map(case, rank)
    if case.form == "optimizer":
        yield from clipped_update(case, rank)
    if case.form in ("sharded", "optimizer"):
        yield from parameter_shards(case, rank)


@cache
def counts(case: Case) -> Counts:
    """`batched_grad_copy` saves launches and costs bytes. Each count is the lower of the two."""
    settings = [
        most(total(each.counts for each in step(case, rank, batched)) for rank in range(case.ranks))
        for batched in (False, True)
    ]
    return Counts(*map(min, *settings))
