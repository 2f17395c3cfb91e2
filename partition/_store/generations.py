"""Generations: a store that its owner can replace while workers hold it."""

from __future__ import annotations

import os
import pickle
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from partition._store.block import Block
from partition._store.spans import Index
from partition._store.store import HEADER, Store
from partition._store.writer import Overwriter, Writer
from partition._system.segment import Segment

_TORN = -1
_HEAD = struct.Struct("=qqqq")


class Generations:
    """Holds `store` as generation 0. The later ones take its place, or else lie in a spare segment.

    Workers map the same two. The spare's header has the generation, which tells them when to look
    again, its segment, and the place and size of its description, which follows its samples.
    """

    def __init__(self, store: Store, folder: str | None = None) -> None:
        self._store = store  # of the generation that this process saw last
        self.is_lent = False  # whether something may read that store after it has been replaced
        self._seen = 0
        self._note: object = None
        self._owner = os.getpid()
        self._spare = Segment.create(folder)
        self._first: Segment | None = store.segment
        self._header = self._spare.map(_HEAD.size).cast("q")

    @property
    def number(self) -> int:
        return self._header[0]

    def current(self) -> Store:
        if self._header[0] != self._seen:
            self._catch_up()
        return self._store

    def _catch_up(self) -> None:
        number, is_spare, offset, size = self._header
        self.expect(number)
        self._first = None if is_spare else self._first
        segment = self._first or self._spare
        memory = segment.map(offset + size)
        text = bytes(memory[offset:])
        self.expect(number)
        schema, room, (length, dtype, start), self._note = pickle.loads(text)
        self._store = Store(segment, schema, room, np.ndarray(length, dtype, memory, start))
        self._seen = number
        self.is_lent = False

    def put_in_order(self) -> None:
        """Go on in this process with a copy of the store that needs no slots."""
        self._store = self.current().in_order(Segment.create(self._spare.folder))
        self.is_lent = True  # no other process knows its segment
        if os.getpid() == self._owner:
            self._first = None

    def note(self) -> Any:
        """Return what the owner published along with the newest store."""
        self.current()
        return self._note

    def expect(self, number: int | None) -> None:
        """Raise unless this still holds that generation, whole."""
        if self._header[0] == _TORN:
            raise RuntimeError(
                "This dataset cannot be read: an exchange is under way, or one failed after rows "
                "had left this rank. After a failure, build the dataset again."
            )
        if self._header[0] != number:
            raise RuntimeError(
                "The dataset's rows were exchanged after this iterator started, so the rest of "
                "its epoch is gone. Call set_epoch() or exchange() before iterating."
            )

    def withdraw(self, length: int, nbytes: int) -> tuple[Iterator[Block], Writer]:
        """Make the store unreadable. Return its blocks by slot, and the writer of the next."""
        if os.getpid() != self._owner:
            raise RuntimeError("Only the process that built a dataset can exchange its rows.")
        old = self.current()
        self._spare.write(0, struct.pack("=q", _TORN))
        scratch = Segment.create(self._spare.folder)
        if self.is_lent:
            self._spare.release(HEADER)
            return old.with_slots(None).scan(nbytes), Writer(self._spare, scratch, length)
        writer = Overwriter(old, scratch, length)
        return writer.leaving(nbytes), writer

    def publish(self, writer: Writer, slots: Index, note: object) -> None:
        """Make the writer's samples the store, with these slots."""
        store = writer.finish(has_room=self._spare.folder is None)
        start = store.end + -store.end % 8
        offset = start + slots.nbytes
        text = pickle.dumps((store.schema, store.room, (len(slots), slots.dtype, start), note))
        store.segment.write(start, slots.view(np.uint8))
        store.segment.write(offset, text)
        head = _HEAD.pack(self._seen + 1, store.segment is self._spare, offset, len(text))
        self._spare.write(8, head[8:])
        self._spare.write(0, head[:8])
        self._catch_up()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_header": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _header=state["_spare"].map(_HEAD.size).cast("q"))
