"""What one rank's load costs, beside the least that reading the file can cost."""

from __future__ import annotations

import os
from collections import deque
from functools import partial
from typing import Any

import pandas as pd
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.contenders.common import read_rows
from benchmarks.contenders.ours import preload
from benchmarks.duels import Duel, Side, Work, hold_duels, warmed
from benchmarks.meters import MIB
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Topic
from benchmarks.runs import values
from benchmarks.setting import Setting
from benchmarks.workloads import COLUMNS, Workload, decode
from partition import PreloadedDataset


def _as_one_of(world: int, work: Work, workload: Workload) -> Any:
    os.environ.update(RANK="1", WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    return work(workload)


def untyped(workload: Workload, **options: Any) -> Any:
    return PreloadedDataset(workload.path, columns=COLUMNS, **options)


def with_pandas(workload: Workload) -> Any:
    return pd.read_csv(workload.path)


def _with_arrow(workload: Workload) -> Any:
    return pyarrow.json.read_json(workload.path)


def _stream(workload: Workload) -> None:
    file = pq.ParquetFile(workload.path, pre_buffer=False, buffer_size=1 << 16)
    deque(file.iter_batches(8192, use_threads=False), 0)


def _decode_alone(workload: Workload) -> None:
    deque(map(decode, read_rows(workload)), 0)


def sides(setting: Setting, label: str, above: Work, below: Work) -> tuple[Side, Side]:
    on = setting.workload(label), setting.tiny(setting.workload(label))
    return partial(warmed, above, *on), partial(warmed, below, *on)


def run(setting: Setting) -> Findings:
    on, one_of_four = partial(sides, setting), partial(_as_one_of, 4, preload)
    duels = {
        "Parquet": Duel(
            "One rank of 4 loading Parquet / a bare decode of the file",
            *on("parquet", one_of_four, _stream),
            AT_MOST,
            1.5,
            rounds=3,
            wants_peak=True,
        ),
        "CSV with `dtype`": Duel(
            "One rank of 4 loading CSV with `dtype` / `pandas.read_csv` without",
            *on("csv", one_of_four, with_pandas),
            AT_MOST,
            0.7,
            rounds=3,
            wants_peak=True,
        ),
        "CSV without `dtype`": Duel(
            "One rank of 4 loading CSV / `pandas.read_csv`, both without `dtype`",
            *on("csv", partial(_as_one_of, 4, untyped), with_pandas),
            AT_MOST,
            1,
            rounds=3,
            wants_peak=True,
        ),
        "JSON Lines": Duel(
            "One rank of 8 loading JSON Lines with `raw=True` / `pyarrow.json` on the whole file",
            *on("jsonl", partial(_as_one_of, 8, preload), _with_arrow),
            AT_MOST,
            2,
        ),
        "JPEGs": Duel(
            "Preloading JPEGs / decoding them alone",
            *on("few images", preload, _decode_alone),
            AT_MOST,
            1.15,
            rounds=7,
        ),
        "Large JPEGs": Duel(
            "Seconds to preload large JPEGs: one thread / `threads=2`",
            *on("photos", preload, partial(preload, threads=2)),
            AT_LEAST,
            1.5,
            clock="seconds",
        ),
    }
    findings = Findings()
    runs = hold_duels(findings, Topic.LOADING, duels, setting)
    for name, label, widening in (
        ("Parquet", "parquet", 1),
        ("CSV with `dtype`", "csv", 1),
        ("CSV without `dtype`", "csv", 65 / 33),  # its floats are float64
    ):
        own = widening * setting.workload(label).nbytes / 4 / MIB
        figure = f"MiB of one rank of 4 that loads its {own:.0f} MiB from {name}"
        findings.hold(Topic.PEAKS, figure, values(runs[name], "rank_peak"), AT_MOST, 1.1 * own + 96)
    return findings
