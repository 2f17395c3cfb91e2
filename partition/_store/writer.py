"""Writer: take blocks in any order, and lay them out as a Store once their schema is known.

Samples that stay like the first ones go straight to their place in memory, as a Draft. Others wait
in a scratch segment, sorted into buckets of consecutive positions. Each bucket is freed as it is
copied to its place, so the samples are never held twice.
"""

from __future__ import annotations

import copy
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from partition._store.block import Block
from partition._store.draft import Draft, fits, may_come_shuffled, room_for
from partition._store.schema import (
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

_BUCKET_BYTES, _MOST_BUCKETS = 6 << 20, 64
_MOST_WAITING = 32 << 20
_TELLING_BYTES = 2 << 20  # of the first samples, from which the room for all is forecast
_COLUMN_BYTES = 128 << 10  # of a bucket, so that each column's part is worth its Python


# Given a number of bytes, where in memory a store of that size may lie, if anywhere. It cannot be
# a file on disk, which may not have holes.
Home = Callable[[int], tuple[Segment, int] | None]


class Writer:
    def __init__(self, scratch: Segment, length: int = 0, home: Home | None = None) -> None:
        """`length` is the number of samples to come, if they have positions or a `home`.

        A writer with a `home` gives its samples only through `finish`.
        """
        self.schema: Schema = {}
        self._scratch, self._length, self._home = scratch, length, home
        self._first: list[tuple[Block, Index | None]] = []
        self._draft: Draft | None = None
        self._buckets: dict[int, list[range]] = defaultdict(list)
        self._waiting: list[tuple[Block, Index]] = []
        self._width = self._end = self._waiting_rows = self._waiting_bytes = 0

    def __len__(self) -> int:
        return length_of(self.schema)

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *error: object) -> None:
        self._waiting, self._first, self._draft = [], [], None
        self._scratch.close()  # a traceback would keep the memory alive

    @property
    def nbytes(self) -> int:
        return size_of(self.schema)

    def append(self, block: Block, positions: Index | None = None) -> None:
        """Add samples: at these positions, or behind the others. A writer takes one way only."""
        if not len(block):
            return
        block = block.pack()
        self.schema = merged(self.schema, schema := schema_of(block))
        if self._draft is not None and not fits(self.schema, self._draft.room):
            self._abandon(self._draft)
        if self._draft is not None:
            self._draft.append(block, positions, schema)
        elif self._home is None:
            self._queue(block, positions)
        elif self.nbytes < _TELLING_BYTES:
            self._first.append(copy.deepcopy((block, positions)))
        else:
            self._first.append((block, positions))
            self._draft = self._begin(self._home, is_in_order=positions is None)
            self._pass_on()

    def _begin(self, home: Home, is_in_order: bool) -> Draft | None:
        # Samples that are bound for a disk pass through memory only to be put in order.
        is_useful = self._scratch.folder is None if is_in_order else may_come_shuffled(self.schema)
        room = room_for(self.schema, self._length)
        place = home(size_of(room)) if is_useful else None
        return None if place is None else Draft(*place, room, self._length)

    def _pass_on(self) -> None:
        first, self._first, self._home = self._first, [], None
        for block, positions in first:
            (self._draft.append if self._draft else self._queue)(block, positions)

    def _abandon(self, draft: Draft) -> None:
        self._draft, store, done = None, draft.as_it_came(), 0
        for block in store.drain(_BUCKET_BYTES // 2, None):
            own = draft.positions
            self._queue(copy.deepcopy(block), own if own is None else own[done : done + len(block)])
            done += len(block)
        store.segment.release(store.start, store.end + -store.end % PAGE)

    def _queue(self, block: Block, positions: Index | None) -> None:
        if positions is None:
            self._spool(0, block, None)
            return
        if not self._width:
            room = _BUCKET_BYTES * max(1, width_of(self.schema) * _COLUMN_BYTES >> 23)
            fitting = int(room / (block.sizes().mean() + 24))
            self._width = max(1, fitting, -(-self._length // _MOST_BUCKETS))
        self._waiting.append((block, positions))
        self._waiting_rows += len(block)
        self._waiting_bytes += int(block.sizes().sum())
        if self._waiting_rows >= self._width // 2 or self._waiting_bytes > _MOST_WAITING:
            self._sort()

    def _sort(self) -> None:
        blocks, positions = zip(*self._waiting, strict=True)
        self._waiting, block = [], concatenate(blocks)
        self._waiting_rows = self._waiting_bytes = 0
        del blocks
        buckets, places = np.divmod(np.concatenate(positions), self._width)
        places = places.astype(np.min_scalar_type(self._width))
        order = np.argsort(buckets.astype(np.uint8), kind="stable")
        for rows in np.split(order, np.cumsum(np.bincount(buckets))[:-1]):
            if len(rows):
                self._spool(buckets.item(rows[0]), block.take(rows).pack(), places[rows])

    def _spool(self, bucket: int, block: Block, places: Index | None) -> None:
        with writing_to(self._scratch.folder), self._scratch.open("wb", self._end) as file:
            pickle.dump((block, places), file, 5)
            self._buckets[bucket].append(range(self._end, file.tell()))
        stop = self._buckets[bucket][-1].stop
        self._end = stop + -stop % PAGE  # so that it can be freed on its own

    def _unspool(self, bucket: int) -> Iterator[tuple[Block, Index | None]]:
        for span in self._buckets.pop(bucket):
            with self._scratch.open("rb", span.start) as file:
                piece = pickle.load(file)
            self._scratch.release(span.start, span.stop + -span.stop % PAGE)
            yield piece

    def blocks(self, *, packed: bool = True) -> Iterator[Block]:
        """Yield the samples in the order of their positions, once."""
        if self._waiting:
            self._sort()
        for bucket in sorted(self._buckets):
            if not self._width:
                yield from (block for block, _ in self._unspool(bucket))
                continue
            blocks, parts = zip(*self._unspool(bucket), strict=True)
            places = np.concatenate(parts)
            expected = min(self._width, self._length - bucket * self._width)
            if len(places) != expected or not np.bincount(places, minlength=expected).all():
                raise RuntimeError(f"The {len(self)} samples do not fill {self._length} positions.")
            whole = interleave(blocks, [part.astype(np.intp) for part in parts])
            del blocks
            whole = whole.pack() if packed else whole
            yield whole

    def copy_to(self, segment: Segment, start: int, schema: Schema, earlier: Schema) -> None:
        """Write the samples as the part of a store of `schema` that follows `earlier`."""
        target = filler(segment, start, schema, earlier)
        for block in self.blocks():
            target.append(block)

    def finish(self, segment: Segment, start: int = HEADER) -> Store:
        """Return the store: at its home if it could be written there, or else at this place."""
        with self:
            if self._draft is not None:
                return self._draft.finish()
            self._pass_on()
            self.copy_to(segment, start, self.schema, {})
        return Store(segment, start, self.schema)


def store_of(blocks: Iterable[Block], segment: Segment | None = None) -> Store:
    """Return these samples as a store, in memory unless a segment is given."""
    with Writer(Segment.create(segment.folder if segment else None)) as writer:
        for block in blocks:
            writer.append(block)
        return writer.finish(segment or Segment.create())
