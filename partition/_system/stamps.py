"""What shows that a file has changed, without reading it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass

from partition._system.checksum import RUN, checksum

_SECOND = 10**9
_TICK = _SECOND // 50  # two ticks of the slowest clock that a kernel stamps files by


def seconds_to_settle(changed: int) -> float:
    """Return for how long a further write could still leave a file with this ctime."""
    tick = _TICK if changed % _SECOND else 2 * _SECOND  # some file systems keep whole seconds
    age = time.time_ns() - changed
    return (tick - age) / _SECOND if -tick < age < tick else 0.0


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
