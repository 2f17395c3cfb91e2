"""torch-partition, in each of its modes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from benchmarks.contenders.common import ALL, Contender, Epochs, Job
from benchmarks.workloads import COLUMNS, DTYPES, Workload, decode
from partition import FoldLoader, PreloadedDataset, Table

FOLDS, SHARED = "torch-partition", "shared=True"
UNFORCED = "torch-partition, left to start no worker"


def preload(workload: Workload, **options: Any) -> PreloadedDataset:
    if workload.kind == "table":
        table = Table(workload.path, dtype=DTYPES if workload.name == "csv" else None)
        return PreloadedDataset(table, columns=COLUMNS, **options)
    if workload.name == "jsonl":
        return PreloadedDataset(Table(workload.path, raw=True), **options)
    return PreloadedDataset(workload.path, decode if workload.kind == "images" else None, **options)


def _open(job: Job, exchange: float = 0, forces_workers: bool = True, **options: Any) -> Epochs:
    if options.get("cache"):
        options["cache"] = job.disk
    if options.get("shared") == "job":
        os.environ["GROUP_RANK"] = str(job.rank)  # each rank is a machine of its own
    loader = FoldLoader(
        preload(job.workload, **options),
        job.workload.batch_size,
        shuffle=True,
        exchange=exchange,
        pad=0 if job.workload.is_padded else None,
        # With this hook the loader never gathers in its own process.
        worker_init_fn=(lambda worker: None) if job.workers and forces_workers else None,
        **job.loader_options,
    )

    def epochs(epoch: int) -> Iterable[Any]:
        loader.set_epoch(epoch)
        return loader

    return epochs


_ours = partial(Contender, role="ours", with_workers=())
CONTENDERS = [
    _ours(FOLDS, _open, workloads=(*ALL, "csv"), with_workers=ALL),
    _ours(UNFORCED, partial(_open, forces_workers=False), workloads=()),
    _ours("exchange=1.0", partial(_open, exchange=1.0), workloads=("parquet", "images")),
    _ours(
        SHARED,
        partial(_open, shared=True),
        workloads=("parquet", "images", "tokens"),
        with_workers=("parquet",),
    ),
    _ours('shared="job"', partial(_open, shared="job"), workloads=("parquet", "images", "tokens")),
    _ours("cooperative=True", partial(_open, cooperative=True), workloads=("csv",)),
    _ours("cache=DIR", partial(_open, cache=True), workloads=("csv",)),
]
