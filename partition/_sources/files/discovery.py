"""Which folders and archives a path, glob, URL or list stands for."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import Any

from partition._sources.files.archives import SUFFIX, Archive, is_archive, open_archive
from partition._sources.files.folders import LocalFolder, RemoteFiles, RemoteFolder
from partition._sources.files.parts import Entry, Part
from partition._sources.files.patterns import Pattern, fixed_steps, numbered_shards
from partition._sources.tables.files import File
from partition._sources.tables.listing import Location, local_path, locations, steps_of
from partition._sources.tables.names import brief
from partition._sources.tables.remote.credentials import is_url, without_secrets
from partition._sources.tables.remote.location import WILDCARD, Remote
from partition._sources.tables.remote.spool import Spool
from partition._sources.tables.selection import is_note

Listed = tuple[Part, Iterable[tuple[str, Entry]]]

# What the tools that write shards put beside them.
_SIDECAR = re.compile(r"(?i)[^.]*|.*\.(json|idx|index|txt|csv|tsv|parquet|ya?ml|sha\d*|md5|log)")


class Discovery:
    def __init__(self, storage: Mapping[str, Any] | None) -> None:
        self._storage, self._spool = storage, Spool()
        self.folders: set[str] = set()
        self.looks_inside = False  # whether a path goes on into an archive

    def parts(self, path: Location | Sequence[Location]) -> Iterator[Listed]:
        """Yield each part with its files, which must be gone through before the next."""
        typed = locations(path, "Files")
        named = [
            each for one in typed for each in ([one] if _exists(one) else numbered_shards(one))
        ]
        split = list(map(_split, dict.fromkeys(named)))
        self.looks_inside = any(inside for _, inside in split)
        # All are made before any looks, since making one drops what fsspec has learnt.
        places = [Remote(outer, self._storage) if is_url(outer) else outer for outer, _ in split]
        singles: list[tuple[File, list[str]]] = []
        for place, (_, inside) in zip(places, split, strict=True):
            found = self._remote(place) if isinstance(place, Remote) else _local(place)
            if isinstance(found, File):
                singles.append((found, inside))
            else:
                yield from self._folder(found, inside)
        yield from self._named(singles)

    def _remote(self, remote: Remote) -> File | RemoteFolder:
        found = remote.discover()
        if remote.kind == "file":
            return File.remote(remote, remote.path, found[remote.path], self._spool)
        steps = remote.path.split("/")
        fixed = steps if remote.kind == "folder" else fixed_steps(steps)
        if found and remote.kind == "pattern":  # brackets may have been part of a name
            pairs = zip(steps[:-1], next(iter(found)).split("/"), strict=False)
            same = [step for step, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            fixed = max(fixed, same, key=len)
        return RemoteFolder(remote, "/".join(fixed), found, Pattern(steps[len(fixed) :]))

    def _folder(self, folder: LocalFolder | RemoteFolder, inside: list[str]) -> Iterator[Listed]:
        """Yield the archives in a folder of shards, and any other folder as it is."""
        own: set[str] = set()
        entries, seen = iter(folder.entries(own)), list[tuple[str, Entry]]()
        for path, entry in entries:
            seen.append((path, entry))
            name = path.rpartition("/")[2]
            if not (inside or is_archive(name) or is_note(name) or _SIDECAR.fullmatch(name)):
                break
        else:
            shards = sorted(path for path, _ in seen if is_archive(path))
            others = [p for p, _ in seen if not (is_archive(p) or is_note(p.rpartition("/")[2]))]
            if shards and len(others) <= 2 * len(shards) + 2:
                if others:
                    _warn(
                        f"The archives in {folder.label} are read without {brief(sorted(others))}"
                    )
                for path in shards:
                    file, base = folder.file(path, self._spool), path[: path.rfind("/") + 1]
                    archive = open_archive(file, inside, base)
                    assert archive is not None
                    yield archive, archive.entries(self.folders)
                return
        yield folder, _noting_archives(chain(seen, entries), folder.label)
        self.folders |= own
        if isinstance(folder, RemoteFolder):
            folder.drop_listing()

    def _named(self, singles: list[tuple[File, list[str]]]) -> Iterator[Listed]:
        """Yield what was named file by file. Paths begin below the folder that all are in."""
        paths = below_common_folder([_place(file) for file, _ in singles])
        local, remote = {}, {}
        for (file, inside), path in zip(singles, paths, strict=True):
            archive: Archive | None = None
            # Looking into each of many files would read them before they are taken.
            if is_archive(file.label) or (len(singles) == 1 and not _is_document(file.label)):
                archive = open_archive(file, inside, path[: path.rfind("/") + 1])
            if archive is not None:
                yield archive, archive.entries(self.folders)
            elif file.is_local:
                local[path] = file
            else:
                remote[path] = file
        for path, file in list(local.items())[:1]:
            folder = LocalFolder(_place(file).removesuffix(path), Pattern(), list(local))
            yield folder, folder.entries(self.folders)
        if remote:
            part = RemoteFiles(next(iter(remote.values())).label, remote)
            yield part, part.entries(self.folders)


def below_common_folder(places: list[str]) -> list[str]:
    """Return each path without the folders that all begin with.

    >>> below_common_folder(["/data/cat/1.jpg", "/data/cow/1.jpg"])
    ['cat/1.jpg', 'cow/1.jpg']
    """
    low, high = min(places, default=""), max(places, default="")
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(low, high, strict=False))))
    return [place[low[:same].rfind("/") + 1 :] for place in places]


def _place(file: File) -> str:
    if file.is_local:
        return os.path.abspath(file.path).replace(os.sep, "/")
    return file.label.partition("::")[0] if file.label.startswith(("zip:", "tar:")) else file.label


def _is_document(name: str) -> bool:
    """Whether it is a zip only in its making."""
    return name.lower().endswith((".npz", ".pt", ".pth", ".xlsx", ".docx", ".pptx", ".epub"))


def _exists(location: str) -> bool:
    return not is_url(location) and os.path.lexists(local_path(location))


def _split(location: str) -> tuple[str, list[str]]:
    """Part a path that goes on into an archive.

    >>> _split("https://host/a.zip/train/*/*.jpg?key=1")
    ('https://host/a.zip?key=1', ['train', '*', '*.jpg'])
    """
    if _exists(location) or "::" in location:
        return location, []
    is_web = location.startswith(("http://", "https://"))
    path, mark, query = location.partition("?") if is_web else (location, "", "")
    start = path.find("/", path.index("://") + 3) if is_url(location) else 0  # past the host
    for found in re.compile(SUFFIX + r"(?=[/\\])").finditer(path, max(start, 0)):
        outer = path[: found.end()]
        if is_url(outer) or not os.path.isdir(local_path(outer)):
            return outer + mark + query, steps_of(path[found.end() :])
    return location, []


def _local(location: str) -> File | LocalFolder:
    path = local_path(location)
    if os.path.isdir(path):
        return LocalFolder(path, Pattern())
    if os.path.lexists(path) or not WILDCARD.search(path):
        return File.local(path)
    steps = path.replace(os.sep, "/").split("/")
    fixed = len(fixed_steps(steps))
    for end in range(fixed + 1, len(steps)):  # a name that exists is no pattern
        fixed = end if os.path.isdir("/".join(steps[:end])) else fixed
    root = "/".join([*steps[:fixed], ""]) if fixed else ""
    if not os.path.isdir(root or "."):
        raise FileNotFoundError(f"{root} does not exist, so {location} matches nothing.")
    return LocalFolder(root, Pattern(steps_of("/".join(steps[fixed:]))))


def _noting_archives(
    entries: Iterable[tuple[str, Entry]], label: str
) -> Iterator[tuple[str, Entry]]:
    archives = []
    for path, entry in entries:
        if is_archive(path):
            archives.append(path)
        yield path, entry
    if archives:
        _warn(
            f"{without_secrets(label)} holds other files beside {brief(sorted(archives))}, so an "
            "archive is one row, and is not opened"
        )


def _warn(finding: str) -> None:
    warnings.warn(f"{finding}. To choose, pass a glob such as '*.tar' or '*/*.jpg'.", stacklevel=2)
