"""What ranks do together: an exchange, and a cooperative load."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.contenders.ours import preload
from benchmarks.duels import Duel, Side, hold_duels
from benchmarks.launch import Figures, Rank, launch
from benchmarks.meters import MIB
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Topic
from benchmarks.runs import interleaved, ratios
from benchmarks.sections.loading import sides, untyped, with_pandas
from benchmarks.setting import Setting
from benchmarks.workloads import Workload

_WORLD = 4
_EXCHANGED = {"parquet": "the table", "images": "the images"}


def _exchange(workload: Workload, tiny: Workload) -> Callable[[], Any]:
    preload(tiny).exchange(1)
    dataset, epochs = preload(workload), itertools.count(1)

    def exchange() -> Any:
        dataset.exchange(next(epochs))
        return dataset

    return exchange


def _all_to_all(workload: Workload) -> Callable[[], Any]:
    def swap(sent: torch.Tensor) -> torch.Tensor:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return received

    swap(torch.ones(_WORLD))
    return partial(swap, torch.ones(workload.nbytes // _WORLD**2 * _WORLD, dtype=torch.uint8))


def _time(rank: Rank, side: Side) -> Figures:
    rank.join_group()
    return rank.timed(side())[1]


def run(setting: Setting) -> Findings:
    findings, duels = Findings(), {}
    for name, what in _EXCHANGED.items():
        workload = setting.workload(name)
        duels[name] = Duel(
            f"Seconds of a full exchange of {what} on {_WORLD} ranks / a bare all-to-all",
            partial(_exchange, workload, setting.tiny(workload)),
            partial(_all_to_all, workload),
            AT_MOST,
            2.5,
            rounds=3,
            clock="seconds",
            wants_peak=True,
            world=_WORLD,
        )
    pandas, cooperative = sides(setting, "10x csv", with_pandas, partial(untyped, cooperative=True))
    duels["csv"] = Duel(
        f"CPU time to read CSV on {_WORLD} ranks: pandas on each / `cooperative=True`",
        pandas,
        cooperative,
        AT_LEAST,
        2,
        rounds=1,
        world=_WORLD,
    )
    duels["csv with dtype"] = replace(
        duels["csv"],
        figure="The same, where we are given `dtype`",
        below=sides(setting, "10x csv", with_pandas, partial(preload, cooperative=True))[1],
    )
    runs = hold_duels(findings, Topic.RANKS, duels, setting)
    for name, what in _EXCHANGED.items():
        own = setting.workload(name).nbytes / _WORLD / MIB
        figure = f"Peak MiB of a rank that exchanges its {own:.0f} MiB of {what}"
        peaks = [each["rank_peak"] + each["held"] for each in runs[name]]
        findings.hold(Topic.RANKS, figure, peaks, AT_MOST, 1.25 * own + 64)

    trials = {f"{n} ranks": partial(launch, n, _time, cooperative) for n in (8, 2)}
    runs = interleaved(trials, setting.repeats)
    findings.add(
        "A cooperative load of the CSV", runs, {"seconds": "Seconds", "cpu": "CPU seconds"}
    )
    figure = "CPU time to read CSV with `cooperative=True`: 8 ranks / 2 ranks"
    findings.hold(
        Topic.RANKS, figure, ratios(runs["8 ranks"], runs["2 ranks"], "cpu"), AT_MOST, 1.25
    )
    return findings
