"""Sources that have columns: a Table or a DataFrame."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._cache.released import released_fingerprint
from partition._order.shuffles import Index
from partition._sources.columns import to_block, vector_dtype
from partition._sources.sampling import sampled_digest
from partition._sources.source import Blocks, Fields, Source, Unread, columns_of, select
from partition._sources.tables import Table, limits, reader_of
from partition._sources.tables.arrow_types import is_plain
from partition._sources.tables.names import match

_HELD_BYTES = 256 << 20


class TableSource(Source):
    is_sequential = True

    def __init__(self, table: Table, fields: Fields | None) -> None:
        self._reader, self._fields = reader_of(table), fields

    def __len__(self) -> int:
        return self._reader.count()

    def read(self, rows: Index) -> Blocks:
        reader = self._reader
        if self._fields is None:
            fields = {name: name for name in reader.names}
        else:
            fields = _renamed(self._fields, reader.resolve)
        schema = {field.name: field for field in reader.schema(columns_of(fields))}
        vectors = _vectors(fields, schema)
        # Each open column of a columnar file holds pages of its own. So all but a few columns
        # of numbers are read ahead, some at a time, and wait for the rest.
        width = limits.COLUMNS_AT_ONCE
        plain = [name for name, field in schema.items() if is_plain(field.type)]
        ahead = plain[: max(0, len(schema) - width)] if reader.columnar else []
        groups = [ahead[first : first + width] for first in range(0, len(ahead), width)]
        rest = list(schema.keys() - ahead) if ahead else list(schema)
        held_bytes = sum(max(1, schema[name].type.bit_width // 8) for name in ahead)
        step = max(1024, _HELD_BYTES // held_bytes if ahead else len(rows))
        for first in range(0, len(rows), step):
            part = rows[first : first + step].astype(np.int64, copy=False)
            held = [deque(reader.scan(part, group)) for group in groups]
            with closing(reader.scan(part, rest)) as batches:
                for columns in _aligned(batches, held, max(1024, (2 << 20) // max(1, held_bytes))):
                    yield to_block(columns, fields, vectors)

    def share_passes(self, part: int, parts: int, all_gather: Callable[[Any], list[Any]]) -> None:
        names = None if self._fields is None else list(map(str, columns_of(self._fields)))
        self._reader.cooperate(part, parts, all_gather, names)

    def sampled_identity(self) -> str:
        return self._reader.signature()

    def identity(self) -> Any:
        return self._reader.identity()

    def cache_identity(self) -> Any:
        return self._reader


def _aligned(batches: Iterator[Any], held: list[deque[Any]], most: int) -> Iterator[dict[str, Any]]:
    """Yield the columns of the same rows from `batches` and from each of `held`."""
    for batch in batches:
        queues = [*held, deque([batch])]
        while queues[-1]:
            heads = [queue.popleft() for queue in queues]
            count = min(most if held else len(batch), *map(len, heads))
            columns: dict[str, Any] = {}
            for queue, head in zip(queues, heads, strict=True):
                columns.update(zip(head.schema.names, head.slice(0, count).columns, strict=True))
                if len(head) > count:
                    queue.appendleft(head.slice(count))
            yield columns
        if held:
            pa.default_memory_pool().release_unused()


class FrameSource(Source):
    """Rows by position, whatever the index says."""

    def __init__(self, frame: pd.DataFrame, fields: Fields | None) -> None:
        if not frame.columns.is_unique:
            raise ValueError("The DataFrame has several columns of one name. Rename them.")
        fields = {name: name for name in frame} if fields is None else fields
        texts = {str(name): name for name in frame}
        self._fields = _renamed(fields, lambda asked: match(asked, list(texts), "The DataFrame"))
        self._length = len(frame)
        self._series = {name: frame[texts[name]] for name in columns_of(self._fields)}
        self._types = {name: _arrow_type(series) for name, series in self._series.items()}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Index) -> Blocks:
        step = max(1024, (1 << 19) // max(32, len(self._series)))
        parts = (rows[first : first + step] for first in range(0, len(rows), step))
        if None in self._types.values():
            yield from (Unread(self._row, part) for part in parts)
            return
        schema = {n: pa.field(n, self._types[n], s.hasnans) for n, s in self._series.items()}
        vectors = _vectors(self._fields, schema)
        for part in parts:
            columns = {
                n: _arrow(s.array.take(part), self._types[n]) for n, s in self._series.items()
            }
            yield to_block(columns, self._fields, vectors)

    def _row(self, number: int) -> Any:
        row = {name: _plain(series.array[number]) for name, series in self._series.items()}
        return select(row, self._fields)

    def sampled_identity(self) -> str:
        return sampled_digest(self._length, self._row)

    def identity(self) -> Any:
        held = self._series.items()
        return [(n, str(s.dtype), released_fingerprint(s.to_numpy())) for n, s in held]

    def cache_identity(self) -> Any:
        return self._fields, [series.array for series in self._series.values()]


def _renamed(fields: Fields, resolve: Callable[[list[str]], list[str]]) -> Fields:
    asked = columns_of(fields)
    real = dict(zip(asked, resolve(list(map(str, asked))), strict=True))
    return {
        key: [real[name] for name in held] if isinstance(held, list) else real[held]
        for key, held in fields.items()
    }


def _vectors(fields: Fields, schema: dict[str, pa.Field]) -> dict[Any, Any]:
    lists = {key: held for key, held in fields.items() if isinstance(held, list)}
    return {key: vector_dtype(key, [schema[name] for name in held]) for key, held in lists.items()}


def _arrow_type(series: pd.Series[Any]) -> pa.DataType | None:
    """Return the type of a column of numbers or text, or None if it holds other objects."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return _arrow_type(series.dtype.categories.to_series())
    if series.dtype.kind in "biuf":
        return pa.from_numpy_dtype(getattr(series.dtype, "numpy_dtype", series.dtype))
    return pa.large_string() if pd.api.types.infer_dtype(series) == "string" else None


def _arrow(values: Any, kind: pa.DataType) -> pa.Array:
    column = pa.array(pd.Series(values), from_pandas=True)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.cast(kind)


def _plain(value: Any) -> Any:
    """Give a number the type that it has in a packed row."""
    return value.item() if isinstance(value, np.int64 | np.float64 | np.bool_) else value
