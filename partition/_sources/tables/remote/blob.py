"""Blob: the bytes of one remote file, downloaded when first read."""

import errno
import io
from collections.abc import Iterable
from itertools import takewhile
from typing import IO, Any

from partition._sources.tables.remote.credentials import without_secrets
from partition._sources.tables.remote.location import Remote, Stat
from partition._sources.tables.remote.spool import BLOCK, Spool

_LEAST_AHEAD, _MOST_AHEAD = 16, 256  # blocks


class Blob:
    def __init__(self, remote: Remote, path: str, size: int, spool: Spool) -> None:
        self.remote, self.path, self.size, self._spool = remote, path, size, spool
        self._blocks, self._key = -(-size // BLOCK), (remote.url, path)
        # Whether bytes have come since the file was last seen unchanged.
        self.is_unconfirmed = False

    def read(self, start: int, stop: int, reads_ahead: bool) -> bytes:
        first, last, parts = start // BLOCK, -(-stop // BLOCK), []
        block, ring = first, self._spool.ring
        while block < last:
            data = ring.get(self._key, block, min(BLOCK, self.size - block * BLOCK))
            data = data or self._fetch(block, last, reads_ahead)
            parts.append(data[max(0, start - block * BLOCK) : stop - block * BLOCK])
            block += -(-len(data) // BLOCK)
        return b"".join(parts)

    def prefetch(self, start: int, stop: int) -> None:
        """Download in few requests what many small reads will ask for, if it can be kept."""
        ring, block, last = self._spool.ring, start // BLOCK, min(-(-stop // BLOCK), self._blocks)
        while 0 < last - block <= ring.capacity // 2:
            block += _run(ring.held(self._key, block, last))
            if block < last:
                block += -(-len(self._fetch(block, last, reads_ahead=False)) // BLOCK)

    def copy_to(self, target: IO[bytes]) -> None:
        """Write all its bytes. What the spool cannot hold whole is not kept there as well."""
        ring, block = self._spool.ring, 0
        while block < self._blocks:
            data = ring.get(self._key, block, min(BLOCK, self.size - block * BLOCK))
            data = data or self._fetch(block, self._blocks, False, self._blocks <= ring.capacity)
            target.write(data)
            block += -(-len(data) // BLOCK)

    def _fetch(self, first: int, last: int, reads_ahead: bool, keeps: bool = True) -> bytes:
        ring = self._spool.ring
        if reads_ahead:
            # The longer the run before it, the likelier it goes on. Columns are runs side by side.
            before = ring.held(self._key, max(0, first - _MOST_AHEAD), first)
            last = max(last, first + max(_LEAST_AHEAD, 4 * _run(reversed(before))))
        last = min(last, first + _MOST_AHEAD, self._blocks)
        last = first + 1 + _run(not held for held in ring.held(self._key, first + 1, last))
        start, stop = first * BLOCK, min(last * BLOCK, self.size)
        self.is_unconfirmed = True
        data = self.remote.span(self.path, start, stop, self.size)
        if data is None:
            return self._fetch_whole(first)
        if len(data) != stop - start:
            raise self._fault(f"the server sent {len(data)} bytes where {stop - start} were due")
        if keeps:
            ring.put(self._key, self._blocks, first, data)
        return data

    def _fetch_whole(self, block: int) -> bytes:
        ring = self._spool.ring

        def keep(stream: IO[bytes]) -> None:
            for number in range(self._blocks):
                data, size = b"", min(BLOCK, self.size - number * BLOCK)
                while len(data) < size:
                    if not (more := stream.read(size - len(data))):
                        raise EOFError("the file is shorter than the server said")
                    data += more
                ring.put(self._key, self._blocks, number, data)

        if self._blocks <= ring.capacity:
            self.remote.download(self.path, self.size, keep)
        if data := ring.get(self._key, block, min(BLOCK, self.size - block * BLOCK)):
            return data
        raise self._fault(
            "the server gives only whole files, and the temporary folder has too little room. "
            "Download it first, or set TMPDIR"
        )

    def _fault(self, cause: str) -> OSError:
        label = without_secrets(self.remote.url_of(self.path))
        return OSError(errno.EIO, f"{label} could not be read: {cause}.")


def _run(flags: Iterable[bool]) -> int:
    return len(list(takewhile(bool, flags)))


def look_again(blobs: Iterable[Blob]) -> dict[Blob, Stat | None]:
    """Return what each is now, or None if it is gone, with one listing for a folder or glob."""
    groups: dict[Remote, list[Blob]] = {}
    for blob in blobs:
        groups.setdefault(blob.remote, []).append(blob)
    for remote in groups:  # first, since one answer may serve several
        remote.forget()
    found: dict[Blob, Stat | None] = {}
    for remote, group in groups.items():
        try:
            if len(group) == 1 and remote.lists_alike:
                stats = {group[0].path: remote.stat(group[0].path)}
            else:
                stats = remote.listing()
        except FileNotFoundError:
            stats = {}
        found |= {blob: stats.get(blob.path) for blob in group}
    return found


class BlobStream(io.RawIOBase):
    def __init__(self, blob: Blob, reads_ahead: bool) -> None:
        self._blob, self._reads_ahead, self._position = blob, reads_ahead, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "a position before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._position, self._blob.size
        stop = end if size is None or size < 0 else min(end, start + size)
        data = self._blob.read(start, stop, self._reads_ahead) if start < stop else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
