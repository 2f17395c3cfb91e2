"""The batches that real jobs ask for, beside stock PyTorch making the same."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset

from benchmarks.duels import Duel, hold_duels
from benchmarks.report import AT_LEAST, Findings, Topic
from benchmarks.setting import Setting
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
    "`pad=0`, 64 sequences of 16 to 255 tokens / a list with `pad_sequence`": (_tokens, 5),
    "A `Subset` with a `RandomSampler` / a stock loader over `TensorDataset`": (_subset, 15),
    "A per-sample `transform` / a stock loader over a list": (_transform, 0.8),
    "Samples that are lists of tensors / dicts of them": (partial(_container, _listed), 0.5),
    "Samples that are namedtuples of tensors / dicts of them": (partial(_container, Pair), 0.5),
    "Samples that are dataclasses of tensors / dicts of them": (partial(_container, Record), 0.5),
}


def _epochs(make: Callable[[bool, int], Any], is_ours: bool, count: int) -> Callable[[], None]:
    loader, numbers = make(is_ours, count), itertools.count()

    def epoch() -> None:
        if isinstance(loader, FoldLoader):
            loader.set_epoch(next(numbers))
        deque(loader, 0)

    epoch()
    return epoch


def run(setting: Setting) -> Findings:
    findings, duels = Findings(), {}
    for name, (make, least) in _CASES.items():
        # Where we are to be many times as fast, a short epoch would mostly time its start.
        count = setting.scaled(100_000 if least > 1 else 30_000)
        other, ours = (partial(_epochs, make, is_ours, count) for is_ours in (False, True))
        duels[name] = Duel(name, other, ours, AT_LEAST, least)
    hold_duels(findings, Topic.SPEED, duels, setting)
    return findings
