"""CachedDataset: its speed, the copies that it holds, and how often it decodes."""

from __future__ import annotations

import random
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import memo_data
from benchmarks.launch import Figures, Rank, is_installed, launch
from benchmarks.memo_data import COMPRESSED, PHOTOS, Augmented, Kind
from benchmarks.meters import MIB
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Topic
from benchmarks.runs import Runs, interleaved, values
from benchmarks.setting import Setting
from partition import CachedDataset, FoldLoader
from partition._memo.cache import Cache
from partition._memo.keys import digest

_SIDES = {
    "on access": "Decoding on access",
    "list": "A list in each rank",
    "monai": "MONAI's CacheDataset",
    "first": "CachedDataset, first epoch",
    "later": "CachedDataset, later epochs",
    "half": "CachedDataset with room for half",
    "directory": "CachedDataset with `directory=`",
}
_PIXELS = 3 * memo_data.WIDTH * memo_data.HEIGHT


def _epoch(data: Any, passes: int = 1, batch: int | None = 8) -> float:
    """Return the CPU milliseconds of a sample, with the same augmentation on every side."""
    random.seed(0)
    order = random.sample(range(len(data)), len(data)) * passes
    start = time.process_time()
    deque(DataLoader(data, batch, sampler=order) if batch else map(data.__getitem__, order), 0)
    return 1000 * (time.process_time() - start) / len(order)


def _monai(kind: Kind, paths: list[Path]) -> Any:
    transforms = import_module("monai.transforms")
    bases = transforms.Transform, transforms.Randomizable
    read = type("Read", bases[:1], {"__call__": staticmethod(kind.read)})
    augment = type("Augment", bases, {"__call__": staticmethod(kind.augment)})
    steps = transforms.Compose([read(), augment()], map_items=False)
    options = {"progress": False, "copy_cache": False, "as_contiguous": False}
    return import_module("monai.data").CacheDataset(paths, steps, **options)


def _speeds(rank: Rank, kind: Kind, setting: Setting, count: int) -> Figures:
    def plain(copy: str = "") -> Augmented:
        return Augmented(kind.files(setting.data, count, copy), kind.read, kind)

    batch = None if kind == memo_data.ARRAYS else 8  # that target is for the hit and the crop alone
    import_module(kind.needs)  # a reader that is imported inside an access is hooked at the next
    later: CachedDataset[Any] = CachedDataset(plain())
    _epoch(later)
    held = {
        "list": Augmented(list(map(kind.read, plain().items)), lambda value: value, kind),
        "later": later,
        "half": CachedDataset(plain("-half"), max_memory=later.stats()["bytes"] // 2 + 4096),
        "directory": CachedDataset(plain(), directory=Path(rank._folder, "entries")),
    }
    if is_installed("monai"):
        held["monai"] = _monai(kind, plain().items)

    sides: dict[str, Callable[[], float]] = {
        "on access": lambda: _epoch(plain(), 1, batch),
        "first": lambda: _epoch(CachedDataset(plain("-first")), 1, batch),
    }
    for name, data in held.items():
        _epoch(data)
        is_quick = name in ("list", "later", "monai")
        sides[name] = partial(_epoch, data, max(1, 100 // count) if is_quick else 1, batch)
    trials = {name: partial(_as_figures, side) for name, side in sides.items()}
    runs = interleaved(trials, setting.rounds(3 if kind == PHOTOS else 1))
    return {name: statistics.median(values(each, "ms")) for name, each in runs.items()}


def _as_figures(side: Callable[[], float]) -> Figures:
    return {"ms": side()}


def _hold_speeds(findings: Findings, setting: Setting) -> None:
    counts = {PHOTOS: 200, memo_data.VOLUMES: 2, memo_data.ARRAYS: 4, memo_data.SOUNDS: 100}
    if setting.is_quick:
        counts = {PHOTOS: 16, memo_data.ARRAYS: 1, memo_data.SOUNDS: 8}
    trials = {
        kind: partial(launch, 1, _speeds, kind, setting, count)
        for kind, count in counts.items()
        if is_installed(kind.needs)
    }
    runs = interleaved(trials, setting.repeats)
    rows: dict[str, Runs] = {
        title: [
            {kind.suffix: runs[kind][n][side] for kind in runs if side in runs[kind][n]}
            for n in range(setting.repeats)
        ]
        for side, title in _SIDES.items()
    }
    headings = {kind.suffix: kind.title for kind in runs}
    findings.add("CPU milliseconds for an augmented sample", rows, headings, is_in_summary=True)

    def hold(figure: str, kind: Kind, ratio: Callable[[Figures], float], *target: Any) -> None:
        findings.hold(Topic.SPEED, f"CachedDataset: {figure}", map(ratio, runs[kind]), *target)

    figure = "later epochs / a list of decoded images in RAM"
    hold(figure, PHOTOS, lambda ms: ms["list"] / ms["later"], AT_LEAST, 0.75)
    figure = "time of the first epoch / the unwrapped class's"
    hold(figure, PHOTOS, lambda ms: ms["first"] / ms["on access"], AT_MOST, 1.25)
    figure = "time with room for half / the mean of uncached and fully cached"
    hold(figure, PHOTOS, lambda ms: 2 * ms["half"] / (ms["on access"] + ms["later"]), AT_MOST, 1.15)
    figure = "time of a 64^3 crop of a 36 MB volume / the same from a list"
    hold(figure, memo_data.ARRAYS, lambda ms: ms["later"] / ms["list"], AT_MOST, 3)


def _grown(rank: Rank, paths: list[Path], start: str, is_cached: bool) -> Figures:
    """Return what two epochs add to the job's RAM, once the workers have started."""
    rank.join_group()
    data: Any = Augmented(paths, PHOTOS.read, PHOTOS)
    data = CachedDataset(data) if is_cached else data
    sampler: DistributedSampler[int] = DistributedSampler(data)
    order = [rank.number] * 32
    options: dict[str, Any] = {"multiprocessing_context": start, "persistent_workers": True}
    loader = DataLoader(data, 8, sampler=order, num_workers=2, **options)
    deque(loader, 0)
    warm_up = data.stats()["misses"] - 1 if is_cached else 0  # both workers may have decoded it
    before = rank.resident()["ram"]
    for epoch in range(2):
        sampler.set_epoch(epoch)
        order[:] = sampler
        deque(loader, 0)
    figures = {"added": MIB * (rank.resident()["ram"] - before)}
    if is_cached:
        figures["decodes"] = sum(rank.pool(data.stats()["misses"] - warm_up)) / len(paths)
    return figures


def _copies(world: int, paths: list[Path], start: str) -> Figures:
    """Count from the same run without the cache, since augmenting alone grows a worker's heap."""
    plain, cached = (launch(world, _grown, paths, start, wraps) for wraps in (False, True))
    added = cached["added"] - plain["added"]
    return cached | {"copies": added / (_PIXELS * (len(paths) - world))}


def _decodes(rank: Rank, paths: list[Path]) -> Figures:
    data: CachedDataset[Any] = CachedDataset(Augmented(paths, PHOTOS.read, PHOTOS))
    _epoch(data)
    return {"decodes": data.stats()["misses"] / len(paths)}


def _folds(rank: Rank, setting: Setting, count: int) -> Figures:
    """Each rank has its own copy of the files, as if on a machine of its own."""
    rank.join_group()
    paths = PHOTOS.files(setting.data, count, f"-machine{rank.number}")
    data: CachedDataset[Any] = CachedDataset(Augmented(paths, PHOTOS.read, PHOTOS))
    loader = FoldLoader(data, 8, shuffle=True)
    for epoch in range(3):
        loader.set_epoch(epoch)
        deque(loader, 0)
    return {"share": max(rank.pool(data.stats()["bytes"])) / (_PIXELS * count)}


def _compression(rank: Rank, paths: list[Path]) -> Figures:
    data: CachedDataset[Any] = CachedDataset(Augmented(paths, PHOTOS.read, COMPRESSED))
    held = []
    for _ in range(10):
        deque(map(data.__getitem__, range(len(data))), 0)
        held.append(data.stats()["bytes"])
    return {"growth": held[-1] / held[1]}


def _overhead(rank: Rank, count: int) -> Figures:
    warnings.simplefilter("ignore")
    plain = list(range(count))
    added = [_epoch(CachedDataset(plain), 1, None) - _epoch(plain, 1, None) for _ in range(3)]
    return {"microseconds": 1000 * statistics.median(added)}


def _small_entries(count: int) -> float:
    """Return the CPU time of adding an entry and getting it, without any reader's."""
    cache = Cache(f"benchmark-{count}", None, None)
    keys = [digest(str(number)) for number in range(count)]
    parts = [np.zeros(100, np.uint8)]
    start = time.process_time()
    for key in keys:
        cache.put(key, parts, "small")
    if any(cache.get(key) is None for key in keys):
        raise RuntimeError("An entry was lost.")
    return (time.process_time() - start) / count


def _growth(rank: Rank, count: int) -> Figures:
    before = _small_entries(count // 10)
    many = _small_entries(count)
    return {"ratio": 2 * many / (before + _small_entries(count // 10))}


def run(setting: Setting) -> Findings:
    findings = Findings()
    _hold_speeds(findings, setting)

    def hold(topic: Topic, figure: str, value: float, limit: float) -> None:
        findings.hold(topic, f"CachedDataset: {figure}", [value], AT_MOST, limit)

    paths = PHOTOS.files(setting.data, 64 if setting.is_quick else 1000)
    for start in ("fork",) if setting.is_quick else ("fork", "spawn"):
        figures = _copies(setting.world, paths, start)
        ranks = f"{setting.world} ranks with 2 workers each, under {start}"
        hold(Topic.RAM, f"copies held by {ranks}", figures["copies"], 1.1)
        hold(Topic.CACHE, f"decodes of a file by {ranks}", figures["decodes"], 1.05)
    count = 16 if setting.is_quick else 200
    paths = PHOTOS.files(setting.data, count)
    first_job: CachedDataset[Any] = CachedDataset(Augmented(paths, PHOTOS.read, PHOTOS))
    _epoch(first_job)
    hold(Topic.CACHE, "decodes by a second job", launch(1, _decodes, paths)["decodes"], 0)
    del first_job
    figure = "held by each of 4 machines under `FoldLoader` / the whole"
    hold(Topic.RAM, figure, launch(4, _folds, setting, count)["share"], 0.28)
    figure = "held after 10 epochs / after 2, with JPEG compression as an augmentation"
    hold(Topic.RAM, figure, launch(1, _compression, paths[:50])["growth"], 1.05)
    figure = "microseconds added to a sample of a class that calls no reader"
    hold(Topic.SPEED, figure, launch(1, _overhead, setting.scaled(200_000))["microseconds"], 5)
    count = setting.scaled(1_000_000)
    figure = f"time for each of {count:,} small entries / with a tenth as many"
    hold(Topic.CACHE, figure, launch(1, _growth, count)["ratio"], 1.3)
    return findings
