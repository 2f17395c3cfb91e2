"""What a dataset's rows come from: a length and an index, or a length and a scan.

A source knows no store and no ranks. Its `data` is the user's object, and its `fields` are what
`columns=` asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import pandas as pd

from partition._store.block import Block
from partition._store.forms import Sample
from partition._store.numbers import as_floats, rounded, would_round
from partition._store.spans import Array, Index

# A sample's field is one column, or a list of columns that becomes a vector.
Fields = dict[Any, Any]
Blocks = Generator[Block, None, None]
Frames = Generator[pd.DataFrame, None, None]


class IndexedSource(Protocol):
    """Gives one row at a time, as a Python object."""

    data: Any
    fields: Fields | None
    # Whether several threads may fetch at once, and no fetch changes what an earlier one gave.
    is_thread_safe: bool

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> Sample: ...

    def fetching(self, rows: Index) -> AbstractContextManager[None]:
        """Return the context in which these rows are fetched."""


class ScannedSource(Protocol):
    """Gives many rows at a time, as columns."""

    data: Any
    fields: Fields | None

    def __len__(self) -> int: ...

    def scan(self, rows: Index) -> Blocks:
        """Yield these rows, which ascend, a few at a time."""


Source = IndexedSource | ScannedSource


def select(row: Sample, fields: Fields | None) -> Sample:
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


def _vector(key: Hashable, values: list[object]) -> Array:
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
