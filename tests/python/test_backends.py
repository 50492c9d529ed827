"""The c10d backend, alone and under shared memory, and the example under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gradsync
import pytest
import torch
import torch.distributed as dist
from gradsync.torch import _process
from ranks import D, Net, linear, loss, mlp, on_ranks
from torch import nn


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:gradsync")


@on_ranks(3)
def test_gloo_and_shared_memory_give_the_same_bits(r):
    results = []
    for shared_memory in (False, True):
        torch.manual_seed(r.rank)
        # Larger than a chunk of the c10d backend, and no multiple of the number of ranks.
        net = nn.Sequential(nn.Linear(D, 701), nn.Linear(701, 1601), nn.Linear(1601, 1))
        model, twin = r.pair(net, shared_memory=shared_memory, bucket_cap_mb=8)
        r.step(model, twin, 0)
        results.append([p.grad.clone() for p in net.parameters()])
        assert (shared_mappings() > 0) == shared_memory
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 7001), (torch.int8, 5)])
@on_ranks(3)
def test_gloo_carries_the_slices_of_a_narrow_wire(r, dtype, size):
    net = nn.Sequential(nn.Linear(D, 301), nn.Linear(301, size))
    model, twin = r.pair(net, shared_memory=False, wire_dtype=dtype, bucket_cap_mb=16)
    r.step(model, twin, 0, tol=3e-2)
    assert shared_mappings() == 0
    ring = 2 * (2 / 3) * dtype.itemsize * sum(p.numel() for p in net.parameters())
    assert 0.9 * ring < model.report().bytes_sent < 1.3 * ring


@on_ranks(3)
def test_hosts_with_unequal_numbers_of_ranks_agree(r):
    os.environ["GRADSYNC_HOST"] = "aba"[r.rank]
    model, twin = r.pair(mlp())
    for step in range(3):
        r.step(model, twin, step)
    # A rank maps the gradients and the scratch of each rank on its host.
    first, alone, second = r.gather(shared_mappings())
    assert first == second == alone + 2


@pytest.mark.any_device
@on_ranks(2)
def test_collectives_in_backward_do_not_disturb_a_step(r):
    def forward(m, x, step):
        x = m.a(x)
        x.register_hook(lambda g: dist.all_reduce(g.clone()))
        return m.b(m.b(x)) if (step + r.rank) % 2 else x

    model, twin = r.pair(Net(forward, a=linear(), b=linear()))
    for step in range(5):
        r.step(model, twin, step, step)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
@on_ranks(3)
def test_peers_hear_of_an_uncaught_exception(r, hosts):
    os.environ["GRADSYNC_HOST"] = hosts[r.rank]
    model = r.wrap(mlp())
    if r.rank == 2:
        sys.last_value = ZeroDivisionError()  # as Python leaves an uncaught exception
        _process._close_all()
        return
    with pytest.raises(gradsync.PeerError, match=r"rank 2 left.*ZeroDivisionError"):
        loss(model(r.batch(0))).backward()


def test_the_example_learns_under_torchrun_and_exits_cleanly():
    example = Path(__file__).parents[2] / "examples" / "python" / "train.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *rendezvous, example],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(text) for text in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 10
