"""PackedList: a list that DataLoader workers share instead of copying."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np

from partition._order import guards
from partition._order.content import content_digest
from partition._order.world import job_world
from partition._store.encoding import BLOCK_BYTES, encode
from partition._store.writer import store_of

T = TypeVar("T")


def position_in(length: int, index: SupportsIndex, hint: str = "") -> int:
    """Return `index` as a position among `length`, counting a negative one from the end."""
    position = operator.index(index)
    if not -length <= position < length:
        raise IndexError(f"Index {position} is out of range for {length} samples.{hint}")
    return position + length if position < 0 else position


class PackedList(Sequence[T]):
    """An immutable list of `items`, packed into mapped memory with no Python object for each.

    An item comes back as the type it went in, as a copy that the caller may change.

    >>> samples = PackedList((f"clip {n}", np.arange(n)) for n in range(4))
    >>> len(samples), samples[3]
    (4, ('clip 3', array([0, 1, 2])))
    """

    _watch: guards.LoaderWatch | None = None

    def __init__(self, items: Iterable[T]) -> None:
        self._store = store_of(encode(items))
        self._watch = guards.LoaderWatch(len(self._store)) if job_world().size > 1 else None

    @property
    def nbytes(self) -> int:
        """The size of the packed items and their index."""
        return self._store.nbytes

    def __len__(self) -> int:
        guards.check_owner(length := len(self._store))
        return length

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        rows = self._store.rows
        if self._watch is not None:
            self._watch.fetching()
        if isinstance(index, slice):
            return rows.take(np.arange(*index.indices(len(rows)))).samples()
        return rows.sample(position_in(len(rows), index))

    def __iter__(self) -> Iterator[T]:
        return (item for block in self._store.scan(BLOCK_BYTES) for item in block.samples())

    def __repr__(self) -> str:
        return f"PackedList({len(self._store)} items, {self.nbytes} bytes)"

    def _content_digest(self) -> str | None:
        rows = self._store.rows
        some = np.linspace(0, len(rows) - 1, min(len(rows), 256)).astype(np.int64)
        return content_digest(
            [len(rows), *(content_digest([rows.sample(row)]) for row in some.tolist())]
        )

    def __getstate__(self) -> dict[str, Any]:
        return guards.unwatched(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_store" not in state:  # pickled with records of format 1, which open as a store
            self._store = vars(self).pop("_records")
