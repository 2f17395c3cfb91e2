"""The room for a store that is written where it will stay, before all of its samples are known.

The first samples say how much the rest will need. What they leave of it is a hole in the file,
which takes no memory.
"""

from __future__ import annotations

import math

import numpy as np

from partition._store.schema import Schema, length_of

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


def is_within(schema: Schema, other: Schema) -> bool:
    """Whether no array of `schema` is longer than that of `other`."""
    return all(
        form in other
        and held.length <= other[form].length
        and held.size <= other[form].size
        and all(map(is_within, held.columns, other[form].columns))
        for form, held in schema.items()
    )
