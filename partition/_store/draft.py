"""Draft: a store that is written where it will stay, before all of its samples are known.

The first samples say how much room the rest will need. What they leave of it is a hole in the
file, which takes no memory.
"""

from __future__ import annotations

import math

import numpy as np

from partition._order.shuffles import Index, index_type
from partition._store.block import Block, Dense, Ragged, columns_of
from partition._store.in_place import put_in_order, row_type
from partition._store.schema import Schema, length_of
from partition._store.store import Store, filler, place, size_of
from partition._system.segment import Segment

_MARGIN = 1.5


def room_for(schema: Schema, length: int) -> Schema:
    """Return a schema that `length` samples like these will very likely fit."""
    room, scale = {}, length / max(1, length_of(schema))
    for form, variant in schema.items():
        # The additions are for what is rare or short so far, and may well become twice as much.
        count = min(length, math.ceil(_MARGIN * scale * (variant.length + 16)))
        size = math.ceil(_MARGIN * variant.size * count / variant.length)
        members, size = (size, size) if form.kind == "list" else (count, size + 8 * count)
        columns = (room_for(each, members) for each in variant.columns)
        longest = int(np.iinfo(np.min_scalar_type(2 * variant.longest)).max)
        room[form] = variant._replace(length=count, size=size, longest=longest, columns=(*columns,))
    return room


def fits(schema: Schema, room: Schema) -> bool:
    return list(schema) == list(room) and all(
        held.shape == most.shape
        and (held.dtype == most.dtype or (held.shape is not None and form.kind != "numbers"))
        and held.length <= most.length
        and held.size <= most.size
        and held.longest <= most.longest
        and all(map(fits, held.columns, most.columns))
        for (form, held), most in zip(schema.items(), room.values(), strict=True)
    )


def may_come_shuffled(schema: Schema) -> bool:
    """Whether such rows can be freed as they leave a store that took them in any order."""
    columns = list(
        columns_of(
            place(schema, 0, lambda at, kind, shape: math.prod(shape) * np.dtype(kind).itemsize)[0]
        )
    )
    in_runs = sum(column.data for column in columns if isinstance(column, Ragged))
    return all(isinstance(column, Dense) for column in columns) or in_runs >= 0.75 * size_of(schema)


class Draft:
    def __init__(self, segment: Segment, start: int, room: Schema, length: int) -> None:
        self.room, self._segment, self._start, self._length = room, segment, start, length
        self._filler = filler(segment, start, room, {})
        self.positions: Index | None = None

    def append(self, block: Block, positions: Index | None, schema: Schema | None = None) -> None:
        if positions is not None:
            if self.positions is None:
                self.positions = np.empty(self._length, index_type(self._length))
            done = length_of(self._filler.done)
            self.positions[done : done + len(block)] = positions
        self._filler.append(block, schema)

    def as_it_came(self) -> Store:
        return Store(self._segment, self._start, self._filler.done, self.room)

    def finish(self) -> Store:
        store = self.as_it_came()
        store.release_gaps()
        if self.positions is not None:
            put_in_order(store, self.positions[: len(store)], self._length)
            store.is_shuffled = row_type(store.rows) is None
        return store
