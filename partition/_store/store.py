"""Store: samples in a mapped segment, as one array after another.

A sample's *slot* is where it lies, and its *position* is what a reader asks for. They are the same
unless the store has `slots`, which lets it give samples in any order without moving one.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from partition._store.batches import Gatherer, gatherer_of
from partition._store.block import Block, Ragged, columns_of
from partition._store.forms import Sample
from partition._store.schema import Filler, Schema, from_plain, kinds_in, lay_out, to_plain
from partition._store.spans import Array, Index
from partition._system.pages import HUGE
from partition._system.pickles import Stored, released_names
from partition._system.segment import PAGE, Segment

HEADER = 4096  # bytes at the start of every segment that its owner may use
_COPIED_BYTES = 4 << 20
_LINE = 64  # arrays start on a cache line, so that a row touches as few as it can

# Makes the array, or what stands for it, that has this offset, dtype and shape.
MakeArray = Callable[[int, DTypeLike, tuple[int, ...]], object]

__getattr__ = released_names(__name__)


class _Region:
    """Stands for an array. Assigning to a slice of it calls `act` with the offset and values."""

    def __init__(
        self,
        act: Callable[[_Region, int, Array], None],
        offset: int,
        dtype: DTypeLike,
        shape: tuple[int, ...],
    ) -> None:
        self._act = act
        self.offset = offset
        self.dtype = np.dtype(dtype)
        self.stride = self.dtype.itemsize * math.prod(shape[1:])
        self.end = offset + self.stride * shape[0]
        # A page is taken whole at its first write, so short arrays would take too much too soon.
        self.page = HUGE if self.end - offset > 8 * HUGE else PAGE

    def __setitem__(self, rows: slice, values: Array) -> None:
        self._act(self, self.offset + rows.start * self.stride, values)

    def as_bytes(self, values: Array) -> memoryview:
        return np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data


def _place(schema: Schema, start: int, make: MakeArray) -> tuple[Block, int]:
    """Return the schema's block, with its arrays end to end from `start` on, and where they end."""
    end = start

    def allocate(dtype: DTypeLike, shape: tuple[int, ...]) -> object:
        nonlocal end
        offset = end + -end % _LINE
        end = offset + np.dtype(dtype).itemsize * math.prod(shape)
        return make(offset, dtype, shape)

    return lay_out(schema, allocate), end


def _over(memory: memoryview | bytearray) -> MakeArray:
    return lambda offset, dtype, shape: np.ndarray(shape, dtype, memory, offset)


def size_of(schema: Schema) -> int:
    return _place(schema, 0, lambda *array: None)[1]


def filler(segment: Segment, schema: Schema, done: Schema) -> Filler:
    """Return what writes the samples that follow `done` into a store that will hold `schema`."""

    def write(region: _Region, offset: int, values: Array) -> None:
        content = region.as_bytes(values)
        if region.page == HUGE:
            segment.prefer_huge(offset, min(offset + len(content), region.end - HUGE))
        segment.write(offset, content)

    return Filler(_place(schema, HEADER, partial(_Region, write))[0], done)


class Store(Stored, stored_as="Store"):
    """With `room`, each array is the beginning of the one that a store of that schema has."""

    def __init__(
        self,
        segment: Segment,
        schema: Schema,
        room: Schema | None = None,
        slots: Index | None = None,
    ) -> None:
        self.segment = segment
        self.schema = schema
        self.room = room
        self.slots = slots
        self.nbytes = size_of(schema)
        self.end = HEADER + size_of(room or schema)
        self._memory = segment.map(self.end)
        self.rows = self._laid_out(_over(self._memory))  # by slot

    def _laid_out(self, make: MakeArray) -> Block:
        larger: list[tuple[int, DTypeLike]] = []
        _place(self.room or self.schema, HEADER, lambda at, dtype, _: larger.append((at, dtype)))
        arrays = iter(larger)
        return lay_out(self.schema, lambda _, shape: make(*next(arrays), shape))

    def with_slots(self, slots: Index | None) -> Store:
        """Return the same samples, of which position i lies at `slots[i]`."""
        return Store(self.segment, self.schema, self.room, slots)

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

    def where(self, positions: Index | slice) -> Index | slice:
        """Return the slots of some positions."""
        return positions if self.slots is None else self.slots[positions]

    def offset(self, view: Array) -> int:
        """Return where a view of its arrays begins in the segment."""
        return view.ctypes.data - np.frombuffer(self._memory, np.uint8).ctypes.data

    def take(self, positions: Index | slice) -> Block:
        return self.rows.take(self.where(positions))

    def sample(self, position: int) -> Sample:
        return self.rows.sample(position if self.slots is None else self.slots.item(position))

    @cached_property
    def gatherer(self) -> Gatherer | None:
        return gatherer_of(self.rows, self.slots)

    def scan(self, nbytes: int = _COPIED_BYTES) -> Iterator[Block]:
        """Yield all positions in turn, in packed blocks (or views) of about `nbytes`."""
        most = max(1, nbytes * len(self) // max(self.nbytes, 32 * len(self), 1))
        start = 0
        while start < len(self):
            block = self.take(slice(start, start + most))
            sizes = block.sizes()
            if sizes.sum() > 2 * nbytes:
                fitting = int(np.searchsorted(np.cumsum(sizes), 2 * nbytes))
                block = block.take(slice(0, max(1, fitting)))
            yield block.pack()
            start += len(block)

    def drain(self, nbytes: int = _COPIED_BYTES) -> Iterator[Block]:
        """Yield all slots in turn, and give back each block's memory after its use."""
        done: Schema = {}
        for block in self.with_slots(None).scan(nbytes):
            yield block
            done = self.release(block, done)

    def release(self, block: Block, done: Schema) -> Schema:
        """Give back the memory of a block that follows `done`, and return the schema of both."""

        def release(region: _Region, offset: int, values: Array) -> None:
            stop = offset + len(values) * region.stride
            start = max(region.offset, offset - offset % region.page)
            self.segment.release(start, stop - stop % region.page)

        behind = Filler(self._laid_out(partial(_Region, release)), done)
        behind.append(block)
        return behind.done

    def release_room(self) -> None:
        """Give back what huge pages, or earlier samples, take of the room behind each array."""
        spans: list[tuple[int, int]] = []

        def note(offset: int, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
            spans.append((offset, offset + np.dtype(dtype).itemsize * math.prod(shape)))

        self._laid_out(note)
        for (_, start), (stop, _) in pairwise([*spans, (self.end, 0)]):
            if stop - start >= PAGE:
                self.segment.release(start, stop)

    def in_order(self, segment: Segment) -> Store:
        """Return a copy in `segment`, in which each sample lies at its position."""
        self._copy_to(filler(segment, self.schema, {}))
        return Store(segment, self.schema)

    def _copy_to(self, target: Filler) -> None:
        for block in self.scan():
            target.append(block)

    def digest(self) -> bytes:
        hashes: dict[int, hashlib._Hash] = defaultdict(hashlib.sha256)

        def update(region: _Region, offset: int, values: Array) -> None:
            hashes[region.offset].update(region.as_bytes(values))

        self._copy_to(Filler(_place(self.schema, 0, partial(_Region, update))[0], {}))
        return hashlib.sha256(b"".join(hashes[at].digest() for at in sorted(hashes))).digest()

    def __getstate__(self) -> None:
        return None

    def _pack(self) -> dict[str, object]:
        if get_spawning_popen() is not None:  # a worker is starting, and can inherit the file
            return {"arguments": (self.segment, self.schema, self.room, self.slots)}
        content = bytearray(self.nbytes)
        self._copy_to(Filler(_place(self.schema, 0, _over(content))[0], {}))
        return {"content": bytes(content), "schema": to_plain(self.schema)}

    def _unpack(self, values: dict[str, Any]) -> None:
        if "arguments" in values:
            Store.__init__(self, *values["arguments"])
            return
        segment = Segment.create()
        segment.write(HEADER, values["content"])
        Store.__init__(self, segment, from_plain(values["schema"]))
