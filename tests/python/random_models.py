"""The models and passes that the random programs draw."""

from dataclasses import dataclass

import torch
from ranks import D, boom, linear, loss, reentrant
from torch import nn
from torch.utils.checkpoint import checkpoint


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(x.view(-1, 2, 2, 2)).reshape(x.shape)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, D, sparse=True)

    def forward(self, x):
        return x + self.table((x[:, 0].detach().abs() * 7).long() % 20)


class Odd(nn.Module):
    """Parameters that are double, complex, without dimensions, and empty."""

    def __init__(self):
        super().__init__()
        self.double_ = nn.Parameter(torch.randn(D, dtype=torch.float64))
        self.complex_ = nn.Parameter(torch.randn(D, dtype=torch.complex64))
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 3))

    def forward(self, x):
        return (x * self.complex_).abs() * self.scalar + self.double_.float() + self.empty.sum()


def apply(layer, how, x):
    if how == "reentrant":
        return reentrant(layer, x)
    if how == "nested":
        return reentrant(lambda y: reentrant(layer, layer(y)), x)
    if how == "recomputed":
        return checkpoint(layer, x, use_reentrant=False)
    return layer(x)


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.stem = linear()
        kinds = [linear, linear, linear, Picture, Lookup, Odd]
        self.layers = nn.ModuleList(rng.choice(kinds)() for _ in range(rng.randint(2, 6)))
        plain = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        if len(plain) > 1 and rng.random() < 0.5:
            plain[1].weight = plain[0].weight
        for layer in self.layers:
            layer.requires_grad_(rng.random() < 0.8)
        self.register_buffer("gain", torch.ones(D) if rng.random() < 0.5 else None)

    def forward(self, x, route):
        for index, how in route:
            x = apply(self.stem if index < 0 else self.layers[index], how, x).tanh()
        return x if self.gain is None else x * self.gain


@dataclass
class Pass:
    """One rank's forward passes and the backward pass after them."""

    seed: int
    calls: list  # (which model, through its wrapper or not, route)
    throws_after: int | None = None

    def loss(self, r, models):
        device = next(models[0].parameters()).device  # backward has no default one
        x = r.batch(self.seed).to(device, non_blocking=True).requires_grad_()
        for position, (which, wrapped, route) in enumerate(self.calls):
            if position == self.throws_after:
                x = boom(x)
            model = models[which]
            x = (model if wrapped else getattr(model, "module", model))(x, route)
        return loss(x)
