"""Sources that have columns: a Table or a DataFrame."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._folds.shuffles import Index
from partition._loading.sources import (
    Fields,
    Items,
    Source,
    Written,
    columns_of,
    sampled_signature,
    select,
)
from partition._ranks.team import Team
from partition._sources.tables import Table, cells
from partition._sources.tables import limits as table_limits
from partition._sources.tables.names import match
from partition._store.columns import ColumnPacker
from partition._store.fingerprint import fingerprint
from partition._store.records import STRETCH
from partition._store.segment import Segment
from partition._store.writer import Writer


class _Columns(Source):
    packs_itself = True
    _columns_at_once: int | None = None

    @cached_property
    def _packer(self) -> ColumnPacker:
        fields = self._real_fields()
        return ColumnPacker(fields, self._schema(list(dict.fromkeys(columns_of(fields)))), cells)

    @abstractmethod
    def _real_fields(self) -> Fields: ...

    @abstractmethod
    def _schema(self, names: list[str]) -> pa.Schema: ...

    @abstractmethod
    def _scan(self, rows: Index, names: Sequence[str]) -> Any:
        """Return a generator of small record batches."""

    def pack(self, writer: Writer, rows: Index, written: Written) -> None:
        packer = self._packer
        first, *later = packer.passes(self._columns_at_once)
        with closing(self._scan(rows, packer.names(first))) as batches:
            for batch in batches:
                for piece in packer.pieces(batch):
                    packer.append(writer, piece, first)
                    written(writer)
        for run in later:
            packer.fill(writer, self._scan(rows, packer.names(run)), run)
            written(writer)

    def items(self, rows: Index, turns: Index, folder: str | None) -> Items:
        # Rows are packed first, so that `load` gets the very dict that is the sample without it.
        packer, done = self._packer, 0
        first, *later = packer.passes(self._columns_at_once)
        writer = Writer(Segment.create(folder))
        if later:
            self.pack(writer, rows, lambda writer: None)
            yield from writer.finish().drain(turns)
            return
        with closing(self._scan(rows, packer.names(first))) as batches:
            for batch in batches:
                packer.append(writer, batch, first)
                stop = done + len(writer.sizes)
                if writer.nbytes > STRETCH or stop == len(rows):
                    for position, row in writer.finish().drain(turns[done:stop]):
                        yield done + position, row
                    writer, done = Writer(Segment.create(folder)), stop


class TableSource(_Columns):
    def __init__(self, table: Table, fields: Fields | None) -> None:
        self._rows, self._fields = table._reader, fields
        # Each open column of a columnar file holds pages of its own.
        self._columns_at_once = table_limits.COLUMNS_AT_ONCE if self._rows.columnar else None

    def __len__(self) -> int:
        return self._rows.count()

    def _real_fields(self) -> Fields:
        if self._fields is None:
            return {name: name for name in self._rows.names}
        asked = columns_of(self._fields)
        return _renamed(
            self._fields, dict(zip(asked, self._rows.resolve(list(map(str, asked))), strict=True))
        )

    def _schema(self, names: list[str]) -> pa.Schema:
        return self._rows.schema(names)

    def _scan(self, rows: Index, names: Sequence[str]) -> Any:
        return self._rows.scan(rows.astype(np.int64, copy=False), names)

    def cooperate(self, team: Team) -> None:
        names = None if self._fields is None else list(map(str, columns_of(self._fields)))
        self._rows.cooperate(team.rank, team.size, team.pool, names)

    def signature(self) -> str:
        return self._rows.signature()

    def identity(self) -> Any:
        return self._rows.identity()


class FrameSource(_Columns):
    """Rows by position, whatever the index says."""

    def __init__(self, frame: pd.DataFrame, fields: Fields | None) -> None:
        if not frame.columns.is_unique:
            raise ValueError("The DataFrame has several columns of one name. Rename them.")
        fields = {name: name for name in frame} if fields is None else fields
        texts = {str(name): name for name in frame}
        asked = columns_of(fields)
        real = dict(
            zip(asked, match(list(map(str, asked)), list(texts), "The DataFrame"), strict=True)
        )
        self._fields, self._length = _renamed(fields, real), len(frame)
        self._series = {name: frame[texts[name]] for name in real.values()}
        self._types = {name: _arrow_type(series) for name, series in self._series.items()}
        self.packs_itself = None not in self._types.values()

    def __len__(self) -> int:
        return self._length

    def _real_fields(self) -> Fields:
        return self._fields

    def _schema(self, names: list[str]) -> pa.Schema:
        return pa.schema([pa.field(n, self._types[n], self._series[n].hasnans) for n in names])

    def _scan(self, rows: Index, names: Sequence[str]) -> Any:
        step = max(1, min(4096, (1 << 19) // max(1, len(names))))
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            columns = [
                _arrow(self._series[name].array.take(part), self._types[name]) for name in names
            ]
            yield pa.RecordBatch.from_arrays(columns, names=names)

    def _row(self, number: int) -> Any:
        return select(
            {name: _plain(s.array[number]) for name, s in self._series.items()}, self._fields
        )

    def items(self, rows: Index, turns: Index, folder: str | None) -> Items:
        if self.packs_itself:
            return super().items(rows, turns, folder)
        return ((int(at), self._row(rows[at])) for at in np.argsort(turns))

    def signature(self) -> str:
        return sampled_signature(self._length, self._row)

    def identity(self) -> Any:
        return [(n, str(s.dtype), fingerprint(s.to_numpy())) for n, s in self._series.items()]


def _renamed(fields: Fields, real: dict[Any, str]) -> Fields:
    return {
        key: [real[name] for name in held] if isinstance(held, list) else real[held]
        for key, held in fields.items()
    }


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
