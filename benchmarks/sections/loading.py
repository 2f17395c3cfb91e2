"""What one rank's load costs, beside the least that reading the file can cost."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
from torch.utils.data import DistributedSampler

from benchmarks.contenders.common import read_frame, read_rows
from benchmarks.contenders.ours import preload
from benchmarks.launch import Figures, Rank, launch, medians
from benchmarks.meters import MIB
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Setting
from benchmarks.workloads import COLUMNS, Workload, decode
from partition import PreloadedDataset, partition

COSTS = {"seconds": "Seconds", "cpu": "CPU seconds", "rank_peak": "Peak (MiB)"}
Work = Callable[[Any], Any]


def cost(rank: Rank, work: Work, subject: Any, tiny: Any) -> Figures:
    work(tiny)  # code that loads on first use is not the data's cost
    rank.watch()
    _held, spent = rank.timed(lambda: work(subject))
    return spent | rank.peak()


def _as_one_of_four(work: Work, workload: Workload) -> Any:
    os.environ.update(RANK="1", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    return work(workload)


def _untyped(workload: Workload) -> Any:
    return PreloadedDataset(workload.path, columns=COLUMNS)


def _pandas_untyped(workload: Workload) -> Any:
    return pd.read_csv(workload.path)


def _stream(workload: Workload) -> None:
    file = pq.ParquetFile(workload.path, pre_buffer=False, buffer_size=1 << 16)
    deque(file.iter_batches(8192, use_threads=False), 0)


def _decode_alone(workload: Workload) -> None:
    deque(map(decode, read_rows(workload)), 0)


def _sampler(count: int) -> Any:
    return list(DistributedSampler(range(count), 4, 1))  # type: ignore[arg-type]


def run(setting: Setting) -> Findings:
    parquet, csv, images, photos = map(setting.workload, ("parquet", "csv", "images", "photos"))
    works: dict[str, tuple[Work, Workload]] = {
        "Parquet, one rank of 4": (partial(_as_one_of_four, preload), parquet),
        "Parquet, bare streaming decode": (_stream, parquet),
        "CSV with dtype, one rank of 4": (partial(_as_one_of_four, preload), csv),
        "CSV with dtype, pandas": (read_frame, csv),
        "CSV, one rank of 4": (partial(_as_one_of_four, _untyped), csv),
        "CSV, pandas": (_pandas_untyped, csv),
        "JPEGs": (preload, images),
        "JPEGs, decoding alone": (_decode_alone, images),
        "Large JPEGs": (preload, photos),
        "Large JPEGs, threads=2": (partial(preload, threads=2), photos),
    }
    trials = {
        name: partial(launch, 1, cost, work, workload, setting.tiny(workload))
        for name, (work, workload) in works.items()
    }
    count = setting.scaled(20_000_000)
    splits = {
        "partition()": partial(partition, rank=1, world_size=4),
        "DistributedSampler": _sampler,
    }
    for name, split in splits.items():
        trials[name] = partial(launch, 1, cost, split, count, 100)
    rows, findings = medians(trials, setting.repeats), Findings()
    findings.add(f"One process; the last two split {count:,} rows", rows, COSTS)

    own = parquet.nbytes / 4 / MIB
    for name, held in (("Parquet", own), ("CSV with dtype", own), ("CSV", own * 65 / 33)):
        peak = rows[f"{name}, one rank of 4"]["rank_peak"]
        findings.hold(f"Peak MiB, {name}", peak, AT_MOST, 1.1 * held + 96)
    for ours, theirs, key, bound, limit in (
        ("partition()", "DistributedSampler", "rank_peak", AT_MOST, 0.25),
        ("Parquet, one rank of 4", "Parquet, bare streaming decode", "cpu", AT_MOST, 2.5),
        ("CSV with dtype, one rank of 4", "CSV with dtype, pandas", "cpu", AT_MOST, 0.7),
        ("CSV, one rank of 4", "CSV, pandas", "cpu", AT_MOST, 1),
        ("JPEGs", "JPEGs, decoding alone", "cpu", AT_MOST, 1.15),
        ("Large JPEGs", "Large JPEGs, threads=2", "seconds", AT_LEAST, 1.5),
    ):
        ratio = rows[ours][key] / max(rows[theirs][key], 1e-9)
        findings.hold(f"{COSTS[key]}: {ours} / {theirs}", ratio, bound, limit)
    return findings
