"""A Table as a source."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from partition._order.shuffles import Index
from partition._sources.columns import to_block, vectors_of
from partition._sources.frames import with_fields
from partition._sources.source import (
    Blocks,
    Fields,
    Frames,
    Source,
    Stripe,
    columns_of,
    renamed,
    select,
)
from partition._sources.tables import Table, limits, reader_of
from partition._sources.tables.arrow_types import has_no_nan, is_plain
from partition._sources.tables.frames import frames_of
from partition._store.block import Block
from partition._store.encoding import encode

_HELD_BYTES = 256 << 20


class TableSource(Source):
    is_sequential = is_table = True

    def __init__(self, table: Table, fields: Fields | None) -> None:
        self._reader, self._fields = reader_of(table), fields
        self.data, self.fields = table, fields
        self.is_parsed = self._reader.is_parsed

    def __len__(self) -> int:
        return self._reader.count()

    def _real_fields(self) -> Fields:
        if self._fields is None:
            return {name: name for name in self._reader.names}
        return renamed(self._fields, lambda asked: self._reader.resolve(list(map(str, asked))))

    def _typed_fields(self) -> tuple[Fields, dict[str, pa.Field]]:
        fields = self._real_fields()
        return fields, {field.name: field for field in self._reader.schema(columns_of(fields))}

    def read(self, rows: Index) -> Blocks:
        rows = rows.astype(np.int64, copy=False)
        if self._reader.raw:
            fields = self._real_fields() if self._fields else {}
            with closing(self._reader.records(rows, columns_of(fields) or None)) as found:
                records = chain.from_iterable(found)
                yield from encode((select(row, fields) for row in records) if fields else records)
            return
        fields, schema = self._typed_fields()
        yield from self._blocks(fields, vectors_of(fields, schema, self._reader.why_text), rows)

    def _blocks(self, fields: Fields, vectors: dict[Any, Any], rows: Index) -> Blocks:
        schema = {field.name: field for field in self._reader.schema(columns_of(fields))}
        with closing(self._columns(rows, schema)) as found:
            yield from (to_block(columns, fields, vectors) for columns in found)

    def plain_sample(self) -> Block | None:
        if self._reader.raw:
            return None
        fields, schema = self._typed_fields()
        vectors = vectors_of(fields, schema, self._reader.why_text)
        singles = (schema[name] for key, name in fields.items() if key not in vectors)
        if not all(is_plain(f.type) and not (f.nullable and has_no_nan(f.type)) for f in singles):
            return None
        zeros = {n: pa.array(np.zeros(1, f.type.to_pandas_dtype())) for n, f in schema.items()}
        return to_block(zeros, fields, vectors)

    def stripes(self, part: int, parts: int) -> list[Stripe]:
        # A row group is decoded from its beginning, however few of its rows are wanted.
        if not self._reader.is_local_parquet:
            return []
        fields, schema = self._typed_fields()
        if len(schema) < 2 * parts:
            return []
        vectors = vectors_of(fields, schema, self._reader.why_text)
        members = [
            (key, n) for key in fields for n in range(len(fields[key]) if key in vectors else 1)
        ]
        own = members[len(members) * part // parts : len(members) * (part + 1) // parts]
        stripes = []
        for first in range(0, len(own), limits.COLUMNS_AT_ONCE):
            spans: dict[Any, slice] = {}
            for key, n in own[first : first + limits.COLUMNS_AT_ONCE]:
                spans[key] = slice(spans[key].start if key in spans else n, n + 1)
            some = {
                key: fields[key][span] if key in vectors else fields[key]
                for key, span in spans.items()
            }
            stripes.append(Stripe(partial(self._blocks, some, vectors), spans))
        return stripes

    def frames(self, rows: Index, next_size: Callable[[], int]) -> Frames:
        (fields, schema), rows = self._typed_fields(), rows.astype(np.int64, copy=False)
        with closing(frames_of(self._reader, rows, schema, self._columns, next_size)) as found:
            yield from (f if self._fields is None else with_fields(f, fields) for f in found)

    def _columns(
        self, rows: Any, schema: dict[str, pa.Field]
    ) -> Generator[dict[str, Any], None, None]:
        reader = self._reader
        # Each open column of a columnar file holds pages of its own. So all but a few columns
        # of numbers are read ahead, some at a time, and wait for the rest.
        width = limits.COLUMNS_AT_ONCE
        plain = [name for name, field in schema.items() if is_plain(field.type)]
        ahead = plain[: max(0, len(schema) - width)] if reader.columnar else []
        groups = [ahead[first : first + width] for first in range(0, len(ahead), width)]
        rest = sorted(schema.keys() - ahead) if ahead else list(schema)
        held_bytes = _width([schema[name] for name in ahead])
        step = max(1024, _HELD_BYTES // held_bytes if ahead else len(rows))
        most = max(1024, (2 << 20) // held_bytes) if ahead else len(rows)
        if reader.columnar and plain and not ahead:  # a vector is made within the CPU's cache
            most = (3 << 19) // _width([schema[name] for name in plain])
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            held = [deque(reader.scan(part, group)) for group in groups]
            with closing(reader.scan(part, rest)) as batches:
                yield from _aligned(batches, held, most)

    def share_passes(self, part: int, parts: int, all_gather: Callable[[Any], list[Any]]) -> None:
        names = None if self._fields is None else list(map(str, columns_of(self._fields)))
        self._reader.expect_types(names)
        if parts > 1:
            self._reader.cooperate(part, parts, all_gather, names)

    def sampled_identity(self) -> str:
        return self._reader.signature()

    def content(self) -> Any:
        return self._reader.signature(), self._reader.request()

    def identity(self) -> Any:
        return self._reader.identity()

    def cache_identity(self) -> Any:
        return self._reader


def _width(fields: list[pa.Field]) -> int:
    """Return the bytes of a row of plain columns."""
    return sum(max(1, field.type.bit_width // 8) for field in fields)


def _aligned(batches: Iterator[Any], held: list[deque[Any]], most: int) -> Iterator[dict[str, Any]]:
    """Yield the columns of the same rows from `batches` and from each of `held`."""
    for batch in batches:
        queues = [*held, deque([batch])]
        while queues[-1]:
            heads = [queue.popleft() for queue in queues]
            count = min(most, *map(len, heads))
            columns: dict[str, Any] = {}
            for queue, head in zip(queues, heads, strict=True):
                columns.update(zip(head.schema.names, head.slice(0, count).columns, strict=True))
                if len(head) > count:
                    queue.appendleft(head.slice(count))
            yield columns
        if held:
            pa.default_memory_pool().release_unused()
