"""Other libraries. Each is left out of the comparison unless it is installed."""

from __future__ import annotations

import contextlib
import io
import logging
import os
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.contenders.by_hand import gather_from_maps, write_maps
from benchmarks.contenders.common import (
    Batches,
    Contender,
    Epochs,
    Job,
    as_arrays,
    decoded,
    gathered,
    read_frame,
    read_rows,
)
from benchmarks.workloads import FEATURES, decode, pad


def _write_tensordict(job: Job) -> None:
    from tensordict import TensorDict

    x, y = map(torch.from_numpy, as_arrays(read_frame(job.workload)))
    TensorDict({"x": x, "y": y}, [len(y)]).memmap_(job.disk)


def _tensordict(job: Job) -> Epochs:
    from tensordict import TensorDict

    data = TensorDict.load_memmap(job.disk)
    return gathered(job, lambda rows: dict(data[torch.from_numpy(rows)].items()))


def _write_hugging_face(job: Job) -> None:
    import datasets

    columns: Any
    if job.workload.kind == "table":
        x, y = as_arrays(read_frame(job.workload))
        columns = {"x": pa.FixedSizeListArray.from_arrays(x.ravel(), len(FEATURES)), "y": y}
    elif job.workload.kind == "tokens":
        columns = pq.read_table(job.workload.path)
    elif job.workload.kind == "strings":
        columns = {"text": read_rows(job.workload)}
    else:
        samples = map(decode, read_rows(job.workload))
        rows = ((pixels.tobytes(), pixels.shape[1], label) for pixels, label in samples)
        columns = dict(zip(("x", "width", "y"), zip(*rows, strict=True), strict=True))
    datasets.Dataset(pa.table(columns), fingerprint="benchmark").save_to_disk(job.disk)


def _hugging_face(job: Job) -> Epochs:
    import datasets

    data = datasets.load_from_disk(job.disk)
    if job.workload.kind == "strings":
        return gathered(job, data.__getitem__)
    if job.workload.kind == "table":
        data = data.with_format("numpy")  # quicker than "torch", which copies each row
        return gathered(job, lambda rows: {k: torch.from_numpy(v) for k, v in data[rows].items()})

    def tokens(rows: Any) -> Any:
        x, y = data[rows].combine_chunks().columns
        return pad(list(zip(x.to_numpy(), y.to_pylist(), strict=True)))

    if job.workload.kind == "tokens":
        data = data.with_format("arrow")  # "numpy" would widen every sequence to int64
        return gathered(job, tokens)

    def images(rows: Any) -> Any:
        samples = zip(*data[rows].values(), strict=True)
        return pad([(np.frombuffer(x, np.uint8).reshape(-1, w, 3), y) for x, w, y in samples])

    return gathered(job, images)


def _collate(job: Job) -> Any:
    return pad if job.workload.is_padded else default_collate


def _monai(job: Job) -> Epochs:
    from monai.data import CacheDataset, partition_dataset
    from monai.transforms import Lambda

    def own(rows: Any) -> Any:
        return partition_dataset(rows, num_partitions=job.world, shuffle=True)[job.rank]

    if job.workload.kind == "table":
        x, y = as_arrays(read_frame(job.workload))
        rows = own(range(len(y)))
        rows = [{"x": row, "y": n} for row, n in zip(x[rows], y[rows].tolist(), strict=True)]
    elif job.workload.kind == "images":
        rows = own(read_rows(job.workload))
    else:
        rows = decoded(job.workload, own(read_rows(job.workload)))

    class Decode(Lambda):  # type: ignore[misc]
        def __call__(self, row: Any) -> Any:
            return decode(row)

    transform = Decode() if job.workload.kind == "images" else None
    data = CacheDataset(rows, transform, progress=False, copy_cache=False, as_contiguous=False)
    size, options = job.workload.batch_size, job.loader_options
    loader = DataLoader(data, size, shuffle=True, collate_fn=_collate(job), **options)
    return lambda epoch: loader


def _write_litdata(job: Job) -> None:
    import litdata

    def samples(half: int) -> Iterator[Any]:
        if job.workload.kind == "table":
            x, y = (column[half::2] for column in as_arrays(read_frame(job.workload)))
            yield from ({"x": row, "y": label} for row, label in zip(x, y.tolist(), strict=True))
        else:
            rows = read_rows(job.workload)[half::2]
            yield from map(decode, rows) if job.workload.kind == "images" else rows

    for name in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
        os.environ[name] = str(job.disk / name)
    # Chunks small enough that every worker of every rank gets some.
    options = {"chunk_size": max(1, job.workload.rows // 32), "num_workers": 2, "verbose": False}
    with contextlib.redirect_stdout(io.StringIO()):
        litdata.optimize(samples, [0, 1], str(job.disk / "chunks"), start_method="fork", **options)


def _litdata(job: Job) -> Epochs:
    import litdata

    logging.getLogger("litdata").setLevel(logging.ERROR)  # it warns that ranks may be uneven
    folder, size = str(job.disk / "chunks"), job.workload.batch_size
    data = litdata.StreamingDataset(folder, shuffle=True, drop_last=False, batch_decode=1)
    loader: Iterable[Any] = litdata.StreamingDataLoader(
        data, batch_size=size, collate_fn=_collate(job), **job.loader_options
    )
    return lambda epoch: loader


# Grain and SPDL run pipelines and store nothing. Each gets the quickest source that there is, the
# decoded memory maps, and whole batches of indices, since each step of theirs costs microseconds.


def _grain(job: Job) -> Epochs:
    grain, gather = import_module("grain"), gather_from_maps(job)
    in_memory = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # as its docs advise
    order = Batches(job.workload.rows, job.workload.batch_size, job.rank, job.world)

    def epochs(epoch: int) -> Any:
        order.epoch = epoch
        return grain.MapDataset.source(list(order)).map(gather).to_iter_dataset(in_memory)

    return epochs


def _spdl(job: Job) -> Epochs:
    builder, gather = import_module("spdl.pipeline").PipelineBuilder, gather_from_maps(job)
    order = Batches(job.workload.rows, job.workload.batch_size, job.rank, job.world)

    def epochs(epoch: int) -> Iterator[Any]:
        order.epoch = epoch
        stages = builder().add_source(order).pipe(gather).add_sink(16)
        pipeline = stages.build(num_threads=1, max_failures=0, use_thread_output_queue=True)
        with pipeline.auto_stop():
            yield from pipeline

    return epochs


CONTENDERS = [
    Contender("tensordict", _tensordict, _write_tensordict, ("parquet",), needs="tensordict"),
    Contender("Hugging Face", _hugging_face, _write_hugging_face, needs="datasets"),
    Contender("MONAI", _monai, with_workers=("images", "tokens", "strings"), needs="monai"),
    Contender("litdata", _litdata, _write_litdata, needs="litdata"),
    Contender("Grain, on the memory map", _grain, write_maps, with_workers=(), needs="grain"),
    Contender("SPDL, on the memory map", _spdl, write_maps, with_workers=(), needs="spdl"),
]
