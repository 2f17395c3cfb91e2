"""What `load` costs in each way of calling it, beside the plain Python that does the same."""

from __future__ import annotations

import multiprocessing
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.launch import Figures, Rank, launch, medians
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Setting
from benchmarks.sections.loading import COSTS, Work, cost
from partition import PreloadedDataset

_FLOATS, _INTEGERS, _WORDS = (
    [f"{kind}{n}" for n in range(count)] for kind, count in (("f", 8), ("i", 5), ("w", 4))
)
_VOCABULARY = pd.Index([f"word {n}" for n in range(20)])


def _mixed(folder: Path, rows: int) -> str:
    """Write 19 columns: floats, integers, words, a boolean and an integer with nulls."""
    path, random = folder / f"mixed-{rows}.parquet", np.random.default_rng(0)
    columns: dict[str, Any] = {name: random.normal(size=rows) for name in _FLOATS}
    columns |= {name: random.integers(0, 1000, rows) for name in _INTEGERS}
    columns |= {name: random.choice(_VOCABULARY.tolist(), rows) for name in _WORDS}
    columns["flag"] = random.random(rows) < 0.5
    columns["holed"] = pa.array(random.integers(0, 9, rows), mask=random.random(rows) < 0.1)
    pq.write_table(pa.table(columns), path)
    return str(path)


def _busy(row: int) -> int:
    return sum(n * n % 7 for n in range(row % 10, 10_000))


def _in_pool(count: int) -> Any:
    with multiprocessing.Pool(2) as pool:
        return pool.map(_busy, range(count))


def _in_workers(count: int) -> Any:
    return PreloadedDataset(range(count), _busy, num_workers=2)


def _trivial(row: dict[str, Any]) -> Any:
    return row["f0"], row["i0"]


def _loop(path: str) -> Any:
    return [_trivial(row) for row in pq.read_table(path, use_threads=False).to_pylist()]


def _encoded(rows: pd.DataFrame) -> dict[str, Any]:
    numbers = rows[_FLOATS + _INTEGERS].to_numpy(np.float32)
    codes = np.stack([_VOCABULARY.get_indexer(pd.Index(rows[name])) for name in _WORDS], axis=1)
    return {"x": (numbers - 0.5) / 2, "codes": codes, "y": rows["flag"].to_numpy()}


def _with_pandas(path: str) -> Any:
    return _encoded(pd.read_parquet(path, use_threads=False))


def _windows(rank: Rank, is_ours: bool, count: int) -> Figures:
    tokens = np.arange(count, dtype=np.int32)
    starts = np.random.default_rng(0).integers(0, count - 256, (2000, 64)).tolist()
    held: Any = torch.from_numpy(tokens)
    if is_ours:
        held = PreloadedDataset(pd.DataFrame({"token": tokens}), shared=True).array("token")

    def batch(firsts: list[int]) -> torch.Tensor:
        windows = [held[first : first + 256] for first in firsts]
        return torch.from_numpy(np.stack(windows)) if is_ours else torch.stack(windows)

    return rank.timed(lambda: deque(map(batch, starts), 0))[1]


def run(setting: Setting) -> Findings:
    table, tiny = _mixed(setting.data, setting.scaled(500_000)), _mixed(setting.data, 100)
    works: dict[str, tuple[Work, Any, Any]] = {
        "Pure Python, num_workers=2": (_in_workers, setting.scaled(8000), 4),
        "Pure Python, Pool(2)": (_in_pool, setting.scaled(8000), 4),
        "A trivial load": (partial(PreloadedDataset, load=_trivial), table, tiny),
        "A loop over to_pylist()": (_loop, table, tiny),
        "Encoding, batched=True": (
            partial(PreloadedDataset, load=_encoded, batched=True),
            table,
            tiny,
        ),
        "Encoding, pandas": (_with_pandas, table, tiny),
    }
    trials = {name: partial(launch, 1, cost, *work) for name, work in works.items()}
    for name, is_ours in (("Windows of array()", True), ("Windows of a tensor", False)):
        trials[name] = partial(launch, 1, _windows, is_ours, setting.scaled(20_000_000))
    rows, findings = medians(trials, setting.repeats), Findings()
    findings.add("One process", rows, COSTS)
    for ours, theirs, key, bound, limit in (
        ("Pure Python, num_workers=2", "Pure Python, Pool(2)", "seconds", AT_MOST, 1.2),
        ("A trivial load", "A loop over to_pylist()", "cpu", AT_MOST, 1.5),
        ("Encoding, batched=True", "Encoding, pandas", "cpu", AT_MOST, 2),
        ("Windows of a tensor", "Windows of array()", "cpu", AT_LEAST, 0.8),
    ):
        findings.hold(
            f"{COSTS[key]}: {ours} / {theirs}", rows[ours][key] / rows[theirs][key], bound, limit
        )
    return findings
