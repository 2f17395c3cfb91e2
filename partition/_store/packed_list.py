"""PackedList: a list that DataLoader workers share instead of copying."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np

from partition._store.encoding import BLOCK_BYTES, encode
from partition._store.list_array import ListPath, note_lists, with_lists
from partition._store.writer import store_of
from partition._system.pickles import Stored

T = TypeVar("T")


def position_in(length: int, index: SupportsIndex, hint: str = "") -> int:
    """Return `index` as a position among `length`, counting a negative one from the end."""
    position = operator.index(index)
    if not -length <= position < length:
        raise IndexError(f"Index {position} is out of range for {length} samples.{hint}")
    return position + length if position < 0 else position


class PackedList(Stored, Sequence[T], stored_as="PackedList"):
    """An immutable list of `items`, packed into mapped memory with no Python object for each.

    An item comes back as the type it went in, as a copy that the caller may change.

    >>> samples = PackedList((f"clip {n}", np.arange(n)) for n in range(4))
    >>> len(samples), samples[3]
    (4, ('clip 3', array([0, 1, 2])))
    """

    _packed = ("_store", "_lists")
    _lists: Sequence[ListPath] = ()  # where an item has arrays for the lists of a file

    def __init__(self, items: Iterable[T]) -> None:
        lists: list[ListPath] = []
        self._store = store_of(encode(map(partial(note_lists, lists), items)))
        self._lists = lists

    @property
    def nbytes(self) -> int:
        """The size of the packed items and their index."""
        return self._store.nbytes

    def __len__(self) -> int:
        return len(self._store)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        rows = self._store.rows
        if isinstance(index, slice):
            items = rows.take(np.arange(*index.indices(len(rows)))).samples()
            return [with_lists(self._lists, item) for item in items]
        return with_lists(self._lists, rows.sample(position_in(len(rows), index)))

    def __iter__(self) -> Iterator[T]:
        blocks = self._store.scan(BLOCK_BYTES)
        return (with_lists(self._lists, item) for block in blocks for item in block.samples())

    def __repr__(self) -> str:
        return f"PackedList({len(self._store)} items, {self.nbytes} bytes)"

    def _pack(self) -> dict[str, object]:
        return {"store": self._store, "lists": self._lists}

    def _unpack(self, values: dict[str, Any]) -> None:
        self._store = values["store"]
        self._lists = values["lists"]

    def _upgrade(self, state: dict[str, Any]) -> None:
        from partition._legacy.folds import packed_list_attributes

        vars(self).update(packed_list_attributes(state))
