"""A file's lists reach the user's code as arrays, to which `+` would add and not append."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
import pandas as pd

from partition._store.forms import Sample


class ListArray(np.ndarray[Any, Any]):
    """An array that refuses to be added to a Python list. What is made of it is a plain array."""

    def _require_no_list(self, other: object) -> None:
        if not isinstance(other, list | tuple):
            return
        if self.ndim > 1 and 0 < np.ndim(other) < self.ndim and len(other):
            return  # one number for each column
        raise TypeError(
            "A row's list is a NumPy array, so + with a Python list would add to each value "
            "instead of joining the two. To get Python lists, read the file with "
            "Table(path, raw=True), or call .tolist(). To add, write + np.array([...])"
        )

    def __add__(self, other: Any) -> Any:
        self._require_no_list(other)
        return super().__add__(other)

    def __radd__(self, other: Any) -> Any:
        self._require_no_list(other)
        return super().__radd__(other)

    def __iadd__(self, other: Any) -> Any:
        self._require_no_list(other)
        return super().__iadd__(other)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain if plain.ndim else plain[()]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def with_list_arrays(
    function: Callable[[Sample], Sample], fields: Sequence[Any], row: Sample
) -> Sample:
    """Call `function` on a row, or a frame of rows, whose `fields` hold lists at some depth."""
    if type(row) is dict:
        for key in fields:
            row[key] = _guarded(row[key])
    elif isinstance(row, pd.DataFrame):
        for key in fields:
            cells = np.fromiter(map(_guarded, row[key]), object, len(row))
            row[key] = pd.Series(cells, row.index, object)
    return function(row)


def _guarded(value: Sample) -> Sample:
    kind = type(value)
    if kind is dict:
        return {key: _guarded(held) for key, held in value.items()}
    if kind is not np.ndarray:
        return value
    if value.dtype.kind == "O" and not {dict, np.ndarray}.isdisjoint(map(type, value)):
        value = np.fromiter(map(_guarded, value), object, len(value))
    return value.view(ListArray)
