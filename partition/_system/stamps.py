"""What shows that a file has changed, without reading it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from partition._system.checksum import RUN, checksum

SECOND = 10**9
TICK = SECOND // 50  # two ticks of the slowest clock that a kernel stamps files by
_LOCAL = ("ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay")


def seconds_to_settle(changed: int) -> float:
    """Return for how long a further write could still leave a file with this ctime."""
    tick = TICK if changed % SECOND else 2 * SECOND  # some file systems keep whole seconds
    age = time.time_ns() - changed
    return (tick - age) / SECOND if -tick < age < tick else 0.0


@cache
def file_system(device: int) -> str:
    """Return the type of a device's file system, such as "ext4"."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for mount in map(str.split, Path("/proc/self/mountinfo").read_text().splitlines()):
            if mount[2] == number:
                return mount[mount.index("-") + 1]
    return ""


def is_local(device: int) -> bool:
    """Say whether this machine's kernel makes and stamps every write to a device."""
    return file_system(device) in _LOCAL


@dataclass(frozen=True, order=True)
class LocalFile:
    """A file that samples were made from, as it was when looked at.

    `changed`, the ctime, moves with a chmod, but also with a write that kept the size and
    `modified`. Only the content can tell which it was.
    """

    path: str
    size: int
    modified: int
    changed: int

    @classmethod
    def at(cls, path: str) -> LocalFile:
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def content(self) -> str | None:
        """Return a checksum of the whole file, or None if it is no longer what it was."""
        digest = hashlib.sha256()
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            while run := file.read(min(RUN, self.size + 1)):
                digest.update(checksum(memoryview(run)))
            if LocalFile.at(self.path) == self:
                return digest.hexdigest()[:32]
        return None
