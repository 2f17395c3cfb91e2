"""Which files a path, folder, glob, URL or list stands for, and in what order."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from partition._sources.tables.files import File, filesystem, without_secrets
from partition._sources.tables.selection import select, suffix, warn_if_in_versioned

Location = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][\w+.-]+(::[\w+.-]+)*://")
_WILDCARD = re.compile(r"[*?[]")


def find(path: Location | Sequence[Location], storage: Mapping[str, Any] | None) -> list[File]:
    """Return the files: a list in its own order, a folder or a glob sorted by path."""
    if isinstance(path, (str, os.PathLike)):
        files = _expand(os.fsdecode(path), storage, listed=False)
    elif isinstance(path, Sequence) and all(isinstance(p, (str, os.PathLike)) for p in path):
        files = [file for p in path for file in _expand(os.fsdecode(p), storage, listed=True)]
    else:
        raise ValueError(f"Table takes a path, a URL or a list of them, not {type(path).__name__}.")
    if not files:
        raise ValueError("The list of files is empty. Pass at least one path.")
    for file in files:
        if file.size == 0:
            raise file.empty()
    return files


def label_of(path: Location | Sequence[Location]) -> str:
    """Return what messages call the source."""
    if not isinstance(path, (str, os.PathLike)):
        return label_of(path[0]) + (f" (and {len(path) - 1} more)" if len(path) > 1 else "")
    text = os.fsdecode(path)
    return without_secrets(text) if _URL.match(text) else text


class _Disk:
    def __init__(self, location: str) -> None:
        self.path = os.path.expanduser(location.removeprefix("file://"))

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def is_pattern(self) -> bool:
        return bool(_WILDCARD.search(self.path)) and not os.path.lexists(self.path)

    def matches(self) -> Iterator[str]:
        for match in glob.glob(self.path, recursive=True):
            yield from self.walk(match) if os.path.isdir(match) else [match]

    def walk(self, root: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        real = os.path.realpath(root)
        if real in above:
            return
        # os.walk would pass over an unreadable folder in silence, and its rows with it.
        with os.scandir(root) as items:
            found = [(item.path, item.is_dir()) for item in items]
        for path, is_folder in found:
            yield from self.walk(path, (*above, real)) if is_folder else [path]

    def file(self, path: str) -> File:
        return File.local(path)


class _Remote:
    def __init__(self, url: str, storage: Mapping[str, Any]) -> None:
        self.url, self.storage = url, storage
        self.system, self.path = filesystem(url, storage)
        self.system.invalidate_cache()
        self.is_web = url.startswith("http")

    def is_folder(self) -> bool:
        return not self.is_web and not self.is_pattern() and bool(self.system.isdir(self.path))

    def is_pattern(self) -> bool:
        return not self.is_web and bool(_WILDCARD.search(self.path))

    def matches(self) -> Iterator[str]:
        for match, info in self.system.glob(self.path, detail=True).items():
            yield from self.walk(match) if info["type"] == "directory" else [match]

    def walk(self, root: str) -> Iterator[str]:
        return (path for path in self.system.find(root) if not path.endswith("/"))

    def file(self, path: str) -> File:
        if path == self.path:
            return File.remote(self.url, self.storage)
        # Some file systems drop the host from their paths, so the URL is rebuilt from the user's.
        tail = self.path.strip("/")
        prefix = self.url.rstrip("/").removesuffix(tail)
        return File.remote(prefix + path.lstrip("/"), self.storage)


def _expand(location: str, storage: Mapping[str, Any] | None, listed: bool) -> list[File]:
    is_url = _URL.match(location) and not location.startswith("file://")
    place = _Remote(location, dict(storage or {})) if is_url else _Disk(location)
    label, steps = label_of(location), _steps(place.path)
    if place.is_folder():
        root, paths = place.path, list(place.walk(place.path))
    elif place.is_pattern():
        root, paths = os.path.dirname(_WILDCARD.split(place.path)[0]), list(place.matches())
        steps = list(takewhile(lambda step: not _WILDCARD.search(step), steps))
    else:
        above = takewhile(lambda step: "=" in step, reversed(steps[:-1])) if listed else ()
        return [replace(place.file(place.path), hive=_hive(list(above)[::-1]))]
    below = {path: _steps(path)[len(steps) :] for path in paths}
    paths = select(below, label, any_format=not suffix(place.path) or place.is_folder())
    if not is_url:
        warn_if_in_versioned(root, label)
    return [replace(place.file(path), hive=_hive(below[path][:-1])) for path in paths]


def _steps(path: str) -> list[str]:
    return [step for step in path.replace(os.sep, "/").split("/") if step not in ("", ".")]


def _hive(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }
