"""The norm of gradients of which each rank reads only its own shards."""

import math
from collections.abc import Mapping

import torch

from gradsync.torch._engine import Engine
from gradsync.torch._sharded.partial import Part, scale_markers
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.split import is_dense

Gradients = Mapping[Shard, torch.Tensor | Part]


def global_norm(engine: Engine, gradients: Gradients, order: float) -> torch.Tensor:
    """Collective, but among ranks that have joined the others have whole gradients instead."""
    is_alone = bool(engine.joined.ranks) or engine.options.size == 1
    tensors = []
    for shard, gradient in gradients.items():
        if isinstance(gradient, Part):
            values = gradient.values()
        elif shard.split is None:  # every rank has it
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            values = values if is_alone or shard.rank == 0 else None
        else:
            values = gradient if is_alone else shard.of(gradient)
        if values is not None and values.numel() > 0:
            tensors.append(values.detach())
    total = _power_of_norm(engine, tensors, order)
    if not is_alone:
        everyone = Peers(engine).values_of(total)
        total = everyone.max() if order == math.inf else everyone.sum()
    is_wide = any(s.parameter.dtype in (torch.float64, torch.complex128) for s in gradients)
    norm = total if order == math.inf else total.pow(1 / order)
    return norm if is_wide else norm.float()


def _power_of_norm(engine: Engine, tensors: list[torch.Tensor], order: float) -> torch.Tensor:
    if order == 2:
        packed = [t if is_dense(t) else t.contiguous() for t in tensors]
        return engine.handle.squared_norm(packed)
    norms = [torch.zeros((), dtype=torch.float64, device=engine.device)]
    for tensor in tensors:
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        norms.append(torch.linalg.vector_norm(tensor, order, dtype=dtype).double())
    return torch.stack(norms).max() if order == math.inf else torch.stack(norms).pow(order).sum()


def scale(gradients: Gradients, factor: torch.Tensor) -> None:
    parts = [gradient for gradient in gradients.values() if isinstance(gradient, Part)]
    for part in parts:
        part.scale_later(factor)
    scale_markers(parts, factor)
    if whole := [gradient for gradient in gradients.values() if not isinstance(gradient, Part)]:
        for sparse in (gradient for gradient in whole if gradient.is_sparse):
            sparse.mul_(factor)
        if dense := [gradient for gradient in whole if not gradient.is_sparse]:
            torch._foreach_mul_(dense, factor)
