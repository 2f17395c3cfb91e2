"""`plan`: how a file is read, and what each way of loading it would take."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import importlib
import math
import os
import sys
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from partition._order.fold import partition
from partition._serve.dataset import PreloadedDataset
from partition._sources.tables import Table, reader_of
from partition._system.limits import rooms
from partition._system.sizes import parse_size, readable

_MODES = {
    "full": "full preload",
    "folds": "folds",
    "shared": "shared copy",
    "job": 'shared="job"',
}


def estimate(options: argparse.Namespace) -> dict[str, object]:
    """Load a random sample of the rows for real, and scale its size up."""
    world, local = options.world_size, options.ranks_per_node or options.world_size
    if local > world:
        raise ValueError(f"--ranks-per-node {local} is more than --world-size {world}. Raise that.")
    room = min(room for room in rooms() if room.is_shared)
    available = parse_size(options.memory, "--memory") if options.memory else room.available
    table = _table(options)
    total = len(table)
    with contextlib.redirect_stdout(sys.stderr):  # what `load` prints must not spoil the JSON
        load = _imported(options.load) if options.load else None
        count = min(total, options.samples or (1000 if load else _rows_in_sample(table)))
        size = _mean_size(table, load, count, total)
    per_rank = math.ceil(total / world)
    sizes = {"job": (per_rank, min(total, per_rank * local))}
    sizes |= {"full": (total, total * local), "folds": (per_rank, per_rank * local)}
    sizes["shared"] = math.ceil(total / local), total
    return {
        "file": reader_of(table).label,
        "rows": total,
        "columns": {f.name: _type_name(f.type) for f in reader_of(table).schema(table.columns)},
        "dialect": reader_of(table).decisions(),
        "world_size": world,
        "ranks_per_node": local,
        "rows_per_rank": per_rank,
        "padding_per_rank": [per_rank - len(range(rank, total, world)) for rank in range(world)],
        "sampled_rows": count,
        "bytes_per_row": size,
        "available_bytes": available,
        "available_in": "--memory" if options.memory else room.name,
        "job_bytes_fetched_per_epoch": round(per_rank * size * (1 - local / world)),
        "modes": {
            mode: {
                "bytes_per_rank": round(own * size),
                "bytes_per_machine": round(machine * size),
                "fits": machine * size <= available,
            }
            for mode, (own, machine) in sizes.items()
        },
    }


def _table(options: argparse.Namespace) -> Table:
    table = Table(options.file, columns=options.columns)
    dtype: dict[str, str] = {}
    for pattern, _, kind in (text.rpartition("=") for text in options.dtype):
        dtype |= dict.fromkeys(fnmatch.filter(table.columns, pattern or "*") or [pattern], kind)
    return Table(options.file, columns=options.columns, dtype=dtype) if dtype else table


def _rows_in_sample(table: Table) -> int:
    """Take more rows where they are small, since rare long ones can then be most of the bytes."""
    size = _mean_size(table, None, min(len(table), 100), len(table))
    return max(1000, min(100_000, int(32e6 / max(size, 1))))


def _mean_size(table: Table, load: Callable[[Any], Any] | None, count: int, total: int) -> float:
    if not count:
        return 0.0
    rows = np.random.default_rng(0).choice(total, count, replace=False)
    # Large samples are measured a part at a time, or the estimate itself might not fit.
    nbytes, done, step = 0, 0, 16 if load else count
    while done < count:
        fold = partition(total, rank=0, world_size=1, rows=rows[done : done + step])
        nbytes += PreloadedDataset(table, load, fold=fold, progress=False).nbytes
        done += len(fold)
        step = max(1, int(256e6 * done / nbytes))
    return nbytes / count


def _imported(name: str) -> Callable[[Any], Any]:
    module, _, function = name.rpartition(":")
    if module.endswith(".py"):
        folder, module = os.path.split(module.removesuffix(".py"))
        sys.path.insert(0, os.path.abspath(folder))
    try:
        found = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"--load {name}: {error}. Pass module:function or path/to/file.py:function."
        ) from error
    if not callable(found):
        raise ValueError(f"--load {name} is a {type(found).__name__}. Name a function.")
    return found  # type: ignore[no-any-return]


def _type_name(kind: pa.DataType) -> str:
    names = {
        "double": "float64",
        "float": "float32",
        "halffloat": "float16",
        "large_string": "text",
        "struct<json: large_string>": "JSON",
    }
    return names.get(str(kind), str(kind).replace("large_", ""))


def render(report: dict[str, Any]) -> str:
    dialect = ", ".join(f"{key}={value!r}" for key, value in report["dialect"].items())
    lines = [
        f"{report['file']}: {report['rows']:,} rows, {len(report['columns'])} columns",
        f"  {dialect}",
    ]
    for kind, run in groupby(report["columns"], key=report["columns"].get):
        names = list(run)
        shown = ", ".join(names) if len(names) < 5 else f"{names[0]} ... {names[-1]} ({len(names)})"
        lines.append(f"  {shown}: {kind}")
    lines += [
        "",
        f"{report['world_size']} ranks, {report['ranks_per_node']} a machine: "
        f"{report['rows_per_rank']:,} rows each, with one row of padding on "
        f"{sum(report['padding_per_rank'])} of them",
        f"{readable(report['bytes_per_row'])} a row, measured on {report['sampled_rows']:,} rows",
        f"{readable(report['available_bytes'])} available ({report['available_in']})",
        f'shared="job" fetches {readable(report["job_bytes_fetched_per_epoch"])} a rank and epoch',
        "",
        f"{'':16}{'per rank':>12}{'per machine':>14}  fits",
    ]
    for mode, sizes in report["modes"].items():
        rank, machine = readable(sizes["bytes_per_rank"]), readable(sizes["bytes_per_machine"])
        lines.append(
            f"{_MODES[mode]:16}{rank:>12}{machine:>14}  {'yes' if sizes['fits'] else 'no'}"
        )
    return "\n".join(lines)
