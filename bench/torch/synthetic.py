"""A model with a real one's gradient shapes, whose backward does nothing but write them."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn

RANKS = 2
GRADIENT_SETS = Path(__file__).resolve().parents[1] / "gradient_sets"
TINY = "tiny-x5000"

Shapes = Sequence[tuple[int, ...]]
# Starts a rank's process group from its rank, the size and the store, and returns its device.
Join = Callable[[int, int, str], torch.device]


def set_names() -> list[str]:
    return [*sorted(path.stem for path in GRADIENT_SETS.glob("*.txt")), TINY]


def read_shapes(name: str) -> list[tuple[int, ...]]:
    if name == TINY:
        return [(256,)] * 5000
    lines = (GRADIENT_SETS / f"{name}.txt").read_text().splitlines()
    return [tuple(map(int, line.split()[1:])) for line in lines if not line.startswith("#")]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, weight: torch.Tensor, value: float) -> torch.Tensor:
        ctx.fill = weight.shape, value
        return token + 0

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        return gradients[0], torch.full(*ctx.fill, device=gradients[0].device), None


class Synthetic(nn.Module):
    """Each gradient is filled with the rank plus one. A frozen layer takes no part in backward."""

    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.layers = [nn.Parameter(torch.ones(shape, device=device)) for shape in shapes]
        self.registered = nn.ParameterList(self.layers)

    def forward(self) -> torch.Tensor:
        token = torch.zeros((), requires_grad=True, device=self.device)
        value = dist.get_rank() + 1.0
        for weight in self.layers:
            if weight.requires_grad:
                token = _Layer.apply(token, weight, value)
        return token


def require_mean(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = parameter.grad
            if gradient is None or gradient.view(-1)[0] != (dist.get_world_size() + 1) / 2:
                raise AssertionError(f"the gradient of {name} is not the mean")


def join_gloo(rank: int, ranks: int, store: str) -> torch.device:
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    return torch.device("cpu")


def _rank_main(
    rank: int,
    ranks: int,
    join: Join,
    folder: str,
    work: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    torch.set_num_threads(1)
    device = join(rank, ranks, f"file://{folder}/store")
    torch.save(work(device, *arguments), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(
    work: Callable[..., Any], *arguments: Any, ranks: int = RANKS, join: Join = join_gloo
) -> list[Any]:
    """What `work(device, *arguments)` returns in each of the new processes."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank_main, (ranks, join, folder, work, arguments), nprocs=ranks)
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(ranks)]
