"""`demo`: train one classifier with 4 real ranks, in three ways, and measure each."""

from __future__ import annotations

import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn
from torch.multiprocessing.spawn import start_processes
from torch.utils.data import DataLoader, DistributedSampler

from partition._order.fold import partition
from partition._serve.answers import gather
from partition._serve.dataset import PreloadedDataset
from partition._serve.loader import FoldLoader
from partition._sources.tables import Table

DIGITS = Path(__file__).with_name("digits.csv.gz")
RANKS, EPOCHS, BATCH, ZOOM = 4, 8, 16, 20


class Result(NamedTuple):
    megabytes: float
    seconds: float
    accuracy: float
    weights: torch.Tensor


def enlarge(row: dict[str, Any]) -> tuple[torch.Tensor, int]:
    """Blow 8 x 8 pixels up to 160 x 160, so that memory matters."""
    small = np.array([row[f"column_{n}"] for n in range(64)], np.float32).reshape(8, 8) / 16
    return torch.from_numpy(small.repeat(ZOOM, 0).repeat(ZOOM, 1)[None]), row["column_64"]


def epochs_of(loader: Any, count: int) -> Iterator[Iterable[Any]]:
    for epoch in range(count):
        loader.sampler.set_epoch(epoch)
        yield loader


def fit(network: nn.Module, epochs: Iterable[Iterable[Any]], learning_rate: float) -> None:
    """Train a classifier under DDP, on each epoch's batches of inputs and labels."""
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    for batches in epochs:
        for inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


def _memory() -> float:
    """Return this process's share of the machine's RAM, in MB."""
    gc.collect()
    info = psutil.Process().memory_full_info()
    return float(getattr(info, "pss", info.rss)) / 1e6


def _train(mode: str, table: Table, rows: NDArray[np.int64], held_out: PreloadedDataset) -> Result:
    dist.barrier()
    before, start = _memory(), time.perf_counter()
    loader: Any
    if mode == "full preload":
        samples: Any = [enlarge(row) for row in table.take(rows).to_dict("records")]  # type: ignore[arg-type]
        loader = DataLoader(samples, BATCH, sampler=DistributedSampler(samples))
    else:
        dataset = PreloadedDataset(table, enlarge, fold=partition(table, rows=rows))
        loader = FoldLoader(dataset, BATCH, shuffle=True, exchange=float("exchange" in mode))
    seconds = time.perf_counter() - start

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.AvgPool2d(1, ZOOM), nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    fit(model, epochs_of(loader, EPOCHS), 0.2)
    megabytes = _memory() - before

    validation = FoldLoader(held_out, BATCH)
    with torch.no_grad():
        right = [model(x).argmax(1) == y for x, y in validation]
    accuracy = gather(torch.cat(right), validation).float().mean().item()
    means = torch.tensor([megabytes, seconds]) / RANKS
    dist.all_reduce(means)
    weights = nn.utils.parameters_to_vector(model.parameters())
    return Result(means[0].item(), means[1].item(), accuracy, weights)


def _rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    store = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=2), RANKS, rank)
    try:
        table = Table(DIGITS, header=None)
        held, rows = np.split(np.random.default_rng(0).permutation(len(table)), [360])
        held_out = PreloadedDataset(table, enlarge, fold=partition(table, rows=held, shuffle=False))
        _train("warm-up", table, rows[: RANKS * BATCH], held_out)  # torch's own memory, once
        # Full preload goes last, since Python may keep the memory that its list gives back.
        modes = ("partitioned", "partitioned, exchange=1.0", "full preload")
        results = {mode: _train(mode, table, rows, held_out) for mode in modes}
        if rank == 0:
            _print(results, len(rows), len(held))
    finally:
        dist.destroy_process_group()


def _print(results: dict[str, Result], rows: int, held: int) -> None:
    full = results.pop("full preload")
    print(f"\n{'':27}{'RAM per rank':>12}{'load time':>11}{'accuracy':>10}  same weights")
    for mode, result in {"full preload": full, **results}.items():
        same = "" if result is full else "yes" if result.weights.equal(full.weights) else "no"
        figures = f"{result.megabytes:9.0f} MB{result.seconds:9.2f} s{result.accuracy:10.1%}"
        print(f"{mode:27}{figures}  {same}")
    print(
        f"\n{rows} training and {held} held-out images, enlarged to {8 * ZOOM} x {8 * ZOOM}, "
        f"{EPOCHS} epochs.\nRAM is what the data adds to a rank.\n"
        "Data: E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten "
        "Digits, UCI Machine Learning Repository."
    )


def run() -> None:
    print(f"Training on handwritten digits with {RANKS} gloo ranks ...", flush=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["LOCAL_WORLD_SIZE"] = str(RANKS)
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (folder,), nprocs=RANKS)
