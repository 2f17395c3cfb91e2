"""JSON Lines, and JSON documents that are an array of rows or an object keyed by row."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import reduce
from itertools import chain, islice, starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.cells import encoded, is_json, json_type
from partition._sources.tables.file_reader import Indices, RawRows, RecordBatches, as_record
from partition._sources.tables.infer import json_types
from partition._sources.tables.infer.json_layout import find_rows
from partition._sources.tables.keywords import AskedType, Keywords, Layout, ambiguous
from partition._sources.tables.text.chunk_reader import ChunkReader, line_syntax
from partition._sources.tables.text.indexing import RowIndex, TextChunk
from partition._sources.tables.text.json_outline import (
    check_parts,
    commas_in,
    index_members,
    too_deep,
)
from partition._sources.tables.text.splitting import RowSpans
from partition._sources.tables.text.stream import Text
from partition._sources.tables.text.syntax import Syntax

_MOST_ROWS = 4096
_RAW_BYTES = 64 << 10  # of text at a time, since Python keeps much of what its objects took
_DECODER = json.JSONDecoder()


class _Column(NamedTuple):
    form: json_types.Form = json_types.NULL
    present: int = 0

    def then(self, later: "_Column") -> "_Column":
        return _Column(json_types.merge(self.form, later.form), self.present + later.present)


class JsonRows(ChunkReader):
    finds_names_late = True
    columns: dict[str, _Column] | None = None

    @abstractmethod
    def _spans(self, data: bytes) -> tuple[Indices, Indices]:
        """Return where each row of a chunk starts and stops."""

    def _row_parser(self) -> Callable[[bytes], object]:
        return _loads

    def _parse(
        self, chunk: TextChunk, data: bytes, rows: Indices | slice, most: int = _MOST_ROWS
    ) -> Iterator[list[object]]:
        """Yield these rows of a chunk, `most` at a time."""
        starts, stops = (edges[rows] for edges in self._spans(data))
        for at in range(0, len(starts), most):
            spans = (edges[at : at + most].tolist() for edges in (starts, stops))
            yield self._parse_spans(chunk, data, zip(*spans, strict=True))

    def _parse_spans(
        self, chunk: TextChunk, data: bytes, spans: Iterable[tuple[int, int]]
    ) -> list[object]:
        def where(start: int, within: int = 1) -> str:
            line = chunk.lines + data.count(b"\n", 0, start) + within
            return f"{self.file.label}, line {line}"

        parse, long, rows = self._row_parser(), 2 * limits.MAX_JSON_PARTS, []
        for start, stop in spans:
            if stop - start > long:
                check_parts(data[start:stop], where(start))
            try:
                rows.append(parse(data[start:stop]))
            except RecursionError:
                raise too_deep(self.file.label) from None
            except ValueError as error:
                raise ValueError(
                    f"{where(start, getattr(error, 'lineno', 1))}: not valid JSON "
                    f"({getattr(error, 'msg', error)}). If the file is truncated, copy it again."
                ) from None
        return rows

    def records(self, rows: Indices, names: Sequence[str] | None) -> RawRows:
        for chunk, data, local in self.read_rows(rows):
            for found in self._parse(chunk, data, local, 1 + chunk.rows * _RAW_BYTES // chunk.size):
                if names is not None:
                    found = [{n: r[n] for n in names if n in r} for r in map(as_record, found)]
                yield found

    def early_names(self) -> list[str]:
        if self.columns is not None or not self.count():
            return list(self.columns or ())
        return [name for rows in self.records(np.arange(1), None) for name in as_record(rows[0])]

    def names(self) -> list[str]:
        self.infer_types(())
        return list(self.columns or ())

    def infer_types(self, names: Sequence[str]) -> None:
        if self.columns is None:
            self._learn_types(names)

    def scan_types(self, start: int, stop: int, names: Sequence[str]) -> dict[str, _Column]:
        columns: dict[str, _Column] = {}
        for chunk, data in self.read_share(start, stop):
            for rows in self._parse(chunk, data, slice(None)):
                for name, values in json_types.by_key(list(map(as_record, rows))).items():
                    try:
                        form = json_types.form_of(values)
                    except RecursionError:
                        raise too_deep(self.file.label) from None
                    more = _Column(form, len(values) - values.count(None))
                    columns[name] = columns.get(name, _Column()).then(more)
                limits.check_width(len(columns), self.file.label)
        return columns

    def accept_types(self, found: list[dict[str, _Column]], names: Sequence[str]) -> None:
        self.columns = {}
        for part in found:
            for name, more in part.items():
                self.columns[name] = self.columns.get(name, _Column()).then(more)

    def field(self, name: str) -> pa.Field:
        form, present = (self.columns or {})[name]
        return pa.field(name, json_types.arrow_type(form)).with_nullable(present < self.count())

    @staticmethod
    def form_in(readers: Sequence["JsonRows"], name: str) -> json_types.Form:
        return reduce(json_types.merge, ((reader.columns or {})[name].form for reader in readers))

    @classmethod
    def settle(cls, readers: Sequence["JsonRows"], name: str, asked: AskedType) -> pa.Field:
        held = [reader.columns or {} for reader in readers]
        form = cls.form_in(readers, name)
        if form == json_types.ROUNDED:
            raise ambiguous(
                f"{readers[0].file.label}: column {name!r} holds floats and long integers, "
                "which float64 would round.",
                {"to round them": {"dtype": {name: "float64"}}, "to keep them": {"raw": True}},
            )
        for columns in held:
            columns[name] = columns[name]._replace(form=form)
        kind = json_types.arrow_type(form) if json_types.fits_arrow(form) else json_type(form)
        pairs = zip(readers, held, strict=True)
        return pa.field(name, kind, any(c[name].present < r.count() for r, c in pairs))

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        present = sum((self.columns or {})[name].present for name in schema.names)
        limits.check_density(len(schema), self.count(), present, self.file.label)
        step = max(1, limits.BATCH_BYTES // (8 * len(schema)))  # absent values take room too
        # A batch costs time for each column, and a chunk holds few rows where there are many.
        gather = min(1 + len(schema) // 1000, 8)
        with closing(self.read_rows(rows)) as chunks:
            parts = chain.from_iterable(starmap(self._parse, chunks))
            while found := _drained(islice(parts, gather)):
                while found:
                    batch = self._batch(list(map(as_record, found[:step])), schema)
                    del found[:step]
                    yield batch

    def _batch(self, records: list[dict[str, object]], schema: pa.Schema) -> pa.RecordBatch:
        columns = []
        for name, kind in zip(schema.names, schema.types, strict=True):
            values, form = [record.get(name) for record in records], (self.columns or {})[name].form
            try:
                columns.append(
                    encoded(values, kind) if is_json(kind) else json_types.column(values, form)
                )
            except (UnicodeError, OverflowError) as error:
                raise self.file.damaged("JSON", error) from None
        return pa.RecordBatch.from_arrays(columns, names=schema.names)


def _loads(data: bytes) -> object:
    """Return what `json.loads` does, without its two searches for spaces where there are none."""
    text = data.decode()
    if text[:1] != "{" or text[-1] != "}":
        return _DECODER.decode(text)
    value, end = _DECODER.raw_decode(text)
    return value if end == len(text) else _DECODER.decode(text)


def _keyed_row(member: bytes) -> dict[str, object]:
    value = as_record(_loads(b"{" + member + b"}"))
    if not value:
        raise ValueError("a comma with no member after it")
    ((key, held),) = value.items()
    fields = as_record(held)
    if "key" in fields:
        fields = {"key.1" if name == "key" else name: v for name, v in fields.items()}
    return {"key": key, **fields}


def _drained(parts: Iterable[list[object]]) -> list[object]:
    """Move the rows into one list, so that their parser does not keep a long one alive."""
    rows: list[object] = []
    for part in parts:
        rows += part
        part.clear()
    return rows


class JsonLines(JsonRows):
    format = "jsonl"

    def __init__(self, text: Text) -> None:
        super().__init__(text, line_syntax(text), text.start)

    def _spans(self, data: bytes) -> tuple[Indices, Indices]:
        spans = RowSpans(data, self.syntax, True)
        return spans.starts, spans.stops


class JsonDocument(JsonRows):
    format = "json"
    _is_divisible = False  # only from the top can one tell whether a comma is inside a string

    def __init__(self, text: Text, keywords: Keywords) -> None:
        opening, self._path = find_rows(text, keywords)
        lines = 0
        for offset, data in text.pieces(0, 1 << 16):
            lines += data.count(b"\n", 0, opening - offset)
            if offset + len(data) > opening:
                break
        super().__init__(text, Syntax(), opening, lines)
        self._is_keyed = text.read(opening, 1) == b"{"

    def _index(self, syntax: Syntax, start: int, stop: int | None) -> RowIndex:
        return index_members(self.text, self._start, self._path is None)

    def _spans(self, data: bytes) -> tuple[Indices, Indices]:
        commas = commas_in(data, self.file.label)
        return np.append(0, commas + 1), np.append(commas, len(data))

    def _row_parser(self) -> Callable[[bytes], object]:
        return _keyed_row if self._is_keyed else _loads

    def decisions(self) -> Layout:
        path = {} if self._path is None else {"record_path": self._path}
        return super().decisions() | {"orient": "index" if self._is_keyed else "records"} | path
