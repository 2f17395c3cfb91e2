"""What Parquet and Arrow files have in common: a schema, which does not say where nulls are."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import conform, has_no_nan, normalise
from partition._sources.tables.file_reader import Indices, Reader, RecordBatches
from partition._sources.tables.files import File


class TypedReader(Reader):
    columnar = True

    def __init__(self, file: File, schema: pa.Schema) -> None:
        limits.check_width(len(schema), file.label)
        self.file = file
        self.types = {field.name: normalise(field.type) for field in schema}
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

    def infer_types(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self._nullable]:
            with self.file.unchanged():
                found = self.find_nulls(unknown)
            self._nullable.update({name: name in found for name in unknown})

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self.types[name]).with_nullable(self._nullable[name])


def picked(batches: Iterable[pa.RecordBatch], rows: Indices, mapped: bool = False) -> RecordBatches:
    """Yield these sorted rows of consecutive batches, and read no batch beyond the last."""
    seen = 0
    for batch in batches:
        low, high = np.searchsorted(rows, (seen, seen + len(batch)))
        if low < high and mapped:
            batch.validate(full=True)  # `take` trusts the offsets that it is given
        if low < high:
            is_whole = high - low == len(batch) and not mapped
            yield batch if is_whole else _take(batch, rows[low:high] - seen)
        if high == len(rows):
            return
        seen += len(batch)


def _take(batch: pa.RecordBatch, rows: Indices) -> pa.RecordBatch:
    """Return some rows of a batch, in memory of their own."""
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:
        # View types have no `take`.
        span = batch.slice(rows[0], rows[-1] - rows[0] + 1)
        arrays = [conform(column, normalise(column.type)) for column in span.columns]
        return pa.RecordBatch.from_arrays(arrays, names=batch.schema.names).take(rows - rows[0])
