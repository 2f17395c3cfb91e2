"""What a section finds, and that as JSON and as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from benchmarks.launch import Figures
from benchmarks.runs import Runs, medians

AT_MOST, AT_LEAST = "at most", "at least"


class Topic(str, Enum):
    RAM = "RAM while training"
    SPEED = "Serving batches: samples per CPU second, ours / theirs"
    LOADING = "Loading: CPU time, unless it says seconds"
    PEAKS = "RAM while loading, at its peak"
    RANKS = "Moving rows between ranks"
    CACHE = "Cache, budget and plan"
    TRAINING = "Training"


@dataclass(frozen=True)
class Target:
    topic: str
    figure: str
    values: list[float]  # one a run
    bound: str
    limit: float

    @property
    def verdict(self) -> str:
        # Shared memory is counted for the whole machine.
        if self.topic in (Topic.RAM, Topic.PEAKS) and min(self.values) < 0:
            return "disturbed by another program"
        sign = 1 if self.bound == AT_MOST else -1
        held = [sign * value <= sign * self.limit for value in self.values]
        return "yes" if all(held) else "within noise" if any(held) else "no"

    def cells(self) -> list[str]:
        spread = f"{number(min(self.values))} to {number(max(self.values))}"
        return [
            self.figure,
            number(statistics.median(self.values)),
            spread if len(self.values) > 1 else "",
            f"{self.bound} {number(self.limit)}",
            self.verdict,
        ]


@dataclass(frozen=True)
class Sheet:
    """Every figure of every run, by row, and the headings of those that are shown."""

    title: str
    runs: dict[str, Runs]
    headings: dict[str, str]
    is_in_summary: bool

    @property
    def rows(self) -> dict[str, Figures]:
        return {name: medians(runs) for name, runs in self.runs.items()}

    def markdown(self) -> str:
        rows = self.rows
        shown = {k: v for k, v in self.headings.items() if any(k in row for row in rows.values())}
        cells = [
            [name, *(number(row[key]) if key in row else "" for key in shown)]
            for name, row in rows.items()
        ]
        return f"### {self.title}\n\n{_markdown(['', *shown.values()], cells)}"


@dataclass
class Findings:
    targets: list[Target] = field(default_factory=list)
    sheets: list[Sheet] = field(default_factory=list)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Findings:
        return cls([Target(**t) for t in saved["targets"]], [Sheet(**s) for s in saved["sheets"]])

    def add(
        self,
        title: str,
        runs: dict[str, Runs],
        headings: dict[str, str],
        is_in_summary: bool = False,
    ) -> None:
        self.sheets.append(Sheet(title, runs, headings, is_in_summary))

    def hold(
        self, topic: Topic, figure: str, values: Iterable[float], bound: str, limit: float
    ) -> None:
        self.targets.append(Target(topic.value, figure, list(values), bound, limit))

    def markdown(self) -> str:
        rows = []
        for topic in Topic:
            if cells := [each.cells() for each in self.targets if each.topic == topic.value]:
                rows += [[f"**{topic.value}**", "", "", "", ""], *cells]
        headings = ["Figure", "Measured", "Range over the runs", "Target", "Met"]
        targets = [_markdown(headings, rows)] if rows else []
        return "\n\n".join([*targets, *(sheet.markdown() for sheet in self.sheets)]) + "\n"


def number(value: float) -> str:
    for least, scale, unit in ((999_500, 1e6, "M"), (1e4, 1e3, "k")):
        if value >= least:
            return number(value / scale) + unit
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _markdown(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
