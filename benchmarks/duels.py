"""Two ways to do one job, alternated in the same processes so that both meet the same noise."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.launch import Figures, Rank, launch
from benchmarks.meters import MIB
from benchmarks.report import Findings, Topic
from benchmarks.runs import Runs, alternated, interleaved, medians, ratios, values
from benchmarks.setting import Setting

Work = Callable[[Any], Any]
Side = Callable[[], Callable[[], Any]]  # gets ready, and returns the call to time
_HEADINGS = {"above": "First (s)", "below": "Second (s)", "rank_peak": "Peak of the first (MiB)"}


@dataclass(frozen=True)
class Duel:
    """A target for the time of `above`, divided by that of `below`."""

    figure: str
    above: Side
    below: Side
    bound: str
    limit: float
    rounds: int = 5  # in each run
    clock: str = "cpu"  # or "seconds"
    world: int = 1
    wants_peak: bool = False  # of `above`, with the size of what it returns as "held"


def warmed(work: Work, subject: Any, tiny: Any) -> Callable[[], Any]:
    work(tiny)  # code that loads on first use is not the data's cost
    return partial(work, subject)


def _peak(rank: Rank, work: Callable[[], Any]) -> Figures:
    rank.watch()
    dataset = work()
    return rank.peak() | {"held": dataset.nbytes / MIB}


def _fight(rank: Rank, duel: Duel, rounds: int) -> Figures:
    if rank.world > 1:
        rank.join_group()
    above = duel.above()
    figures = _peak(rank, above) if duel.wants_peak else {}
    runs = alternated(rank, {"above": above, "below": duel.below()}, rounds)
    figures["ratio"] = statistics.median(ratios(runs["above"], runs["below"], duel.clock))
    return figures | {side: medians(each)[duel.clock] for side, each in runs.items()}


def hold_duels(
    findings: Findings, topic: Topic, duels: Mapping[str, Duel], setting: Setting
) -> dict[str, Runs]:
    """Hold each duel's median ratio, and return its runs."""
    trials = {
        name: partial(launch, duel.world, _fight, duel, setting.rounds(duel.rounds))
        for name, duel in duels.items()
    }
    runs = interleaved(trials, setting.repeats)
    findings.add("The two sides of each ratio", runs, _HEADINGS)
    for name, duel in duels.items():
        findings.hold(topic, duel.figure, values(runs[name], "ratio"), duel.bound, duel.limit)
    return runs
