"""What Parquet and Arrow files have in common: a schema, which does not say where nulls are."""

import json
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition._io import File
from partition._sources.tables import limits
from partition._sources.tables.arrow_types import conform, has_no_nan, normalise
from partition._sources.tables.file_reader import FileReader, Indices, RawRows, RecordBatches

_MOST_RECORDS = 4096


class TypedReader(FileReader):
    def __init__(self, file: File, schema: pa.Schema) -> None:
        limits.check_width(len(schema), file.label)
        self.file = file
        self.schema = schema
        self.types = {field.name: _shaped(field) for field in schema}
        if len(self.types) < len(schema):
            name = Counter(schema.names).most_common(1)[0][0]
            raise ValueError(f"{file.label} has several columns named {name!r}. Rename them.")
        self._nullable = {
            field.name: field.nullable
            for field in schema
            if not (field.nullable and has_no_nan(self.types[field.name]))
        }

    def names(self) -> list[str]:
        return list(self.types)

    @abstractmethod
    def find_nulls(self, names: Sequence[str]) -> set[str]:
        """Return those of these flat columns that hold a null."""

    @abstractmethod
    def read(self, rows: Indices, names: Sequence[str]) -> RecordBatches:
        """Yield these sorted rows in the file's own types."""

    def infer_types(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self._nullable]:
            with self.file.unchanged():
                found = self.find_nulls(unknown)
            self._nullable.update({name: name in found for name in unknown})

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self.types[name]).with_nullable(self._nullable[name])

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        return self.read(rows, schema.names)

    def records(self, rows: Indices, names: Sequence[str] | None) -> RawRows:
        own = [name for name in (self.types if names is None else names) if name in self.types]
        for batch in self.read(rows, own or self.names()[:1]):
            for start in range(0, len(batch), _MOST_RECORDS):
                yield batch.slice(start, _MOST_RECORDS).select(own).to_pylist()


def _shaped(field: pa.Field) -> pa.DataType:
    """Return a column's type. Hugging Face stores `Array2D` as plain lists, with a shape aside."""
    kind, notes = normalise(field.type), field.metadata or {}
    name, note = notes.get(b"ARROW:extension:name", b""), notes.get(b"ARROW:extension:metadata")
    if isinstance(field.type, pa.ExtensionType):  # once `datasets` is imported
        name, note = field.type.extension_name.encode(), field.type.__arrow_ext_serialize__()
    if not note or not re.fullmatch(rb"datasets\..*Array\dDExtensionType", name):
        return kind
    shape = json.loads(note)[0]
    for _ in shape:
        kind = kind.value_type
    for size in reversed(shape):
        kind = pa.large_list(kind) if size is None else pa.list_(kind, size)
    return kind


def picked(batches: Iterable[pa.RecordBatch], rows: Indices, mapped: bool = False) -> RecordBatches:
    """Yield these sorted rows of consecutive batches, and read no batch beyond the last."""
    seen = 0
    for batch in batches:
        low, high = np.searchsorted(rows, (seen, seen + len(batch)))
        if low < high:
            batch.validate(full=mapped)  # `take` trusts the lengths and offsets that it is given
            is_whole = high - low == len(batch) and not mapped
            yield batch if is_whole else _take(batch, rows[low:high] - seen)
        if high == len(rows):
            return
        seen += len(batch)


def _take(batch: pa.RecordBatch, rows: Indices) -> pa.RecordBatch:
    """Return some rows of a batch, in memory of their own."""
    try:
        # Arrow would check the same indices again for every column.
        return pc.take(batch, rows.astype(np.min_scalar_type(len(batch))), boundscheck=False)
    except pa.ArrowNotImplementedError:
        if batch.num_columns > 1:
            columns = [_take(batch.select([n]), rows).column(0) for n in range(batch.num_columns)]
            return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)
        # View types have no `take`.
        span = batch.column(0).slice(rows[0], rows[-1] - rows[0] + 1)
        column = conform(span, normalise(span.type)).take(rows - rows[0])
        return pa.RecordBatch.from_arrays([column], names=batch.schema.names)
