"""Where arenas lie: in the memory files of this user's processes, or in a directory.

Each dataset adds to an arena of its own, which bears its name, and also looks into the others.
So the name decides whose budget an entry counts for and how long it lives, never what is read.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from partition._memo.arena import VERSION, Arena, Bytes, locked
from partition._system import limits, pages
from partition._system.segment import Segment
from partition._system.stamps import file_system

_PREFIX = f"partition-entries-{VERSION}-"


def name_of(dataset: object, length: int) -> str:
    """Return a name that ranks and later jobs agree on: of the class, its length and its folder."""
    paths = list(_paths_in(dataset, depth=5))
    folder = os.path.commonpath(paths) if paths else ""
    facts = (type(dataset).__qualname__, length, folder)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def _paths_in(value: object, depth: int) -> Iterator[str]:
    members: list[object] = []
    if isinstance(value, str | Path):
        if os.path.exists(value):
            yield os.path.realpath(value)
    elif isinstance(value, list | tuple):
        members = list(value[:: len(value) // 2**depth + 1])
    elif hasattr(type(value), "__getitem__"):
        members = list(getattr(value, "__dict__", {}).values())[:64]
    for member in members if depth else ():
        yield from _paths_in(member, depth - 1)


class Neighbour(NamedTuple):
    """Another dataset's arena. It is open only during a look, so it can end with its own job."""

    path: str
    inode: int
    is_on_disk: bool

    def open(self, flags: int) -> Segment:
        if os.stat(self.path).st_ino == self.inode:  # a descriptor's number gets used again
            file = Segment(os.open(self.path, flags | os.O_NONBLOCK), None)
            if os.fstat(file.fileno()).st_ino == self.inode:
                return file
        raise FileNotFoundError(errno.ENOENT, "The arena is gone", self.path)

    def get(self, key: bytes) -> Bytes | None:
        with contextlib.closing(self.open(os.O_RDWR)) as file:
            return Arena(file.fileno(), self.is_on_disk).get(key)


def _is_private(status: os.stat_result) -> bool:
    is_ours = status.st_uid == os.geteuid()
    return is_ours and stat.S_ISREG(status.st_mode) and not status.st_mode & 0o022


@dataclass(frozen=True)
class Memory:
    """Memory files, which need no room in /dev/shm and vanish with their last process."""

    has_limit: bool
    is_on_disk = False

    def open(self, name: str) -> Segment:
        # Any file that all processes see would do for this lock. Without it there are two copies.
        with locked("/proc", os.O_RDONLY, seconds=5.0):
            for each in self.arenas(name):
                with contextlib.suppress(OSError):
                    return each.open(os.O_RDWR)
            if (descriptor := pages.memory_file(_PREFIX + name)) is None:
                raise OSError(errno.ENOSYS, "This system forbids memory files")
            file = Segment(descriptor, None)
            Arena(descriptor, self.is_on_disk).lay_out()
            os.fchmod(descriptor, 0o600)  # only now do others take it for an arena
            return file

    def arenas(self, name: str = "") -> list[Neighbour]:
        found: dict[int, Neighbour] = {}
        for process in sorted(psutil.pids()):  # parents first, which outlive their workers
            with contextlib.suppress(OSError):
                for path in _descriptors(process, f"/memfd:{_PREFIX}{name}"):
                    if _is_private(status := os.stat(path)):
                        found.setdefault(status.st_ino, Neighbour(path, status.st_ino, False))
        return list(found.values())

    def spare(self) -> int:
        """Return the bytes that entries may still take, which leaves the job room to grow."""
        share = 20 if self.has_limit else 5
        return min(each.available - min(each.total // share, 64 << 30) for each in limits.rooms())


def _descriptors(process: int, prefix: str) -> Iterator[str]:
    folder = f"/proc/{process}/fd"
    if process != os.getpid() and os.stat(folder).st_uid != os.geteuid():
        return
    for number in os.listdir(folder):
        with contextlib.suppress(OSError):
            if os.readlink(f"{folder}/{number}").startswith(prefix):
                yield f"{folder}/{number}"


@dataclass(frozen=True)
class Directory:
    path: str
    is_on_disk = True

    def open(self, name: str) -> Segment:
        if os.path.isfile(self.path):
            raise NotADirectoryError(f"{self.path} is a file. Pass directory= a folder.")
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        self._refuse_foreign(self.path)
        path = os.path.join(self.path, _PREFIX + name)
        with locked("/proc", os.O_RDONLY, seconds=5.0):
            if os.path.lexists(path):
                self._refuse_foreign(path)
                file = Segment(os.open(path, os.O_RDWR | os.O_NOFOLLOW), self.path)
                is_private = _is_private(os.fstat(file.fileno()))
                if is_private and Arena(file.fileno(), self.is_on_disk).is_whole():
                    return file
                os.unlink(path)
            file = Segment(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), self.path)
            Arena(file.fileno(), self.is_on_disk).lay_out()
            return file

    def _refuse_foreign(self, path: str) -> None:
        if os.stat(path).st_uid != os.geteuid():
            raise PermissionError(
                f"{path} belongs to another user, whose entries cannot be trusted. "
                "Pass directory= a folder of your own, or one that does not exist yet."
            )

    def arenas(self) -> list[Neighbour]:
        found = []
        for path in Path(self.path).glob(_PREFIX + "*"):
            with contextlib.suppress(OSError):
                if _is_private(status := path.lstat()):
                    found.append(Neighbour(str(path), status.st_ino, True))
        return found

    def spare(self) -> int:
        """Return the bytes that entries may still take, which leaves room for checkpoints."""
        usage = psutil.disk_usage(self.path)
        spare = usage.free - min(usage.total // 10, 32 << 30)
        if file_system(os.stat(self.path).st_dev) == "tmpfs":
            return min(spare, Memory(has_limit=False).spare())
        return spare
