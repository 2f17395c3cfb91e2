"""Reads: how the files, folders, links and variables were that some calls have read."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from partition._system.stamps import SECOND, TICK, LocalFile, is_local

FILE, FOLDER, LINK, VARIABLE = "file", "folder", "link", "environment variable"
MISSING, _IRREGULAR = b"", b"no regular file"
_CHANGED = b"changed"  # while the calls ran. Nothing is ever observed as this.
_STAMP = struct.Struct("<qQq")
_64_BITS = 2**64 - 1  # an mtime may be set to any year

Observed = dict[str, dict[str, bytes]]  # by kind and name

# The originals, before a recording wraps them.
_stat: Callable[[str], os.stat_result] = os.stat
_lstat: Callable[[str], os.stat_result] = os.lstat


def status_of(path: str) -> os.stat_result | None:
    try:
        return _stat(path)
    except (OSError, ValueError):
        return None


def stamp_of(status: os.stat_result | None) -> bytes:
    if status is None:
        return MISSING
    if not stat.S_ISREG(status.st_mode):
        return _IRREGULAR
    return _STAMP.pack(status.st_size, status.st_mtime_ns & _64_BITS, status.st_ctime_ns)


def file_of(path: str, stamp: bytes) -> LocalFile | None:
    return LocalFile(path, *_STAMP.unpack(stamp)) if len(stamp) == _STAMP.size else None


def observe(kind: str, name: str) -> bytes:
    """Return what changes with a file, folder, link or variable."""
    if kind == FILE:
        return stamp_of(status_of(name))
    try:
        if kind == FOLDER:
            text = "/".join(sorted(os.listdir(name)))
        else:
            text = os.readlink(name) if kind == LINK else os.environ[name]
    except (OSError, ValueError, KeyError):
        return MISSING
    return hashlib.sha256(os.fsencode(text)).digest()[:16]  # a variable may hold a secret


@dataclass
class Reads:
    """What was observed of each thing before it was first read. Relative paths stay relative."""

    observed: Observed = field(default_factory=lambda: {FILE: {}})
    written: set[str] = field(default_factory=set)  # the calls' own files and folders
    unnamed: str | None = None  # through what something else was read
    unexplained: int = 0  # bytes that no known file accounts for, which need not mean anything

    @property
    def files(self) -> list[str]:
        """The regular files that were there."""
        found = self.of_others().get(FILE, {})
        return [name for name, stamp in found.items() if stamp not in (MISSING, _IRREGULAR)]

    def update(self, other: Reads) -> None:
        for kind, found in other.observed.items():
            own = self.observed.setdefault(kind, {})
            for name, value in list(found.items()):
                # Only the calls themselves can have set a variable.
                if own.setdefault(name, value) != value and kind != VARIABLE:
                    own[name] = _CHANGED
        self.written |= other.written
        self.unnamed = self.unnamed or other.unnamed

    def of_others(self) -> Observed:
        """Return the observations, without those of the calls' own files."""
        kept = dict(self.observed)
        for kind in kept.keys() - {VARIABLE} if self.written else ():
            kept[kind] = {name: was for name, was in kept[kind].items() if not self.is_own(name)}
        return {kind: found for kind, found in kept.items() if found}

    def is_own(self, path: str) -> bool:
        while self.written and path:
            if path in self.written:
                return True
            path = path.rpartition("/")[0]
        return False


def are_unchanged(observed: Observed) -> bool:
    return all(
        observe(kind, name) == was for kind in observed for name, was in observed[kind].items()
    )


class Backlog:
    """Files that have been opened, and are stamped later, together.

    A look at a file takes a quarter of the time in a loop of its own. A ctime from before the
    backlog began shows that the file is still the one that was opened, if it lies in the same
    folder as then and this machine's clock has stamped it.
    """

    def __init__(self, inodes: set[int]) -> None:
        self.paths: list[str] = []
        self.folders: dict[str, tuple[int, int]] = {}  # whose files may wait, with device and inode
        self._inodes = inodes
        self._began = time.time_ns()
        self._lock = threading.Lock()

    def admit_folder_of(self, path: str, status: os.stat_result) -> None:
        """Take further files from where this one is, which has been stamped at once."""
        is_safe = time.time_ns() > self._began + TICK and status.st_ctime_ns % SECOND
        if is_safe and is_local(status.st_dev):
            folder = path.rpartition("/")[0]
            if found := _identity(folder):
                self.folders.setdefault(folder, found)

    def settle(self, reads: Reads) -> None:
        if not self.paths:
            return
        with self._lock:
            paths = self.paths[:]
            del self.paths[: len(paths)]
            stamps, began = reads.observed[FILE], self._began
            pack, add_inode = _STAMP.pack, self._inodes.add
            for path in dict.fromkeys(paths):
                try:
                    status = _lstat(path)
                    stamp = pack(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                    is_usual = status.st_ctime_ns < began and stat.S_ISREG(status.st_mode)
                    add_inode(status.st_ino)
                except (OSError, ValueError, struct.error):
                    is_usual = False
                if not is_usual:
                    if "\0" in path:
                        continue
                    stamp = self._stamp_of_odd(path)
                if stamps.setdefault(path, stamp) != stamp:
                    stamps[path] = _CHANGED
            for folder in {path.rpartition("/")[0] for path in paths}:
                if _identity(folder) != self.folders[folder]:
                    stamps[os.path.join(folder, ".")] = _CHANGED

    def _stamp_of_odd(self, path: str) -> bytes:
        """Return the stamp of a link, a missing file, a new one or the like."""
        status = status_of(path)
        if status is not None:
            self._inodes.add(status.st_ino)
        witnesses = [status or status_of(os.path.dirname(path) or ".")]
        with contextlib.suppress(OSError, ValueError):
            witnesses.append(_lstat(path))
        is_old = all(each and each.st_ctime_ns < self._began for each in witnesses)
        return stamp_of(status) if is_old else _CHANGED


def _identity(folder: str) -> tuple[int, int] | None:
    status = status_of(folder or ".")
    return status and (status.st_dev, status.st_ino)
