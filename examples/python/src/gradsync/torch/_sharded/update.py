"""One update: each rank steps its shards, and the ranks gather the parameters."""

import functools
import os
import socket
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from gradsync.torch._engine import Engine
from gradsync.torch._sharded.gradient_writes import GradientWrites
from gradsync.torch._sharded.inner import Group, Inner, States
from gradsync.torch._sharded.partial import Part
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.split import laid_out_like

STAGE = 1 << 22  # elements that a rank updates before their gather starts

Gradients = Mapping[Shard, torch.Tensor | Part]


def update(
    engine: Engine,
    inner: Inner,
    groups: Sequence[tuple[Group, Sequence[Shard]]],
    states: States,
    gradients: Gradients,
    found_inf: torch.Tensor | None,
) -> None:
    """Collective. On a GPU it returns once PyTorch's stream waits for the last gather."""
    stages = _stages(list(gradients)) if inner.is_pytorchs else [list(gradients)]
    scaling = {} if found_inf is None else {"found_inf": found_inf}
    writes = GradientWrites(inner, groups, gradients)
    try:
        with _Gathers(engine, len(stages)) as gather:
            for stage in stages:
                mine = {shard: gradients[shard] for shard in stage if shard.is_held}
                _update_shards(inner, groups, states, mine, scaling, writes)
                gather(stage)
        writes.share(engine)
    except BaseException as error:
        if engine.options.size > 1:  # the replicas differ now, and the peers may be waiting
            engine.close(f"its sharded optimizer raised {error!r}")
        raise
    torch.autograd.graph.increment_version([shard.parameter for shard in gradients])
    for shard in gradients:
        shard.was_updated = shard.was_stepped = True


def _stages(shards: list[Shard]) -> list[list[Shard]]:
    """Each gives every rank about the same work, even if they own whole tensors."""
    stages: dict[int, list[Shard]] = {}
    loads: dict[int, int] = {}
    for shard in shards:
        counts = [] if shard.split is None else shard.split.counts
        busy = [loads.get(rank, 0) for rank, count in enumerate(counts) if count]
        stages.setdefault(max(busy, default=0) // STAGE, []).append(shard)
        loads |= {rank: loads.get(rank, 0) + count for rank, count in enumerate(counts)}
    return [stages[number] for number in sorted(stages)]


def _update_shards(
    inner: Inner,
    groups: Sequence[tuple[Group, Sequence[Shard]]],
    states: States,
    gradients: Gradients,
    scaling: dict[str, torch.Tensor],
    writes: GradientWrites,
) -> None:
    if inner.is_pytorchs:
        groups = [(group, [s for s in shards if s in gradients]) for group, shards in groups]
    for shard in gradients:
        shard.follow_parameter()
    factor = _foldable_factor(inner, groups, gradients)
    if factor is not None:
        scaling = {**scaling, "grad_scale": factor.reciprocal()}
    try:
        for shard, gradient in gradients.items():
            if isinstance(gradient, Part) and factor is None:
                gradient.values()
            own = shard.own_gradient(gradient)
            shard.tensor.grad = laid_out_like(shard.tensor, own, shard.tensor.dtype)
        writes.before_step()
        inner.step(groups, states, scaling)
        writes.after_step()
    finally:
        for shard, gradient in gradients.items():
            shard.tensor.grad = None
            if isinstance(gradient, Part):
                gradient.factor = None  # the fused kernel stores the scaled gradient
    if masters := [shard for shard in gradients if shard.has_master]:
        torch._foreach_copy_([shard.own for shard in masters], [shard.tensor for shard in masters])


def _foldable_factor(
    inner: Inner, groups: Sequence[tuple[Group, Sequence[Shard]]], gradients: Gradients
) -> torch.Tensor | None:
    """The factor of all these gradients, if fused Adam can apply it as it reads them."""
    if inner.optimizer_class not in (torch.optim.Adam, torch.optim.AdamW):
        return None
    factor = getattr(next(iter(gradients.values()), None), "factor", None)
    if factor is None or factor.dtype != torch.float32:
        return None
    folds = all(group.get("fused") for group, _ in groups) and all(
        isinstance(part, Part)
        and part.factor is factor
        and not part.is_whole
        and part.stored is not None
        and part.stored.dtype == shard.tensor.dtype == torch.float32
        and part.stored.stride() == shard.tensor.stride()
        for shard, part in gradients.items()
    )
    return factor if folds else None


_is_on_one_host: "weakref.WeakKeyDictionary[Engine, bool]" = weakref.WeakKeyDictionary()


def _thread_gains(engine: Engine) -> bool:
    """Whether gathering on a thread is faster. On one host a gather only copies memory, so the
    thread needs a spare core. Collective the first time."""
    if engine not in _is_on_one_host:
        (_is_on_one_host[engine],) = Peers(engine).compare(socket.gethostname())
    busy = engine.options.size * torch.get_num_threads()
    return not _is_on_one_host[engine] or busy < (os.cpu_count() or 1)


class _Gathers:
    """Runs each stage's gather beside the later updates: on a GPU's own stream, or on a thread."""

    def __init__(self, engine: Engine, stages: int) -> None:
        self._handle = engine.handle
        self._is_alone = engine.options.size == 1
        could_overlap = engine.device.type == "cpu" and stages > 1 and not self._is_alone
        has_thread = could_overlap and _thread_gains(engine)
        self._pool = ThreadPoolExecutor(1, "gradsync-gather") if has_thread else None
        self._started: list[Future[None]] = []

    def __enter__(self) -> Callable[[Sequence[Shard]], None]:
        return self._start

    def _start(self, stage: Sequence[Shard]) -> None:
        tensors = [(s.parameter, s.split.bounds) for s in stage if s.split is not None]
        start = functools.partial(self._handle.start_gather, tensors)
        if self._pool is not None:
            self._started.append(self._pool.submit(start))
        elif not self._is_alone:
            start()

    def __exit__(self, kind: Any, _error: Any, _traceback: Any) -> None:
        try:
            if kind is None:
                for future in self._started:
                    future.result()
                self._handle.finish_gather()
        finally:
            if self._pool is not None:
                self._pool.shutdown(wait=False, cancel_futures=True)
