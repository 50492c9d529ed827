"""`gradsync.lightning` for the packages `pytorch_lightning` and `lightning_fabric`."""

from typing import Any

from lightning_fabric.strategies.ddp import DDPStrategy as FabricDDPStrategy
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

from gradsync._strategies import keep_for_saving, shard, wrap
from gradsync.torch import DistributedDataParallel


class GradsyncStrategy(DDPStrategy):
    """`DDPStrategy` with gradsync's wrapper, which gets the remaining keyword arguments.

    With `shard_optimizer=True` the optimizers become `ShardedOptimizer`s. For a class that gradsync
    does not know, pass its `sharding` instead of `True`.
    """

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return wrap(model, self.determine_ddp_device_ids(), self._ddp_kwargs)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        # The assignment renews Lightning's proxies, which imitate the optimizers' classes.
        self.optimizers: list[Optimizer] = shard(self.optimizers, self._ddp_kwargs)

    def teardown(self) -> None:
        keep_for_saving(self)
        super().teardown()


class GradsyncFabricStrategy(FabricDDPStrategy):
    """The same for Fabric."""

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        return wrap(module, self._determine_ddp_device_ids(), self._ddp_kwargs)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        shard([optimizer], self._ddp_kwargs)
        return optimizer
