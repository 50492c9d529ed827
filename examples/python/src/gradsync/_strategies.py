"""What Lightning's strategies need to use the wrapper, under either of its package names."""

from typing import Any

from torch import nn

from gradsync.errors import UsageError
from gradsync.torch import DistributedDataParallel


def wrap(
    module: nn.Module, device_ids: list[int] | None, options: dict[str, Any]
) -> DistributedDataParallel:
    if options.get("main_grad"):
        raise UsageError("main_grad=True leaves .grad empty, so Lightning would update nothing.")
    return DistributedDataParallel(module, device_ids=device_ids, **options)
