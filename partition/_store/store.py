"""Store: samples in a mapped segment, as one array after another, each in the order of the rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from partition._store import pages
from partition._store.block import Block
from partition._store.schema import (
    Filler,
    Schema,
    from_plain,
    kinds_in,
    lay_out,
    length_of,
    to_plain,
)
from partition._store.segment import PAGE, Segment
from partition._store.spans import Index

HEADER = 4096  # bytes at the start of every segment that its owner may use
_LINE = 64  # arrays start on a cache line, so that a row touches as few as it can


class Region:
    """Where one array lies. Assigning to a slice of it hands the values to `act`."""

    def __init__(self, act: Callable[..., None], offset: int, dtype: Any, shape: tuple[int, ...]):
        self.act, self.offset, self.dtype, self.shape = act, offset, np.dtype(dtype), shape
        self.stride = self.dtype.itemsize * math.prod(shape[1:])
        self.end = offset + self.stride * shape[0]

    def __setitem__(self, rows: slice, values: Any) -> None:
        self.act(self, self.offset + rows.start * self.stride, values)


def place(schema: Schema, start: int, make: Callable[..., Any]) -> tuple[Block, int]:
    """Return the schema's block, with `make(offset, dtype, shape)` for arrays, and its end."""
    end = start

    def allocate(dtype: Any, shape: tuple[int, ...]) -> Any:
        nonlocal end
        offset = end + -end % _LINE
        end = offset + np.dtype(dtype).itemsize * math.prod(shape)
        return make(offset, dtype, shape)

    return lay_out(schema, allocate), end


def size_of(schema: Schema) -> int:
    return place(schema, 0, lambda *array: None)[1]


def filler(segment: Segment, start: int, schema: Schema, done: Schema) -> Filler:
    """Return what writes the samples that follow `done` into a store that will hold `schema`."""
    is_small = size_of(schema) < PAGE * length_of(schema)

    def write(region: Region, offset: int, values: Any) -> None:
        values = np.ascontiguousarray(values, region.dtype)
        # A page is taken whole at its first write, so short arrays would take too much too soon.
        if is_small and region.end - region.offset > 2 * pages.SMALL:
            segment.prefer_huge(offset, min(offset + values.nbytes, region.end - pages.HUGE))
        segment.write(offset, values.reshape(-1).view(np.uint8))

    return Filler(place(schema, start, partial(Region, write))[0], done)


class Store:
    is_lent = False  # whether something may read its bytes after it has been replaced

    def __init__(self, segment: Segment, start: int, schema: Schema) -> None:
        self.segment, self.start, self.schema = segment, start, schema
        self.nbytes = size_of(schema)
        self.end = start + self.nbytes
        self._memory = memory = segment.map(self.end)
        self.rows, _ = place(
            schema, start, lambda at, kind, shape: np.ndarray(shape, kind, memory, at)
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def needs_decoding(self) -> bool:
        """Whether reading a sample is more work than a copy."""
        return not kinds_in(self.schema).isdisjoint({"pickle", "image", "pages"})

    def take(self, positions: Index) -> Block:
        return self.rows.take(positions)

    def scan(self, nbytes: int, *, free: bool = False) -> Iterator[Block]:
        """Yield all rows in turn, as views of about `nbytes`. `free` voids each after its use."""

        def release(region: Region, offset: int, values: Any) -> None:
            stop = offset + len(values) * region.stride
            self.segment.release(max(region.offset, offset - offset % PAGE), stop)

        behind = Filler(place(self.schema, self.start, partial(Region, release))[0], {})
        start, most = 0, max(1, nbytes * len(self) // max(self.nbytes, 32 * len(self), 1))
        while start < len(self):
            sizes = np.cumsum(self.rows.take(slice(start, start + most)).sizes())
            stop = start + max(1, int(np.searchsorted(sizes, 2 * nbytes)))
            yield (block := self.rows.take(slice(start, stop)).pack())
            if free:
                behind.append(block)
            start = stop

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:  # a worker is starting, and can inherit the file
            return Store, (self.segment, self.start, self.schema)
        return from_bytes, (bytes(self._memory[self.start :]), to_plain(self.schema))


def from_bytes(content: bytes, schema: list[Any]) -> Store:
    segment = Segment.create()
    segment.write(HEADER, content)
    return Store(segment, HEADER, from_plain(schema))
