"""All targets and the comparisons on one page, from what the sections last saved."""

from __future__ import annotations

import json
from pathlib import Path

from benchmarks import plots
from benchmarks.contenders import EVERY
from benchmarks.report import Findings
from benchmarks.sections import SECTIONS
from benchmarks.sections.side_by_side import PANELS

_PLOTTED = {"parquet": "Table", "images": "JPEGs", "tokens": "Tokens", "strings": "Strings"}


def write(out: Path) -> None:
    whole, missing, plotted = Findings(), [], {}
    for name in SECTIONS:
        path = out / f"{name}.json"
        if not path.exists():
            missing.append(name)
            continue
        findings = Findings.from_json(json.loads(path.read_text()))
        whole.targets += findings.targets
        whole.sheets += [sheet for sheet in findings.sheets if sheet.is_in_summary]
        if name in _PLOTTED:
            plotted[_PLOTTED[name]] = findings.sheets[0].rows
    note = f"Not run yet: {', '.join(missing)}.\n\n" if missing else ""
    (out / "summary.md").write_text(note + whole.markdown())
    if plotted:
        ours = {each.name for each in EVERY if each.role == "ours"}
        plots.comparison(out / "comparison.png", plotted, ours, PANELS)
