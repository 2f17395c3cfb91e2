"""One copy in the job: its RAM, and how long a training step waits for other machines' rows."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import WeightedRandomSampler

from benchmarks import network
from benchmarks.launch import Figures, Rank, launch
from benchmarks.meters import MIB
from benchmarks.report import AT_MOST, Findings, Topic
from benchmarks.runs import interleaved, values
from benchmarks.setting import Setting
from partition import FoldLoader, PreloadedDataset

_MACHINES, _BATCH, _BYTES, _STEP, _RATE = 4, 64, 16 << 10, 0.02, "1gbit"
_MODES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "fixed folds": ({}, {"shuffle": True}),
    "exchange=1.0": ({}, {"exchange": 1.0}),
    'shared="job"': ({"shared": "job"}, {"shuffle": True}),
    'shared="job", WeightedRandomSampler': ({"shared": "job"}, {}),
}
_HELD = {
    'shared="job"': '`shared="job"`',
    'shared="job", WeightedRandomSampler': '`shared="job"` with a weighted sampler',
}


def _train(rank: Rank, mode: str, rows: int, spaces: list[str]) -> Figures:
    os.environ["GROUP_RANK"] = str(rank.number)
    if spaces:
        network.enter(spaces[rank.number])
    rank.join_group()
    dataset_options, options = _MODES[mode]
    dataset = PreloadedDataset(
        range(rows), lambda row: np.full(_BYTES // 4, row, np.int32), **dataset_options
    )
    if not options:
        generator = torch.Generator().manual_seed(rank.number)
        options = {
            "sampler": WeightedRandomSampler(
                range(1, rows + 1), rows // rank.world, generator=generator
            )
        }
    loader, waited, stepped = FoldLoader(dataset, _BATCH, **options), 0.0, 0.0
    for epoch in (1, 2):
        dist.barrier()
        start = time.perf_counter()
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            arrived = time.perf_counter()
            if not torch.equal(batch[:, 0], batch[:, -1]):
                raise RuntimeError(f"{mode} mixed the bytes of several rows.")
            time.sleep(_STEP)  # a GPU's work, which leaves the cores free
            waited, stepped = waited + arrived - start, stepped + _STEP
            if (epoch, step) == (2, len(loader) // 2):  # while rows are being fetched ahead
                resident = rank.resident()
            start = time.perf_counter()
        waited += time.perf_counter() - start
    return {"wait": 100 * max(rank.pool(waited / stepped))} | resident


def _hold(findings: Findings, setting: Setting, link: str, spaces: list[str], base: float) -> None:
    rows = setting.scaled(512 * MIB // _BYTES)
    copy = rows * _BYTES / MIB

    def trial(mode: str) -> Figures:
        figures = launch(_MACHINES, _train, mode, rows, spaces)
        return figures | {"ram": figures["ram"] - base}

    runs = {mode: [trial(mode)] for mode in _MODES if mode not in _HELD}
    runs |= interleaved({mode: partial(trial, mode) for mode in _HELD}, setting.repeats)
    headings = {"ram": "RAM of the job (MiB)", "wait": "Waiting (% of step time)"}
    findings.add(f"{copy:.0f} MiB on {_MACHINES} machines, over {link}", runs, headings)
    for mode, label in _HELD.items():
        figure = f"{label} over {link}: MiB of {_MACHINES} machines that hold {copy:.0f} MiB"
        limit = 1.1 * copy + 32 * _MACHINES
        findings.hold(Topic.RAM, figure, values(runs[mode], "ram"), AT_MOST, limit)
        figure = f"{label} over {link}: wait for rows, in % of a {1000 * _STEP:.0f} ms step"
        findings.hold(Topic.RANKS, figure, values(runs[mode], "wait"), AT_MOST, 10)


def run(setting: Setting) -> Findings:
    findings, base = Findings(), launch(_MACHINES, _train, "fixed folds", _MACHINES, [])["ram"]
    _hold(findings, setting, "loopback", [], base)
    with network.machines(_MACHINES, _RATE) as spaces:
        if spaces:
            _hold(findings, setting, "1 Gbit/s links", spaces, base)
        else:
            print("Left out: links of limited bandwidth, for want of network namespaces.")
    return findings
