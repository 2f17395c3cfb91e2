"""Which files a path, folder, glob, URL or list stands for, and in what order."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from partition._sources.tables.files import File
from partition._sources.tables.remote.credentials import is_url, without_secrets
from partition._sources.tables.remote.location import WILDCARD, Kind, Remote
from partition._sources.tables.remote.spool import Spool
from partition._sources.tables.selection import select, suffix, warn_if_in_versioned

Location = str | os.PathLike[str]


def locations(path: Location | Sequence[Location], taker: str) -> list[str]:
    paths = [path] if isinstance(path, (str, os.PathLike)) else path
    if not (isinstance(paths, Sequence) and all(isinstance(p, (str, os.PathLike)) for p in paths)):
        raise ValueError(
            f"{taker} takes a path, a URL or a list of them, not {type(path).__name__}."
        )
    if not paths:
        raise ValueError("The list of files is empty. Pass at least one path.")
    return list(map(os.fsdecode, paths))


def find(path: Location | Sequence[Location], storage: Mapping[str, Any] | None) -> list[File]:
    """Return the files: a list in its own order, a folder or a glob sorted by path."""
    spool, listed = Spool(), not isinstance(path, (str, os.PathLike))
    # All are made before any looks, since making one drops what fsspec has learnt.
    places = [Remote(p, storage) if is_url(p) else _Disk(p) for p in locations(path, "Table")]
    files = [file for place in places for file in _expand(place, spool, listed)]
    for file in files:
        if file.size == 0:
            raise file.empty()
    return files


def label_of(path: Location | Sequence[Location]) -> str:
    """Return what messages call the source."""
    if not isinstance(path, (str, os.PathLike)):
        return label_of(path[0]) + (f" (and {len(path) - 1} more)" if len(path) > 1 else "")
    text = os.fsdecode(path)
    return without_secrets(text) if is_url(text) else text


def local_path(location: str) -> str:
    return os.path.expanduser(location.removeprefix("file://"))


class _Disk:
    def __init__(self, location: str) -> None:
        self.label, self.path = location, local_path(location)
        is_pattern = WILDCARD.search(self.path) and not os.path.lexists(self.path)
        self.kind: Kind = (
            "folder" if os.path.isdir(self.path) else "pattern" if is_pattern else "file"
        )

    def discover(self) -> Iterator[str]:
        matches = [self.path]
        if self.kind == "pattern":  # brackets that match nothing are part of a name
            matches = glob.glob(self.path, recursive=True)
            matches = matches or glob.glob(self.path.replace("[", "[[]"), recursive=True)
        for match in matches:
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


def _expand(place: _Disk | Remote, spool: Spool, listed: bool) -> list[File]:
    found: Any = place.discover()

    def file(path: str, folders: list[str]) -> File:
        if isinstance(place, Remote):
            return replace(File.remote(place, path, found[path], spool), hive=_hive(folders))
        return replace(File.local(path), hive=_hive(folders))

    root, steps = place.path, steps_of(place.path)
    if place.kind == "file":
        if place.path.startswith(("http://", "https://")):  # a signed query spells no folders
            steps = steps_of(place.path.partition("?")[0])
        above = takewhile(lambda step: "=" in step, reversed(steps[:-1])) if listed else ()
        return [file(place.path, list(above)[::-1])]
    if place.kind == "pattern":
        root = os.path.dirname(WILDCARD.split(place.path)[0])
        steps = list(takewhile(lambda step: not WILDCARD.search(step), steps))
    below = {path: steps_of(path)[len(steps) :] for path in found}
    any_format = not suffix(place.path) or place.kind == "folder"
    paths = select(below, place.label, any_format)
    if isinstance(place, _Disk):
        warn_if_in_versioned(root, place.label)
    return [file(path, below[path][:-1]) for path in paths]


def steps_of(path: str) -> list[str]:
    return [step for step in path.replace(os.sep, "/").split("/") if step not in ("", ".")]


def _hive(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }
