"""Whole training steps of a six-layer GPT-2 with AdamW on CPU ranks, sharded and not.

`time` lets the contenders take turns on two ranks, and fails unless the sharded step is 1.4 times
as fast as PyTorch's best and no slower than one rank alone. `peak` gives each contender's peak
memory, from processes of its own. `bytes` gives the bytes a parameter of bf16 training.
`time` keeps all contenders in memory at once, which takes about 20 GB.
"""

import argparse
import ctypes
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # every optimizer loads it, and it is no part of any
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel, ShardedOptimizer
from synthetic import Synthetic, on_ranks, read_shapes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.optim import AdamW
from transformers import GPT2Config, GPT2LMHeadModel

PYTORCH = ("DDP", "DDP + ZeRO", "FSDP2")
SHARDED = "gradsync, sharded gradients"
NAMES = ("alone", *PYTORCH, "gradsync", "gradsync, sharded", SHARDED)
SETTINGS: dict[str, Any] = {"lr": 1e-4, "fused": True}
TOKENS, WARM_UP = 32, 3


@dataclass
class Contender:
    model: nn.Module
    optimizer: Any

    @staticmethod
    def named(name: str) -> "Contender":
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
        if name == "FSDP2":
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for part in [*model.transformer.h, model]:
                fully_shard(part, mesh=mesh, reshard_after_forward=False)
        elif name.startswith("DDP"):
            model = TorchDDP(model, gradient_as_bucket_view=True)
        elif name.startswith("gradsync"):
            model = DistributedDataParallel(model)
        parameters = list(model.parameters())
        if "ZeRO" in name:
            return Contender(model, ZeroRedundancyOptimizer(parameters, AdamW, **SETTINGS))
        if "sharded" in name:
            return Contender(
                model, ShardedOptimizer(parameters, AdamW, name == SHARDED, **SETTINGS)
            )
        return Contender(model, AdamW(parameters, **SETTINGS))

    def step(self, number: int) -> float:
        """Returns the loss. It ends with a forward of one token, for which FSDP2 gathers."""
        generator = torch.Generator().manual_seed(1000 * number + dist.get_rank())
        tokens = torch.randint(500, (1, TOKENS), generator=generator)
        self.optimizer.zero_grad()
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if isinstance(self.optimizer, ShardedOptimizer):
            self.optimizer.clip_grad_norm_(1.0)
        else:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        with torch.no_grad():
            self.model(input_ids=tokens[:, :1])
        return float(loss.detach())


def time_steps(_device: torch.device, rounds: int) -> dict[str, list[float]]:
    # Freed blocks stay in the heap, as in a GPU's caching allocator: M_MMAP_MAX, M_TRIM_THRESHOLD.
    for setting, value in [(-4, 0), (-1, 2**31 - 1)]:
        ctypes.CDLL(None).mallopt(setting, value)
    contenders = {name: Contender.named(name) for name in NAMES}
    times: dict[str, list[float]] = {name: [] for name in NAMES}
    for number in range(WARM_UP + rounds):
        losses = {}
        for name, contender in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            losses[name] = contender.step(number)
            dist.barrier()
            times[name].append(1e3 * (time.perf_counter() - start))
        for name in NAMES[1:]:
            if abs(losses[name] / losses["DDP"] - 1) > 1e-3:
                raise AssertionError(f"the loss of {name} does not follow DDP's")
    return {name: all_times[WARM_UP:] for name, all_times in times.items()}


def mean_memory() -> Callable[[], float]:
    """Collective. Gives a reader of the ranks' mean proportional set size, without files' pages."""
    processes = [0] * dist.get_world_size()
    dist.all_gather_object(processes, os.getpid())

    def read() -> float:
        texts = (Path(f"/proc/{process}/smaps_rollup").read_text() for process in processes)
        rows = (line.split() for text in texts for line in text.splitlines())
        kib = sum(int(row[1]) for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:"))
        return 1024 * kib / len(processes)

    return read


def peak_bytes(_device: torch.device, name: str) -> float:
    read, done = mean_memory(), threading.Event()
    readings = [read()]

    def keep_reading() -> None:
        while not done.wait(0.01):
            readings.append(min(read(), read()))  # a page that is being mapped may count twice

    dist.barrier()
    reader = threading.Thread(target=keep_reading)
    reader.start()
    contender = Contender.named(name)
    for number in range(4):
        contender.step(number)
    done.set()
    reader.join()
    return max(readings) - readings[0]


def bytes_a_parameter(device: torch.device) -> float:
    """Between steps, after malloc has returned what is free."""
    read = mean_memory()
    before = read()
    dist.barrier()
    module = Synthetic(read_shapes("bert-base"), device).bfloat16()
    model = DistributedDataParallel(module, main_grad=True)
    optimizer = ShardedOptimizer(model.parameters(), AdamW, True, **SETTINGS)
    for _ in range(3):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    used = read() - before
    dist.barrier()
    return used / sum(p.numel() for p in model.parameters())


def report_times(rounds: int) -> bool:
    times = on_ranks(time_steps, rounds)[0]
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, values in times.items():
        print(f"  {name:28} {medians[name]:5.0f} ms ({min(values):.0f} to {max(values):.0f})")
    best = min(medians[name] for name in PYTORCH) / medians[SHARDED]
    alone = medians["alone"] / medians[SHARDED]
    print(f"  Over {SHARDED}: PyTorch's best {best:.2f} (1.4 wanted), alone {alone:.2f} (1 wanted)")
    return bool(best >= 1.4 and alone >= 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "peak", "bytes"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    held = True
    if options.only in (None, "time"):
        print("Median time of a step:", flush=True)
        held = report_times(options.rounds)
    if options.only in (None, "peak"):
        print("Peak memory of a rank, model included:")
        for name in NAMES:
            print(f"  {name:28} {max(on_ranks(peak_bytes, name)) / 2**20:5.0f} MiB", flush=True)
    if options.only in (None, "bytes"):
        print("Bytes a parameter, for BERT-base's shapes in bf16 with main_grad=True:")
        for ranks in (2, 4):
            used = max(on_ranks(bytes_a_parameter, ranks=ranks))
            print(f"  {ranks} ranks: {used:.2f} (6 + 12/N is {6 + 12 / ranks:.0f})", flush=True)
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
