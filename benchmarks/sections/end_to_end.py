"""Three epochs of a small model under DDP, from a folder of JPEGs, with any conversion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.contenders import installed
from benchmarks.launch import Figures, Rank
from benchmarks.report import Findings
from benchmarks.serving import Trial, comparing
from benchmarks.setting import Setting
from benchmarks.workloads import inputs_and_labels
from partition._cli.demo import fit

_EPOCHS = 3
_HEADINGS = {"seconds 0": "Seconds", "ram 0": "RAM (MiB)", "disk": "Extra disk (MiB)"}


def _train(rank: Rank, trial: Trial) -> Figures:
    converting = trial.convert(rank)
    rank.join_group()
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(*layers, nn.Linear(16, 10))
    weights: list[list[tuple[int, int]]] = [[] for _ in range(_EPOCHS)]

    def weighed(batches: Iterable[Any], epoch: int) -> Iterator[Any]:
        for batch in batches:
            weights[epoch].append(trial.workload.weigh(batch))
            images, labels = inputs_and_labels(batch)
            yield images[:, ::4, ::4].permute(0, 3, 1, 2) / 255, labels

    def train() -> Any:
        epochs = trial.open(rank)
        fit(network, (weighed(epochs(n), n) for n in range(_EPOCHS)), 0.01)
        return epochs

    _held, spent = rank.timed(train)
    for epoch in weights:
        trial.check(rank, epoch)
    return {"seconds": converting + spent["seconds"]} | rank.resident()


def run(setting: Setting) -> Findings:
    workload, findings = setting.workload("images"), Findings()
    with comparing(workload, setting) as comparison:
        rows = {
            each.name: [comparison.measure(each, 0, _train) | comparison.disk(each)]
            for each in installed()
            if workload.name in each.workloads
        }
    title = (
        f"End to end: {_EPOCHS} epochs of a small network on {workload.rows:,} JPEGs, with any "
        f"conversion; {setting.world} ranks, no workers, one run"
    )
    findings.add(title, rows, _HEADINGS, is_in_summary=True)
    return findings
