"""Counters: what one dataset and its workers have done, in memory that they share."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
from collections import defaultdict
from typing import Any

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


class Counters:
    """Each process counts in rows of its own, and takes over those of processes that have ended."""

    def __init__(self, file: Segment | None = None) -> None:
        self._file = file or _memory_file()
        self._memory = memoryview(mmap.mmap(self._file.fileno() if self._file else -1, _SIZE))
        self._rows: dict[tuple[int, str], memoryview] = {}
        self._sightings = self._memory[_ROWS.stop :].cast("I")
        self._claims: dict[int, threading.Lock] = {}
        self.flags = self._memory[:_ROW].cast("Q")

    def __reduce__(self) -> tuple[Any, ...]:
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


def _memory_file() -> Segment | None:
    if (descriptor := pages.memory_file("partition-counters")) is not None:
        file = Segment(descriptor, None)
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, _SIZE)
            return file
    return None
