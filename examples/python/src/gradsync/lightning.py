"""gradsync under Lightning."""

from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from gradsync.errors import UsageError
from gradsync.torch import DistributedDataParallel


class GradsyncStrategy(DDPStrategy):
    """`DDPStrategy` with gradsync's wrapper, which gets the remaining keyword arguments."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        if self._ddp_kwargs.get("main_grad"):
            raise UsageError(
                "main_grad=True leaves .grad empty, so Lightning would update nothing."
            )
        return DistributedDataParallel(
            model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs
        )
