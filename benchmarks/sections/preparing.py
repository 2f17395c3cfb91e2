"""What `load` costs in each way of calling it, beside the plain Python that does the same."""

from __future__ import annotations

import multiprocessing
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch

from benchmarks.duels import Duel, hold_duels, warmed
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Topic
from benchmarks.sections.loading import sides
from benchmarks.setting import Setting
from benchmarks.workloads import FLOATS, INTEGERS, VOCABULARY, WORDS, Workload
from partition import PreloadedDataset

_VOCABULARY = pd.Index(VOCABULARY)


def _busy(row: int) -> int:
    return sum(n * n % 7 for n in range(row % 10, 10_000))


def _in_pool(count: int) -> Any:
    with multiprocessing.Pool(2) as pool:
        return pool.map(_busy, range(count))


def _in_workers(count: int) -> Any:
    return PreloadedDataset(range(count), _busy, num_workers=2)


def _trivial(row: dict[str, Any]) -> Any:
    return row["f0"], row["i0"]


def _loaded(workload: Workload, **options: Any) -> Any:
    return PreloadedDataset(workload.path, **options)


def _loop(workload: Workload) -> Any:
    return [_trivial(row) for row in pq.read_table(workload.path, use_threads=False).to_pylist()]


def _encoded(rows: pd.DataFrame) -> dict[str, Any]:
    numbers = rows[FLOATS + INTEGERS].to_numpy(np.float32)
    codes = np.stack([_VOCABULARY.get_indexer(pd.Index(rows[name])) for name in WORDS], axis=1)
    return {"x": (numbers - 0.5) / 2, "codes": codes, "y": rows["flag"].to_numpy()}


def _with_pandas(workload: Workload) -> Any:
    return _encoded(pd.read_parquet(workload.path, use_threads=False))


def _windows(is_ours: bool, count: int) -> Callable[[], Any]:
    tokens = np.arange(count, dtype=np.int32)
    starts = np.random.default_rng(0).integers(0, count - 256, (500, 64)).tolist()
    held: Any = torch.from_numpy(tokens)
    if is_ours:
        held = PreloadedDataset(pd.DataFrame({"token": tokens}), shared=True).array("token")

    def batch(firsts: list[int]) -> torch.Tensor:
        windows = [held[first : first + 256] for first in firsts]
        return torch.from_numpy(np.stack(windows)) if is_ours else torch.stack(windows)

    return lambda: deque(map(batch, starts), 0)


def _crop(volume: np.ndarray) -> np.ndarray:
    x, y, z = np.random.randint(0, len(volume) - 64, 3)
    return volume[x : x + 64, y : y + 64, z : z + 64].copy()


def _volumes(holder: str, transform: Callable[[Any], Any], count: int) -> Callable[[], Any]:
    """Return what transforms volumes of 36 MB: from a list, from our copy of each, or ours."""
    held: Any = [np.full((208, 208, 208), n, np.float32) for n in range(4)]
    if holder != "list":
        held = PreloadedDataset(held)
    if holder == "ours":
        held, transform = held.with_transform(transform), id
    return lambda: deque((transform(held[n % 4]) for n in range(count)), 0)


def run(setting: Setting) -> Findings:
    calls, tokens = setting.scaled(4000), setting.scaled(20_000_000)
    duels = {
        "Pure Python": Duel(
            "Seconds of a pure Python `load` with `num_workers=2` / `multiprocessing.Pool(2)`",
            partial(warmed, _in_workers, calls, 4),
            partial(warmed, _in_pool, calls, 4),
            AT_MOST,
            1.2,
            rounds=3,
            clock="seconds",
        ),
        "A trivial load": Duel(
            "A trivial `load` of Parquet rows / a Python loop over `to_pylist()`",
            *sides(setting, "short mixed", partial(_loaded, load=_trivial), _loop),
            AT_MOST,
            1.5,
            rounds=3,
        ),
        "Encoding": Duel(
            "Encoding a table with `batched=True` / the same in pandas",
            *sides(setting, "mixed", partial(_loaded, load=_encoded, batched=True), _with_pandas),
            AT_MOST,
            2,
        ),
    }
    windows = Duel(
        "Windows of tokens cut from `dataset.array()` / from a plain tensor",
        partial(_windows, False, tokens),
        partial(_windows, True, tokens),
        AT_LEAST,
        0.8,
    )
    crops, sums = setting.scaled(500), setting.scaled(50)
    volumes = {
        "Crops": Duel(
            "CPU time of a 64^3 crop of a 36 MB volume in `transform=` / from a list",
            partial(_volumes, "ours", _crop, crops),
            partial(_volumes, "list", _crop, crops),
            AT_MOST,
            3,
        ),
        "Whole volumes": Duel(
            "CPU time to read all of that volume in `transform=` / from a copy of it",
            partial(_volumes, "ours", np.sum, sums),
            partial(_volumes, "copy", np.sum, sums),
            AT_MOST,
            1.3,
        ),
    }
    findings = Findings()
    hold_duels(findings, Topic.LOADING, duels, setting)
    hold_duels(findings, Topic.SPEED, {"Windows": windows, **volumes}, setting)
    return findings
