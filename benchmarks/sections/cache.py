"""The cache, the checks of `load`, the budget and the plan command."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders.ours import preload
from benchmarks.launch import Figures, Rank, launch
from benchmarks.meters import MIB
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Topic
from benchmarks.runs import interleaved, values
from benchmarks.setting import Setting
from benchmarks.workloads import Workload, decode
from partition import FoldLoader, PreloadedDataset, partition
from partition._cli.main import main
from partition._load.budget import Budget
from partition._load.recording import Recording

_PAGE_WORDS, _LIMIT = 1 << 13, 128 * MIB


def _start(rank: Rank, workload: Workload, folder: str) -> Figures:
    return rank.timed(lambda: preload(workload, cache=folder))[1]


def _checks(rank: Rank, workload: Workload, folder: str | None) -> Figures:
    """Load twice at once on one core, which shares the machine's changes of speed between them.

    Rank 1 switches off the rows that are loaded again and the record of what `load` reads.
    """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if rank.number:
        Recording.of = lambda _, function, yields=False: function  # type: ignore[method-assign, assignment]
    options = {
        "fold": partition(workload.rows, rank=0, world_size=1, shuffle=False),
        "cache": folder and os.path.join(folder, str(rank.number)),
        "freeze": bool(rank.number),
    }
    rank.pool()
    start = time.process_time()
    preload(workload, **options)
    checked, unchecked = rank.pool(time.process_time() - start)
    return {"checks": 100 * (checked / unchecked - 1)}


def _plain(rank: Rank, workload: Workload) -> Figures:
    calls = itertools.count()

    def load(row: dict[str, Any]) -> object:
        next(calls)
        return decode(row)

    seconds = rank.timed(lambda: PreloadedDataset(workload.path, load))[1]["seconds"]
    return {"plain": seconds, "calls": next(calls) - workload.rows}


def _starts(workload: Workload, setting: Setting) -> Figures:
    figures = launch(1, _plain, workload) | launch(2, _checks, workload, None)
    with tempfile.TemporaryDirectory(dir=setting.data) as folder:
        for name in ("cold", "warm"):
            figures[name] = launch(1, _start, workload, folder)["seconds"]
        figures["recording"] = launch(2, _checks, workload, folder)["checks"]
    return figures


def _budget(rank: Rank, workload: Workload) -> Figures:
    """Time the checks themselves, since two whole loads differ by more than they cost."""
    check, spent = Budget.check, [0.0]

    def timed_check(*args: Any) -> None:
        start = time.thread_time()
        check(*args)
        spent[0] += time.thread_time() - start

    Budget.check = timed_check  # type: ignore[method-assign, assignment]
    load = rank.timed(lambda: preload(workload))[1]
    return {"budget": 100 * spent[0] / load["seconds"]}


def _plan(rank: Rank, workload: Workload) -> Figures:
    options = {"csv": ["--dtype", "f*=float32"], "images": ["--load=benchmarks.workloads:decode"]}
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["plan", workload.path, "--world-size=4", "--json", *options.get(workload.name, [])])
    estimate = json.loads(out.getvalue())["modes"]["folds"]["bytes_per_rank"]
    real = preload(workload, fold=partition(workload.rows, rank=0, world_size=4)).nbytes
    return {"estimate": estimate / MIB, "real": real / MIB, "off": 100 * abs(estimate / real - 1)}


@contextlib.contextmanager
def _control_group(limit: int) -> Iterator[Path]:
    """Make a cgroup below ours, of either version, with a memory limit."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controller: path.lstrip("/") for _, controller, path in lines}
    is_old = "memory" in own
    controller = "memory" if is_old else ""
    group = Path("/sys/fs/cgroup", controller, own[controller], f"partition-{os.getpid()}")
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_old else "memory.max")).write_text(str(limit))
        yield group
    finally:
        group.rmdir()


def _over_limit(rank: Rank, group: Path, count: int, folder: str) -> Figures:
    (group / "cgroup.procs").write_text(str(os.getpid()))
    dataset = PreloadedDataset(range(count), lambda n: np.full(_PAGE_WORDS, n), cache=folder)
    loader = FoldLoader(dataset, 64, shuffle=True)
    loader.set_epoch(1)

    def epoch() -> list[int]:
        return [int(row[0]) for batch in loader for row in batch if (row == row[0]).all()]

    seen, spent = rank.timed(epoch)
    right = 100 * (len(seen) == count) * len(set(seen) & set(range(count))) / count
    return {"size": dataset.nbytes / MIB, "seconds": spent["seconds"], "right": right}


def _hold_over_limit(findings: Findings, setting: Setting) -> None:
    def trial(group: Path) -> Figures:
        with tempfile.TemporaryDirectory(dir=setting.data) as folder:
            return launch(1, _over_limit, group, 2 * _LIMIT // (8 * _PAGE_WORDS), folder)

    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(_control_group(_LIMIT))
        except OSError as error:
            print(f"Left out: a fold over the memory limit, for want of a cgroup ({error}).")
            return
        runs = [trial(group) for _ in range(setting.repeats)]
    headings = {"size": "Fold (MiB)", "seconds": "A shuffled epoch (s)"}
    findings.add("A cached fold over the limit", {f"limit of {_LIMIT // MIB} MiB": runs}, headings)
    figure = "Right rows from a cached fold of twice the memory limit, in % (the worst run)"
    findings.hold(Topic.CACHE, figure, [min(values(runs, "right"))], AT_LEAST, 100)


def _budget_and_plan(workload: Workload) -> Figures:
    return launch(1, _budget, workload) | launch(1, _plan, workload)


def run(setting: Setting) -> Findings:
    findings, images = Findings(), setting.workload("many images")
    starts = [_starts(images, setting) for _ in range(setting.repeats)]
    headings = {"plain": "No cache (s)", "cold": "Cold (s)", "warm": "Warm (s)"}
    findings.add("One process", {"images": starts}, headings)
    figure = f"Seconds to load {images.rows:,} JPEGs: the first time / from the cache"
    findings.hold(Topic.CACHE, figure, [s["cold"] / s["warm"] for s in starts], AT_LEAST, 15)
    figure = "What the checks of `load` add to that load, in %"
    findings.hold(Topic.CACHE, figure, values(starts, "checks"), AT_MOST, 2)
    figure = "The same under `cache=`, with the record of what `load` reads"
    findings.hold(Topic.CACHE, figure, values(starts, "recording"), AT_MOST, 2)
    figure = "Further calls of a pure `load`"
    findings.hold(Topic.CACHE, figure, values(starts, "calls"), AT_MOST, 16)

    workloads = map(setting.workload, ("parquet", "1x csv", "few images", "strings"))
    trials = {each.name: partial(_budget_and_plan, each) for each in workloads}
    rows = interleaved(trials, setting.repeats)
    headings = {
        "budget": "Budget checks (% of a load)",
        "estimate": "Planned for a rank of 4 (MiB)",
        "real": "Loaded (MiB)",
    }
    findings.add("Budget and plan", rows, headings)
    for key, what, limit in (
        ("budget", "Checks of the memory budget, in % of a load's time", 2),
        ("off", "Error of the size that `plan` predicts, in %", 10),
    ):
        worst = [max(run[key] for run in runs) for runs in zip(*rows.values(), strict=True)]
        findings.hold(Topic.CACHE, f"{what} (the worst of 4 workloads)", worst, AT_MOST, limit)
    _hold_over_limit(findings, setting)
    return findings
