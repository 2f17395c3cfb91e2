"""A Table as a source."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from partition._sources.columns import to_block, vectors_of
from partition._sources.frames import with_fields
from partition._sources.source import Blocks, Fields, Frames, columns_of, renamed, select
from partition._sources.tables import Table, reader_of
from partition._sources.tables.arrow_types import has_no_nan, is_plain
from partition._sources.tables.frames import columns_of_lists, frames, may_have_lists
from partition._store.block import Block
from partition._store.encoding import encode
from partition._store.list_array import ListPath
from partition._store.spans import Index


class TableSource:
    def __init__(self, table: Table, fields: Fields | None) -> None:
        self.data = table
        self.fields = fields
        self._reader = reader_of(table)

    def __len__(self) -> int:
        return self._reader.count()

    def _real_fields(self) -> Fields:
        if self.fields is None:
            return {name: name for name in self._reader.names}
        return renamed(self.fields, lambda asked: self._reader.resolve(list(map(str, asked))))

    def scan(self, rows: Index) -> Blocks:
        read = self._records if self._reader.raw else self._columns
        return read(rows.astype(np.int64, copy=False))

    def _records(self, rows: NDArray[np.int64]) -> Blocks:
        fields = self._real_fields() if self.fields else None
        with closing(self._reader.records(rows, columns_of(fields or {}) or None)) as found:
            records = chain.from_iterable(found)
            yield from encode((select(row, fields) for row in records) if fields else records)

    def _columns(self, rows: NDArray[np.int64]) -> Blocks:
        fields = self._real_fields()
        schema = {field.name: field for field in self._reader.schema(columns_of(fields))}
        vectors = vectors_of(fields, schema, self._reader.why_text)
        with closing(self._reader.scan(rows, list(schema))) as batches:
            for batch in batches:
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield to_block(columns, fields, vectors)

    def frames(self, rows: Index, next_size: Callable[[], int]) -> Frames:
        """Yield these rows, which ascend, as pandas has them."""
        fields = self._real_fields()
        rows = rows.astype(np.int64, copy=False)
        with closing(frames(self._reader, rows, columns_of(fields), next_size)) as found:
            for frame in found:
                yield frame if self.fields is None else with_fields(frame, fields)

    def list_paths(self) -> list[ListPath]:
        """Return the fields in which the file has lists, and its rows have arrays for them."""
        if not may_have_lists(self._reader):
            return []
        fields = {k: held for k, held in self._real_fields().items() if not isinstance(held, list)}
        nested = columns_of_lists(self._reader, columns_of(fields))
        return [(key,) for key, name in fields.items() if name in nested]

    def columns_of_numbers(self) -> Fields:
        """Return each field's columns, if they are numbers of one type in Parquet, with no null."""
        if self._reader.raw or self._reader.decisions()["format"] != "parquet":
            return {}
        fields = {
            key: held if isinstance(held, list) else [held]
            for key, held in self._real_fields().items()
        }
        for names in fields.values():
            schema = self._reader.schema(names)
            kind = schema[0].type
            is_holed = has_no_nan(kind) and any(field.nullable for field in schema)
            if is_holed or not is_plain(kind) or len(set(schema.types)) > 1:
                return {}
        return fields

    def zeros(self) -> Block:
        """Return a sample of such a table, without reading one."""
        fields = self._real_fields()
        schema = {field.name: field for field in self._reader.schema(columns_of(fields))}
        columns = {
            name: pa.array(np.zeros(1, f.type.to_pandas_dtype())) for name, f in schema.items()
        }
        return to_block(columns, fields, vectors_of(fields, schema))

    def survey(self, part: int, parts: int, all_gather: Callable[[Any], list[Any]]) -> None:
        """Do a part of the passes over the whole file that count its rows and decide its types."""
        names = None if self.fields is None else list(map(str, columns_of(self.fields)))
        self._reader.expect_types(names)
        if parts > 1:
            self._reader.cooperate(part, parts, all_gather, names)
