"""The losses that tests/examples/power_sgd_test.cpp is judged by are those of PyTorch's own DDP,
without and with its PowerSGD hook."""

from pathlib import Path

import torch
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

REFERENCE = Path(__file__).parents[1] / "examples/power_sgd_losses.txt"
INPUTS, HIDDEN, OUTPUTS, BATCH, STEPS, WINDOW, RANK = 24, 32, 16, 8, 200, 25, 2


def sequence(count, random):
    values = []
    for _ in range(count):
        random = (random * 1664525 + 1013904223) % 2**32
        values.append((random >> 8) / 2**23 - 1)
    return torch.tensor(values)


def uniform(count, seed):
    return sequence(count, seed * 2654435761)


def network(seed, size):
    net = nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, OUTPUTS, False))
    for i, parameter in enumerate(net.parameters()):
        parameter.data = size * uniform(parameter.numel(), seed + i).view_as(parameter)
    return net


def hook_with_the_examples_first_q(state, bucket):
    if state.iter == state.start_powerSGD_iter:
        matrices = [gradient for gradient in bucket.gradients() if gradient.dim() == 2]
        qs = [sequence(RANK * m.shape[1], 1).view(RANK, -1).T.flatten() for m in matrices]
        state.q_memory_dict[bucket.index()] = torch.cat(qs)
        state.p_memory_dict[bucket.index()] = torch.empty(RANK * sum(map(len, matrices)))
    return powerSGD_hook.powerSGD_hook(state, bucket)


def losses(rank, *, compress):
    teacher, student = network(1, 0.3), nn.parallel.DistributedDataParallel(network(4, 0.2))
    if compress:
        state = powerSGD_hook.PowerSGDState(None, RANK, start_powerSGD_iter=2)
        student.register_comm_hook(state, hook_with_the_examples_first_q)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    seen = []
    for step in range(STEPS):
        x = uniform(BATCH * INPUTS, 10 + 2 * step + rank).view(BATCH, INPUTS)
        loss = (student(x) - teacher(x).detach()).square().sum() / (2 * BATCH)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return torch.tensor(seen).view(-1, WINDOW).mean(1)


@on_ranks(2)
def test_the_stored_losses_are_those_of_pytorch(r):
    got = torch.stack([losses(r.rank, compress=False), losses(r.rank, compress=True)], 1)
    if r.rank == 0:
        rows = REFERENCE.read_text().splitlines()[1:]
        stored = torch.tensor([[float(word) for word in row.split()] for row in rows])
        # Power iteration magnifies rounding, so runs on different processors part slowly.
        assert torch.allclose(got[:2], stored[:2], rtol=1e-4, atol=0), got.tolist()
        assert torch.allclose(got, stored, rtol=0.03, atol=0), got.tolist()
