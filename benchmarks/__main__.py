"""python -m benchmarks [--quick] [--generate | --summary | SECTION ...]"""

from __future__ import annotations

import argparse
import json
import os
import platform
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import summary
from benchmarks.contenders import EVERY, installed
from benchmarks.sections import SECTIONS
from benchmarks.setting import Setting


def _machine() -> dict[str, Any]:
    packages = {"numpy", "pandas", "pyarrow", *(contender.needs for contender in installed())}
    versions = {name: metadata.version(name) for name in sorted(packages)}
    return {"cores": os.cpu_count(), "python": platform.python_version(), **versions}


def _run(name: str, setting: Setting) -> None:
    start = time.monotonic()
    findings = SECTIONS[name](setting)
    seconds = time.monotonic() - start
    text = f"## {name}\n\n{findings.markdown()}"
    (setting.out / f"{name}.md").write_text(text)
    saved = {"machine": _machine(), "seconds": seconds, **asdict(findings)}
    (setting.out / f"{name}.json").write_text(json.dumps(saved, indent=1))
    print(f"{text}\n{name} took {seconds:.0f} s.\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument("--quick", action="store_true", help="tiny data: only shows that it runs")
    parser.add_argument("--generate", action="store_true", help="only write the data")
    parser.add_argument("--summary", action="store_true", help="only rebuild the summary")
    parser.add_argument("--repeats", type=int, help="runs to take the median of (default: 3)")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("out"))
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    out = options.out.resolve() / ("quick" if options.quick else "")
    setting = Setting(out, options.quick, options.repeats or (1 if options.quick else 3))
    setting.data.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    if options.generate:
        setting.generate()
        print(f"Done in {time.monotonic() - start:.0f} s. The data is in {setting.data}")
        return
    for contender in set(EVERY) - set(installed()):
        print(f"Left out: {contender.name}, which is not installed.")
    for name in () if options.summary else options.sections or SECTIONS:
        _run(name, setting)
    summary.write(setting)
    print(f"Done in {time.monotonic() - start:.0f} s. See {out / 'summary.md'}")


if __name__ == "__main__":
    main()
