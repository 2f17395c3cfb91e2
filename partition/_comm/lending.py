"""LentStore: what a row server does with one dataset. It runs none of the user's code."""

from __future__ import annotations

import pickle
from dataclasses import dataclass

import numpy as np

from partition._store.block import Block, Lists, Struct, Union, union
from partition._store.forms import Form
from partition._store.lengths import Lengths, lengths_of
from partition._store.schema import Schema
from partition._store.spans import Index
from partition._store.store import Store


class LentStore:
    """Its public methods are the requests that a rank can make."""

    def __init__(self, store: Store, world_size: int) -> None:
        self._rows = store.rows
        self._holders = set(range(world_size))

    def take(self, positions: bytes) -> Block:
        return self._rows.take(np.frombuffer(positions, np.int64)).pack()

    def take_field(self, key: object, positions: Index | slice) -> Block:
        return _with_only(self._rows, key, positions).pack()

    def lengths(self, positions: slice) -> Lengths:
        return lengths_of(self._rows.take(positions))

    def drop(self, rank: int) -> None:
        self._holders.discard(rank)

    @property
    def is_dropped(self) -> bool:
        return not self._holders


def _with_only(block: Block, key: object, rows: Index | slice) -> Block:
    """Return these rows with just the one field, wherever it can be told from the others."""
    column = None
    if isinstance(block, Struct) and key is not None:
        keys = block.form.detail or ()
        is_tuple = block.form.kind in ("tuple", "namedtuple")
        if key in keys:
            column = block.columns[keys.index(key)].take(rows)
        elif is_tuple and isinstance(key, int) and -len(keys) <= key < len(keys):
            column = block.columns[key].take(rows)
    elif isinstance(block, Lists) and isinstance(key, int):
        lengths = block.lengths[rows].astype(np.int64)
        if ((-lengths <= key) & (key < lengths)).all():
            column = block.members.take(block.starts[rows].astype(np.int64) + key % lengths)
    elif isinstance(block, Union):
        tags = block.tags[rows]
        slots = block.slots[rows]
        groups = [(np.flatnonzero(tags == tag), block.parts[tag]) for tag in np.unique(tags)]
        return union([(own, _with_only(part, key, slots[own])) for own, part in groups])
    if column is None:
        return block.take(rows)
    return Struct(Form("dict", (key,)), len(column), [column])


@dataclass(frozen=True)
class _Sealed:
    """A class or key of the user's, which stays a pickle until it has left the server."""

    data: bytes
    is_on_server: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        return (pickle.loads, (self.data,)) if self.is_on_server else (_Sealed, (self.data, True))


def seal(value: object) -> object:
    is_plain = value is None or type(value) in (str, int, bool, bytes, float)
    return value if is_plain else _Sealed(pickle.dumps(value))


def sealed(schema: Schema) -> Schema:
    """Return the schema for a server, which may not be able to import the user's classes."""
    result = {}
    for form, variant in schema.items():
        detail = tuple(map(seal, form.detail)) if isinstance(form.detail, tuple) else form.detail
        columns = tuple(map(sealed, variant.columns))
        result[form._replace(detail=detail, type=seal(form.type))] = variant._replace(
            columns=columns
        )
    return result
