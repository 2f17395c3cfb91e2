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
from benchmarks.launch import Figures, Rank, launch, medians
from benchmarks.meters import MIB
from benchmarks.report import AT_MOST, Findings, Setting
from partition import FoldLoader, PreloadedDataset

_MACHINES, _BATCH, _BYTES, _STEP, _RATE = 4, 64, 16 << 10, 0.02, "1gbit"
_MODES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "fixed folds": ({}, {"shuffle": True}),
    "exchange=1.0": ({}, {"exchange": 1.0}),
    'shared="job"': ({"shared": "job"}, {"shuffle": True}),
    'shared="job", WeightedRandomSampler': ({"shared": "job"}, {}),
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
        for batch in loader:
            arrived = time.perf_counter()
            if not torch.equal(batch[:, 0], batch[:, -1]):
                raise RuntimeError(f"{mode} mixed the bytes of several rows.")
            time.sleep(_STEP)  # a GPU's work, which leaves the cores free
            waited, stepped = waited + arrived - start, stepped + _STEP
            start = time.perf_counter()
        waited += time.perf_counter() - start
    return {"wait": 100 * max(rank.pool(waited / stepped))} | rank.resident()


def run(setting: Setting) -> Findings:
    rows, findings = setting.scaled(512 * MIB // _BYTES), Findings()
    base = launch(_MACHINES, _train, "fixed folds", _MACHINES, [])["ram"]
    with network.machines(_MACHINES, _RATE) as spaces:
        for link, names in {
            "loopback": [],
            **({"1 Gbit/s links": spaces} if spaces else {}),
        }.items():
            trials = {
                mode: partial(launch, _MACHINES, _train, mode, rows, names) for mode in _MODES
            }
            found, copy = medians(trials, setting.repeats), rows * _BYTES / MIB
            for mode, figures in found.items():
                figures["ram"] -= base
                if "job" in mode:
                    findings.hold(
                        f"MiB, {mode}, {link}", figures["ram"], AT_MOST, 1.1 * copy + 32 * _MACHINES
                    )
                    findings.hold(f"Waiting %, {mode}, {link}", figures["wait"], AT_MOST, 10)
            title = f"{copy:.0f} MiB on {_MACHINES} machines, over {link}"
            findings.add(
                title, found, {"ram": "RAM of the job (MiB)", "wait": "Waiting (% of step time)"}
            )
    return findings
