"""How cost grows with the number of ranks, and with the number of rows."""

from __future__ import annotations

from benchmarks import plots
from benchmarks.contenders import named
from benchmarks.contenders.by_hand import FULL
from benchmarks.contenders.ours import FOLDS
from benchmarks.report import Findings
from benchmarks.runs import Runs
from benchmarks.serving import comparing
from benchmarks.setting import Setting

_BY_RANKS = {"pss 2": "PSS", "uss 2": "USS", "peak_rss 2": "Peak RSS", "ram 2": "All ranks"}
_BY_ROWS = {
    "ram 0": "RAM (MiB)",
    "rank_peak 0": "A rank's peak (MiB)",
    "start 0": "Seconds to the first batch",
    "per_cpu_second 0": "Samples per CPU second",
}
_FORMATS = {"parquet": "Parquet", "csv": "CSV", "jsonl": "JSON Lines", "strings": "Text"}


def run(setting: Setting) -> Findings:
    """Run each case once, since these figures differ by factors, not by percents."""
    findings, worlds = Findings(), (1, 2) if setting.is_quick else (1, 2, 4, 8)
    rows: dict[str, Runs] = {}
    for name in (FULL, FOLDS):
        for world in worlds:
            with comparing(setting.workload("parquet"), setting, world) as comparison:
                rows[f"{name}, {world}"] = [comparison.measure(named(name), 2)]
    findings.add("MiB a rank with its 2 workers, by the number of ranks", rows, _BY_RANKS)
    series = {name: [rows[f"{name}, {n}"][0]["pss 2"] for n in worlds] for name in (FULL, FOLDS)}
    plots.ram_by_ranks(setting.out / "ram.png", worlds, series)

    rows = {}
    for name, label in _FORMATS.items():
        for workload in (setting.workload(f"1x {name}"), setting.workload(f"10x {name}")):
            with comparing(workload, setting) as comparison:
                rows[f"{label}, {workload.rows:,} rows"] = [comparison.measure(named(FOLDS))]
    findings.add(f"Ten times the rows, on {setting.world} ranks", rows, _BY_ROWS)
    return findings
