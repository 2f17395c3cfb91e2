"""Cache: one dataset's entries, its budget and its counts."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import sys
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypedDict

from partition._memo.arena import LARGE, Arena, Bytes
from partition._memo.places import Directory, Memory, Neighbour
from partition._system import pages
from partition._system.segment import Segment

if sys.platform == "linux":
    import fcntl

HITS, MISSES = 0, 1
ACCESSES, HAS_SPOKEN, IS_FULL = range(3)

_ROW, _NAME = 72, 56  # bytes: a reader's name, its hits and its misses
_ROWS = range(_ROW, 4096 * _ROW, _ROW)
_SIGHTINGS = 1 << 19
_SIZE = _ROWS.stop + 4 * _SIGHTINGS
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PATIENCE, _RARELY = 64, 16  # misses in a row, after which the neighbours are asked only rarely
_STRIDE = 64 << 20  # the most that a process adds before it looks at the machine again


class ReaderStats(TypedDict):
    hits: int
    misses: int
    bytes: int


class Stats(ReaderStats):
    full: bool
    readers: dict[str, ReaderStats]


class Counters:
    """What one dataset and its workers have done, in memory that they share.

    Each process counts in rows of its own, and takes over those of processes that have ended.
    """

    def __init__(self, file: Segment | None = None) -> None:
        self._file = file or _memory_file()
        self._memory = memoryview(mmap.mmap(self._file.fileno() if self._file else -1, _SIZE))
        self._rows: dict[tuple[int, str], memoryview] = {}
        self._sightings = self._memory[_ROWS.stop :].cast("I")
        self._claims: dict[int, threading.Lock] = {}
        self.flags = self._memory[:_ROW].cast("Q")

    def __reduce__(self) -> tuple[object, ...]:
        return Counters, (self._file,)

    def count(self, reader: str, column: int) -> None:
        row = self._rows.get((os.getpid(), reader)) or self._claim(reader)
        row[column] += 1

    def _claim(self, reader: str) -> memoryview:
        name = reader.encode()[:_NAME].ljust(_NAME, b"\0")
        row = memoryview(bytearray(_ROW))
        with self._claims.setdefault(os.getpid(), threading.Lock()):
            for start in _ROWS:
                candidate = self._memory[start : start + _ROW]
                fits = (name, bytes(_NAME))
                if candidate[:_NAME] in fits and self._lock(start) and candidate[:_NAME] in fits:
                    row = candidate
                    break
            row[:_NAME] = name
        return self._rows.setdefault((os.getpid(), reader), row[_NAME:].cast("Q"))

    def _lock(self, start: int) -> bool:
        try:
            if self._file is not None:
                fcntl.lockf(self._file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start)
        except OSError:
            return False
        return True

    def by_reader(self) -> dict[str, list[int]]:
        sums: dict[str, list[int]] = defaultdict(lambda: [0, 0])
        for start in _ROWS:
            if self._memory[start]:
                name = bytes(self._memory[start : start + _NAME]).rstrip(b"\0")
                row = self._memory[start + _NAME : start + _ROW].cast("Q")
                for column in (HITS, MISSES):
                    sums[name.decode(errors="ignore")][column] += row[column]
        return dict(sums)

    def has_seen(self, key: bytes) -> bool:
        """Note a key, and say whether it was noted before. Later keys push out earlier ones."""
        mark, place = divmod(int.from_bytes(key[:6], "little"), _SIGHTINGS)
        was_seen = self._sightings[place] == mark + 1
        self._sightings[place] = mark + 1
        return was_seen


class Cache:
    """No failure of the system reaches the caller once it is open: the file is read instead."""

    def __init__(self, name: str, max_memory: int | None, directory: str | None) -> None:
        self.counters = Counters()
        self._limit = math.inf if max_memory is None else max_memory
        self._place = Directory(directory) if directory else Memory(max_memory is not None)
        self._file = self._open(name)
        self._start()

    def _open(self, name: str) -> Segment | None:
        try:
            if sys.platform != "linux":
                raise OSError(errno.ENOSYS, "It needs Linux")
            return self._place.open(name)
        except OSError as error:
            if self._place.is_on_disk and error.errno not in (*_NO_ROOM, errno.ENOSYS):
                raise
            self.counters.flags[IS_FULL] = True
            message = f"CachedDataset will read every file at every access: {error.strerror}."
            warnings.warn(message, stacklevel=4)
            return None

    def _start(self) -> None:
        self._arena = Arena(self._file.fileno(), self._place.is_on_disk) if self._file else None
        self._neighbours: list[Neighbour] = []
        self._next_search = 0.0
        self._misses = 0  # since a neighbour last had an entry
        self._allowance = 0
        self._next_look = 0.0
        pages.keep_heap(2 * LARGE)  # faulting an image's memory in takes as long as decoding

    def __getstate__(self) -> tuple[object, ...]:
        return self.counters, self._limit, self._place, self._file

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.counters, self._limit, self._place, self._file = state
        self._start()

    def get(self, key: bytes, to_read: bool = False) -> Bytes | None:
        payload = self.get_own(key, to_read)
        return self._get_from_neighbours(key) if payload is None else payload

    def get_own(self, key: bytes, to_read: bool = False) -> Bytes | None:
        try:
            return self._arena.get(key, to_read) if self._arena else None
        except OSError:
            return None

    def _get_from_neighbours(self, key: bytes) -> Bytes | None:
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _RARELY:  # they hold other files
            return None
        if self._file and (now := time.monotonic()) >= self._next_search:
            own = os.fstat(self._file.fileno()).st_ino
            with contextlib.suppress(OSError):
                self._neighbours = [each for each in self._place.arenas() if each.inode != own]
            self._next_search = now + max(5.0, 200 * (time.monotonic() - now))
        for neighbour in self._neighbours:
            with contextlib.suppress(OSError):
                if (payload := neighbour.get(key)) is not None:
                    self._misses = 0
                    return payload
        return None

    def has_room(self, size: int) -> bool:
        try:
            fits = self._arena is not None and self._can_spare(size)
            if self._arena is not None and self._limit < math.inf:
                fits = fits and self._arena.nbytes() + size <= self._limit
        except OSError:
            fits = False
        if not fits:
            self.counters.flags[IS_FULL] = True
        return fits

    def _can_spare(self, size: int) -> bool:
        if size > self._allowance and time.monotonic() >= self._next_look:
            spare = self._place.spare()
            if size <= spare:
                self._allowance = max(size, min(spare // 64, _STRIDE))  # others are adding too
            else:
                self._next_look = time.monotonic() + 1.0
        return size <= self._allowance

    def put(self, key: bytes, parts: Sequence[Bytes], reader: str, replace: bool = False) -> None:
        size = sum(part.size for part in parts) + 128
        if self._arena is None or not self.has_room(size):
            return
        self._allowance -= size
        try:
            if self._arena.put(key, parts, reader, self._limit, replace):
                return
        except TimeoutError:
            return
        except OSError:
            self._allowance = 0
        self.counters.flags[IS_FULL] = True

    def stats(self) -> Stats:
        counts = self.counters.by_reader()
        held = self._arena.totals() if self._arena else {}
        readers: dict[str, ReaderStats] = {}
        for name in sorted(counts | held):
            row = counts.get(name, [0, 0])
            readers[name] = {"hits": row[HITS], "misses": row[MISSES], "bytes": held.get(name, 0)}
        return {
            "hits": sum(each["hits"] for each in readers.values()),
            "misses": sum(each["misses"] for each in readers.values()),
            "bytes": max(0, self._arena.nbytes()) if self._arena else 0,
            "full": bool(self.counters.flags[IS_FULL]),
            "readers": readers,
        }


def _memory_file() -> Segment | None:
    if (descriptor := pages.memory_file("partition-counters")) is not None:
        file = Segment(descriptor, None)
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, _SIZE)
            return file
    return None
