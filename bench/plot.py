"""Draws docs/images/step-times.png from bench/results/host.json, which `run.sh --json` writes."""

import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
OURS, BASELINE = "#1f6fb4", "#a6a6a6"
ROWS = [
    ("mpi_small_pages", "MPI_Allreduce, 4 KiB pages", BASELINE),
    ("mpi", "MPI_Allreduce, huge pages", BASELINE),
    ("plain_mpi", "gradsync, MPI alone", OURS),
    ("in_place", "gradsync, shared memory", OURS),
    ("floor", "bare loop", BASELINE),
    ("copy_and_mpi", "copy + MPI_Allreduce", BASELINE),
    ("handed_over", "gradsync, handed over", OURS),
]
# The last two rows include a copy, so they stand apart.
POSITIONS = [0, 1, 2, 3, 4, 5.6, 6.6]


def draw(axes: Axes, figures: dict[str, float], gradient_set: str, title: str) -> None:
    times = [figures[f"ms.{key}.{gradient_set}"] for key, _, _ in ROWS]
    bars = axes.barh(POSITIONS, times, color=[colour for _, _, colour in ROWS])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(title=title, xlabel="ms a step, 2 ranks on one host", xlim=(0, 1.18 * max(times)))
    for side in ("top", "right"):
        axes.spines[side].set_visible(False)


def main() -> None:
    figures = json.loads((ROOT / "bench/results/host.json").read_text())
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    left = figure.add_subplot(1, 2, 1)
    right = figure.add_subplot(1, 2, 2, sharey=left)
    draw(left, figures, "resnet50", "ResNet-50")
    draw(right, figures, "bert-base", "BERT-base")
    left.set_yticks(POSITIONS, [label for _, label, _ in ROWS])
    left.invert_yaxis()
    right.tick_params(labelleft=False)
    figure.savefig(ROOT / "docs/images/step-times.png", dpi=110)


if __name__ == "__main__":
    main()
