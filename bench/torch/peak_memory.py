"""Peak memory of gradsync beside DDP with bucket views, on two CPU ranks. It fails if ours is more.

A peak is of the ranks' summed proportional set sizes, which count a shared page once, over what
they were with the bare model. It covers wrapping and four steps. The sizes are read every 20 ms,
and after each large gradient, while both ranks hold it. malloc has its default settings, and what
it keeps differs from run to run, so the medians of several are compared.
"""

import argparse
import os
import statistics
import sys
import threading
from pathlib import Path

import torch
import torch._dynamo  # both wrappers load it, and it is no part of either
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from synthetic import RANKS, Synthetic, on_ranks, read_shapes, require_mean, set_names
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

NOISE = 1.05  # by which one wrapper's medians differ


def proportional_mib(process: int) -> float:
    """Without the pages of program files, whose share depends on who else runs them."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    wanted = ("Pss_Anon:", "Pss_Shmem:")
    return sum(int(line.split()[1]) for line in lines if line.startswith(wanted)) / 1024


def freeze(model: Synthetic, share: float) -> None:
    """From the first layer on, as fine-tuning does, leaving at least the last one."""
    room = (1 - share) * sum(p.numel() for p in model.layers)
    for position, parameter in enumerate(reversed(model.layers)):
        room -= parameter.numel()
        parameter.requires_grad_(room >= 0 or position == 0)


def measure(device: torch.device, name: str, frozen: float, ours: bool) -> float:
    module = Synthetic(read_shapes(name), device)
    freeze(module, frozen)
    processes = [0] * RANKS
    dist.all_gather_object(processes, os.getpid())
    readings = [sum(map(proportional_mib, processes))]
    done = threading.Event()
    beside = dist.new_group()  # DDP's own collectives are in flight on the default group
    assert isinstance(beside, dist.ProcessGroup)

    def read() -> None:
        # A page that a peer maps between two readings would count one and a half times.
        first, second = ([proportional_mib(p) for p in processes] for _ in range(2))
        readings.append(sum(map(min, first, second)))

    def read_together(_: torch.Tensor) -> None:
        dist.barrier(beside)
        read()
        dist.barrier(beside)

    def keep_reading() -> None:
        while not done.wait(0.02):
            read()

    for parameter in module.layers:
        if parameter.requires_grad and parameter.numel() > 1 << 18:
            parameter.register_post_accumulate_grad_hook(read_together)
    dist.barrier()
    reader = threading.Thread(target=keep_reading)
    reader.start()
    model: nn.Module = (
        DistributedDataParallel(module) if ours else TorchDDP(module, gradient_as_bucket_view=True)
    )
    for _ in range(4):
        model.zero_grad()
        model().backward()
        require_mean(model)
    done.set()
    reader.join()
    return (max(readings) - readings[0]) / RANKS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=set_names(), default="bert-base")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    name = options.set
    size = sum(torch.Size(shape).numel() for shape in read_shapes(name)) * 4 / 2**20
    print(f"{name}: {size:.0f} MiB of parameters. Peak MiB a rank, on top of those:")
    more = False
    for frozen in (0.0, 0.99):
        medians = []
        for label, ours in (("DDP", False), ("gradsync", True)):
            peaks = [max(on_ranks(measure, name, frozen, ours)) for _ in range(options.runs)]
            medians.append(statistics.median(peaks))
            spread = f"{min(peaks):.1f} to {max(peaks):.1f}"
            print(f"  {frozen:4.0%} frozen, {label}: {medians[-1]:.1f} ({spread})", flush=True)
        more |= medians[1] > NOISE * medians[0]
    return int(more)


if __name__ == "__main__":
    sys.exit(main())
