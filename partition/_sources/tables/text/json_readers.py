"""JSON Lines, and JSON documents that are an array of rows or an object keyed by row."""

import json
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices, RecordBatches
from partition._sources.tables.infer import json_types
from partition._sources.tables.infer.json_layout import find_rows
from partition._sources.tables.options import Options
from partition._sources.tables.text.chunk_reader import ChunkReader, line_syntax
from partition._sources.tables.text.json_outline import Commas, index_members, too_deep
from partition._sources.tables.text.row_index import Chunk, RowIndex
from partition._sources.tables.text.splitting import Split, Syntax
from partition._sources.tables.text.stream import Text

Record = dict[str, Any]


class _Column(NamedTuple):
    form: json_types.Form = json_types.NULL
    present: int = 0

    def then(self, later: "_Column") -> "_Column":
        return _Column(json_types.merge(self.form, later.form), self.present + later.present)


class _Json(ChunkReader):
    finds_names_late = True
    columns: dict[str, _Column] | None = None
    _brackets = b"", b""  # what makes a row's text a JSON value

    @abstractmethod
    def _spans(self, data: bytes) -> tuple[Indices, Indices]:
        """Return where each row of a chunk starts and stops."""

    def _record(self, value: Any) -> Record:
        return value if isinstance(value, dict) else {"value": value}

    def _records(self, chunk: Chunk, data: bytes, rows: Indices | slice) -> list[Record]:
        starts, stops = (edges[rows].tolist() for edges in self._spans(data))
        (left, right), records = self._brackets, []
        decode = json.JSONDecoder().decode
        for start, stop in zip(starts, stops, strict=True):
            try:
                records.append(self._record(decode((left + data[start:stop] + right).decode())))
            except RecursionError:
                raise too_deep(self.file.label) from None
            except ValueError as error:
                line = chunk.lines + data.count(b"\n", 0, start) + getattr(error, "lineno", 1)
                raise ValueError(
                    f"{self.file.label}, line {line}: not valid JSON "
                    f"({getattr(error, 'msg', error)}). If the file is truncated, copy it again."
                ) from None
        return records

    def names(self) -> list[str]:
        self.infer_types(())
        return list(self.columns or ())

    def infer_types(self, names: Sequence[str]) -> None:
        if self.columns is None:
            self._learn_types(names)

    def scan_types(self, start: int, stop: int, names: Sequence[str]) -> dict[str, _Column]:
        columns: dict[str, _Column] = {}
        for chunk, data in self.read_share(start, stop):
            found = json_types.by_key(self._records(chunk, data, slice(None)))
            limits.check_width(len(found.keys() | columns.keys()), self.file.label)
            for name, values in found.items():
                try:
                    more = _Column(json_types.form_of(values), len(values) - values.count(None))
                except RecursionError:
                    raise too_deep(self.file.label) from None
                columns[name] = columns.get(name, _Column()).then(more)
        return columns

    def accept_types(self, found: list[Any], names: Sequence[str]) -> None:
        self.columns = {}
        for part in found:
            for name, more in part.items():
                self.columns[name] = self.columns.get(name, _Column()).then(more)

    def field(self, name: str) -> pa.Field:
        form, present = (self.columns or {})[name]
        return pa.field(name, json_types.arrow_type(form)).with_nullable(present < self.count())

    @classmethod
    def settle(cls, readers: Sequence["_Json"], name: str, quiet: bool) -> pa.Field:
        held = [reader.columns or {} for reader in readers]
        form = reduce(json_types.merge, (columns[name].form for columns in held))
        if json_types.is_mixed(form) and not quiet:
            warnings.warn(
                f"{readers[0].file.label}: column {name!r} holds values of several kinds, which "
                "are read as their JSON text. Pass dtype=str to confirm that.",
                stacklevel=2,
            )
        for columns in held:
            columns[name] = columns[name]._replace(form=form)
        return super().settle(readers, name, quiet)

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        forms = {name: (self.columns or {})[name].form for name in schema.names}
        step = max(1, limits.BATCH_BYTES // (8 * len(forms)))  # absent values take room too
        for chunk, data, local in self.read_rows(rows):
            records = self._records(chunk, data, local)
            for first in range(0, len(records), step):
                yield self._batch(records[first : first + step], forms)

    def _batch(self, records: list[Record], forms: dict[str, Any]) -> pa.RecordBatch:
        try:
            columns = [json_types.column([r.get(n) for r in records], f) for n, f in forms.items()]
        except (UnicodeError, OverflowError) as error:
            raise self.file.damaged("JSON", error) from None
        return pa.RecordBatch.from_arrays(columns, names=list(forms))


class JsonLines(_Json):
    format = "jsonl"

    def __init__(self, text: Text) -> None:
        super().__init__(text, line_syntax(text), text.start)

    def _spans(self, data: bytes) -> tuple[Indices, Indices]:
        split = Split(data, self.syntax, True)
        return split.starts, split.stops


class JsonDocument(_Json):
    format = "json"
    _is_divisible = False  # only from the top can one tell whether a comma is inside a string

    def __init__(self, text: Text, options: Options) -> None:
        opening, self._path = find_rows(text, options)
        lines = 0
        for offset, data in text.pieces(0, 1 << 16):
            lines += data.count(b"\n", 0, opening - offset)
            if offset + len(data) > opening:
                break
        super().__init__(text, Syntax(), opening, lines)
        self._is_keyed = text.read(opening, 1) == b"{"
        if self._is_keyed:
            self._brackets = b"{", b"}"

    def _index(self, syntax: Syntax, start: int, stop: int | None) -> RowIndex:
        return index_members(self.text, self._start, self._path is None)

    def _spans(self, data: bytes) -> tuple[Indices, Indices]:
        commas = Commas(self.file.label).find(data)[0]
        return np.append(0, commas + 1), np.append(commas, len(data))

    def _record(self, value: Any) -> Record:
        if not self._is_keyed:
            return super()._record(value)
        if not value:
            raise ValueError("a comma with no member after it")
        ((key, held),) = value.items()
        fields = super()._record(held)
        if "key" in fields:
            fields = {"key.1" if name == "key" else name: v for name, v in fields.items()}
        return {"key": key, **fields}

    def decisions(self) -> dict[str, Any]:
        path = {} if self._path is None else {"record_path": self._path}
        return super().decisions() | {"orient": "index" if self._is_keyed else "records"} | path
