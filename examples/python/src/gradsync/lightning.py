"""gradsync under Lightning's `Trainer` and Fabric. See also `gradsync.pytorch_lightning`."""

from lightning.fabric.strategies.ddp import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from gradsync._strategies import wrap
from gradsync.torch import DistributedDataParallel


class GradsyncStrategy(DDPStrategy):
    """`DDPStrategy` with gradsync's wrapper, which gets the remaining keyword arguments."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return wrap(model, self.determine_ddp_device_ids(), self._ddp_kwargs)


class GradsyncFabricStrategy(FabricDDPStrategy):
    """The same for Fabric."""

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        return wrap(module, self._determine_ddp_device_ids(), self._ddp_kwargs)
