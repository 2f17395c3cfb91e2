"""Read some of a source's rows in its own order, in chunks for `load`."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress

import numpy as np
import pandas as pd
import torch

from partition._load.apply import Chunk, Loaded
from partition._sources.frames import FrameSource
from partition._sources.kinds import takes_any_order
from partition._sources.source import Frames, Source
from partition._sources.tabular import TableSource
from partition._store.block import Block
from partition._store.collate import map_leaves
from partition._store.forms import Sample
from partition._store.spans import Index
from partition._store.writer import Parcel

BATCH_ROWS = 1000  # where the blocks of a batched load must be the same on any number of ranks
# The sizes of chunks. Storing one takes the GIL several times, for which threads then wait.
_WORKER_BYTES = 1 << 20
THREAD_BYTES = 3 << 20
_BATCH_BYTES = 16 << 20
_WATCHED = 8

Chunks = Generator[Chunk, None, None]


def _is_ascending(rows: Index) -> bool:
    return bool((rows[1:] > rows[:-1]).all())


def is_in_order(source: Source, rows: Index) -> bool:
    return takes_any_order(source) or _is_ascending(rows)


class SourceOrder:
    """The distinct, ascending `rows` among some `wanted` ones, and the way back to those."""

    def __init__(self, source: Source, wanted: Index) -> None:
        self._wanted = wanted
        self._positions: Index | None = None
        if is_in_order(source, wanted):
            self.rows = wanted
        elif _is_ascending(wanted[:-1]):  # a fold and its padding
            self._turn = int(np.searchsorted(wanted[:-1], wanted[-1]))
            self.rows = wanted[:-1]
            if wanted[self._turn] != wanted[-1]:
                self.rows = np.insert(self.rows, self._turn, wanted[-1])
        else:
            self._positions = np.argsort(wanted, kind="stable")
            self.rows = self._sorted = wanted[self._positions]
            if not _is_ascending(self.rows):
                self.rows = np.unique(self.rows)

    def restore(self, blocks: Iterable[Block]) -> Iterator[Parcel]:
        """Turn the blocks of `rows` into those of the wanted rows."""
        if self._positions is not None:
            return self._scattered(blocks, self._positions)
        if self.rows is not self._wanted:
            blocks = self._padded(blocks)
        return ((block, None) for block in blocks)

    def _padded(self, blocks: Iterable[Block]) -> Iterator[Block]:
        ahead = self._turn
        padding = []
        for block in blocks:
            place, ahead = ahead, ahead - len(block)
            if 0 <= place < len(block):
                padding.append(copy.deepcopy(block.take(slice(place, place + 1)).pack()))
                if len(self.rows) == len(self._wanted):  # it is another rank's row
                    block = block.take(np.delete(np.arange(len(block)), place))
            if len(block):
                yield block
        yield from padding

    def _scattered(self, blocks: Iterable[Block], positions: Index) -> Iterator[Parcel]:
        done = start = 0
        for block in filter(len, blocks):
            rows = self.rows[done : done + len(block)]
            stop = int(np.searchsorted(self._sorted, rows[-1], "right"))
            if stop - start > len(rows):
                block = block.take(np.searchsorted(rows, self._sorted[start:stop]))
            yield block, positions[start:stop]
            done += len(rows)
            start = stop


class Pace:
    """The sizes of chunks: large enough to hide their overhead, and small enough to bound memory.

    They follow the bytes seen so far and never the clock, so that a seeded run repeats. No chunk
    crosses a multiple of `run`.
    """

    def __init__(
        self, rows: int, run: int, threads: int, workers: int, batched: bool, flatten: bool
    ) -> None:
        self._left = rows
        self._run = run or rows
        self._given = 0
        self._helpers = max(threads, workers)
        self._room = _WORKER_BYTES
        self._most = 0  # the size stays as it is
        if batched and flatten:
            self._size = BATCH_ROWS
            self._helpers = 1
        elif batched:
            self._size, self._most = 256, 1 << 16
            self._room = _BATCH_BYTES
        elif threads > 1 or workers:
            self._size, self._most = 1, 256
            if threads > 1:
                self._room = max(_WORKER_BYTES, THREAD_BYTES * 4 // max(4, threads))
        else:
            self._size = 2048

    def next_size(self, available: int = 1 << 62) -> int:
        size = self._size
        if self._helpers > 1:
            size = min(size, max(1, self._left // (2 * self._helpers)))
        size = min(size, available, self._left, self._run - self._given % self._run)
        self._left -= size
        self._given += size
        return size

    def note(self, loaded: Loaded) -> None:
        if self._most and loaded.done:
            fitting = self._room * loaded.done // (int(loaded.block.sizes().sum()) + 1)
            self._size = max(1, min(self._most, 4 * loaded.done + self._size // 2, fitting))


def by_index(rows: Index, pace: Pace) -> Chunks:
    """Yield chunks whose rows are fetched where `load` runs."""
    done = 0
    while done < len(rows):
        size = pace.next_size()
        yield Chunk(done, rows[done : done + size], None)
        done += size


def of_blocks(rows: Index, blocks: Iterable[Block], pace: Pace, packs: bool) -> Chunks:
    done = 0
    for block in blocks:
        start = 0
        while start < len(block):
            size = pace.next_size(len(block) - start)
            part = block.take(slice(start, start + size))
            yield Chunk(done, rows[done : done + size], part.pack() if packs else part)
            start += size
            done += size


def of_frames(source: TableSource | FrameSource, rows: Index, pace: Pace) -> Chunks:
    done = 0
    with closing(_frames(source, rows, pace.next_size)) as frames:
        for frame in frames:
            yield Chunk(done, rows[done : done + len(frame)], frame)
            done += len(frame)


def _frames(source: TableSource | FrameSource, rows: Index, next_size: Callable[[], int]) -> Frames:
    if isinstance(source, TableSource) and not _is_ascending(rows):
        distinct, rows = np.unique(rows, return_inverse=True)
        whole = pd.concat(source.frames(distinct, lambda: len(distinct)))
        source = FrameSource(whole, None)
    return source.frames(rows, next_size)


class Guarded:
    """Fetches from a source that may refill one buffer: a row at a time, and as a copy.

    If `may_relax`, that ends once the first rows have shown that they share nothing: with no
    `load`, threads have nothing to do but fetch.
    """

    def __init__(self, fetch: Callable[[int], Sample], may_relax: bool) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._watched: list[object] | None = [] if may_relax else None
        self._left = _WATCHED

    def __call__(self, row: int) -> Sample:
        with self._lock:
            if self._left:
                item = self._fetch(row)
                if self._watched is not None:
                    parts = list(_mutable(item, 0))
                    is_reused = any(_overlap(a, b) for a in parts for b in self._watched)
                    self._left -= not is_reused
                    self._watched = None if is_reused else self._watched + parts
                return map_leaves(_copied, item)
        return self._fetch(row)


def _mutable(value: Sample, depth: int) -> Iterator[Sample]:
    if isinstance(value, torch.Tensor) and value.device.type == "cpu":
        with suppress(TypeError, RuntimeError):
            value = value.detach().numpy()
    if not isinstance(value, str | bytes | int | float | np.generic | tuple | None):
        yield value
    members = (
        value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
    )
    for member in (
        list(value if isinstance(value, list | tuple) else members)[:32] if depth < 3 else ()
    ):
        yield from _mutable(member, depth + 1)


def _overlap(one: object, other: object) -> bool:
    are_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return bool(np.may_share_memory(one, other)) if are_arrays else one is other


def _copied(value: Sample) -> Sample:
    if isinstance(value, torch.Tensor):
        return value.clone()  # deepcopy would copy the whole storage behind a view
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):  # a handle, which is no buffer
        return value
