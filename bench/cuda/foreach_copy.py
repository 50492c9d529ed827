"""Times torch._foreach_copy_ plus a scale, with the method and output of kernels.cu."""

import argparse
import math
import statistics
import time
from pathlib import Path

import torch

TURNS = 15
CALLS_PER_TURN = 8


def seconds_per_call(counts: list[int], device: torch.device) -> float:
    sources = [torch.full((count,), 0.01, device=device) for count in counts]
    bucket = torch.empty(sum(-(-count // 8) * 8 for count in counts), device=device)
    targets, filled = [], 0
    for count in counts:
        targets.append(bucket[filled : filled + count])
        filled += -(-count // 8) * 8

    def turn() -> float:
        start = time.perf_counter()
        for _ in range(CALLS_PER_TURN):
            torch._foreach_copy_(targets, sources)
            bucket.mul_(0.5)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / CALLS_PER_TURN

    turn()
    return statistics.median(turn() for _ in range(TURNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, help="gradient sets")
    parser.add_argument("--device", default="cuda", type=torch.device)
    arguments = parser.parse_args()
    for path in arguments.sets:
        lines = [line.split() for line in path.read_text().splitlines()]
        shapes = [words[1:] for words in lines if words and not words[0].startswith("#")]
        counts = [math.prod(map(int, shape)) for shape in shapes]
        seconds = seconds_per_call(counts, arguments.device)
        print(f"{path.stem}\ttorch_foreach\t{seconds:.9f}\t{8 * sum(counts)}")


if __name__ == "__main__":
    main()
