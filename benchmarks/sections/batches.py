"""The batches that real jobs ask for, beside stock PyTorch making the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset

from benchmarks.launch import Figures, Rank, launch, medians
from benchmarks.report import AT_LEAST, Findings, Setting
from partition import FoldLoader, PreloadedDataset


class Pair(NamedTuple):
    x: Any
    y: Any


@dataclass
class Record:
    x: Any
    y: Any


class _Transformed(list[Any]):
    def __getitem__(self, index: Any) -> Any:
        return _halved(super().__getitem__(index))


def _halved(sample: Any) -> Any:
    return sample[0] / 2, sample[1]


def _pairs(count: int) -> list[Any]:
    return [(x.clone(), n % 10) for n, x in enumerate(torch.rand(count, 64))]


def _tokens(is_ours: bool, count: int) -> Any:
    lengths = np.random.default_rng(0).integers(16, 256, count).tolist()
    samples: Any = [torch.randint(50_000, (length,)) for length in lengths]
    if is_ours:
        return FoldLoader(PreloadedDataset(samples), 64, shuffle=True, pad=0)
    return DataLoader(samples, 64, shuffle=True, collate_fn=partial(pad_sequence, batch_first=True))


def _subset(is_ours: bool, count: int) -> Any:
    samples = _pairs(count)
    stock = TensorDataset(torch.stack([x for x, _ in samples]), torch.arange(count) % 10)
    dataset = PreloadedDataset(samples, shared=True) if is_ours else stock
    subset = Subset(dataset, torch.randperm(count)[: count * 9 // 10].tolist())
    return (FoldLoader if is_ours else DataLoader)(subset, 256, sampler=RandomSampler(subset))


def _transform(is_ours: bool, count: int) -> Any:
    if is_ours:
        return FoldLoader(PreloadedDataset(_pairs(count), transform=_halved), 256, shuffle=True)
    samples: Any = _Transformed(_pairs(count))
    return DataLoader(samples, 256, shuffle=True)


def _container(build: Callable[..., Any], is_ours: bool, count: int) -> Any:
    build = build if is_ours else lambda x, y: {"x": x, "y": y}
    samples = [build(x, torch.tensor(y)) for x, y in _pairs(count)]
    return FoldLoader(PreloadedDataset(samples), 256, shuffle=True)


def _listed(*members: Any) -> list[Any]:
    return list(members)


# Each makes our loader and the other, and has the least ratio of their speeds.
_CASES: dict[str, tuple[Callable[[bool, int], Any], float]] = {
    "pad=0 / a list with pad_sequence": (_tokens, 5),
    "A Subset with a sampler / the same of a TensorDataset": (_subset, 15),
    "A transform / the same over a list": (_transform, 0.8),
    "Lists of tensors / dicts": (partial(_container, _listed), 0.5),
    "Namedtuples / dicts": (partial(_container, Pair), 0.5),
    "Dataclasses / dicts": (partial(_container, Record), 0.5),
}


def _speeds(rank: Rank, name: str, count: int) -> Figures:
    loaders = {side: _CASES[name][0](side == "ours", count) for side in ("ours", "other")}
    seconds: dict[str, list[float]] = {side: [] for side in loaders}
    for epoch in range(3):
        for side, loader in loaders.items():
            getattr(loader, "set_epoch", int)(epoch + 1)
            seconds[side].append(rank.timed(partial(deque, loader, 0))[1]["cpu"])
    return {side: len(loaders[side].dataset) / sorted(spent)[1] for side, spent in seconds.items()}


def run(setting: Setting) -> Findings:
    trials = {name: partial(launch, 1, _speeds, name, setting.scaled(100_000)) for name in _CASES}
    rows, findings = medians(trials, 1), Findings()
    findings.add("Samples per CPU second", rows, {"ours": "First", "other": "Second"})
    for name, (_, least) in _CASES.items():
        findings.hold(name, rows[name]["ours"] / rows[name]["other"], AT_LEAST, least)
    return findings
