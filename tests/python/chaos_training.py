"""What a chaos job trains. It knows nothing of gradsync, so that the reference can use it too."""

import hashlib

import torch
from torch import nn

WIDTH = 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.sometimes, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, detour):
        x = self.first(x).tanh()
        return self.last(x + self.sometimes(x).tanh() if detour else x)


def loss(model, step, rank, dtype=torch.float32):
    """Each rank has other data in each step, and most leave a layer unused."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    x, noise = torch.randn(2, 4, WIDTH, generator=generator).to(dtype)
    return (model(x, (step + rank) % 5 == 0) - x - noise).square().sum(1).mean()


class Training:
    """One replica's state. The large `eps` and the decay keep rounding errors from growing."""

    def __init__(self, seed, dtype=torch.float32):
        torch.manual_seed(seed)
        self.module = Model().to(dtype)
        self.parameters = list(self.module.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=3e-3, eps=1e-2, weight_decay=1)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 37, 1e-3)
        self.progress = {"batches": 0}
        generator = torch.Generator().manual_seed(0)
        self._directions = torch.randn(2, WIDTH * WIDTH, generator=generator).double()

    def update(self, batches):
        self.optimizer.step()
        self.scheduler.step()
        self.progress["batches"] += batches

    def digest(self):
        """Of every bit that replicas must share."""
        moments = [self.optimizer.state.get(p, {}) for p in self.parameters]
        tensors = [*self.parameters, *(state[key] for state in moments for key in sorted(state))]
        rest = self.optimizer.param_groups[0]["lr"], self.scheduler.last_epoch, self.progress
        data = b"".join(t.detach().numpy().tobytes() for t in tensors)
        return hashlib.sha1(data + repr(rest).encode()).hexdigest()[:16]

    def numbers(self):
        """Few enough to log, and enough to compare within rounding."""
        return {
            "gradients": [
                None if p.grad is None else self._project(p.grad) for p in self.parameters
            ],
            "parameters": [self._project(p) for p in self.parameters],
            "batches": self.progress["batches"],
        }

    def _project(self, tensor):
        """On two random directions, each of about unit length."""
        values = tensor.detach().numpy().ravel()
        return (self._directions.numpy()[:, : values.size] @ values / values.size**0.5).tolist()
