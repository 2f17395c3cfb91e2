"""Some epochs of a small model under DDP, on JPEGs with ImageNet's augmentation."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import meters
from benchmarks.contenders.augmenting import BATCH, SCRIPTS, Photos, Script
from benchmarks.launch import Figures, Rank, is_installed, launch
from benchmarks.memo_data import PHOTOS
from benchmarks.report import AT_MOST, Findings, Topic
from benchmarks.runs import interleaved, medians, ratios
from benchmarks.sections.end_to_end import small_network
from benchmarks.setting import Setting
from partition._cli.demo import fit
from partition._system.pages import trim_heap

_EPOCHS = 5
_PHOTOS = 1024  # whole batches on every rank, or litdata deals unevenly and DDP hangs
_HEADINGS = {
    "seconds": "Seconds",
    "start": "Seconds to the first batch",
    "ram": "RAM (MiB)",
    "disk": "Extra disk (MiB)",
    "lines": "Lines to change",
}


def _convert(script: Script, meta: Path, disk: Path) -> None:
    for name in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
        os.environ[name] = str(disk / name)
    if script.convert:
        with contextlib.redirect_stdout(io.StringIO()):
            script.convert(meta, disk)


def _train(rank: Rank, script: Script, meta: Path, disk: Path) -> Figures:
    logging.getLogger("litdata").setLevel(logging.ERROR)
    _, converting = rank.timed(lambda: _convert(script, meta, disk) if rank.number == 0 else None)
    rank.join_group()
    network = small_network()
    served: list[list[int]] = [[] for _ in range(_EPOCHS)]
    moments: list[float] = []

    def counted(batches: Iterable[Any], epoch: int) -> Iterator[Any]:
        for images, labels in batches:
            moments.append(time.perf_counter())
            served[epoch] += labels.tolist()
            yield torch.as_tensor(images)[..., ::8, ::8], torch.as_tensor(labels)

    def train() -> Any:
        moments.append(time.perf_counter())
        epochs = script.open(meta, disk)
        fit(network, (counted(epochs(n), n) for n in range(_EPOCHS)), 0.01)
        return epochs

    _held, spent = rank.timed(train)
    expected = sorted(int(row["label"]) for row in Photos(meta).rows)
    for labels in served:
        if sorted(label for each in rank.pool(labels) for label in each) != expected:
            raise RuntimeError(f"{script.name} served the wrong rows.")
    trim_heap()  # of the batches' tensors, which would add or take some 20 MiB a rank by chance
    return {
        "seconds": converting["seconds"] + spent["seconds"],
        "start": converting["seconds"] + max(rank.pool(moments[1] - moments[0])),
        "ram": rank.resident()["ram"],
    }


def _listed(setting: Setting, count: int) -> Path:
    """Return a table of that many photos and their labels."""
    paths = PHOTOS.files(setting.data, count)
    meta = paths[0].with_name("meta.csv")
    rows = [f"{path},{number % 10}\n" for number, path in enumerate(paths)]
    meta.write_text("path,label\n" + "".join(rows))
    return meta


def _measure(setting: Setting, script: Script, meta: Path, base_ram: float = 0) -> Figures:
    with tempfile.TemporaryDirectory(dir=setting.data) as folder:
        figures = launch(setting.world, _train, script, meta, Path(folder))
        written = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    ram = figures["ram"] - base_ram
    return figures | {"ram": ram, "disk": written / meters.MIB, "lines": script.changed_lines}


def run(setting: Setting) -> Findings:
    count = BATCH * setting.world if setting.is_quick else _PHOTOS
    tiny, meta = _listed(setting, BATCH * setting.world), _listed(setting, count)
    scripts = [script for script in SCRIPTS if is_installed(script.needs)]
    trials = {}
    for script in scripts:
        base_ram = 0 if setting.is_quick else _measure(setting, script, tiny)["ram"]
        trials[script.name] = partial(_measure, setting, script, meta, base_ram)
    runs = interleaved(trials, setting.repeats)

    def fastest(is_ours: bool) -> str:
        names = [script.name for script in scripts if script.is_ours == is_ours]
        return min(names, key=lambda name: medians(runs[name])["seconds"])

    findings, ours, theirs = Findings(), fastest(True), fastest(False)
    figure = f"Seconds with augmentation: our fastest ({ours}) / the fastest other ({theirs})"
    findings.hold(Topic.TRAINING, figure, ratios(runs[ours], runs[theirs], "seconds"), AT_MOST, 1)
    title = (
        f"With augmentation: {_EPOCHS} epochs of a small network on {count:,} JPEGs, "
        f"with any conversion; {setting.world} ranks, no workers"
    )
    findings.add(title, runs, _HEADINGS, is_in_summary=True)
    return findings
