"""A DataFrame as a source: rows by position, whatever the index says."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._sources.columns import Vectors, column_block, to_block, vectors_of
from partition._sources.source import Blocks, Fields, Frames, columns_of, renamed, select
from partition._sources.tables.names import match
from partition._store.block import Block
from partition._store.encoding import encode
from partition._store.forms import Sample
from partition._store.schema import concatenate
from partition._store.spans import Index

_TEXT = {str, np.str_, type(None), float, type(pd.NA)}
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


class FrameSource:
    """It is scanned where all its columns are plain, and else indexed."""

    is_thread_safe = True

    def __init__(self, frame: pd.DataFrame, fields: Fields | None) -> None:
        if not frame.columns.is_unique:
            raise ValueError("The DataFrame has several columns of one name. Rename them.")
        places = {label: place for place, label in enumerate(frame.columns)}
        texts = {str(label): label for label in places}

        def resolve(asked: list[Any]) -> list[Any]:
            loose = [str(name) for name in asked if name not in places]
            found = dict(zip(loose, match(loose, list(texts), "The DataFrame"), strict=True))
            return [name if name in places else texts[found[str(name)]] for name in asked]

        self.data = frame
        self.has_all_columns = fields is None
        self.fields: Any = {name: name for name in places}
        if fields is not None:
            self.fields = renamed(fields, resolve)
        self._series = {name: frame.iloc[:, places[name]] for name in columns_of(self.fields)}
        self._types = {name: _arrow_type(series) for name, series in self._series.items()}
        self.is_plain = bool(self._types) and all(each is not None for each in self._types.values())

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, row: int) -> Sample:
        return select(self.cells(row), self.fields)

    def cells(self, row: int) -> dict[Hashable, Sample]:
        return {name: _plain(series.array[row]) for name, series in self._series.items()}

    def fetching(self, rows: Index) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def scan(self, rows: Index) -> Blocks:
        step = max(1024, (1 << 19) // max(32, len(self._series)))
        for first in range(0, len(rows), step):
            yield self.block(rows[first : first + step])

    def block(self, rows: Index) -> Block:
        if self.is_plain:
            with contextlib.suppress(UnicodeError):  # a lone surrogate, which Arrow refuses
                columns = {
                    name: _arrow(series.array.take(rows), self._types[name])
                    for name, series in self._series.items()
                }
                return to_block(columns, self.fields, self._vectors)
        return concatenate(list(encode(map(self.__getitem__, rows.tolist()))))

    @cached_property
    def _vectors(self) -> Vectors:
        names = columns_of(
            {key: held for key, held in self.fields.items() if isinstance(held, list)}
        )
        schema = {n: pa.field(str(n), self._types[n], self._series[n].hasnans) for n in names}
        return vectors_of(self.fields, schema)

    def frames(self, rows: Index, next_size: Callable[[], int]) -> Frames:
        while len(rows):
            part, rows = np.split(rows, [next_size()])
            if self.has_all_columns:
                yield self.data.take(part)
            else:
                yield with_fields({n: s.take(part) for n, s in self._series.items()}, self.fields)


def with_fields(columns: Any, fields: Fields) -> pd.DataFrame:
    """Return a frame with a column for each field, in which a vector is a column of arrays."""

    def column(key: Hashable, held: Any) -> Any:
        if not isinstance(held, list):
            return columns[held]
        members = pd.DataFrame({place: columns[name] for place, name in enumerate(held)})
        source = FrameSource(members, {key: list(range(len(held)))})
        vectors = [row[key] for row in source.block(np.arange(len(members))).samples()]
        return pd.Series(np.fromiter(vectors, object, len(vectors)), members.index)

    return pd.DataFrame({key: column(key, held) for key, held in fields.items()})


def series_block(series: pd.Series[Any]) -> Block:
    """Return a copy of one column."""
    if (kind := _arrow_type(series)) is not None:
        with contextlib.suppress(UnicodeError):
            return copy.deepcopy(column_block(_arrow(series.array, kind)))
    return concatenate(list(encode(map(_plain, series.array))))


def _arrow_type(series: pd.Series[Any]) -> pa.DataType | None:
    """Return the type of a column of plain numbers or text, or None for any other."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _arrow_type(dtype.categories.to_series())
    if dtype.kind in "biuf":
        is_backed = isinstance(series.array, _MASKED) or isinstance(dtype, pd.ArrowDtype)
        numbers = getattr(dtype, "numpy_dtype", None) if is_backed else dtype
        is_plain = isinstance(numbers, np.dtype) and numbers.isnative and numbers.itemsize <= 8
        return pa.from_numpy_dtype(numbers) if is_plain else None
    is_exact = dtype != object or _TEXT.issuperset(map(type, series.to_numpy()))  # noqa: E721
    return pa.large_string() if is_exact and pd.api.types.infer_dtype(series) == "string" else None


def _arrow(values: Any, kind: pa.DataType) -> pa.Array:
    column = pa.array(pd.Series(values, dtype=values.dtype), from_pandas=True)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.cast(kind)


def _plain(value: Sample) -> Sample:
    """Give a number the type that it has in a packed row."""
    return value.item() if isinstance(value, np.int64 | np.float64 | np.bool_) else value
