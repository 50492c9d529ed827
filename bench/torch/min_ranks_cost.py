"""What `min_ranks` adds to a step of a six-layer GPT-2 with AdamW, on two CPU ranks with no faults.

The wrappers take turns, in every order. A second one without `min_ranks` shows how far two equal
contenders differ in the same run. It fails unless the median cost is under 2%. That may be less
than a machine's noise, and `--tiny` then shows the time that is added to each step.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from step_time import keep_freed_memory
from synthetic import on_ranks
from transformers import GPT2Config, GPT2LMHeadModel

BASE, SURVIVING = "without min_ranks", "min_ranks=1"
OPTIONS: dict[str, dict[str, Any]] = {BASE: {}, "without, again": {}, SURVIVING: {"min_ranks": 1}}
WARM_UP, TARGET = 3, 1.02
TINY: dict[str, Any] = {"n_embd": 12, "vocab_size": 500}


class Contender:
    def __init__(self, tiny: bool, **options: Any) -> None:
        torch.manual_seed(0)
        sizes = {"n_layer": 6} | (TINY if tiny else {})
        module = GPT2LMHeadModel(GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes))
        self.model = DistributedDataParallel(module, **options)
        self.optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, fused=True)

    def step(self, tokens: torch.Tensor) -> float:
        """Returns the loss."""
        self.optimizer.zero_grad()
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        return float(loss.detach())


def time_steps(_device: torch.device, options: argparse.Namespace) -> dict[str, list[float]]:
    keep_freed_memory()
    # `min_ranks` refuses a second wrapper, which a fault would break. This run has no faults.
    with mock.patch("gradsync.torch._elastic.refusals.require_only_wrapper"):
        contenders = {
            name: Contender(options.tiny, shared_memory=not options.gloo, **own)
            for name, own in OPTIONS.items()
        }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    orders = itertools.cycle(itertools.permutations(contenders))
    generator = torch.Generator().manual_seed(dist.get_rank())
    for order in itertools.islice(orders, WARM_UP + options.rounds):
        tokens = torch.randint(500, (1, options.tokens), generator=generator)
        losses = []
        for name in order:
            dist.barrier()
            start = time.perf_counter()
            losses.append(contenders[name].step(tokens))
            dist.barrier()
            times[name].append(1e3 * (time.perf_counter() - start))
        if not math.isclose(min(losses), max(losses), rel_tol=1e-4):
            raise AssertionError(f"the contenders' losses differ: {losses}")
    return {name: values[WARM_UP:] for name, values in times.items()}


def median_interval(values: list[float]) -> tuple[float, float]:
    """The median's 95% confidence interval, by the sign test."""
    outside = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    ordered = sorted(values)
    return ordered[outside], ordered[-1 - outside]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=32, help="in a rank's batch")
    parser.add_argument("--gloo", action="store_true", help="use no shared memory")
    parser.add_argument("--tiny", action="store_true", help="as many tensors, but 12 wide")
    options = parser.parse_args()
    if options.rounds < 6 or not 2 <= options.tokens <= 1024:
        parser.error("--rounds must be at least 6, and --tokens from 2 to 1024")
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    times = on_ranks(time_steps, options)[0]
    ratios = {
        name: [own / base for own, base in zip(values, times[BASE], strict=True)]
        for name, values in times.items()
    }
    print(f"Median of {options.rounds} steps, and of each round's ratio to the first line:")
    for name, values in ratios.items():
        line = f"  {name:18} {statistics.median(times[name]):7.2f} ms"
        if name != BASE:
            low, high = median_interval(values)
            line += (
                f"  {statistics.median(values):.3f} (95% interval {low:.3f} to {high:.3f}; "
                f"single rounds {min(values):.2f} to {max(values):.2f})"
            )
        print(line)
    if options.tiny:
        return 0
    print(f"  The target for {SURVIVING} is under {TARGET}.")
    return int(statistics.median(ratios[SURVIVING]) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
