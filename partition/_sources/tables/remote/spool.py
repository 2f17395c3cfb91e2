"""Spool: the bytes that have been downloaded, kept on disk so that no pass asks for them again."""

import os
import shutil
import tempfile
import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._order.world import local_size
from partition._sources.scratch import Scratch

BLOCK = 64 << 10
_FEWEST_BLOCKS = 512


class _Memory(dict[int, bytes]):
    """Stands in where there is no disk to write to."""

    def write(self, offset: int, data: bytes) -> None:
        self[offset] = data

    def read(self, offset: int, size: int) -> bytes:
        return self[offset]


class _Ring:
    """Blocks in the order of their arrival. When it is full, the oldest are overwritten."""

    def __init__(self) -> None:
        self._lock, self._count = threading.Lock(), 0
        self._serials: dict[Hashable, NDArray[np.int64]] = {}
        self._store: Scratch | _Memory = _Memory()
        self.capacity = _FEWEST_BLOCKS
        with suppress(OSError):
            share = shutil.disk_usage(tempfile.gettempdir()).free // (4 * local_size() * BLOCK)
            if share > _FEWEST_BLOCKS:
                self._store, self.capacity = Scratch(), share

    def held(self, key: Hashable, start: int, stop: int) -> list[bool]:
        with self._lock:
            if key not in self._serials:
                return [False] * (stop - start)
            return list(self._serials[key][start:stop] >= max(0, self._count - self.capacity))

    def get(self, key: Hashable, block: int, size: int) -> bytes | None:
        with self._lock:
            serial = self._serials[key].item(block) if key in self._serials else -1
            if serial < max(0, self._count - self.capacity):
                return None
            return self._store.read(serial % self.capacity * BLOCK, size)

    def put(self, key: Hashable, blocks: int, first: int, data: bytes) -> None:
        """Keep `data`, which begins at the block `first` of a file of so many `blocks`."""
        with self._lock:
            for block, start in enumerate(range(0, len(data), BLOCK), first):
                try:
                    self._store.write(
                        self._count % self.capacity * BLOCK, data[start : start + BLOCK]
                    )
                except OSError:  # the disk has filled up
                    self._store, self.capacity, self._serials = _Memory(), _FEWEST_BLOCKS, {}
                    return
                if key not in self._serials:
                    self._serials[key] = np.full(blocks, -1, np.int64)
                self._serials[key][block] = self._count
                self._count += 1


class Spool:
    """The files of one source share it, and it goes with them. A fork or a copy begins empty."""

    def __init__(self) -> None:
        self._rings: dict[int, _Ring] = {}

    def __reduce__(self) -> Any:
        return Spool, ()

    @property
    def ring(self) -> _Ring:
        pid = os.getpid()
        return self._rings.get(pid) or self._rings.setdefault(pid, _Ring())
