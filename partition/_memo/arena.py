"""Arena: a file of entries that many processes add to, and that nobody changes or evicts.

    header | roots | node, payload | node, payload | ...

Two bytes of a key choose a root. Below it, every two further bits choose one of a node's children.
A writer appends a whole entry and only then points to it, so readers need no lock, and a writer
that is killed leaves nothing that can be found.
"""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partition._system import pages

if sys.platform == "linux":
    import fcntl

VERSION = 1  # of the layout, the keys and the codec
ALIGNMENT = 64
LARGE = 4 << 20  # a payload from this size on is mapped, so only the pages in use are touched

Bytes = NDArray[np.uint8]

_MAGIC = f"torch-partition entries {VERSION}".encode().ljust(56, b"\0")
_END, _TOTALS = 56, 64  # places in the header
_TOTAL = struct.Struct("<56sQ")  # a reader's name, and the bytes of its entries
_HEADER, _ROOTS = 4096, 1 << 15
_START = _HEADER + 8 * _ROOTS
_NODE = struct.Struct("<16sIIQ4Q")  # key, low half of its own offset, checksum, size, children
_CHILDREN, _DEEPEST = 32, 48
_LOW = 2**32 - 1
_ROW = 509  # words
_WORTH_MAPPING = 64 << 10
_LOANS = 64  # from one mapping, which bounds a process's resident size and page tables
_REFUSALS = 4  # of huge pages in a row, after which asking only makes the kernel search in vain


class _Node(NamedTuple):
    """The pointer at which a key belongs, and the node that it leads to, if there is one."""

    pointer: int
    offset: int = 0
    checksum: int = 0
    size: int = 0
    children: Sequence[int] = (0, 0, 0, 0)


class Arena:
    """The entries in an open file. Those on disk can be damaged, so they carry checksums."""

    def __init__(self, descriptor: int, is_on_disk: bool) -> None:
        self._descriptor = descriptor
        self._is_on_disk = is_on_disk
        self._patience = 2.0
        self._refusals_left = _REFUSALS if not is_on_disk and pages.has_huge_pages() else 0
        self._prepared = 2 * pages.HUGE  # a small arena stays small
        self._mapping = memoryview(b"")
        self._loans = 0
        self._last_end = _START  # after this process's last entry

    def lay_out(self) -> None:
        os.ftruncate(self._descriptor, _START)
        os.pwrite(self._descriptor, _MAGIC + _START.to_bytes(8, "little"), 0)

    def is_whole(self) -> bool:
        """Say whether the header is ours, and the file as long as the header says."""
        if os.pread(self._descriptor, len(_MAGIC), 0) != _MAGIC or self.nbytes() < 0:
            return False
        return sum(self.totals().values()) <= self.nbytes()

    def nbytes(self) -> int:
        if self._is_on_disk:  # where nothing that may be damaged is to say where to write
            return os.fstat(self._descriptor).st_size - _START
        return int.from_bytes(os.pread(self._descriptor, 8, _END), "little") - _START

    def totals(self) -> dict[str, int]:
        """Return the bytes held for each reader."""
        table = os.pread(self._descriptor, _HEADER, 0).ljust(_HEADER, b"\0")[_TOTALS:]
        rows = _TOTAL.iter_unpack(table)
        return {name.rstrip(b"\0").decode(errors="ignore"): size for name, size in rows if size}

    def get(self, key: bytes, to_read: bool = False) -> Bytes | None:
        """Return a payload or None. The caller may change it, unless it is only `to_read`."""
        place = self._find(key)
        if to_read and place.size >= _WORTH_MAPPING and not self._is_on_disk:
            return self._lend(place.offset + _NODE.size, place.size)
        return self._payload(key, place)

    def _lend(self, start: int, size: int) -> Bytes:
        mapping = self._mapping
        self._loans += 1
        if start + size > len(mapping) or self._loans > _LOANS:
            mapping = self._mapping = pages.map_aligned(self._descriptor, _START + self.nbytes())
            self._loans = 0
        return np.frombuffer(mapping, np.uint8, size, start)

    def put(
        self, key: bytes, parts: Sequence[Bytes], reader: str, limit: float, replace: bool = False
    ) -> bool:
        """Add an entry, or return False if the entries would then take more than `limit` bytes."""
        size = sum(part.size for part in parts)
        checksum = _checksum(key, np.concatenate(parts)) if self._is_on_disk else 0
        needed = self._last_end + size  # ahead of need, so that no writer waits for the kernel
        self._prefer_huge(min(needed + min(needed // 64, 32 << 20), _START + limit))
        with self._locked():
            place = self._find(key)
            if not replace and self._payload(key, place) is not None:
                return True  # another process was quicker
            end = _START + max(0, self.nbytes())
            offset = end + -end % ALIGNMENT
            new_end = offset + _NODE.size + size
            if new_end - _START > limit:
                return False
            node = _NODE.pack(key, offset & _LOW, checksum, size, *place.children)
            try:
                self._prefer_huge(new_end)
                self._write(offset, [np.frombuffer(node, np.uint8), *parts])
            except OSError:
                os.ftruncate(self._descriptor, end)
                raise
            os.pwrite(self._descriptor, new_end.to_bytes(8, "little"), _END)
            os.pwrite(self._descriptor, offset.to_bytes(8, "little"), place.pointer)
            self._add_to_total(reader, new_end - end)
        self._last_end = new_end
        return True

    def _find(self, key: bytes) -> _Node:
        pointer = _HEADER + 8 * (int.from_bytes(key[:2], "little") % _ROOTS)
        offset = int.from_bytes(os.pread(self._descriptor, 8, pointer), "little")
        turns = int.from_bytes(key[2:], "little")
        for _ in range(_DEEPEST):
            node = os.pread(self._descriptor, _NODE.size, offset) if 0 < offset < 2**60 else b""
            if len(node) < _NODE.size:
                break
            found, mark, checksum, size, *children = _NODE.unpack(node)
            if mark != offset & _LOW:  # a damaged pointer led here
                break
            if found == key:
                return _Node(pointer, offset, checksum, size, children)
            turns, turn = divmod(turns, 4)
            pointer = offset + _CHILDREN + 8 * turn
            offset = children[turn]
        return _Node(pointer)

    def _payload(self, key: bytes, place: _Node) -> Bytes | None:
        if not place.offset:
            return None
        start = place.offset + _NODE.size
        if place.size < LARGE:
            payload = np.empty(place.size, np.uint8)
            if os.preadv(self._descriptor, [payload.data], start) != place.size:
                return None
        elif start + place.size <= os.fstat(self._descriptor).st_size:
            payload = pages.map_private(self._descriptor, start, place.size)
        else:
            return None
        if self._is_on_disk and _checksum(key, payload) != place.checksum:
            return None
        return payload

    def _prefer_huge(self, stop: float) -> None:
        """Huge pages halve the time of a copy, and quarter that of a crop from a mapping."""
        while self._refusals_left and self._prepared < stop:
            size = os.fstat(self._descriptor).st_size  # which covers what others have begun
            offset = max(self._prepared, size + -size % pages.HUGE)
            if offset < stop:
                is_made = pages.make_huge(self._descriptor, offset)
                self._refusals_left = _REFUSALS if is_made else self._refusals_left - 1
                offset += pages.HUGE
            self._prepared = offset

    def _write(self, offset: int, parts: Sequence[Bytes]) -> None:
        # Never through a mapping, where a full disk would be a SIGBUS instead of an error.
        for rest in parts:
            while rest.size:
                count = os.pwrite(self._descriptor, rest.data, offset)
                rest = rest[count:]
                offset += count

    def _add_to_total(self, reader: str, size: int) -> None:
        table = os.pread(self._descriptor, _HEADER, 0).ljust(_HEADER, b"\0")
        wanted = _TOTAL.pack(reader.encode(), 0)[:-8]
        for offset in range(_TOTALS, _HEADER, _TOTAL.size):
            name, total = _TOTAL.unpack_from(table, offset)
            if name == wanted or not total:
                os.pwrite(self._descriptor, _TOTAL.pack(wanted, (total + size) % 2**63), offset)
                return

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        # Opened anew, since threads and forked processes would share a lock on one descriptor.
        with locked(f"/proc/self/fd/{self._descriptor}", os.O_RDWR, self._patience) as is_ours:
            self._patience = 2.0 if is_ours else 0.0
            if not is_ours:
                raise TimeoutError(errno.ETIMEDOUT, "A stopped process holds the entries' lock")
            yield


@contextlib.contextmanager
def locked(path: str, flags: int, seconds: float) -> Iterator[bool]:
    """Lock a file, and say whether that worked in time. The lock ends with its process."""
    descriptor = os.open(path, flags)
    try:
        deadline = time.monotonic() + seconds
        while not (is_ours := _try_lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.0001)
        try:
            yield is_ours
        finally:
            if is_ours:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork made meanwhile would keep it
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _checksum(key: bytes, payload: Bytes) -> int:
    """Return a CRC of the sums of rows and of columns, which is several times quicker."""
    whole = payload.size - payload.size % (8 * _ROW)
    checksum = zlib.crc32(payload[whole:].data, zlib.crc32(key))
    rows = payload[:whole].view("<u8").reshape(-1, _ROW)
    for first in range(0, len(rows), 256):
        tile = rows[first : first + 256]
        checksum = zlib.crc32(tile.sum(axis=0).data, checksum)
        checksum = zlib.crc32(tile.sum(axis=1).data, checksum)
    return checksum
