"""Numbers of several types in one array, only where none of them changes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from partition._store.forms import Sample
from partition._store.spans import Array

_LADDER = [(np.dtype(code), np.iinfo(code)) for code in ("u1", "i1", "<u2", "<i2", "<i4")]


def narrowest(values: Array) -> np.dtype[np.generic]:
    """Return the smallest type that holds these integers: a token rarely needs over two bytes."""
    if values.dtype.str not in ("<i8", "<i4"):
        return values.dtype
    low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
    return next((kind for kind, at in _LADDER if at.min <= low and high <= at.max), values.dtype)


def rounded(values: Sequence[Sample] | Array, array: Array) -> int | None:
    """Return the first integer among `values` that `array` does not hold exactly."""
    if array.dtype.kind not in "fc":
        return None
    large = np.flatnonzero(np.abs(array) >= 2.0**53).tolist() if array.itemsize >= 8 else []
    integers = (
        (int(values[n]), array[n]) for n in large if isinstance(values[n], int | np.integer)
    )
    return next((value for value, held in integers if value != int(held.real)), None)


def would_round(what: str, value: int) -> ValueError:
    return ValueError(
        f"{what} holds {value}, which the floats beside it, or the NaN for a missing value, would "
        "round. Keep it as a field of its own and fill in what is missing, or read it as text."
    )


def as_floats(values: Sequence[object], what: str) -> NDArray[np.float64]:
    """Return numbers as floats, with NaN for a missing one."""
    array = np.array([np.nan if v is None or v is pd.NA else v for v in values], np.float64)
    if (value := rounded(values, array)) is not None:
        raise would_round(what, value)
    return array
