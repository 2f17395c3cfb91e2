"""Spool: the bytes that have been downloaded, kept on disk so that no pass asks for them again."""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from partition._io.record import Record
from partition._io.scratch import Scratch, free_bytes

BLOCK = 64 << 10
_LEAST_BYTES = 32 << 20


class Blocks:
    """One process's blocks of any files. When there is no room for more, all are dropped."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._offsets: dict[Hashable, NDArray[np.int64]] = {}
        self._scratch = Scratch(in_memory=True)
        with suppress(OSError):
            free = free_bytes()
            # All ranks draw on the same quarter of the disk, without having to know of each other.
            self._floor = free - free // 4
            if free > 4 * _LEAST_BYTES:
                self._scratch = Scratch()

    def capacity(self) -> int:
        if self._scratch.in_memory:
            return _LEAST_BYTES
        return max(_LEAST_BYTES, self._scratch.size + free_bytes() - self._floor)

    def held(self, key: Hashable, start: int, stop: int) -> list[bool]:
        offsets = self._offsets.get(key)
        return [False] * (stop - start) if offsets is None else list(offsets[start:stop] >= 0)

    def get(self, key: Hashable, block: int, size: int) -> bytes | None:
        with self._lock:
            offset = self._offsets[key].item(block) if key in self._offsets else -1
            return None if offset < 0 else self._scratch.read(offset, size)

    def make_room(self, size: int) -> None:
        with self._lock:
            if self._scratch.size + size > self.capacity():
                self._restart(self._scratch.in_memory)

    def _restart(self, in_memory: bool) -> None:
        self._offsets = {}
        self._scratch = Scratch(in_memory)

    def put(self, key: Hashable, blocks: int, first: int, data: bytes) -> None:
        """Keep `data`, which begins at the block `first` of a file of so many `blocks`."""
        with self._lock:
            try:
                self.make_room(len(data))
                offset = self._scratch.append(data)
            except OSError:  # the disk has filled up
                self._restart(in_memory=True)
                offset = self._scratch.append(data)
            if key not in self._offsets:
                self._offsets[key] = np.full(blocks, -1, np.int64)
            offsets = range(offset, offset + len(data), BLOCK)
            self._offsets[key][first : first + len(offsets)] = offsets


@dataclass(eq=False, repr=False)
class Spool(Record, stored_as="Spool"):
    """The files of one source share it, and it goes with them. A fork or a pickle begins empty."""

    def __post_init__(self) -> None:
        self._by_process: dict[int, Blocks] = {}

    @property
    def blocks(self) -> Blocks:
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, Blocks())
