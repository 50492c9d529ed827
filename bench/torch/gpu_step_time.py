"""The time that gradsync and DDP add to backward on GPUs. It fails if a target is missed.

Two ranks on one GPU would mostly time sockets. So with one GPU there is one rank, which makes the
same copies, launches and NCCL calls as several but sends nothing: that times each side's own work.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from step_time import measure
from synthetic import TINY, Join, Shapes, on_ranks, read_shapes

TARGETS = {"resnet50": 0.8, "bert-base": 0.8, "gpt2": 0.8, TINY: 0.33}  # ours, over the best DDP's
REPEATS = 3


def join_nccl(rank: int, ranks: int, store: str) -> torch.device:
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", store, rank=rank, world_size=ranks, device_id=device)
    return device


def added_times(
    device: torch.device, sets: Mapping[str, Shapes], rounds: int
) -> dict[str, list[tuple[float, float]]]:
    """For each set and repeat, the milliseconds that gradsync and the best DDP add."""
    added: dict[str, list[tuple[float, float]]] = {name: [] for name in sets}
    for name, shapes in sets.items():
        for _ in range(REPEATS):
            medians = measure(device, shapes, rounds)
            if dist.get_rank() == 0:
                print(name, ", ".join(f"{key} {ms:.3f} ms" for key, ms in medians.items()))
            bare, ours = medians.pop("bare"), medians.pop("gradsync")
            added[name].append((ours - bare, min(medians.values()) - bare))
    return added


def row(name: str, ranks: int, added: list[tuple[float, float]]) -> tuple[str, str, str]:
    """A measure, a result and a verdict, which goes by the median repeat."""
    ratios = [ours / theirs if theirs > 0 else math.inf for ours, theirs in added]
    ours, theirs = map(statistics.median, zip(*added, strict=True))
    setting = "own work only, 1 rank" if ranks == 1 else f"{ranks} ranks"
    return (
        f"added time / DDP's, {name} <= {TARGETS[name]}",
        f"{min(ratios):.2f} to {max(ratios):.2f} ({ours:.2f} / {theirs:.2f} ms; {setting})",
        "ok" if statistics.median(ratios) <= TARGETS[name] else "MISSED",
    )


def main(join: Join, ranks: int, sets: Mapping[str, Shapes], rounds: int = 9) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--table", type=Path, help="write the verdicts there, and exit with 0")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    if ranks == 0:
        parser.error("there is no GPU")
    added = on_ranks(added_times, sets, arguments.rounds, ranks=ranks, join=join)[0]
    rows = [row(name, ranks, added[name]) for name in sets]
    table = "".join("\t".join(cells) + "\n" for cells in rows)
    print(table, end="")
    if arguments.table:
        arguments.table.write_text(table)
        return 0
    return int(any(verdict != "ok" for _, _, verdict in rows))


if __name__ == "__main__":
    shapes = {name: read_shapes(name) for name in TARGETS}
    sys.exit(main(join_nccl, min(torch.cuda.device_count(), 2), shapes))
