"""The time that gradsync and DDP add to backward, on two CPU ranks. It fails if a target is missed.

The wrappers and the bare model take turns, so that all see the same machine.
"""

import argparse
import ctypes
import inspect
import statistics
import sys
import time
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from synthetic import TINY, Shapes, Synthetic, on_ranks, read_shapes, require_mean, set_names
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

TARGETS = {"resnet50": 4.0, "bert-base": 3.5, TINY: 2.0}  # what the best DDP adds, over ours
DDP_FLAGS = [
    (),
    ("find_unused_parameters",),
    ("gradient_as_bucket_view",),
    ("gradient_as_bucket_view", "batched_grad_copy"),
]
UNTIMED_ROUNDS = 3


def keep_freed_memory() -> None:
    """As a GPU's caching allocator does. Otherwise page faults would take most of the time."""
    m_trim_threshold, m_mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(m_trim_threshold, (1 << 31) - 1)
    mallopt(m_mmap_max, 0)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def measure(device: torch.device, shapes: Shapes, rounds: int) -> dict[str, float]:
    """Each contender's median time for backward, in milliseconds."""
    keep_freed_memory()
    models: dict[str, nn.Module] = {"bare": Synthetic(shapes, device)}
    for flags in DDP_FLAGS:
        if set(flags) <= set(inspect.signature(TorchDDP).parameters):
            on: dict[str, Any] = dict.fromkeys(flags, True)
            models[f"DDP({', '.join(flags)})"] = TorchDDP(Synthetic(shapes, device), **on)
    models["gradsync"] = DistributedDataParallel(Synthetic(shapes, device))

    times = defaultdict(list)
    for turn in range(UNTIMED_ROUNDS + rounds):
        for label, model in models.items():
            model.zero_grad()
            output = model()
            dist.barrier()
            wait_for(device)
            began = time.perf_counter()
            output.backward()
            wait_for(device)
            times[label].append(1e3 * (time.perf_counter() - began))
            if label != "bare" and turn in (0, UNTIMED_ROUNDS + rounds - 1):
                require_mean(model)
    return {label: statistics.median(ms[UNTIMED_ROUNDS:]) for label, ms in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", choices=set_names(), dest="sets")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    missed = False
    for name in arguments.sets or TARGETS:
        medians = on_ranks(measure, read_shapes(name), arguments.rounds)[0]
        bare = medians.pop("bare")
        print(f"{name}: backward takes {bare:.0f} ms unwrapped")
        for label, ms in medians.items():
            print(f"  {label:48} adds {ms - bare:6.1f} ms")
        ours = medians.pop("gradsync") - bare
        theirs, target = min(medians.values()) - bare, TARGETS.get(name)
        verdict = (
            f"the best DDP adds {theirs / ours:.1f} times as much"
            if ours > 0
            else "what gradsync adds is lost in the noise"
        )
        print(f"  {verdict}; the target is {target}", flush=True)
        missed |= target is not None and theirs < target * ours
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
