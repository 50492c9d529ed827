"""What would be lost with a rank, or would wait for it."""

import gc
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from gradsync.errors import UsageError
from gradsync.torch import _process
from gradsync.torch._dtensor import is_dtensor
from gradsync.torch._structure import parameters_of


def refuse(feature: str, reason: str, parameters: tuple[str, ...] = ()) -> NoReturn:
    raise UsageError(f"min_ranks cannot be used with {feature}: {reason}.", parameters=parameters)


def require_replicas(module: nn.Module, min_ranks: Any, expert_groups: Any) -> None:
    """Every rank must hold all that is trained."""
    if isinstance(min_ranks, bool) or not isinstance(min_ranks, int) or abs(min_ranks) >> 31:
        raise UsageError(f"min_ranks is {min_ranks!r}, but it must be a number of ranks.")
    if expert_groups:
        refuse("expert_groups", "an expert would be lost with its rank")
    for name, layer in module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm):
            refuse(f"the SyncBatchNorm {name!r}", "its collectives would wait for a lost rank")
    replicated = set(map(id, parameters_of(module).values()))
    for name, parameter in module.named_parameters():
        if is_dtensor(parameter):
            refuse(f"the DTensor {name!r}", "its other shards would be lost with a rank", (name,))
        if parameter.requires_grad and id(parameter) not in replicated:
            refuse(f"the ignored {name!r}", "it would be lost with its rank", (name,))


def require_local_optimizer(optimizer: Optimizer) -> None:
    """Not one of PyTorch's that communicate."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer"):
            refuse(f"a {kind.__name__}", "its collectives would wait for a lost rank")


def require_only_wrapper(is_elastic: bool) -> None:
    """Two would change their members at different points, and one without would end the job."""

    def conflicts() -> bool:
        return any(
            other.member is not None or (is_elastic and other.options.size > 1)
            for other in _process.engines()
            if other.is_open()
        )

    if conflicts():
        gc.collect()
        if conflicts():
            refuse("a second wrapper", "wrap the modules as one, or close the other wrapper first")
