"""The steps that the budget covers, and what is counted in them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
MODELS = ("ResNet-50", "BERT-base", "GPT-2", "tiny", "7B")
RANKS = (2, 8)
NATIVE = "C++"
WRAPPER = "PyTorch"
FORMS = {
    NATIVE: (
        "default",
        "main grad",
        "bf16 wire",
        "sharded",
        "optimizer",
        "by arrival",
        "unused",
        "late",
    ),
    WRAPPER: ("default", "main grad", "bf16 wire", "unused", "late"),
}


class Counts(NamedTuple):
    """What one rank does in one step. docs/gpu-budget.md defines each."""

    read: int = 0
    written: int = 0
    launches: int = 0
    calls: int = 0
    sent: int = 0
    waits: int = 0
    threads: int = 0
    trips: int = 0


def total(parts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*parts, strict=True)))


def most(ranks: Iterable[Counts]) -> Counts:
    """Each count on the rank where it is largest."""
    return Counts(*map(max, zip(*ranks, strict=True)))


@cache
def tensors_of(model: str) -> dict[str, int]:
    """Each parameter's number of elements, in registration order."""
    if model == "tiny":
        return {f"w{i}": 256 for i in range(5000)}
    if model == "sample":  # small enough to run with data
        return dict(list(tensors_of("ResNet-50").items())[:51])
    if model == "7B":  # the shapes of Llama 2
        width, hidden, words = 4096, 11008, 32000
        layer = [width * width] * 4 + [width * hidden] * 3 + [width] * 2
        sizes = [words * width, *layer * 32, width, words * width]
        return {f"w{i}": size for i, size in enumerate(sizes)}
    stem = {"ResNet-50": "resnet50", "BERT-base": "bert-base", "GPT-2": "gpt2"}[model]
    lines = (ROOT / f"bench/gradient_sets/{stem}.txt").read_text().splitlines()
    rows = [line.split() for line in lines if not line.startswith("#")]
    return {name: math.prod(map(int, shape)) for name, *shape in rows}


@cache
def autograd_order(model: str) -> list[int]:
    """The order in which PyTorch yields the gradients: nearly the reverse of registration."""
    names, sizes = list(tensors_of(model)), list(tensors_of(model).values())
    if model == "7B":  # a layer registers its two norms last, but uses each before some matrices
        layer = (6, 5, 4, 8, 3, 2, 1, 0, 7)
        return [290, 289, *(1 + 9 * n + i for n in reversed(range(32)) for i in layer), 0]
    order = list(range(len(names)))
    for i in range(1, len(names)):
        if names[i].endswith("bias") and sizes[i] == sizes[i - 1]:  # a norm's weight comes first
            order[i - 1 : i + 1] = i, i - 1
    if model == "BERT-base":  # it looks up token types before positions
        order[1:3] = 2, 1
    return order[::-1]


@dataclass(frozen=True)
class Case:
    api: str
    form: str
    model: str
    ranks: int

    @property
    def sizes(self) -> list[int]:
        return list(tensors_of(self.model).values())

    @property
    def batch_norms(self) -> list[int]:
        """The channels of each layer that has running statistics. A C++ reducer sees no buffers."""
        if self.api != WRAPPER or self.model not in ("ResNet-50", "sample"):
            return []
        tensors = tensors_of(self.model).items()
        return [size for name, size in tensors if name.endswith("bias") and name != "fc.bias"]

    @property
    def late(self) -> list[int]:
        """The parameters that get a second contribution, unforeseen, when all others have come."""
        return [len(self.sizes) - 1] if self.form == "late" else []

    def arrivals(self, rank: int) -> Sequence[int]:
        """The parameters that a rank uses, in the order in which their gradients arrive."""
        order: Sequence[int] = range(len(self.sizes))[::-1]
        if self.api == WRAPPER or self.form == "by arrival":
            order = autograd_order(self.model)
        return [i for i in order if self.form != "unused" or (i + rank) % 10 != 0]


def cases_of(api: str, form: str) -> list[Case]:
    return [Case(api, form, model, ranks) for model in MODELS for ranks in RANKS]
