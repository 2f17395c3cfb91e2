"""Scanned batches put together as a pandas frame."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import has_no_nan, is_plain, objects
from partition._sources.tables.cells import cells
from partition._sources.tables.file_reader import Indices, as_record
from partition._sources.tables.table_reader import TableReader

_HELD_ROWS = 1 << 16


def frame(source: TableReader, rows: Indices) -> pd.DataFrame:
    """Return these rows in the order given, indexed by row number."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    order = None if np.array_equal(distinct, rows) else inverse
    schema = source.schema(source.names)
    fields, index = list(schema), pd.Index(rows)
    step = limits.COLUMNS_AT_ONCE if source.columnar else max(len(fields), 1)
    columns = {}
    for start in range(0, len(fields), step):
        group = {
            field.name: _Column(field, len(distinct)) for field in fields[start : start + step]
        }
        for batch in source.scan(distinct, list(group)):
            for column, array in zip(group.values(), batch.columns, strict=True):
                column.append(array)
        for name in list(group):
            values = group.pop(name).finish(order)
            series = pd.Series(values, index=index, dtype=values.dtype, copy=False)
            columns[name] = _as_asked(source, name, series, _asked(source, name))
    pa.default_memory_pool().release_unused()
    return pd.DataFrame(columns, index=index, copy=False)


def frames_of(
    source: TableReader,
    rows: Indices,
    schema: dict[str, pa.Field],
    scan: Callable[[Indices, dict[str, pa.Field]], Generator[dict[str, pa.Array], None, None]],
    next_size: Callable[[], int],
) -> Generator[pd.DataFrame, None, None]:
    """Yield the rows as frames of `next_size()`, in one scan where they are in order."""
    if source.raw or (rows[1:] <= rows[:-1]).any():
        while len(rows):
            sizes = [next_size()]
            while sum(sizes) < min(len(rows), _HELD_ROWS):
                sizes.append(next_size())
            part, rows = np.split(rows, [sum(sizes)])
            whole = (raw_frame if source.raw else frame)(source, part)[list(schema)]
            yield from (
                whole.iloc[stop - n : stop] for n, stop in zip(sizes, np.cumsum(sizes), strict=True)
            )
        return
    dtypes = {name: _asked(source, name) for name in schema}
    held: dict[str, pa.Array] = {}
    with closing(scan(rows, schema)) as batches:
        while len(rows):
            part, rows = np.split(rows, [next_size()])
            columns, left = (
                {name: _Column(field, len(part)) for name, field in schema.items()},
                len(part),
            )
            while left:
                held = held or next(batches)
                count = min(left, available := len(next(iter(held.values()))))
                for name, column in columns.items():
                    column.append(held[name].slice(0, count))
                held = {
                    name: array.slice(count) for name, array in held.items() if count < available
                }
                left -= count
            index, found = (
                pd.Index(part),
                {name: column.finish(None) for name, column in columns.items()},
            )
            series = {
                n: pd.Series(values, index, values.dtype, copy=False) for n, values in found.items()
            }
            yield pd.DataFrame(
                {n: _as_asked(source, n, s, dtypes[n]) for n, s in series.items()}, copy=False
            )


def raw_frame(source: TableReader, rows: Indices) -> pd.DataFrame:
    """Return raw rows as columns of objects, with None where a row lacks a key."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    records = [as_record(row) for found in source.records(distinct, None) for row in found]
    values = np.empty((len(rows), len(source.names)), object)
    for position, name in enumerate(source.names):
        values[:, position] = objects([record.get(name) for record in records])[inverse]
    return pd.DataFrame(values, pd.Index(rows), source.names, dtype=object)


class _Column:
    """Numbers go straight to their final array, so that no second copy of the slice exists."""

    def __init__(self, field: pa.Field, size: int) -> None:
        self.kind = field.type
        self.filled = 0
        self.chunks: list[pa.Array] = []
        self.values = self.missing = None
        if is_plain(self.kind):
            self.values = np.empty(size, self.kind.to_pandas_dtype())
            if field.nullable and has_no_nan(self.kind):
                self.missing = np.empty(size, bool)
        elif not (pa.types.is_large_string(self.kind) or _is_pandas_time(self.kind)):
            self.values = np.empty(size, object)

    def append(self, array: pa.Array) -> None:
        span = slice(self.filled, self.filled + len(array))
        self.filled = span.stop
        if self.missing is not None:
            self.missing[span] = array.is_null().to_numpy(zero_copy_only=False)
            array = array.fill_null(pa.scalar(0).cast(self.kind))
        if self.values is None:
            self.chunks.append(array)
        elif is_plain(self.kind):
            self.values[span] = array.to_numpy(zero_copy_only=False)
        else:
            self.values[span] = objects(cells(array))

    def finish(self, order: Indices | None) -> Any:
        values: Any = self.values
        if values is None:
            series = pa.chunked_array(self.chunks, self.kind).to_pandas()
            values = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
        elif self.missing is not None:
            masked = pd.arrays.BooleanArray if values.dtype == bool else pd.arrays.IntegerArray
            values = masked(values, self.missing)
        return values if order is None else values.take(order)


def _is_pandas_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_duration(kind))


def _asked(source: TableReader, name: str) -> Any:
    """Return the dtype of pandas' own that a column is to have, if any."""
    dtype = source.wanted(name).pandas
    if isinstance(dtype, pd.CategoricalDtype) and dtype.categories is None:
        # Categories taken from one fold would give each rank its own codes.
        seen: set[Any] = set()
        for batch in source.scan(np.arange(source.count()), [name]):
            seen.update(batch.column(0).unique().to_pylist())
        dtype = pd.CategoricalDtype(sorted(v for v in seen if not pd.isna(v)), dtype.ordered)
    return dtype


def _as_asked(
    source: TableReader, name: str, series: "pd.Series[Any]", dtype: Any
) -> "pd.Series[Any]":
    if not isinstance(dtype, pd.CategoricalDtype):
        return series if dtype is None else series.astype(dtype)
    unknown = series[series.notna() & ~series.isin(dtype.categories)]
    if len(unknown):
        raise ValueError(
            f"{source.label}, row {unknown.index[0]}: {unknown.iloc[0]!r} is not among the "
            f"categories given for column {name!r}. Add it, or pass 'category'."
        )
    return series.astype(dtype)
