"""Draws the JSON of `bench/run.sh --model` or `--sweep`: curves for a sweep, and else bars."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

Row = dict[str, Any]
SETTINGS = ["backend", "dtype", "bucketing", "bucket_bytes", "precision", "wire", "unused", "way"]
OURS, BASELINE = "#1f6fb4", "#a6a6a6"
MARKERS = "os^vDPX*<>"  # one for each round of matplotlib's ten colours


def size_text(size: float) -> str:
    power = max(0, min((int(size).bit_length() - 1) // 10, 4))
    return f"{size / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def label(row: Row, keys: list[str]) -> str:
    values = [(key, row[key]) for key in keys if row[key] is not None]
    words = [size_text(value) if key.endswith("bytes") else value for key, value in values]
    return ", ".join(words) or "gradsync"


def milliseconds(rows: list[Row], key: str) -> list[float]:
    return [1e3 * row["seconds"][key] for row in rows]


def draw_curves(axes: Axes, rows: list[Row], across: str, keys: list[str]) -> None:
    """Over sizes it shows bandwidth, and over bucket sizes time."""

    def heights(series: list[Row], key: str, baseline: bool = False) -> list[float]:
        times = milliseconds([row["baseline"] for row in series] if baseline else series, key)
        if across != "bytes":
            return times
        return [row["bytes"] / time / 1e6 for row, time in zip(series, times, strict=True)]

    curves: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row[across]):
        curves.setdefault(label(row, keys), []).append(row)
    lines = []
    for index, series in enumerate(curves.values()):
        xs = [row[across] for row in series]
        lines += axes.plot(
            xs, heights(series, "median"), marker=MARKERS[index // 10 % len(MARKERS)]
        )
        colour = lines[-1].get_color()
        axes.fill_between(
            xs, heights(series, "p10"), heights(series, "p90"), color=colour, alpha=0.15
        )
        dashes = axes.plot(xs, heights(series, "median", True), color=colour, linestyle="--")
    names = [*curves, f"dashed: {baselines(rows)}"]
    axes.legend([*lines, *dashes], names, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted({row[across] for row in rows}))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(size)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.tick_params(axis="x", labelrotation=45)
    axes.set_ylim(bottom=0)
    axes.set_xlabel("size" if across == "bytes" else "bucket size")
    axes.set_ylabel("algbw, GB/s" if across == "bytes" else "ms a step")


def draw_bars(axes: Axes, rows: list[Row], keys: list[str]) -> None:
    for offset, series, colour, name in (
        (-0.2, rows, OURS, "gradsync"),
        (0.2, [row["baseline"] for row in rows], BASELINE, baselines(rows)),
    ):
        low, middle, high = (milliseconds(series, key) for key in ("p10", "median", "p90"))
        whiskers = [[abs(a - b) for a, b in zip(middle, end, strict=True)] for end in (low, high)]
        positions = [index + offset for index in range(len(rows))]
        bars = axes.barh(positions, middle, 0.4, xerr=whiskers, color=colour, label=name)
        axes.bar_label(bars, [f"{time:.3g}" for time in middle], padding=3)
    axes.set_yticks(range(len(rows)), [label(row, keys) for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("ms a step")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def baselines(rows: list[Row]) -> str:
    return " or ".join(dict.fromkeys(row["baseline"]["name"] for row in rows))


def draw(table: dict[str, Any]) -> Figure:
    rows = [row for row in table["rows"] if row["status"] == "ok"]
    if not rows:
        raise ValueError("it has no row that was timed and right")
    keys = [key for key in SETTINGS if len({row[key] for row in rows}) > 1]
    across = None
    if table["model"] is None and len({row["bytes"] for row in rows}) > 1:
        across = "bytes"
    elif "bucket_bytes" in keys and all(row["bucket_bytes"] for row in rows):
        across = "bucket_bytes"
    figure = Figure(figsize=(10, min(1.8 + 0.5 * len(rows), 200)), layout="constrained")
    axes = figure.add_subplot()
    if across:
        keys = [key for key in keys if key != across]
        draw_curves(axes, rows, across, keys)
        names = {label(row, keys) for row in rows}  # the legend needs room for them
        width = 7.5 + 0.09 * max(25, *map(len, names))
        figure.set_size_inches(width, min(max(4.5, 1.7 + 0.22 * len(names)), 200))
    else:
        draw_bars(axes, rows, keys)
    subject = Path(table["model"]).name if table["model"] else "One tensor"
    axes.set_title(f"{subject}, {table['ranks']} ranks: median, and 10th to 90th percentile")
    for side in ("top", "right"):
        axes.spines[side].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path, help="a .png, .svg or .pdf file")
    arguments = parser.parse_args()
    matplotlib.rcParams["text.parse_math"] = False  # a file's name may have dollar signs
    try:
        table = json.loads(arguments.json.read_bytes())
        stamp = (table.get("format"), table.get("version")) if isinstance(table, dict) else None
        if stamp != ("gradsync-benchmark", 1):
            raise ValueError("it is not in version 1 of the format gradsync-benchmark")
        draw(table).savefig(arguments.picture, dpi=110)
    except (OSError, ValueError) as error:
        parser.exit(2, f"cannot draw {arguments.json}: {error}\n")
    except (KeyError, TypeError) as error:
        parser.exit(2, f"cannot draw {arguments.json}: a key is missing or wrong: {error}\n")


if __name__ == "__main__":
    main()
