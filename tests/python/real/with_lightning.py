"""Trains a model with an unused layer under Lightning, then resumes it with manual optimization."""

import os
import sys
from pathlib import Path

import lightning
import torch
from gradsync.lightning import GradsyncStrategy
from gradsync.torch import ShardedOptimizer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

folder = Path(sys.argv[1])
ranks = int(os.environ.get("WORLD_SIZE", "1"))
sharded = sys.argv[2] == "sharded"


class Model(lightning.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        self.stem, self.cell, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.automatic_optimization = automatic

    def training_step(self, x, index):
        y = self.stem(x)
        for _ in range(2):
            y = checkpoint(self.cell, y.tanh(), use_reentrant=True)
        loss = (y - x).square().mean()
        if not self.automatic_optimization:
            optimizer = self.optimizers()
            with optimizer.toggle_model(sync_grad=index % 2 == 1):
                self.manual_backward(loss / 2)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def on_train_end(self):
        # Lightning's proxy would otherwise give one rank's shards for the whole state.
        assert isinstance(self.optimizers(), ShardedOptimizer) == (sharded and ranks > 1)
        if ranks > 1:  # one step for each of the optimizer's
            assert self.trainer.strategy.model.report().step == (
                7 if self.automatic_optimization else 3
            )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


def train(result, resume_from=None):
    torch.manual_seed(0)
    model, data = Model(automatic=resume_from is None), torch.randn(32, 8)
    strategy = GradsyncStrategy(shard_optimizer=True) if sharded else GradsyncStrategy()
    trainer = lightning.Trainer(
        strategy=strategy if ranks > 1 else "auto",
        accelerator="cpu",
        devices=ranks,
        max_epochs=2,
        accumulate_grad_batches=2 if model.automatic_optimization else 1,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        use_distributed_sampler=False,
        logger=False,
    )
    loader = DataLoader(data[trainer.global_rank :: ranks], batch_size=4 // ranks)
    trainer.fit(model, loader, ckpt_path=resume_from)
    assert isinstance(trainer.optimizers[0], ShardedOptimizer) == (sharded and ranks > 1)
    trainer.save_checkpoint(folder / "last.ckpt")
    if trainer.is_global_zero:
        assert len(torch.load(folder / "last.ckpt")["optimizer_states"][0]["state"]) == 4
        torch.save(model.state_dict(), folder / result)
    trainer.strategy.barrier()


train("final.pt")
train("resumed.pt", folder / "epoch=0.ckpt")
