"""LocalFile: a file that samples were made from, as it was when looked at."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import dataclass

from partition._system.checksum import RUN, checksum


@dataclass(frozen=True, order=True)
class LocalFile:
    """An entry's name holds the path, the size and `modified`.

    `changed`, the ctime, moves with a chmod, but also with a write that kept the other two. Only
    the content can tell which it was, so both are kept inside the entry.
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
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            while run := file.read(min(RUN, self.size + 1)):
                digest.update(checksum(memoryview(run)))
            if LocalFile.at(self.path) == self:
                return digest.hexdigest()[:32]
        return None
