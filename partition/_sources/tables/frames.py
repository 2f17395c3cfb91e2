"""Scanned batches put together as a pandas frame."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._sources.tables.arrow_types import has_no_nan, is_plain, objects
from partition._sources.tables.cells import cells
from partition._sources.tables.file_reader import Indices, as_record
from partition._sources.tables.table_reader import TableReader

Frames = Generator[pd.DataFrame, None, None]


def take(source: TableReader, rows: Indices) -> pd.DataFrame:
    """Return any rows in the order given, indexed by row number."""
    distinct, order = np.unique(rows, return_inverse=True)
    if source.raw:
        found = chain.from_iterable(source.records(distinct, None))
        return _raw_frame(list(found), distinct, source.names).take(order)
    columns = _columns(source, source.names, len(distinct))
    for batch in source.scan(distinct, source.names):
        for column, array in zip(columns, batch.columns, strict=True):
            column.append(array)
    dtypes = {name: _asked(source, name) for name in source.names}
    taken = _frame(source, columns, dtypes, rows, None if np.array_equal(distinct, rows) else order)
    pa.default_memory_pool().release_unused()
    return taken


def frames(
    source: TableReader, rows: Indices, names: Sequence[str], next_size: Callable[[], int]
) -> Frames:
    """Yield sorted, distinct rows as frames of `next_size()` rows each, in one scan."""
    if source.raw:
        with closing(source.records(rows, names)) as lists:
            records = chain.from_iterable(lists)
            for part in _parts(rows, next_size):
                yield _raw_frame(list(islice(records, len(part))), part, names)
        return
    dtypes = {name: _asked(source, name) for name in names}
    batch = pa.record_batch({})
    with closing(source.scan(rows, names)) as batches:
        for part in _parts(rows, next_size):
            columns = _columns(source, names, len(part))
            while missing := len(part) - columns[0].filled:
                batch = batch or next(batches)
                for column, array in zip(columns, batch[:missing].columns, strict=True):
                    column.append(array)
                batch = batch[missing:]
            yield _frame(source, columns, dtypes, part)


def _parts(rows: Indices, next_size: Callable[[], int]) -> Iterator[Indices]:
    while len(rows):
        part, rows = np.split(rows, [next_size()])
        yield part


def _columns(source: TableReader, names: Sequence[str], size: int) -> "list[_ColumnBuilder]":
    return [_ColumnBuilder(field, size) for field in source.schema(names)]


def _frame(
    source: TableReader,
    columns: "list[_ColumnBuilder]",
    dtypes: dict[str, Any],
    rows: Indices,
    order: Indices | None = None,
) -> pd.DataFrame:
    """Empties `columns` as it goes, so that only one of them is ever held twice."""
    index = pd.Index(rows)
    found = {}
    for name, dtype in dtypes.items():
        values = columns.pop(0).finish(order)
        series = pd.Series(values, index=index, dtype=values.dtype, copy=False)
        found[name] = _as_asked(source, name, series, dtype)
    return pd.DataFrame(found, index=index, copy=False)


def _raw_frame(found: list[object], rows: Indices, names: Sequence[str]) -> pd.DataFrame:
    """Return raw rows as columns of objects, with None where a row lacks a key."""
    records = list(map(as_record, found))
    values = np.empty((len(rows), len(names)), object)
    for position, name in enumerate(names):
        values[:, position] = objects([record.get(name) for record in records])
    return pd.DataFrame(values, pd.Index(rows), list(names), dtype=object)


class _ColumnBuilder:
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


def _asked(source: TableReader, name: str) -> object:
    """Return the dtype of pandas' own that a column is to have, if any."""
    dtype = source.asked_of(name).pandas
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


def may_have_lists(reader: TableReader) -> bool:
    """Say whether the file can hold lists, which its rows then have as arrays."""
    return not reader.raw and reader.decisions()["format"] in ("json", "jsonl", "parquet", "arrow")


def columns_of_lists(reader: TableReader, names: Sequence[str]) -> list[str]:
    schema = reader.schema(names) if names else []
    return [field.name for field in schema if pa.types.is_nested(field.type)]
