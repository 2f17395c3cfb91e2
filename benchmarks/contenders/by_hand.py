"""What people write themselves, with pandas and NumPy."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.contenders.common import (
    ALL,
    Contender,
    Epochs,
    Job,
    as_arrays,
    decoded,
    gathered,
    read_frame,
    read_rows,
)
from benchmarks.workloads import decode, pad

FULL, MEMORY_MAP, BARE = "full preload", "NumPy memory map", "bare gather loop"


def _from_arrays(x: Any, y: Any) -> Callable[[Any], Any]:
    return lambda rows: {
        "x": torch.from_numpy(x.take(rows, axis=0)),
        "y": torch.from_numpy(y.take(rows)),
    }


def _from_list(job: Job, samples: list[Any]) -> Callable[[Any], Any]:
    if job.workload.kind == "strings":
        return lambda rows: [samples[row] for row in rows.tolist()]
    return lambda rows: pad([samples[row] for row in rows.tolist()])


def _full(job: Job) -> Epochs:
    if job.workload.kind == "table":
        return gathered(job, _from_arrays(*as_arrays(read_frame(job.workload))))
    return gathered(job, _from_list(job, decoded(job.workload, read_rows(job.workload))))


def _own_arrays(job: Job) -> tuple[Any, Any]:
    count = job.workload.rows // job.world
    first = job.rank * count
    if job.workload.name == "csv":
        return as_arrays(read_frame(job.workload, skiprows=range(1, first + 1), nrows=count))
    return as_arrays(read_frame(job.workload).iloc[first : first + count])


def _block(job: Job) -> Epochs:
    count = job.workload.rows // job.world
    if job.workload.kind == "table":
        return gathered(job, _from_arrays(*_own_arrays(job)), count)
    rows = read_rows(job.workload)[job.rank * count : (job.rank + 1) * count]
    return gathered(job, _from_list(job, decoded(job.workload, rows)), count)


def _on_access(job: Job) -> Epochs:
    meta = read_rows(job.workload)
    return gathered(job, lambda rows: pad([decode(meta[row]) for row in rows.tolist()]))


def write_maps(job: Job) -> None:
    if job.workload.kind == "table":
        x, y = as_arrays(read_frame(job.workload))
        np.save(job.disk / "x.npy", x)
    elif job.workload.kind == "tokens":
        table = pq.read_table(job.workload.path)
        x = table["x"].combine_chunks()
        np.save(job.disk / "x.npy", x.values.to_numpy())
        edges = x.offsets.to_numpy()
        y = np.stack([edges[:-1], edges[1:], table["y"].to_numpy()], axis=1)
    elif job.workload.kind == "strings":  # the text file is its own map, given its line ends
        y = np.append(0, np.flatnonzero(np.fromfile(job.workload.path, np.uint8) == 10) + 1)
    else:
        with open(job.disk / "pixels", "wb") as file:
            y = np.array(
                [
                    (file.tell(), file.write(pixels), *pixels.shape[:2], label)
                    for pixels, label in map(decode, read_rows(job.workload))
                ]
            )
    np.save(job.disk / "y.npy", y)


def _mapped(path: str | Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def gather_from_maps(job: Job) -> Callable[[Any], Any]:
    """Return what makes a batch of an array of rows, out of what `write_maps` wrote."""
    y = np.asarray(np.load(job.disk / "y.npy", mmap_mode="r"))
    if job.workload.kind in ("table", "tokens"):
        x = np.asarray(np.load(job.disk / "x.npy", mmap_mode="r"))
        if job.workload.kind == "table":
            return _from_arrays(x, y)
        return lambda rows: pad([(x[start:stop], n) for start, stop, n in y[rows].tolist()])
    data = _mapped(job.workload.path if job.workload.kind == "strings" else job.disk / "pixels")

    def strings(rows: Any) -> Any:
        spans = zip(y[rows].tolist(), y[rows + 1].tolist(), strict=True)
        return [data[start : stop - 1].decode() for start, stop in spans]

    def images(rows: Any) -> Any:
        places = y[rows].tolist()
        return pad([(np.ndarray((h, w, 3), np.uint8, data, at), n) for at, _, h, w, n in places])

    return strings if job.workload.kind == "strings" else images


def _memory_map(job: Job) -> Epochs:
    return gathered(job, gather_from_maps(job))


def _bare(job: Job) -> Epochs:
    (x, y), size = _own_arrays(job), job.workload.batch_size

    def epochs(epoch: int) -> Iterator[Any]:
        order = np.random.default_rng(epoch).permutation(len(y))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield {"x": torch.from_numpy(x.take(rows, axis=0)), "y": torch.from_numpy(y.take(rows))}

    return epochs


CONTENDERS = [
    Contender(FULL, _full, workloads=(*ALL, "csv"), with_workers=("tokens", "strings")),
    Contender("block slice", _block, workloads=(*ALL, "csv")),
    Contender("decode on access", _on_access, workloads=("images",), holds_decoded=False),
    Contender(MEMORY_MAP, _memory_map, write_maps, (*ALL, "csv")),
    Contender(BARE, _bare, workloads=("parquet",), with_workers=(), role="limit"),
]
