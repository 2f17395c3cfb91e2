"""Tell the user's own modules from libraries, which are known by what was installed."""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_SITES = ("site-packages", "dist-packages")
_STANDARD = tuple(os.path.join(sysconfig.get_path(key), "") for key in ("stdlib", "platstdlib"))
_FEW = 300  # source files, which can be read at every start


class Library(NamedTuple):
    name: str
    digest: str


PYTHON = Library("", "")


def library_of(module: str, path: str) -> Library | None:
    """Return the library that a module's file belongs to, or None if it is the user's own."""
    parts = Path(os.path.abspath(path)).parts
    depth = max((at + 1 for at, part in enumerate(parts) if part in _SITES), default=0)
    is_in_site = bool(depth)
    if not is_in_site:
        if path.startswith(_STANDARD):
            return PYTHON
        # `pip install --target` fills a folder of any name.
        depth = max(1, len(parts) - 1 - module.count(".") - parts[-1].startswith("__init__."))
    site, end = Path(*parts[:depth]), depth + 1
    while end < len(parts) and not os.path.exists(Path(*parts[:end], "__init__.py")):
        end += 1  # a namespace, which several distributions share
    if not os.path.isdir(site):
        return None
    return _library(site, "/".join(parts[depth:end]), is_in_site, site.stat().st_mtime_ns)


@functools.lru_cache(1024)
def _library(site: Path, name: str, is_in_site: bool, installed_at: int) -> Library | None:
    """`installed_at` only makes the answer expire when something is installed."""
    distribution, lines = _record(site, name)
    if distribution is None and not is_in_site:
        return None
    sources = list(islice(_files(site / name, (".py",)), _FEW + 1))
    is_small = len(sources) <= _FEW
    if is_small and (distribution is None or _is_from_source(distribution)):
        return None
    digest = hashlib.sha256(b"\n".join(sorted(lines)))
    if is_small or distribution is None:
        for path in sorted(sources if lines else _files(site / name, (".py", ".so"))):
            below = path.removeprefix(os.path.join(site, ""))
            digest.update(os.fsencode(below) + file_digest(path).encode())
    return Library(name, digest.hexdigest())


def _record(site: Path, name: str) -> tuple[Path | None, list[bytes]]:
    """Return the distribution that installed a package, and its lines of file names and hashes."""
    starts = (os.fsencode(f"{name}/"), os.fsencode(f"{name},"))
    likely = f"{name.lower()}-"
    found = sorted(glob.glob("*.dist-info", root_dir=site))
    for distribution in sorted(found, key=lambda each: not each.lower().startswith(likely)):
        record = _bytes(os.path.join(site, distribution, "RECORD"))
        if any(start in record for start in starts):
            lines = [each for each in record.splitlines() if each.startswith(starts)]
            if lines := [each for each in lines if b".pyc," not in each]:
                return site / distribution, lines
    return None, []


def _is_from_source(distribution: Path) -> bool:
    # conda's packages remember the folder that they were built in.
    is_conda = _bytes(distribution / "INSTALLER").strip() == b"conda"
    return (distribution / "direct_url.json").exists() and not is_conda


def _files(package: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    if package.is_file():
        yield str(package)
    for folder, inner, names in os.walk(package):
        inner[:] = [each for each in inner if each != "__pycache__"]
        yield from (os.path.join(folder, each) for each in names if each.endswith(suffixes))


def _bytes(path: str | Path) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def file_digest(path: str) -> str:
    """Return a digest of a file, or of the zip archive that it is imported from."""
    if not os.path.exists(path):
        path = str(next(filter(os.path.exists, Path(path).parents)))
    return hashlib.sha256(_bytes(path)).hexdigest()
