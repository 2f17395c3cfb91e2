"""The pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.launch import Figures
from benchmarks.report import number

_OURS, _OTHERS = "#0b6e99", "#9a9a9a"


def ram_by_ranks(path: Path, ranks: Sequence[int], series: Mapping[str, list[float]]) -> None:
    figure = Figure((6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for shift, (name, values) in enumerate(series.items()):
        places = [n + 0.4 * shift - 0.2 for n in range(len(ranks))]
        bars = axes.bar(places, values, 0.4, label=name, color=(_OTHERS, _OURS)[shift])
        axes.bar_label(bars, fmt="%.0f")
    axes.set_xticks(range(len(ranks)), map(str, ranks))
    axes.set(xlabel="ranks", ylabel="RAM per rank, with workers (MiB)")
    axes.margins(y=0.25)
    axes.legend(ncols=2, frameon=False, loc="upper center")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def comparison(
    path: Path,
    workloads: Mapping[str, Mapping[str, Figures]],
    ours: set[str],
    panels: Mapping[str, str],
) -> None:
    """Draw a row of panels for each workload, with a bar for each contender."""
    heights = [len(rows) for rows in workloads.values()]
    figure = Figure((10, 0.8 + 0.21 * sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(workloads), len(panels), sharey="row", squeeze=False, height_ratios=heights
    )
    for line, (workload, rows) in zip(grid, workloads.items(), strict=True):
        colours = [_OURS if name in ours else _OTHERS for name in rows]
        for axes, key in zip(line, panels, strict=True):
            bars = axes.barh(list(rows), [row[key] for row in rows.values()], color=colours)
            axes.bar_label(bars, fmt=number, padding=2, fontsize=8)
            axes.margins(x=0.15, y=0.04)
            axes.set_xticks([])
            axes.tick_params(left=False, labelsize=9)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        line[0].invert_yaxis()
        line[0].set_ylabel(workload, fontweight="bold")
    for axes, title in zip(grid[0], panels.values(), strict=True):
        axes.set_title(title, fontsize=10, loc="left")
    figure.align_ylabels()
    figure.suptitle("torch-partition's modes (blue) and the alternatives, without workers")
    figure.savefig(path, dpi=100)
