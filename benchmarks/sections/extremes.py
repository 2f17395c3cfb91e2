"""Whether time and memory grow no faster than the job: wide tables, tiny values, huge splits."""

from __future__ import annotations

from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.launch import Figures, Rank, launch, medians
from benchmarks.meters import MIB
from benchmarks.report import AT_MOST, Findings, Setting
from benchmarks.sections.loading import COSTS, cost
from partition import FoldLoader, PreloadedDataset, partition


def _wide(folder: Path, columns: int, suffix: str) -> str:
    path, values = folder / f"wide-{columns}.{suffix}", np.arange(100.0)
    table = pa.table({f"c{number}": values + number for number in range(columns)})
    if suffix == "parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table)
    return str(path)


def _epoch(path: str) -> None:
    deque(FoldLoader(PreloadedDataset(path), 32), 0)


def _prepared(rank: Rank, kind: str, count: int, folder: Path) -> Figures:
    """Measure a call whose argument exists already."""

    def work(size: int) -> Any:
        if kind in ("an array", "a .npy file"):
            values, path = np.ones(size, np.uint16), folder / f"tokens-{size}.npy"
            np.save(path, values)
            return partial(PreloadedDataset, values if kind == "an array" else path)
        options: dict[str, Any] = {"rows": range(size // 10, size)} if kind == "rows=range" else {}
        if kind == "stratify=":
            options = {"stratify": np.resize(np.arange(10, dtype=np.int8), size)}
        return partial(partition, size, rank=0, world_size=1024, **options)

    return cost(rank, lambda call: call(), work(count), work(2048))


def run(setting: Setting) -> Findings:
    findings, narrow = Findings(), max(20, setting.scaled(800))
    tokens, count = setting.scaled(20_000_000), setting.scaled(100_000_000)
    trials = {}
    for suffix in ("parquet", "arrow"):
        for columns in (narrow, 10 * narrow):
            files = (_wide(setting.data, width, suffix) for width in (columns, 2))
            trials[f"{columns:,} columns, {suffix}"] = partial(launch, 1, cost, _epoch, *files)
    for kind in ("an array", "a .npy file"):
        trials[f"uint16 from {kind}"] = partial(launch, 1, _prepared, kind, tokens, setting.data)
    for kind in ("plain", "rows=range", "stratify="):
        trials[f"partition(), {kind}"] = partial(launch, 1, _prepared, kind, count, setting.data)
    rows = medians(trials, setting.repeats)
    findings.add(
        f"100 wide rows, {tokens:,} values, and {count:,} rows among 1,024 ranks", rows, COSTS
    )
    for suffix in ("parquet", "arrow"):
        few, many = (
            rows[f"{columns:,} columns, {suffix}"]["cpu"] for columns in (narrow, 10 * narrow)
        )
        findings.hold(f"CPU of ten times the columns, {suffix}", many / few, AT_MOST, 15)
    for kind in ("an array", "a .npy file"):
        peak = rows[f"uint16 from {kind}"]["rank_peak"] * MIB / tokens
        findings.hold(f"Peak bytes a row, uint16 from {kind}", peak, AT_MOST, 24)
    for kind in ("rows=range", "stratify="):
        peaks = [max(1, rows[f"partition(), {each}"]["rank_peak"]) for each in (kind, "plain")]
        findings.hold(f"Peak of {kind} / plain", peaks[0] / peaks[1], AT_MOST, 2)
    return findings
