"""Writer: take blocks, and lay them out as a Store once their schema is known.

Samples that come in order and stay like the first ones go straight to their place in memory.
Others wait in a scratch segment. Each piece of that is freed as it is copied to its place, so the
samples are never held twice.
"""

from __future__ import annotations

import copy
import pickle
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import pairwise
from operator import itemgetter

import numpy as np

from partition._store.block import Block
from partition._store.draft import fits, is_within, room_for
from partition._store.schema import (
    Filler,
    Schema,
    concatenate,
    interleave,
    length_of,
    merged,
    schema_of,
    width_of,
)
from partition._store.spans import Index
from partition._store.store import HEADER, Store, filler, size_of
from partition._system.segment import PAGE, Segment, writing_to

_BUCKET_BYTES = 6 << 20
_MOST_BUCKETS = 64
_FEW_RUNS, _RUN_BYTES = 16, 64 << 10  # beyond a few, runs must be this long on average
_MOST_WAITING = 32 << 20
_TELLING_BYTES = 2 << 20  # of the first samples, from which the room for all is forecast
_COLUMN_BYTES = 128 << 10  # of a bucket, so that each column's part is worth its Python

# Some samples and their positions, or None if they follow the earlier ones.
Parcel = tuple[Block, Index | None]


class BlockSpool:
    """Holds `length` samples in a scratch segment, and gives them back in order, once.

    Long runs of consecutive positions are kept as they come. Others are sorted into buckets.
    """

    def __init__(self, scratch: Segment, length: int = 0) -> None:
        self.schema: Schema = {}
        self._scratch = scratch
        self._length = length
        self._end = 0
        self._runs: list[tuple[int, range]] = []  # the first position of each, and where it lies
        self._buckets: dict[int, list[range]] = defaultdict(list)
        self._width = 0  # of a bucket, once there are any
        self._waiting: list[tuple[Block, Index]] = []
        self._waiting_rows = self._waiting_bytes = 0

    def __len__(self) -> int:
        return length_of(self.schema)

    def close(self) -> None:
        self._waiting = []
        self._scratch.close()  # a traceback would keep the memory alive

    def append(self, block: Block, positions: Index | None = None) -> None:
        """Add samples: at these positions, or behind the others. A spool takes one way only."""
        if not len(block):
            return
        block, done = block.pack(), len(self)
        self.schema = merged(self.schema, schema_of(block))
        if positions is None:
            self._runs.append((done, self._write(block, None)))
            return
        if not self._width:
            breaks = np.flatnonzero(np.diff(positions) != 1) + 1
            if len(self._runs) + len(breaks) < _FEW_RUNS + self._end // _RUN_BYTES:
                for start, stop in pairwise([0, *breaks.tolist(), len(block)]):
                    run = block.take(slice(start, stop)).pack()
                    self._runs.append((positions.item(start), self._write(run, None)))
                return
            self._start_buckets()
        self._wait(block, positions)

    def _start_buckets(self) -> None:
        room = _BUCKET_BYTES * max(1, width_of(self.schema) * _COLUMN_BYTES >> 23)
        fitting = int(room / (size_of(self.schema) / len(self) + 24))
        self._width = max(1, fitting, -(-self._length // _MOST_BUCKETS))
        while self._runs:
            first, span = self._runs.pop()
            run, _ = self._read(span)
            self._wait(run, first + np.arange(len(run)))

    def _wait(self, block: Block, positions: Index) -> None:
        self._waiting.append((block, positions))
        self._waiting_rows += len(block)
        self._waiting_bytes += int(block.sizes().sum())
        if self._waiting_rows >= self._width // 2 or self._waiting_bytes > _MOST_WAITING:
            self._sort()

    def _sort(self) -> None:
        block = concatenate([block for block, _ in self._waiting])
        positions = np.concatenate([positions for _, positions in self._waiting])
        self._waiting = []
        self._waiting_rows = self._waiting_bytes = 0
        buckets, places = np.divmod(positions, self._width)
        places = places.astype(np.min_scalar_type(self._width))
        order = np.argsort(buckets.astype(np.uint8), kind="stable")
        for rows in np.split(order, np.cumsum(np.bincount(buckets))[:-1]):
            if len(rows):
                span = self._write(block.take(rows).pack(), places[rows])
                self._buckets[buckets.item(rows[0])].append(span)

    def _write(self, block: Block, places: Index | None) -> range:
        with writing_to(self._scratch.folder), self._scratch.open("wb", self._end) as file:
            pickle.dump((block, places), file, 5)
            stop = file.tell()
        span = range(self._end, stop + -stop % PAGE)  # so that it can be freed on its own
        self._end = span.stop
        return span

    def _read(self, span: range) -> tuple[Block, Index]:
        with self._scratch.open("rb", span.start) as file:
            block, places = pickle.load(file)
        self._scratch.release(span.start, span.stop)
        return block, places

    def blocks(self) -> Iterator[Block]:
        """Yield the samples in packed blocks, in the order of their positions."""
        done = 0
        for first, span in sorted(self._runs, key=itemgetter(0)):
            self._require_filled(first == done)
            run, _ = self._read(span)
            done += len(run)
            yield run
        if self._waiting:
            self._sort()
        for bucket in sorted(self._buckets):
            yield self._in_order(bucket).pack()

    def _in_order(self, bucket: int) -> Block:
        blocks, parts = zip(*map(self._read, self._buckets.pop(bucket)), strict=True)
        places = np.concatenate(parts)
        expected = min(self._width, self._length - bucket * self._width)
        self._require_filled(len(places) == expected and np.bincount(places, None, expected).all())
        return interleave(blocks, [part.astype(np.intp) for part in parts])

    def _require_filled(self, is_filled: bool | np.bool_) -> None:
        if not is_filled:
            raise RuntimeError(f"The {len(self)} samples do not fill {self._length} positions.")

    def copy_to(self, segment: Segment, schema: Schema, earlier: Schema) -> None:
        """Write the samples as the part of a store of `schema` that follows `earlier`."""
        target = filler(segment, schema, earlier)
        for block in self.blocks():
            target.append(block)


class Writer:
    """Makes a store of `length` samples in `target`. With 0, their number is not known."""

    def __init__(self, target: Segment, scratch: Segment, length: int = 0) -> None:
        self._target = target
        self._spool = BlockSpool(scratch, length)
        self._length = length
        self._schema: Schema = {}
        # The room that is left over must be holes, which a file on disk may not have.
        self._is_drafting = length > 0 and target.folder is None
        self._waiting: deque[tuple[Block, Schema]] = deque()  # with all up to each
        self._room: Schema = {}
        self._draft: Filler | None = None

    def close(self) -> None:
        self._waiting.clear()
        self._spool.close()

    def append(self, block: Block, positions: Index | None = None) -> None:
        """Add samples: at these positions, or behind the others. A writer takes one way only."""
        if positions is not None or not self._is_drafting:
            self._spool.append(block, positions)
        elif len(block):
            self._add_to_draft(block.pack())

    def _add_to_draft(self, block: Block) -> None:
        self._schema = merged(self._schema, schema_of(block))
        if self._draft is None and size_of(self._schema) < _TELLING_BYTES:
            self._waiting.append((copy.deepcopy(block), self._schema))
            return
        self._waiting.append((block, self._schema))
        if self._draft is None:
            # As one block, so that whatever has been written has all the arrays of the room.
            first = concatenate([block for block, _ in self._waiting])
            self._waiting = deque([(first, self._schema)])
            self._room = self._room or room_for(self._schema, self._length)
            self._draft = filler(self._target, self._room, {})
        if fits(self._schema, self._room):
            self._write(self._draft)
        else:
            self._abandon(self._draft)

    def _write(self, draft: Filler) -> None:
        while self._waiting:
            draft.append(*self._waiting.popleft())

    def _abandon(self, draft: Filler) -> None:
        if draft.done:
            for block in Store(self._target, draft.done, self._room).drain():
                self._spool.append(block)
        self._spool_waiting()
        self._draft = None
        self._is_drafting = False

    def _spool_waiting(self) -> None:
        while self._waiting:
            self._spool.append(self._waiting.popleft()[0])

    def finish(self, has_room: bool = False) -> Store:
        """`has_room` asks for a store that as many other samples like these will fit."""
        if self._draft is not None:
            Writer._write(self, self._draft)
            return self._store(self._schema, self._room)
        self._spool_waiting()
        schema = self._spool.schema
        room = room_for(schema, self._length) if has_room else None
        self._target.release(HEADER)
        self._spool.copy_to(self._target, room or schema, {})
        self.close()
        return self._store(schema, room)

    def _store(self, schema: Schema, room: Schema | None) -> Store:
        store = Store(self._target, schema, room)
        store.release_room()
        return store


class Overwriter(Writer):
    """Puts new samples where those of `old` have left, so that no page is taken or freed."""

    def __init__(self, old: Store, scratch: Segment, length: int) -> None:
        super().__init__(old.segment, scratch, length)
        self._old = old
        self._room = old.room or old.schema
        self._vacated: Schema = {}

    def leaving(self, nbytes: int) -> Iterator[Block]:
        """Yield the old samples by slot. Each block must have been copied by the next `append`."""
        for block in self._old.with_slots(None).scan(nbytes):
            done = self._vacated
            self._vacated = merged(done, schema_of(block))
            yield block
            if not self._is_drafting:
                self._old.release(block, done)

    def _write(self, draft: Filler) -> None:
        while self._waiting and is_within(self._waiting[0][1], self._vacated):
            draft.append(*self._waiting.popleft())


def store_of(blocks: Iterable[Block], segment: Segment | None = None) -> Store:
    """Return these samples as a store, in memory unless a segment is given."""
    segment = segment or Segment.create()
    with closing(Writer(segment, Segment.create(segment.folder))) as writer:
        for block in blocks:
            writer.append(block)
        return writer.finish()
