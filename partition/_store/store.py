"""Store: samples in a mapped segment, as one array after another.

Whatever has one entry for each row is in the order of the rows. The values that such an index
points to are too, unless the rows came in another order and were written where they stay.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from partition._store.batches import gatherer
from partition._store.block import Block, Ragged, columns_of
from partition._store.schema import (
    Filler,
    Schema,
    from_plain,
    kinds_in,
    lay_out,
    length_of,
    to_plain,
)
from partition._store.spans import Index
from partition._system import pages
from partition._system.segment import PAGE, Segment

HEADER = 4096  # bytes at the start of every segment that its owner may use
_COPIED_BYTES = 4 << 20
# Larger rows gain little from huge pages, which a virtual machine can be slow to provide.
_LARGE_ROW = 64 << 10
_LINE = 64  # arrays start on a cache line, so that a row touches as few as it can


class Region:
    """Where one array lies. Assigning to a slice of it hands the values to `act`."""

    def __init__(self, act: Callable[..., None], offset: int, dtype: Any, shape: tuple[int, ...]):
        self.act, self.offset, self.dtype, self.shape = act, offset, np.dtype(dtype), shape
        self.stride = self.dtype.itemsize * math.prod(shape[1:])
        self.end = offset + self.stride * shape[0]
        # A page is taken whole at its first write, so short arrays would take too much too soon.
        self.page = pages.HUGE if self.end - offset > 2 * pages.SMALL else PAGE

    def __setitem__(self, rows: slice, values: Any) -> None:
        self.act(self, self.offset + rows.start * self.stride, values)

    def prefer_huge(self, segment: Segment, start: int, stop: int) -> None:
        if self.page == pages.HUGE:
            segment.prefer_huge(start, min(stop, self.end - pages.HUGE))


def place(
    schema: Schema, start: int, make: Callable[..., Any], room: Schema | None = None
) -> tuple[Block, int]:
    """Return the schema's block, with `make(offset, dtype, shape)` for arrays, and its end.

    With `room`, each array is the beginning of the one that a store of that schema would have.
    """
    end, larger = start, list[Any]()
    if room is not None:
        end = place(room, start, lambda offset, dtype, _: larger.append((offset, dtype)))[1]
        arrays = iter(larger)
        return lay_out(schema, lambda _, shape: make(*next(arrays), shape)), end

    def allocate(dtype: Any, shape: tuple[int, ...]) -> Any:
        nonlocal end
        offset = end + -end % _LINE
        end = offset + np.dtype(dtype).itemsize * math.prod(shape)
        return make(offset, dtype, shape)

    return lay_out(schema, allocate), end


def regions_of(schema: Schema, start: int, room: Schema | None = None) -> list[Region]:
    regions: list[Region] = []
    place(schema, start, lambda *array: regions.append(Region(_nothing, *array)), room)
    return regions


def _over(memory: Any) -> Callable[..., Any]:
    return lambda offset, dtype, shape: np.ndarray(shape, dtype, memory, offset)


def _bytes(region: Region, values: Any) -> Any:
    return np.ascontiguousarray(values, region.dtype).reshape(-1).view(np.uint8)


def size_of(schema: Schema) -> int:
    return place(schema, 0, lambda *array: None)[1]


def filler(segment: Segment, start: int, schema: Schema, done: Schema) -> Filler:
    """Return what writes the samples that follow `done` into a store that will hold `schema`."""
    wants_huge = size_of(schema) < _LARGE_ROW * length_of(schema)

    def write(region: Region, offset: int, values: Any) -> None:
        values = _bytes(region, values)
        if wants_huge:
            region.prefer_huge(segment, offset, offset + values.nbytes)
        segment.write(offset, values)

    return Filler(place(schema, start, partial(Region, write))[0], done)


class Store:
    is_lent = False  # whether something may read its bytes after it has been replaced
    is_shuffled = False  # whether values of unequal size lie in another order than their rows

    def __init__(
        self, segment: Segment, start: int, schema: Schema, room: Schema | None = None
    ) -> None:
        self.segment, self.start, self.schema, self.room = segment, start, schema, room
        self.nbytes, self.end = size_of(schema), start + size_of(room or schema)
        self.rows = self._place(_over(segment.map(self.end)))

    def _place(self, make: Callable[..., Any]) -> Block:
        return place(self.schema, self.start, make, self.room)[0]

    def writable(self) -> Block:
        return self._place(_over(self.segment.map(self.end, writable=True)))

    def release_gaps(self) -> None:
        """Give back what huge pages have taken of the room behind each array."""
        regions = regions_of(self.schema, self.start, self.room)
        stops = [region.offset for region in regions[1:]]
        for region, stop in zip(regions, [*stops, self.end], strict=False):
            self.segment.release(region.end, stop)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def needs_decoding(self) -> bool:
        """Whether reading a sample is more work than a copy."""
        return not kinds_in(self.schema).isdisjoint({"pickle", "image", "pages"})

    @property
    def holds_only_none(self) -> bool:
        return len(self) > 0 and self.rows.form.kind == "none"

    @property
    def array_bytes(self) -> int:
        """The size of its arrays of unequal shape, which `take` leaves where they are."""
        runs = (each for each in columns_of(self.rows) if isinstance(each, Ragged))
        return sum(each.data.nbytes for each in runs if each.form.detail)

    def take(self, positions: Index) -> Block:
        return self.rows.take(positions)

    @cached_property
    def gather(self) -> Callable[[Index], Any] | None:
        """What makes the batch of some positions in one step, if the samples are plain enough."""
        return gatherer(self.rows)

    def arrival(self, count: int) -> Index | None:
        """Return the first `count` positions as their values lie, unless that is in order."""
        if not self.is_shuffled:
            return None
        runs = (each for each in columns_of(self.rows) if isinstance(each, Ragged))
        return np.argsort(sum(each.starts[:count].astype(np.int64) for each in runs))

    def scan(self, nbytes: int, order: Index | None = None) -> Iterator[Block]:
        """Yield all rows or those of `order`, in packed blocks (or views) of about `nbytes`."""

        def rows(start: int, stop: int) -> Block:
            return self.rows.take(slice(start, stop) if order is None else order[start:stop])

        start, most = 0, max(1, nbytes * len(self) // max(self.nbytes, 32 * len(self), 1))
        while start < len(self if order is None else order):
            sizes = np.cumsum(rows(start, start + most).sizes())
            stop = start + max(1, int(np.searchsorted(sizes, 2 * nbytes)))
            yield rows(start, stop).pack()
            start = stop

    def drain(self, nbytes: int, arrival: Index | None) -> Iterator[Block]:
        """Scan the rows in the order that `arrival` gave, and void each block after its use."""

        def release(region: Region, offset: int, values: Any) -> None:
            stop = offset + len(values) * region.stride
            self.segment.release(
                max(region.offset, offset - offset % region.page), stop - stop % region.page
            )

        # Where rows came in another order, only the runs of ragged columns are sure to follow it.
        regions = self._place(partial(Region, release if arrival is None else _nothing))
        for column in columns_of(regions):
            if isinstance(column, Ragged):
                column.data.act = release
        behind = Filler(regions, {})
        for block in self.scan(nbytes, arrival):
            yield block
            behind.append(block)

    def move_to(self, segment: Segment) -> Store:
        """Return the samples in another segment, in order and with no room to spare."""
        if segment is self.segment:
            return self
        target = filler(segment, HEADER, self.schema, {})
        blocks = self.scan(_COPIED_BYTES) if self.is_shuffled else self.drain(_COPIED_BYTES, None)
        for block in blocks:
            target.append(block)
        return Store(segment, HEADER, self.schema)

    def _copy(self, make: Callable[..., Any]) -> None:
        """Lay the samples out again, in order and with no room to spare."""
        target = Filler(place(self.schema, 0, make)[0], {})
        for block in self.scan(_COPIED_BYTES):
            target.append(block)

    def digest(self) -> bytes:
        hashes: dict[int, Any] = defaultdict(hashlib.sha256)
        self._copy(
            partial(Region, lambda at, _, values: hashes[at.offset].update(_bytes(at, values)))
        )
        return hashlib.sha256(b"".join(hashes[at].digest() for at in sorted(hashes))).digest()

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:  # a worker is starting, and can inherit the file
            return Store, (self.segment, self.start, self.schema, self.room)
        self._copy(_over(content := bytearray(self.nbytes)))
        return from_bytes, (bytes(content), to_plain(self.schema))


def _nothing(*arguments: Any) -> None:
    return


def from_bytes(content: bytes, schema: list[Any]) -> Store:
    segment = Segment.create()
    segment.write(HEADER, content)
    return Store(segment, HEADER, from_plain(schema))
