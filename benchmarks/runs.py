"""Repeated measurements, taken so that a machine whose speed drifts favours neither side."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from benchmarks.launch import Figures, Rank

Runs = list[Figures]
Key = TypeVar("Key")


def interleaved(trials: Mapping[Key, Callable[[], Figures]], rounds: int) -> dict[Key, Runs]:
    """Run every trial once a round, backwards in every second round."""
    runs: dict[Key, Runs] = {key: [] for key in trials}
    for number in range(rounds):
        for key in list(trials)[:: -1 if number % 2 else 1]:
            runs[key].append(trials[key]())
    return runs


def alternated(rank: Rank, works: Mapping[Key, Callable[[], Any]], rounds: int) -> dict[Key, Runs]:
    """Time some calls in turn, within one launch."""

    def timing(work: Callable[[], Any]) -> Callable[[], Figures]:
        return lambda: rank.timed(work)[1]

    return interleaved({key: timing(work) for key, work in works.items()}, rounds)


def values(runs: Runs, name: str) -> list[float]:
    return [run[name] for run in runs if name in run]


def ratios(above: Runs, below: Runs, name: str) -> list[float]:
    """Divide each run's figure by that of the other side's run in the same round."""
    return [a / b for a, b in zip(values(above, name), values(below, name), strict=True)]


def medians(runs: Runs) -> Figures:
    return {name: statistics.median(values(runs, name)) for run in runs for name in run}
