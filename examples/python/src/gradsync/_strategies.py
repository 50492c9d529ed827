"""What Lightning's strategies need to use the wrapper, under either of its package names."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradsync.errors import UsageError
from gradsync.torch import DistributedDataParallel, ShardedOptimizer
from gradsync.torch._sharded import conversion


def wrap(
    module: nn.Module, device_ids: list[int] | None, options: dict[str, Any]
) -> DistributedDataParallel:
    if options.get("main_grad"):
        raise UsageError("main_grad=True leaves .grad empty, so Lightning would update nothing.")
    options = dict(options)
    conversion.check_option(options.pop("shard_optimizer", False))
    return DistributedDataParallel(module, device_ids=device_ids, **options)


def shard(optimizers: list[Optimizer], options: dict[str, Any]) -> list[Optimizer]:
    for optimizer in optimizers:
        conversion.shard_in_place(optimizer, options.get("shard_optimizer", False))
    return optimizers


def keep_for_saving(strategy: Any) -> None:
    """Lightning drops the wrapper after `fit`, but a later `save_checkpoint` needs its channel."""
    wrapper = strategy.model
    if isinstance(wrapper, DistributedDataParallel) and any(
        isinstance(optimizer, ShardedOptimizer) for optimizer in strategy.optimizers
    ):
        wrapper.require_backward_grad_sync = False
        strategy._last_wrapper = wrapper
