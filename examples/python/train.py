"""Trains a model that PyTorch's DDP rejects: each batch takes its own way through the layers.

torchrun --standalone --nproc-per-node 2 train.py
"""

import os

import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from torch import nn
from torch.utils.checkpoint import checkpoint


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(16, 64)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4))
        self.head = nn.Linear(64, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for index in torch.randint(len(self.experts), (2,)).tolist():
            x = x + checkpoint(self.experts[index], x, use_reentrant=True)
        prediction: torch.Tensor = self.head(x)
        return prediction


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(dist.get_rank())

    model = DistributedDataParallel(Experts().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(201):
        x = torch.randn(32, 16, device=device)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    if dist.get_rank() == 0:
        print(model.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
