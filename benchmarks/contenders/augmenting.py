"""A Dataset that reads and augments, and what each library makes its user write in its place."""

from __future__ import annotations

import csv
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.memo_data import as_for_imagenet as augment

BATCH = 32
Sample = tuple[Any, int]


class Photos(Dataset[Sample]):
    def __init__(self, meta: Path) -> None:
        self.rows = list(csv.DictReader(meta.read_text().splitlines()))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row = self.rows[index]
        return augment(Image.open(row["path"]).convert("RGB")), int(row["label"])


def _on_access(meta: Path, disk: Path) -> Any:
    data: Any = Photos(meta)
    return DataLoader(data, BATCH, sampler=DistributedSampler(data))


def _cached(meta: Path, disk: Path) -> Any:
    from partition import CachedDataset

    data: Any = CachedDataset(Photos(meta))
    return DataLoader(data, BATCH, sampler=DistributedSampler(data))


def _cached_fold(meta: Path, disk: Path) -> Any:
    from partition import CachedDataset, FoldLoader

    data: Any = CachedDataset(Photos(meta))
    return FoldLoader(data, BATCH, shuffle=True)


def _decode(row: dict[str, Any]) -> Sample:
    return Image.open(row["path"]).convert("RGB"), int(row["label"])


def _augment_sample(sample: Sample) -> Sample:
    return augment(sample[0]), sample[1]


def _preloaded(meta: Path, disk: Path) -> Any:
    from partition import FoldLoader, PreloadedDataset

    data = PreloadedDataset(meta, _decode, transform=_augment_sample)
    return FoldLoader(data, BATCH, shuffle=True)


def _full_preload(meta: Path, disk: Path) -> Any:
    class InMemory(Photos):
        def __init__(self, meta: Path) -> None:
            super().__init__(meta)
            self.images = [Image.open(row["path"]).convert("RGB") for row in self.rows]

        def __getitem__(self, index: int) -> Sample:
            return augment(self.images[index]), int(self.rows[index]["label"])

    data: Any = InMemory(meta)
    return DataLoader(data, BATCH, sampler=DistributedSampler(data))


def _monai(meta: Path, disk: Path) -> Any:
    from monai.data import CacheDataset, partition_dataset
    from monai.transforms import Compose, Randomizable, Transform

    class Decode(Transform):  # type: ignore[misc]
        def __call__(self, row: Any) -> Any:
            return _decode(row)

    class Augment(Transform, Randomizable):  # type: ignore[misc]
        def __call__(self, sample: Any) -> Any:
            return _augment_sample(sample)

    parts = partition_dataset(Photos(meta).rows, num_partitions=dist.get_world_size(), shuffle=True)
    steps = Compose([Decode(), Augment()], map_items=False)
    data = CacheDataset(parts[dist.get_rank()], steps, progress=False, copy_cache=False)
    return DataLoader(data, BATCH, shuffle=True)


def _write_litdata(meta: Path, disk: Path) -> None:
    import litdata

    def pixels(row: dict[str, Any]) -> Sample:
        return np.asarray(Image.open(row["path"]).convert("RGB")), int(row["label"])

    options = {"chunk_size": BATCH, "num_workers": 2, "start_method": "fork", "verbose": False}
    litdata.optimize(pixels, Photos(meta).rows, str(disk / "chunks"), **options)


def _litdata(meta: Path, disk: Path) -> Any:
    import litdata

    def augment_pixels(sample: Sample) -> Sample:
        return augment(Image.fromarray(sample[0])), sample[1]

    data = litdata.StreamingDataset(str(disk / "chunks"), shuffle=True, transform=augment_pixels)
    return litdata.StreamingDataLoader(data, batch_size=BATCH)


def _grain(meta: Path, disk: Path) -> Any:
    grain = import_module("grain")

    def epoch(number: int) -> Any:
        rows = grain.MapDataset.source(Photos(meta)).shuffle(number)
        own = rows[dist.get_rank() :: dist.get_world_size()]
        return own.batch(BATCH).to_iter_dataset(grain.ReadOptions(0, 0))

    return epoch


@dataclass(frozen=True)
class Script:
    name: str
    make: Callable[[Path, Path], Any]  # gives a loader, or a function from an epoch to its batches
    helpers: tuple[Callable[..., Any], ...] = ()  # what the user writes beside `make`
    convert: Callable[[Path, Path], None] | None = None
    needs: str = "torch"
    is_ours: bool = False

    def open(self, meta: Path, disk: Path) -> Callable[[int], Iterable[Any]]:
        made = self.make(meta, disk)

        def epoch(number: int) -> Any:
            if hasattr(sampler := getattr(made, "sampler", None), "set_epoch"):
                sampler.set_epoch(number)  # type: ignore[union-attr]
            return made(number) if callable(made) else made

        return epoch

    @property
    def changed_lines(self) -> int:
        """The lines that the stock script lacks, imports included."""
        written = inspect.getsourcelines(self.make)[0][1:]
        for function in filter(None, (*self.helpers, self.convert)):
            written += inspect.getsourcelines(function)[0]
        stock = inspect.getsourcelines(_on_access)[0]
        return sum(bool(line.strip()) and line not in stock for line in written)


_HALVES = _decode, _augment_sample
SCRIPTS = [
    Script("decode on access", _on_access),
    Script("`CachedDataset`", _cached, is_ours=True),
    Script("`CachedDataset` and `FoldLoader`", _cached_fold, is_ours=True),
    Script("`PreloadedDataset` with `transform=`", _preloaded, _HALVES, is_ours=True),
    Script("full preload", _full_preload),
    Script("MONAI", _monai, _HALVES, needs="monai"),
    Script("litdata", _litdata, convert=_write_litdata, needs="litdata"),
    Script("Grain", _grain, needs="grain"),
]
