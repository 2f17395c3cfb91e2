"""Source: whatever a dataset's rows come from. It knows no store and no ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from partition._order.shuffles import Index
from partition._store.block import Block
from partition._store.encoding import encode
from partition._store.numbers import as_floats, rounded, would_round
from partition._store.schema import concatenate

# A sample's field is one column, or a list of columns that becomes a vector.
Fields = dict[Any, Any]
Blocks = Generator[Block, None, None]
Frames = Generator[pd.DataFrame, None, None]


class Stripe(NamedTuple):
    """Some of a table's columns, which can be read without the others."""

    read: Callable[[Index], Blocks]
    members: dict[Any, slice]  # which of each vector's, unless all


class Source(ABC):
    # Whether `read` runs through a file, and so takes only sorted, distinct rows.
    is_sequential = False
    is_table = False
    is_parsed = False  # whether its values are spelled out in text, and so slow to read
    # Whether several threads may fetch at once, and no fetch changes what an earlier one gave.
    is_safe = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Index) -> Blocks:
        """Yield these rows in turn, a few at a time."""

    def expect(self, rows: Index) -> None:
        """Prepare for these rows to be fetched, in any order."""
        return

    def fetch(self, row: int) -> Any:
        """Return a row that `read` has left Unread."""
        raise NotImplementedError

    def frames(self, rows: Index, next_size: Callable[[], int]) -> Frames:
        """Yield a table's rows as pandas has them, for a batched load."""
        raise NotImplementedError

    def rows_digest(self) -> str | None:
        """Return what ranks compare to know that they have the same rows in the same order."""
        return self.sampled_identity()

    def content(self) -> Any:
        """Return that, with whatever else decides the values."""
        return self.rows_digest()

    @abstractmethod
    def identity(self) -> Any:
        """Return what changes whenever the content does, or raise Opaque.

        For a kind that the first release had, this is what that release's cache keys held.
        """

    def cache_identity(self) -> Any:
        """Return any value that stands for the content exactly. The cache digests it."""
        return self.identity()

    def named_files(self) -> list[Any]:
        """Return the size and time of each local file that a row is the path of."""
        return []

    def sampled_identity(self) -> str | None:
        """Return a digest of some of the content: cheap, and the same on every machine."""
        return None

    def plain_sample(self) -> Block | None:
        """Return a sample of zeros, if all are sure to be dicts of such numbers and vectors."""
        return None

    def stripes(self, part: int, parts: int) -> list[Stripe]:
        """Return a part of such samples' columns, if parts of the rows would cost more."""
        return []

    def share_passes(self, part: int, parts: int, all_gather: Callable[[Any], list[Any]]) -> None:
        """Prepare for a load, and do a part of any passes over the whole source that it needs."""
        return


@dataclass
class Unread(Block):
    """Rows that are Python objects. Each is fetched when it is asked for, and given as it is."""

    fetch: Callable[[int], Any]
    rows: Index

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Index | slice) -> Unread:
        return Unread(self.fetch, self.rows[rows])

    def pack(self) -> Block:
        return concatenate(list(encode(map(self.fetch, self.rows.tolist()))))

    def sizes(self) -> Index:
        return self.pack().sizes()

    def sample(self, row: int) -> Any:
        return self.fetch(self.rows.item(row))


def select(row: Any, fields: Fields | None) -> Any:
    """Return the fields of a row that is a dict."""
    if fields is None:
        return row
    if not isinstance(row, Mapping):
        raise ValueError(
            f"columns= needs rows that are dicts, and this one is a {type(row).__name__}"
        )
    try:
        return {
            key: _vector(key, [row[name] for name in names])
            if isinstance(names, list)
            else row[names]
            for key, names in fields.items()
        }
    except KeyError as error:
        raise ValueError(f"there is no column {error} among {list(row)}") from None


def _vector(key: Any, values: list[Any]) -> Any:
    numbers = [isinstance(value, int | float | np.number | np.bool_) for value in values]
    missing = [value is None or value is pd.NA for value in values]
    if any(missing) and sum(numbers) + sum(missing) == len(values):
        return as_floats(values, f"The vector {key!r}")
    vector = np.array(values)
    if any(numbers) and vector.dtype.kind in "US":
        raise ValueError(f"the vector {key!r} has both text and numbers, and needs numbers alone")
    if vector.ndim == 1 and (value := rounded(values, vector)) is not None:
        raise would_round(f"The vector {key!r}", value)
    return vector


def columns_of(fields: Fields) -> list[Any]:
    names = (
        name for held in fields.values() for name in (held if isinstance(held, list) else [held])
    )
    return list(dict.fromkeys(names))


def renamed(fields: Fields, resolve: Callable[[list[Any]], list[Any]]) -> Fields:
    """Return the fields with the real names of their columns."""
    asked = columns_of(fields)
    real = dict(zip(asked, resolve(asked), strict=True))
    return {
        key: [real[name] for name in held] if isinstance(held, list) else real[held]
        for key, held in fields.items()
    }
