"""What is done to a file's batches on their way out of a table."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import conform
from partition._sources.tables.file_reader import Reader, RecordBatches
from partition._sources.tables.files import File


def checked(
    reader: Reader, source: Generator[Any, None, None], rows: int, confirm: Callable[[], None]
) -> Iterator[tuple[int, Any]]:
    """Yield each batch with the count of rows before it, if the file is whole and unchanged."""
    done = 0
    with reader.file.unchanged(), closing(source):
        for batch in source:
            # The caller may stop at its last row, so the check cannot wait for the end.
            after = done + len(batch)
            if reader.file.is_local:
                reader.file.verify()
            if after >= rows:
                confirm()
            yield done, batch
            done = after
        if done != rows:
            raise reader.file.damaged(reader.format, "it has fewer rows than it declares")


def conformed(file: File, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return a batch in the table's types, with its folders' values and nulls for what it lacks."""
    if batch.schema.equals(schema):
        return batch
    found = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for field in schema:
        array = found.get(field.name)
        if array is None:
            array = pa.repeat(pa.scalar(file.hive.get(field.name)), len(batch))
        try:
            arrays.append(conform(array, field.type))
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(
                f"{file.label}: column {field.name!r} cannot be read as {field.type}: "
                f"{error}. Pass a dtype that holds its values."
            ) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema) if arrays else batch


def blanks(rows: int) -> RecordBatches:
    """Yield rows of a file that has none of the columns asked for."""
    for start in range(0, rows, 1 << 16):
        yield pa.record_batch({"": pa.nulls(min(1 << 16, rows - start))}).select([])


def small(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    large = batch.get_total_buffer_size() > 2 * limits.BATCH_BYTES
    if large and len(batch) > 1 and batch.nbytes > 2 * limits.BATCH_BYTES:
        yield from small(batch.slice(0, len(batch) // 2))
        yield from small(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch
