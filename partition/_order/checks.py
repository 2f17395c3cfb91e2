"""Argument checks that name the argument and what it should have been."""

from __future__ import annotations

import operator
from array import array
from typing import Any

import numpy as np

from partition._order.shuffles import Index, index_type


def whole_number(name: str, value: Any, *, least: int | None = None) -> int:
    """Return `value` as an int, refusing floats and booleans."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def share(name: str, value: Any) -> float:
    """Return `value` as a float from 0 to 1."""
    if isinstance(value, str) or not 0 <= value <= 1:
        raise ValueError(f"{name} is a share of each fold, from 0.0 to 1.0, not {value!r}.")
    return float(value)


def integers(values: list[Any]) -> Index:
    """Return a list of integers as an array, of a signed type only if one is negative."""
    try:
        return np.frombuffer(array("Q", values), np.uint64)  # several times as fast as other ways
    except OverflowError:
        return np.frombuffer(array("q", values), np.int64)


def row_numbers(rows: Any, total: int) -> Index | range:
    """Return a read-only copy of `rows`, all of which lie among `total` rows."""
    # A range stays one, and is judged by its ends.
    numbers = np.asarray([*rows[:1], *rows[-1:]] if type(rows) is range else rows)
    if numbers.dtype == bool:
        raise ValueError("rows= takes row numbers, not a mask. Pass numpy.flatnonzero(mask).")
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise ValueError(
            f"rows= must be a flat sequence of integers, not a {type(rows).__name__} of "
            f"{numbers.dtype} values with shape {numbers.shape}."
        )
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < total:
        outside = next(row for row in rows if not 0 <= row < total)
        raise ValueError(
            f"rows= holds {int(outside)}, but the data has {total} rows. "
            f"Pass row numbers from 0 to {total - 1}."
        )
    if type(rows) is range:
        return rows
    numbers = numbers.astype(index_type(total))
    numbers.flags.writeable = False
    return numbers
