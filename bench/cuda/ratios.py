"""Turns the times of kernels.cu and foreach_copy.py, on standard input, into table rows.

A row is a tab-separated measure, result and verdict. The verdict goes by the worst set.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable

TINY = "tiny"  # bound by launches, so it has no bandwidth target
AGAINST_COPY = {"pack": 0.9, "add": 0.9, "add_bf16": 0.9}
AGAINST_PACK = {
    "memcpy_each": 1.0,
    "thrust_each": 1.0,
    "cub_batched": 1.0,
    "torch_foreach": 1.3,
}


def rows(lines: Iterable[str]) -> list[tuple[str, str, str]]:
    rate: dict[str, dict[str, float]] = defaultdict(dict)
    for line in lines:
        name, contender, seconds, moved = line.rstrip("\n").split("\t")
        rate[contender][name] = int(moved) / float(seconds)

    def row(label: str, over: str, under: str, target: float | None) -> tuple[str, str, str]:
        ratios = {s: rate[over][s] / rate[under][s] for s in rate[over] if s in rate[under]}
        text = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        if target is None:
            return label, text, "noted"
        judged = [ratio for name, ratio in ratios.items() if name != TINY or under != "copy"]
        if not judged:
            return f"{label} >= {target}", "not measured", "skipped"
        return f"{label} >= {target}", text, "ok" if min(judged) >= target else "MISSED"

    variants = [name for name in rate if name.startswith("pack_")]
    return [
        *(row(f"bandwidth, {name} / copy", name, "copy", t) for name, t in AGAINST_COPY.items()),
        *(row(f"time, {name} / pack", "pack", name, t) for name, t in AGAINST_PACK.items()),
        *(row(f"bandwidth, {name} / pack", name, "pack", None) for name in variants),
    ]


if __name__ == "__main__":
    for cells in rows(sys.stdin):
        print("\t".join(cells))
