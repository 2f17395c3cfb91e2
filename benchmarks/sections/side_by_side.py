"""Every contender on one workload. All run once, and those that a target rests on run again."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from functools import partial

from benchmarks.contenders import installed, named
from benchmarks.contenders.by_hand import BARE, FULL, MEMORY_MAP
from benchmarks.contenders.ours import FOLDS, SHARED, UNFORCED
from benchmarks.meters import MIB
from benchmarks.report import AT_LEAST, AT_MOST, Findings, Topic
from benchmarks.runs import Runs, interleaved, medians, ratios, values
from benchmarks.serving import Comparison, comparing, start, watched_start
from benchmarks.setting import Setting

_TITLES = {
    "parquet": "rows of 64 floats and a label, from Parquet",
    "csv": "rows of 64 floats and a label, from CSV",
    "images": "JPEGs of unequal size, in padded batches",
    "tokens": "sequences of 16 to 255 tokens from Parquet, in padded batches",
    "strings": "short strings, from a text file",
}
PANELS = {
    "ram 0": "RAM of all ranks (MiB)\nless is better",
    "start 0": "Seconds to the first batch\nless is better",
    "per_cpu_second 0": "Samples per CPU second\nmore is better",
}
_HEADINGS = {
    "ram 0": "RAM (MiB)",
    "ram 2": "RAM with workers",
    "disk": "Extra disk (MiB)",
    "start 0": "Seconds to the first batch",
    "per_cpu_second 0": "Samples per CPU second",
    "per_cpu_second 2": "The same with workers",
}
_SUBJECTS = {
    "parquet": "Table",
    "images": "Unequal images with `pad=0`",
    "tokens": "Tokens with `pad=0`",
    "strings": "Strings",
}
Rows = dict[str, Runs]


def run(name: str, setting: Setting) -> Findings:
    workload, findings = setting.workload(name), Findings()
    with comparing(workload, setting) as comparison:
        rows: Rows = {}
        for each in (each for each in installed() if name in each.workloads):
            counts = (0, 2) if name in each.with_workers else (0,)
            rows[each.name] = [comparison.measure(each, workers) for workers in counts]
            rows[each.name][0] |= comparison.disk(each)
        title = (
            f"{workload.rows:,} {_TITLES[name]}: {comparison.world} ranks, "
            f"and one copy is {workload.nbytes / MIB:.0f} MiB"
        )
        findings.add(title, rows, _HEADINGS, is_in_summary=True)
        if name == "parquet":
            _hold_table(findings, comparison, rows)
            _hold_start(findings, comparison, rows)
        elif name != "csv":  # once loaded, a CSV's rows are served as a Parquet file's are
            _hold_against_the_best(findings, comparison, rows)
    return findings


def _ranked(rows: Rows, key: str) -> list[str]:
    """Return the alternatives that hold decoded samples, from the lowest figure to the highest."""
    # A full preload serves as a block slice does, from more memory.
    others = [each for each in map(named, rows) if each.role == "alternative" and each.name != FULL]
    names = [each.name for each in others if each.holds_decoded and values(rows[each.name], key)]
    return sorted(names, key=lambda name: medians(rows[name])[key])


def _repeat_with_workers(comparison: Comparison, rows: Rows, names: Iterable[str]) -> None:
    trials = {name: partial(comparison.measure, named(name), 2) for name in names}
    for name, runs in interleaved(trials, comparison.setting.repeats - 1).items():
        rows[name] += runs


def _race(
    comparison: Comparison, rows: Rows, others: list[str], ours: str = FOLDS
) -> dict[str, list[float]]:
    """Return our speed over each of the others', for each run."""
    names = [ours, *others]
    runs = [comparison.race(list(map(named, names))) for _ in range(comparison.setting.repeats)]
    for name in names:
        rows[name] += [{"per_cpu_second 0": run[name]} for run in runs]
    return {name: values(runs, f"ratio to {name}") for name in others}


def _hold_ram(findings: Findings, subject: str, rows: Rows, leanest: str) -> None:
    figure = f"{subject}, 2 workers a rank: ours / the leanest alternative's ({leanest})"
    findings.hold(Topic.RAM, figure, ratios(rows[FOLDS], rows[leanest], "ram 2"), AT_MOST, 1)


def _hold_against_the_best(findings: Findings, comparison: Comparison, rows: Rows) -> None:
    subject, leanest = _SUBJECTS[comparison.workload.name], _ranked(rows, "ram 2")[0]
    # One run can misjudge which is the fastest, so the two that lead both go on.
    _repeat_with_workers(
        comparison, rows, [FOLDS, leanest, *_ranked(rows, "per_cpu_second 2")[-2:]]
    )
    _hold_ram(findings, subject, rows, leanest)
    repeated = [
        name
        for name in _ranked(rows, "per_cpu_second 2")
        if len(values(rows[name], "ram 2")) == comparison.setting.repeats
    ]
    speeds = {
        "": _race(comparison, rows, _ranked(rows, "per_cpu_second 0")[-2:]),
        ", both in 2 workers": {
            name: ratios(rows[FOLDS], rows[name], "per_cpu_second 2") for name in repeated
        },
    }
    for where, by_name in speeds.items():
        fastest = min(by_name, key=lambda name: statistics.median(by_name[name]))
        figure = f"{subject} / the fastest alternative ({fastest}){where}"
        findings.hold(Topic.SPEED, figure, by_name[fastest], AT_LEAST, 1)


def _hold_table(findings: Findings, comparison: Comparison, listed: Rows) -> None:
    unforced = [comparison.measure(named(UNFORCED), 2)]
    headings = {"ram 2": "RAM (MiB)", "per_cpu_second 2": "Samples per CPU second"}
    findings.add("With num_workers=2 and no worker", {UNFORCED: unforced}, headings)
    rows, leanest = listed | {UNFORCED: unforced}, _ranked(listed, "ram 2")[0]
    _repeat_with_workers(comparison, rows, [FOLDS, MEMORY_MAP, UNFORCED, SHARED, leanest])
    _hold_ram(findings, "Table", rows, leanest)
    for name, how in (
        (FOLDS, "2 workers a rank"),
        (SHARED, "`shared=True`, 2 workers a rank"),
        (UNFORCED, "`num_workers=2`, for which we start no worker"),
    ):
        copies = [ram * MIB / comparison.workload.nbytes for ram in values(rows[name], "ram 2")]
        findings.hold(Topic.RAM, f"Table, {how}: copies of the data", copies, AT_MOST, 1.2)

    speeds = _race(comparison, rows, [BARE, MEMORY_MAP])
    findings.hold(Topic.SPEED, "Table / a bare NumPy gather loop", speeds[BARE], AT_LEAST, 0.95)
    findings.hold(Topic.SPEED, "Table / a NumPy memory map", speeds[MEMORY_MAP], AT_LEAST, 1.5)
    lent = _race(comparison, rows, [MEMORY_MAP], 'shared="job"')[MEMORY_MAP]
    findings.hold(Topic.SPEED, 'Table, `shared="job"` / a NumPy memory map', lent, AT_LEAST, 0.5)
    for name, how in (
        (FOLDS, "both in 2 workers"),
        (UNFORCED, "both given `num_workers=2`, for which we start no worker"),
    ):
        found = ratios(rows[name], rows[MEMORY_MAP], "per_cpu_second 2")
        findings.hold(Topic.SPEED, f"Table / a NumPy memory map, {how}", found, AT_LEAST, 4)


def _hold_start(findings: Findings, comparison: Comparison, rows: Rows) -> None:
    trials = {
        name: partial(comparison.measure, named(name), 0, start, is_cold=True)
        for name in (SHARED, MEMORY_MAP)
    }
    # Both sides take fresh memory, whose cost on a virtual machine varies severalfold.
    runs, world = interleaved(trials, comparison.setting.rounds(9)), comparison.world
    for name in runs:
        rows[name] += runs[name]
    figure = (
        f"Seconds to the first batch from Parquet on {world} ranks: `shared=True` / converting "
        "to a memory map"
    )
    findings.hold(
        Topic.LOADING, figure, ratios(runs[SHARED], runs[MEMORY_MAP], "start 0"), AT_MOST, 1
    )
    figure = f"MiB of {world} ranks that load the table with `shared=True`"
    limit = 1.2 * comparison.workload.nbytes / MIB + 96 * world
    watched = partial(comparison.measure, named(SHARED), 0, watched_start)
    peaks = [watched()["peak 0"] for _ in range(comparison.setting.repeats)]
    findings.hold(Topic.PEAKS, figure, peaks, AT_MOST, limit)
