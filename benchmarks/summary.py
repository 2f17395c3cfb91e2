"""All targets and the comparisons on one page, from what the sections last saved."""

from __future__ import annotations

import json

from benchmarks import plots
from benchmarks.contenders import EVERY
from benchmarks.report import Findings
from benchmarks.sections import SECTIONS
from benchmarks.sections.side_by_side import PANELS
from benchmarks.setting import Setting

_PLOTTED = {"parquet": "Table", "images": "JPEGs", "tokens": "Tokens", "strings": "Strings"}


def write(setting: Setting) -> None:
    out, whole, missing, plotted = setting.out, Findings(), [], {}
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
    if setting.is_quick:
        note += "The data is tiny and RAM includes Python's own, so no figure here counts.\n\n"
    (out / "summary.md").write_text(note + whole.markdown())
    if plotted:
        ours = {each.name for each in EVERY if each.role == "ours"}
        plots.comparison(out / "comparison.png", plotted, ours, PANELS)
