"""gradsync under the Hugging Face `Trainer`, and under Accelerate."""

import functools
from typing import Any, TypeVar

import torch

from gradsync.errors import UsageError
from gradsync.torch import DistributedDataParallel
from gradsync.torch._sharded import conversion

Owner = TypeVar("Owner")


def use_gradsync(trainer: Owner, *, shard_optimizer: bool | str = False, **options: Any) -> Owner:
    """Makes a `Trainer` or an `Accelerator` wrap its models with gradsync, and returns it.

    `options` go to `DistributedDataParallel`, beside the trainer's own DDP settings.
    `shard_optimizer` makes its optimizers `ShardedOptimizer`s. It is `True`, or the `sharding` of
    a class that gradsync does not know.
    """
    accelerator: Any = getattr(trainer, "accelerator", trainer)
    if not hasattr(accelerator, "prepare_model"):
        raise UsageError(f"use_gradsync needs a Trainer or an Accelerator, not {type(trainer)}.")
    if options.get("main_grad"):
        raise UsageError("main_grad=True leaves .grad empty, so the trainer would update nothing.")
    conversion.check_option(shard_optimizer)
    if shard_optimizer and accelerator.num_processes > 1:
        _shard_optimizers(trainer, accelerator, shard_optimizer)
    prepare_model = accelerator.prepare_model

    class Configured(DistributedDataParallel):
        def __init__(self, module: torch.nn.Module, **settings: Any) -> None:
            super().__init__(module, **{**settings, **options})

    @functools.wraps(prepare_model)
    def prepare_with_gradsync(*args: Any, **kwargs: Any) -> Any:
        # Accelerate has no setting for the class. It looks this name up as it wraps.
        names = vars(torch.nn.parallel)
        original = names["DistributedDataParallel"]
        names["DistributedDataParallel"] = Configured
        try:
            return prepare_model(*args, **kwargs)
        finally:
            names["DistributedDataParallel"] = original

    accelerator.prepare_model = prepare_with_gradsync
    return trainer


def _shard_optimizers(trainer: Any, accelerator: Any, option: bool | str) -> None:
    prepare_optimizer = accelerator.prepare_optimizer

    @functools.wraps(prepare_optimizer)
    def prepare_sharded(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            conversion.shard_in_place(optimizer, option)
        return prepare_optimizer(optimizer, *args, **kwargs)

    def before_save_state(*_args: Any) -> None:
        for optimizer in accelerator._optimizers:
            conversion.consolidate(optimizer, accelerator.project_configuration.save_on_each_node)

    accelerator.prepare_optimizer = prepare_sharded
    accelerator.register_save_state_pre_hook(before_save_state)
    if trainer is accelerator:
        return
    save = trainer._save_optimizer_and_scheduler

    @functools.wraps(save)
    def save_whole(*args: Any, **kwargs: Any) -> Any:
        conversion.consolidate(trainer.optimizer, trainer.args.save_on_each_node)
        return save(*args, **kwargs)

    trainer._save_optimizer_and_scheduler = save_whole
