"""What shows that a file has changed, without reading it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from partition._system.checksum import RUN, checksum

_SECOND = 10**9
_TICK = _SECOND // 50  # two ticks of the slowest clock that a kernel stamps files by


class Stamp(NamedTuple):
    """`changed`, the ctime, moves with a chmod, but also with a write that kept the other two."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def seconds_to_settle(self) -> float:
        """Return for how long a further write could still leave the file with this stamp."""
        tick = _TICK if self.changed % _SECOND else 2 * _SECOND  # some keep only whole seconds
        age = time.time_ns() - self.changed
        return (tick - age) / _SECOND if -tick < age < tick else 0.0


def stamp_of(path: str | os.PathLike[str]) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))
    except (OSError, ValueError):
        return None


def is_settled(stamp: Stamp) -> bool:
    return not stamp.seconds_to_settle()


def content_of(path: str, stamp: Stamp) -> str | None:
    """Return a checksum of a whole file, or None if it no longer has this stamp."""
    digest = hashlib.sha256()
    with contextlib.suppress(OSError), open(path, "rb") as file:
        while run := file.read(min(RUN, stamp.size + 1)):
            digest.update(checksum(memoryview(run)))
        if stamp_of(path) == stamp:
            return digest.hexdigest()[:32]
    return None


@dataclass(frozen=True, order=True)
class LocalFile:
    """A source's file, as it was when looked at.

    An entry's name holds the path, the size and `modified`. Only the content can tell why
    `changed` has moved, so those two are kept inside the entry.
    """

    path: str
    size: int
    modified: int
    changed: int

    @classmethod
    def at(cls, path: str) -> LocalFile:
        return cls(path, *Stamp.of(os.stat(path)))

    def content(self) -> str | None:
        return content_of(self.path, Stamp(self.size, self.modified, self.changed))
