"""gradsync under the Hugging Face `Trainer`, and under Accelerate."""

import functools
from typing import Any, TypeVar

import torch

from gradsync.errors import UsageError
from gradsync.torch import DistributedDataParallel

Owner = TypeVar("Owner")


def use_gradsync(trainer: Owner, **options: Any) -> Owner:
    """Makes a `Trainer` or an `Accelerator` wrap its models with gradsync, and returns it.

    `options` go to `DistributedDataParallel`, beside the trainer's own DDP settings.
    """
    accelerator: Any = getattr(trainer, "accelerator", trainer)
    if not hasattr(accelerator, "prepare_model"):
        raise UsageError(f"use_gradsync needs a Trainer or an Accelerator, not {type(trainer)}.")
    if options.get("main_grad"):
        raise UsageError("main_grad=True leaves .grad empty, so the trainer would update nothing.")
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
