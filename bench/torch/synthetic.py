"""A model with a real one's gradient shapes, whose backward does nothing but write them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn

RANKS = 2
GRADIENT_SETS = Path(__file__).resolve().parents[1] / "gradient_sets"
TINY = "tiny-x5000"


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
        return gradients[0], torch.full(*ctx.fill), None


class Synthetic(nn.Module):
    """Each gradient is filled with the rank's number. A frozen layer takes no part in backward."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        super().__init__()
        self.layers = [nn.Parameter(torch.ones(shape)) for shape in shapes]
        self.registered = nn.ParameterList(self.layers)

    def forward(self) -> torch.Tensor:
        token, value = torch.zeros((), requires_grad=True), float(dist.get_rank())
        for weight in self.layers:
            if weight.requires_grad:
                token = _Layer.apply(token, weight, value)
        return token


def require_mean(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = parameter.grad
            if gradient is None or gradient.view(-1)[0] != (RANKS - 1) / 2:
                raise AssertionError(f"the gradient of {name} is not the mean")


@contextlib.contextmanager
def _process_group(rank: int, folder: str) -> Iterator[None]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    yield
    dist.barrier()
    dist.destroy_process_group()


def _rank_main(
    rank: int, folder: str, work: Callable[..., Any], arguments: tuple[Any, ...]
) -> None:
    with _process_group(rank, folder):
        torch.save(work(*arguments), f"{folder}/{rank}.pt")


def on_ranks(work: Callable[..., Any], *arguments: Any) -> list[Any]:
    """What `work(*arguments)` returns in each of the new processes."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank_main, (folder, work, arguments), nprocs=RANKS)
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(RANKS)]
