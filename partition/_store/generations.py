"""Generations: a store that its owner can replace while workers hold it."""

from __future__ import annotations

import os
import pickle
import struct
from typing import Any

import numpy as np

from partition._store.spans import Index
from partition._store.store import HEADER, Store
from partition._store.writer import Writer
from partition._system.segment import Segment

_TORN = -1


class Generations:
    """Holds `store` as generation 0, and the later ones in two segments by turns.

    Workers map the same two. The header of the first has the generation, which tells them when to
    look again, and the place and size of its description, which follows its samples.
    """

    def __init__(self, store: Store, folder: str | None = None) -> None:
        self.store = store  # of the generation that this process saw last
        self._seen = 0
        self._note: object = None
        self._owner = os.getpid()
        self._segments = [Segment.create(folder), Segment.create(folder)]
        self._header = self._segments[0].map(24).cast("q")

    @property
    def number(self) -> int:
        return self._header[0]

    def current(self) -> Store:
        if self._header[0] != self._seen:
            self._catch_up()
        return self.store

    def _catch_up(self) -> None:
        number, offset, size = self._header
        self.expect(number)
        segment = self._segments[number % 2]
        memory = segment.map(offset + size)
        text = bytes(memory[offset:])
        self.expect(number)
        schema, room, (length, dtype, start), self._note = pickle.loads(text)
        self.store = Store(segment, schema, room, np.ndarray(length, dtype, memory, start))
        self._seen = number

    def note(self) -> Any:
        """Return what the owner published along with the newest store."""
        self.current()
        return self._note

    def expect(self, number: int) -> None:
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

    def withdraw(self, length: int) -> Writer:
        """Make the store unreadable, so that it can be taken apart. Return the next's writer."""
        if os.getpid() != self._owner:
            raise RuntimeError("Only the process that built a dataset can exchange its rows.")
        self._segments[0].write(0, struct.pack("=q", _TORN))
        target = self._segments[(self._seen + 1) % 2]
        return Writer(target, Segment.create(target.folder), length)

    def publish(self, store: Store, slots: Index, note: object) -> None:
        """Make what the writer gave the store, with these slots."""
        self._segments[self._seen % 2].release(HEADER)
        start = store.end + -store.end % 8
        text = pickle.dumps((store.schema, store.room, (len(slots), slots.dtype, start), note))
        store.segment.write(start, slots.view(np.uint8))
        store.segment.write(start + slots.nbytes, text)
        self._segments[0].write(8, struct.pack("=qq", start + slots.nbytes, len(text)))
        self._segments[0].write(0, struct.pack("=q", self._seen + 1))
        self._catch_up()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_header": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _header=state["_segments"][0].map(24).cast("q"))
