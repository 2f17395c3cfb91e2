"""What a contender is, and the readers and the loader that the alternatives share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from benchmarks.workloads import DTYPES, FEATURES, Workload, decode

Epochs = Callable[[int], Iterable[Any]]
ALL = ("parquet", "images", "tokens", "strings")


@dataclass(frozen=True)
class Job:
    workload: Workload
    rank: int
    world: int
    workers: int
    disk: Path  # for whatever a contender writes

    @property
    def loader_options(self) -> dict[str, Any]:
        return {"num_workers": self.workers, "persistent_workers": self.workers > 0}


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[Job], Epochs]
    convert: Callable[[Job], None] | None = None  # rank 0 does this once, before any rank opens
    workloads: tuple[str, ...] = ALL
    with_workers: tuple[str, ...] = ALL  # the workloads on which it also runs with workers
    needs: str = "torch"
    role: str = "alternative"  # or "ours" or "limit"
    holds_decoded: bool = True


def read_frame(workload: Workload, **csv_options: Any) -> pd.DataFrame:
    if workload.path.endswith(".parquet"):
        return pd.read_parquet(workload.path)
    dtype: Any = DTYPES if workload.kind == "table" else None
    return pd.DataFrame(pd.read_csv(workload.path, dtype=dtype, **csv_options))


def as_arrays(frame: pd.DataFrame) -> tuple[Any, Any]:
    return np.ascontiguousarray(frame[FEATURES].to_numpy()), frame["label"].to_numpy().copy()


def read_rows(workload: Workload) -> list[Any]:
    """Return the lines of the text, the sequences with their labels, or the images' meta rows."""
    if workload.kind == "strings":
        return Path(workload.path).read_text().splitlines()
    frame = read_frame(workload)
    if workload.kind == "tokens":
        return list(zip(frame["x"], frame["y"].tolist(), strict=True))
    return frame.to_dict("records")


def decoded(workload: Workload, rows: list[Any]) -> list[Any]:
    if workload.kind == "tokens":  # a view would keep all other rows' tokens
        return [(x.copy(), y) for x, y in rows]
    return rows if workload.kind == "strings" else list(map(decode, rows))


class Batches:
    """DistributedSampler's order in whole arrays, which is far quicker than a BatchSampler."""

    def __init__(self, count: int, size: int, rank: int = 0, world: int = 1) -> None:
        self._count, self._size, self._rank, self._world = count, size, rank, world
        self.epoch = 0

    def __iter__(self) -> Iterator[Any]:
        order = torch.randperm(self._count, generator=torch.Generator().manual_seed(self.epoch))
        own = order.numpy()[self._rank :: self._world].copy()
        del order
        return (own[start : start + self._size] for start in range(0, len(own), self._size))


@dataclass
class _Gathering:
    gather: Callable[[Any], Any]

    def __getitem__(self, rows: Any) -> Any:
        return self.gather(rows)


def gathered(job: Job, gather: Callable[[Any], Any], own: int | None = None) -> Epochs:
    """Return a DataLoader's epochs, with one `gather(rows)` a batch.

    The rows are this rank's share of all, or of a dataset that holds `own` rows, all of them.
    """
    size = job.workload.batch_size
    order = Batches(own, size) if own else Batches(job.workload.rows, size, job.rank, job.world)
    dataset: Any = _Gathering(gather)
    loader = DataLoader(dataset, None, sampler=order, collate_fn=lambda b: b, **job.loader_options)

    def epochs(epoch: int) -> Iterable[Any]:
        order.epoch = epoch
        return loader

    return epochs
