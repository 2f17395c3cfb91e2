"""Three epochs of a small model under DDP, from a folder of JPEGs, with any conversion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.contenders import installed
from benchmarks.contenders.common import Contender
from benchmarks.contenders.ours import FOLDS
from benchmarks.launch import Figures, Rank
from benchmarks.report import AT_MOST, Findings, Topic
from benchmarks.runs import interleaved, ratios
from benchmarks.serving import Comparison, Trial, comparing
from benchmarks.setting import Setting
from benchmarks.workloads import inputs_and_labels
from partition._cli.demo import fit

_EPOCHS = 3
_HEADINGS = {"seconds 0": "Seconds", "ram 0": "RAM (MiB)", "disk": "Extra disk (MiB)"}


def small_network() -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 10))


def _train(rank: Rank, trial: Trial) -> Figures:
    converting = trial.convert(rank)
    rank.join_group()
    network = small_network()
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


def _run_once(comparison: Comparison, contender: Contender) -> Figures:
    figures = comparison.measure(contender, 0, _train) | comparison.disk(contender)
    comparison.forget(contender)  # every run pays for its conversion
    return figures


def run(setting: Setting) -> Findings:
    workload, findings = setting.workload("images"), Findings()
    with comparing(workload, setting) as comparison:
        contenders = [each for each in installed() if workload.name in each.workloads]
        trials = {each.name: partial(_run_once, comparison, each) for each in contenders}
        rows = interleaved(trials, setting.repeats)
    slower = ratios(rows['shared="job"'], rows[FOLDS], "seconds 0")
    findings.hold(
        Topic.RANKS, 'Seconds end to end: `shared="job"` / fixed folds', slower, AT_MOST, 1.2
    )
    title = (
        f"End to end: {_EPOCHS} epochs of a small network on {workload.rows:,} JPEGs, with any "
        f"conversion; {setting.world} ranks, no workers"
    )
    findings.add(title, rows, _HEADINGS, is_in_summary=True)
    return findings
