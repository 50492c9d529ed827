"""Draws one step of a gradsync trace. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes

TRACKS = ("caller", "arrivals", "communication")
COLOURS = {
    "forward": "#a6cee3",
    "backward": "#5fa2d0",
    "optimizer": "#b2df8a",
    "finish": "#fb9a99",
    "bucket": "#fdbf6f",
    "the step record": "#cab2d6",
    "the repair of late parts": "#e31a1c",
}


class Span(NamedTuple):
    name: str
    rank: int
    track: int
    begin: float  # in milliseconds
    length: float


def read_step(path: Path, step: int) -> list[Span]:
    spans = [
        Span(event["name"], event["pid"], event["tid"], event["ts"] / 1e3, event["dur"] / 1e3)
        for event in json.loads(path.read_bytes())["traceEvents"]
        if event["ph"] == "X" and event["args"]["step"] == step
    ]
    if not spans:
        raise ValueError(f"it has no step {step}")
    start = min(span.begin for span in spans)
    return [span._replace(begin=span.begin - start) for span in spans]


def draw_rank(axes: Axes, spans: list[Span], duration: float) -> None:
    labelled = -duration
    for span in sorted(spans, key=lambda span: span.begin):
        if TRACKS[span.track] == "arrivals":
            axes.vlines(span.begin, span.track, span.track + 0.35, color="#333", linewidth=0.7)
            if span.begin - labelled > 0.08 * duration:
                axes.text(span.begin, span.track - 0.08, span.name, size=8)
                labelled = span.begin
            continue
        kind = "bucket" if span.name.startswith("bucket ") else span.name
        colour = COLOURS.get(kind, "#ccc")
        axes.barh(
            span.track, span.length, 0.7, span.begin, color=colour, ec="#555", lw=0.4, label=kind
        )
        if span.length > 0.009 * duration * len(span.name):
            middle = span.begin + span.length / 2
            axes.text(middle, span.track, span.name, ha="center", va="center", size=9)
    axes.set_yticks(range(len(TRACKS)), TRACKS)
    axes.set_ylim(len(TRACKS) - 0.5, -0.5)
    axes.set_title(f"rank {spans[0].rank}", loc="left", size=10, weight="bold")
    axes.spines[["top", "right"]].set_visible(False)


def draw(spans: list[Span], step: int, picture: Path) -> None:
    plt.rcParams["text.parse_math"] = False  # a parameter's name may hold dollar signs
    plt.rcParams["svg.fonttype"] = "none"
    ranks = sorted({span.rank for span in spans})
    duration = max(span.begin + span.length for span in spans)
    figure, rows = plt.subplots(
        len(ranks),
        sharex=True,
        squeeze=False,
        figsize=(10, 1 + 1.5 * len(ranks)),
        layout="constrained",
    )
    legend: dict[str, Artist] = {}
    for rank, axes in zip(ranks, rows[:, 0], strict=True):
        draw_rank(axes, [span for span in spans if span.rank == rank], duration)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    rows[-1, 0].set_xlabel(f"milliseconds since step {step} began")
    figure.legend(legend.values(), list(legend), loc="outside lower center", ncols=8, frameon=False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("step", type=int, help="counted from 0")
    parser.add_argument("picture", type=Path, help="a .png or .svg file to write")
    arguments = parser.parse_args()
    try:
        spans = read_step(arguments.trace, arguments.step)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read a gradsync trace from {arguments.trace}: {error}")
    try:
        draw(spans, arguments.step, arguments.picture)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {arguments.picture}: {error}")


if __name__ == "__main__":
    main()
