"""What each way of dealing the rows does to a BatchNorm model, on digits sorted by label."""

from __future__ import annotations

import statistics
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.launch import Figures, Rank, launch
from benchmarks.report import AT_LEAST, Findings, Topic
from benchmarks.setting import Setting
from partition import FoldLoader, PreloadedDataset, Table, partition
from partition._cli.demo import DIGITS, epochs_of, fit

_STOCK = "stock DDP"
_MODES = (_STOCK, "contiguous blocks", "fixed folds", "exchange=0.1", "exchange=1.0", "shared=True")
_BATCH = 16


def _loader(mode: str, samples: Any, rank: Rank, seed: int) -> Any:
    if mode == _STOCK:
        return DataLoader(samples, _BATCH, sampler=DistributedSampler(samples, seed=seed))
    if mode == "contiguous blocks":
        size = len(samples) // rank.world
        block = samples[rank.number * size : (rank.number + 1) * size]
        return DataLoader(block, _BATCH, sampler=DistributedSampler(block, 1, 0, seed=seed))
    fold = partition(samples, seed=seed)
    dataset = PreloadedDataset(samples, fold=fold, shared=mode == "shared=True")
    return FoldLoader(dataset, _BATCH, True, exchange=float(mode.partition("exchange=")[2] or 0))


def _trained(loader: Any, seed: int, epochs: int) -> nn.Module:
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    fit(network, epochs_of(loader, epochs), 0.1)
    return network.eval()


def _train_all(rank: Rank, seed: int, epochs: int) -> Figures:
    rank.join_group()
    table = Table(DIGITS, header=None)
    digits = torch.tensor(table.take(range(len(table))).to_numpy())
    x, y = digits[:, :64] / 16, digits[:, 64]
    held, rows = np.split(np.random.default_rng(seed).permutation(len(y)), [389])
    samples = [(x[row], int(y[row])) for row in sorted(rows.tolist(), key=y.tolist().__getitem__)]
    models = {mode: _trained(_loader(mode, samples, rank, seed), seed, epochs) for mode in _MODES}
    figures, stock = {}, models[_STOCK].state_dict()
    for mode, model in models.items():
        figures[mode] = 100 * (model(x[held]).argmax(1) == y[held]).float().mean().item()
        is_same = all(map(torch.equal, model.state_dict().values(), stock.values()))
        figures[f"{mode} same"] = float(all(rank.pool(is_same)))
    return figures


def run(setting: Setting) -> Findings:
    world, seeds, epochs = (2, 1, 2) if setting.is_quick else (8, 5, 10)
    runs = [launch(world, _train_all, seed, epochs) for seed in range(seeds)]
    rows, findings = {}, Findings()
    for mode in _MODES:
        scores = [figures[mode] for figures in runs]
        rows[mode] = {"mean": statistics.mean(scores), "least": min(scores), "most": max(scores)}
        rows[mode]["same"] = sum(figures[f"{mode} same"] for figures in runs)
    headings = {"mean": "Mean", "least": "Lowest", "most": "Highest", "same": "Equal weights"}
    title = f"Accuracy (%): {world} ranks, {epochs} epochs, {seeds} seeds"
    findings.add(title, {mode: [row] for mode, row in rows.items()}, headings)
    for mode in ("exchange=1.0", "shared=True"):
        figure = f"Seeds of {seeds} that end with exactly stock DDP's weights, `{mode}`"
        findings.hold(Topic.TRAINING, figure, [rows[mode]["same"]], AT_LEAST, seeds)
    return findings
