"""Whether time and memory grow no faster than the job: wide tables, tiny values, huge splits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DistributedSampler

from benchmarks.duels import Duel, hold_duels, warmed
from benchmarks.launch import Figures, Rank, launch
from benchmarks.meters import MIB
from benchmarks.report import AT_MOST, Findings, Topic
from benchmarks.runs import interleaved, values
from benchmarks.setting import Setting
from partition import FoldLoader, PreloadedDataset, partition


def _wide(folder: Path, columns: int, suffix: str) -> str:
    path, values = folder / f"wide-{columns}.{suffix}", np.arange(100.0)
    if path.exists():
        return str(path)
    table = pa.table({f"c{number}": values + number for number in range(columns)})
    if suffix == "parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table)
    return str(path)


def _epoch(path: str) -> None:
    deque(FoldLoader(PreloadedDataset(path), 32), 0)


def _values(is_file: bool, folder: Path, count: int) -> Callable[[], Any]:
    ones, path = np.ones(count, np.uint16), folder / f"ones-{count}.npy"
    if is_file and not path.exists():
        np.save(path, ones)
    return partial(PreloadedDataset, path if is_file else ones)


def _split(option: str, world: int, count: int) -> Callable[[], Any]:
    options: dict[str, Any] = {"rows": range(count // 10, count)} if option == "rows" else {}
    if option == "stratify":
        options = {"stratify": np.resize(np.arange(10, dtype=np.int8), count)}
    return partial(partition, count, rank=1, world_size=world, **options)


def _sampler(count: int) -> Callable[[], Any]:
    return partial(list, DistributedSampler(range(count), 4, 1))  # type: ignore[arg-type]


def _peak(rank: Rank, prepare: Callable[[int], Callable[[], Any]], count: int) -> Figures:
    """Measure a call whose argument exists already."""
    work = prepare(count)
    prepare(2048)()
    rank.watch()
    _held, spent = rank.timed(work)
    return spent | rank.peak()


def run(setting: Setting) -> Findings:
    findings, narrow, duels = Findings(), max(20, setting.scaled(800)), {}
    for name in ("Parquet", "Arrow"):
        many, few, tiny = (_wide(setting.data, n, name.lower()) for n in (10 * narrow, narrow, 2))
        duels[name] = Duel(
            f"Loading and serving {10 * narrow:,} / {narrow:,} columns of {name}",
            partial(warmed, _epoch, many, tiny),
            partial(warmed, _epoch, few, tiny),
            AT_MOST,
            15,
            rounds=1,
        )
    hold_duels(findings, Topic.LOADING, duels, setting)

    count = setting.scaled(20_000_000)
    calls = {
        "an array": partial(_values, False, setting.data),
        "a .npy file": partial(_values, True, setting.data),
        "`partition()` for 4 ranks": partial(_split, "", 4),
        "`DistributedSampler`": _sampler,
        "`partition()` for 1,024 ranks with `rows=`": partial(_split, "rows", 1024),
        "`partition()` for 1,024 ranks with `stratify=`": partial(_split, "stratify", 1024),
        "without": partial(_split, "", 1024),
    }
    trials = {name: partial(launch, 1, _peak, call, count) for name, call in calls.items()}
    runs = interleaved(trials, setting.repeats)
    findings.add(f"{count:,} rows", runs, {"cpu": "CPU seconds", "rank_peak": "Peak (MiB)"})
    peaks = {name: values(each, "rank_peak") for name, each in runs.items()}
    for name in ("an array", "a .npy file"):
        figure = f"Bytes a row, loading {count:,} uint16 values from {name}"
        findings.hold(Topic.PEAKS, figure, [p * MIB / count for p in peaks[name]], AT_MOST, 24)
    for above, below, limit in (
        ("`partition()` for 4 ranks", "`DistributedSampler`", 0.25),
        ("`partition()` for 1,024 ranks with `rows=`", "without", 2),
        ("`partition()` for 1,024 ranks with `stratify=`", "without", 2),
    ):
        found = [a / max(1, b) for a, b in zip(peaks[above], peaks[below], strict=True)]
        findings.hold(Topic.PEAKS, f"{count:,} rows: {above} / {below}", found, AT_MOST, limit)
    return findings
