"""Contenders on one workload: their start, their memory and their speed."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import shutil
import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import meters
from benchmarks.contenders.common import Contender, Epochs, Job
from benchmarks.contenders.ours import UNFORCED
from benchmarks.launch import Figures, Rank, launch
from benchmarks.runs import alternated, medians, ratios
from benchmarks.setting import Setting
from benchmarks.workloads import Workload
from partition._system.pages import trim_heap

_MEMORY = ("ram", "pss", "uss", "peak_rss", "peak", "rank_peak")


@dataclass(frozen=True)
class Trial:
    contender: Contender
    workload: Workload
    workers: int
    disk: Path
    seconds: float  # to serve batches for

    def _job(self, rank: Rank) -> Job:
        return Job(self.workload, rank.number, rank.world, self.workers, self.disk)

    def convert(self, rank: Rank) -> float:
        """Write the contender's own files unless they are there, and return the seconds taken."""
        is_due = rank.number == 0 and not any(self.disk.iterdir())
        convert = self.contender.convert if is_due else None
        return rank.timed(lambda: convert and convert(self._job(rank)))[1]["seconds"]

    def open(self, rank: Rank) -> Epochs:
        epochs = self.contender.open(self._job(rank))
        if self.contender.role != "ours":  # spare the others what allocators keep of their reading
            trim_heap()
        return epochs

    def check(self, rank: Rank, weights: list[tuple[int, int]]) -> None:
        """Fail unless the batches that all ranks weighed are one epoch."""
        every = itertools.chain.from_iterable(rank.pool(weights))
        found = tuple(map(sum, zip(*every, strict=True)))
        if found != (self.workload.rows, self.workload.checksum):
            raise RuntimeError(
                f"{self.contender.name} served the wrong rows of {self.workload}: {found}."
            )


def start(rank: Rank, trial: Trial) -> Figures:
    """Time the start alone, since looking for a peak takes a good part of a core."""
    return _start(rank, trial)[0]


def watched_start(rank: Rank, trial: Trial) -> Figures:
    rank.watch()
    return _start(rank, trial)[0] | rank.peak()


def _start(rank: Rank, trial: Trial) -> tuple[Figures, Epochs, Iterable[Any]]:
    converting = trial.convert(rank)
    rank.join_group()

    def first_batch() -> tuple[Epochs, Iterable[Any]]:
        epochs = trial.open(rank)
        batches = iter(epochs(0))
        return epochs, itertools.chain([next(batches)], batches)

    (epochs, batches), opening = rank.timed(first_batch)
    return {"start": converting + opening["seconds"]}, epochs, batches


def serve(rank: Rank, trial: Trial) -> Figures:
    """Open the data, check one epoch, and time it or later ones."""
    rank.watch()
    figures, epochs, batches = _start(rank, trial)
    figures |= rank.peak()
    weights, spent = rank.timed(lambda: list(map(trial.workload.weigh, batches)))
    trial.check(rank, weights)
    count = 1
    if spent["seconds"] < 4 * trial.seconds:  # else the first touch of each page hardly matters
        count = min(20, math.ceil(trial.seconds / spent["seconds"]))
        _, spent = rank.timed(lambda: [deque(epochs(1 + n), 0) for n in range(count)])
    started, name = len(meters.family(os.getpid())) - 1, trial.contender.name
    if trial.workers and (started > 0 if name == UNFORCED else started < trial.workers):
        raise RuntimeError(f"{name} has {started} workers, so its figures would be mislabelled.")
    samples = count * trial.workload.rows
    speed = {"per_second": samples / spent["seconds"], "per_cpu_second": samples / spent["cpu"]}
    return figures | speed | rank.resident()


def _race(rank: Rank, trials: list[Trial], rounds: int) -> Figures:
    def next_epoch(trial: Trial) -> Callable[[], Any]:
        epochs, numbers = trial.open(rank), itertools.count(1)
        trial.check(rank, list(map(trial.workload.weigh, epochs(0))))
        return lambda: deque(epochs(next(numbers)), 0)

    for trial in trials:
        trial.convert(rank)
    rank.join_group()
    runs = alternated(rank, {each.contender.name: next_epoch(each) for each in trials}, rounds)
    figures, first = {}, runs[trials[0].contender.name]
    for name, each in runs.items():
        figures[name] = trials[0].workload.rows / medians(each)["cpu"]
        figures[f"ratio to {name}"] = statistics.median(ratios(each, first, "cpu"))
    return figures


@dataclass
class Comparison:
    """Runs contenders on a workload, and keeps what each converted for its later runs."""

    workload: Workload
    setting: Setting
    world: int
    _folder: Path
    _baselines: dict[Any, Figures] = field(default_factory=dict)

    def _trial(self, contender: Contender, workload: Workload, workers: int, disk: str) -> Trial:
        path = self._folder / disk / contender.name
        path.mkdir(parents=True, exist_ok=True)
        return Trial(contender, workload, workers, path, self.setting.seconds)

    def measure(
        self,
        contender: Contender,
        workers: int = 0,
        function: Callable[[Rank, Trial], Figures] = serve,
        is_cold: bool = False,
    ) -> Figures:
        """Return figures named like 'ram 2', with memory above the same run on a tiny workload."""

        def run(workload: Workload, kept: str) -> Figures:
            with tempfile.TemporaryDirectory(dir=self._folder) as empty:
                trial = self._trial(contender, workload, workers, empty if is_cold else kept)
                return launch(self.world, function, trial)

        key = contender.name, workers, function
        if key not in self._baselines and not self.setting.is_quick:
            self._baselines[key] = run(self.setting.tiny(self.workload), "tiny")
        base = self._baselines.get(key, {})
        return {
            f"{name} {workers}": value - (base.get(name, 0) if name in _MEMORY else 0)
            for name, value in run(self.workload, "full").items()
        }

    def race(self, contenders: list[Contender]) -> Figures:
        """Alternate their epochs, and return each one's speed and the first one's ratio to it."""
        trials = [self._trial(each, self.workload, 0, "full") for each in contenders]
        return launch(self.world, _race, trials, self.setting.rounds(7))

    def disk(self, contender: Contender) -> Figures:
        files = (self._folder / "full" / contender.name).rglob("*")
        return {"disk": sum(path.stat().st_size for path in files if path.is_file()) / meters.MIB}

    def forget(self, contender: Contender) -> None:
        shutil.rmtree(self._folder / "full" / contender.name)


@contextlib.contextmanager
def comparing(workload: Workload, setting: Setting, world: int = 0) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory(dir=setting.data) as folder:
        yield Comparison(workload, setting, world or setting.world, Path(folder))
