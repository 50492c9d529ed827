"""Trains one model in each named way, on two ranks, and compares it with a plain loop.

Only the ways that end in "strategy" mention gradsync. The others are DDP scripts, which would fail
on this model if `-m gradsync` did not reach them.
"""

import importlib
import os
import sys
import tempfile

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

DATA = torch.randn(8, 2, 8, generator=torch.Generator().manual_seed(0))  # by batch and rank
PACKAGE = os.environ.get("LIGHTNING_PACKAGE", "lightning")
lightning = importlib.import_module(PACKAGE)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.cell, self.unused = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, labels=None):
        y = self.stem(x)
        for _ in range(2):
            y = checkpoint(self.cell, y.tanh(), use_reentrant=True)
        return {"loss": (y - x).square().mean()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def check(way, model):
    alone = Model()
    optimizer = sgd(alone)
    for two_batches in DATA.split(2):
        optimizer.zero_grad()
        alone(two_batches)["loss"].backward()
        optimizer.step()
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    gap = max((p - q).abs().max().item() for p, q in pairs)
    assert gap < 1e-5, f"{way}: off by {gap}"
    os.write(1, f"\nchecked {way}: {gap:.1e}\n".encode())


class Task(lightning.LightningModule):
    def __init__(self, way, automatic):
        super().__init__()
        self.model, self.way, self.automatic_optimization = Model(), way, automatic

    def train_dataloader(self):
        return DataLoader(DATA[:, self.global_rank])

    def training_step(self, x, index):
        loss = self.model(x)["loss"]
        if not self.automatic_optimization:
            optimizer = self.optimizers()
            with optimizer.toggle_model(sync_grad=index % 2 == 1):
                self.manual_backward(loss / 2)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def on_train_end(self):
        assert self.trainer.strategy.model.report().step == 3
        check(self.way, self.model)

    def configure_optimizers(self):
        return sgd(self)


def fit(way, strategy, automatic=True):
    lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        accumulate_grad_batches=2 if automatic else 1,
        use_distributed_sampler=False,
        barebones=True,
    ).fit(Task(way, automatic))


def with_fabric(way, strategy):
    package = lightning if PACKAGE == "lightning" else importlib.import_module("lightning_fabric")
    fabric = package.Fabric(strategy=strategy, accelerator="cpu", devices=2)
    fabric.launch()
    module = Model()
    model, optimizer = fabric.setup(module, sgd(module))
    for index, x in enumerate(DATA[:, fabric.global_rank]):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(model(x)["loss"] / 2)
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert model._forward_module.report().step == 3
    assert hasattr(optimizer, "consolidate_state_dict") == way.startswith("sharded")
    check(way, module)


def with_accelerate(way):
    from accelerate import Accelerator

    accelerator, module = Accelerator(cpu=True), Model()
    model, optimizer = accelerator.prepare(module, sgd(module))
    for step, (first, second) in enumerate(DATA[:, accelerator.process_index].split(2)):
        with accelerator.no_sync(model):
            loss = model(first)["loss"] / 2
            if step % 2:
                accelerator.backward(loss)
            else:
                later, loss = loss, model(second)["loss"] / 2
                accelerator.backward(loss)
        if step % 2:
            accelerator.backward(model(second)["loss"] / 2)
        else:
            with accelerator.trigger_sync_in_backward(model):
                accelerator.backward(later)
        optimizer.step()
        optimizer.zero_grad()
    assert model.report().step == 3 and accelerator.unwrap_model(model) is module
    check(way, module)


def with_sharding_accelerator(way):
    from accelerate import Accelerator
    from gradsync.huggingface import use_gradsync

    accelerator, module = use_gradsync(Accelerator(cpu=True), shard_optimizer=True), Model()
    optimizer = sgd(module)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
    model, prepared = accelerator.prepare(module, optimizer)
    for step, batch in enumerate(DATA[:, accelerator.process_index].split(2)):
        accelerator.backward(model(batch)["loss"])
        prepared.step()
        prepared.zero_grad()
        scheduler.step()
        if step == 1:
            accelerator.save_state("state")
            accelerator.wait_for_everyone()
            optimizer.state.clear()
            accelerator.load_state("state")
    assert type(optimizer).__name__ == "ShardedOptimizer"
    check(way, module)


def with_trainer(way):
    from transformers import Trainer, TrainingArguments

    module = Model()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to=[],
        )
        data = [{"x": x} for x in DATA.flatten(0, 1)]
        trainer = Trainer(module, arguments, train_dataset=data, optimizers=(sgd(module), None))
        trainer.train()
    assert trainer.model_wrapped.report().step == 3
    check(way, module)


def ours():
    return importlib.import_module(f"gradsync.{PACKAGE}")


def static_strategy():
    strategies = getattr(lightning, "pytorch", lightning).strategies
    return strategies.DDPStrategy(static_graph=True)


WAYS = {
    "fit": lambda way: fit(way, "ddp"),
    "fit_by_hand": lambda way: fit(way, static_strategy(), automatic=False),
    "fit_spawned": lambda way: fit(way, "ddp_spawn"),
    "fabric": lambda way: with_fabric(way, "ddp"),
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "fit_strategy": lambda way: fit(way, ours().GradsyncStrategy()),
    "fabric_strategy": lambda way: with_fabric(way, ours().GradsyncFabricStrategy()),
    "sharded_fabric_strategy": lambda way: with_fabric(
        way, ours().GradsyncFabricStrategy(shard_optimizer=True)
    ),
    "sharded_accelerate_strategy": with_sharding_accelerator,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name == "patch":
            importlib.import_module("gradsync").patch()
        else:
            WAYS[name](name)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
