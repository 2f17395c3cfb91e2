"""Parquet, and Arrow IPC as a file (Feather) or a stream: typed, but silent on where nulls are."""

import json
import mmap
import re
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from partition._io import File
from partition._sources.tables import limits
from partition._sources.tables.arrow_types import conform, has_no_nan, is_plain, normalise
from partition._sources.tables.file_reader import (
    FileReader,
    Indices,
    RawRows,
    RecordBatches,
    by_group,
    side_by_side,
)

_MOST_RECORDS = 4096
_MOST_ROWS = 1 << 16
_NARROW = 24  # columns, which are read side by side
_OPEN_COLUMNS = 5  # at a time, of a wider table
_WAITING_BYTES = 256 << 20
# Earlier versions overrun this buffer, and give wrong values or crash (GH-43949 and GH-48311).
_BUFFER_BYTES = 1 << 16 if pa.cpp_version_info >= (23, 0, 1) else 0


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


def _picked(
    batches: Iterable[pa.RecordBatch], rows: Indices, mapped: bool = False
) -> RecordBatches:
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
        return pc.take(batch, rows.astype(np.min_scalar_type(len(batch) - 1)), boundscheck=False)
    except pa.ArrowNotImplementedError:
        if batch.num_columns > 1:
            columns = [_take(batch.select([n]), rows).column(0) for n in range(batch.num_columns)]
            return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)
        # View types have no `take`.
        span = batch.column(0).slice(rows[0], rows[-1] - rows[0] + 1)
        column = conform(span, normalise(span.type)).take(rows - rows[0])
        return pa.RecordBatch.from_arrays([column], names=batch.schema.names)


class Ipc(TypedReader):
    format = "arrow"

    def __init__(self, file: File) -> None:
        with file.read_as("Arrow"):
            schema = _open_ipc(_map(file), []).schema
        super().__init__(file, schema)

    def _batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield small slices of the file, so that few of its pages are resident at a time."""
        pages, wanted = _map(self.file), set(names)
        source = _open_ipc(pages, [n for n, name in enumerate(self.types) if name in wanted])
        if isinstance(source, pa.ipc.RecordBatchFileReader):
            source = map(source.get_batch, range(source.num_record_batches))
        for batch in source:
            size = max(1, batch.get_total_buffer_size())
            step = max(1, min(len(batch) * limits.BATCH_BYTES // size, limits.BATCH_ROWS))
            for start in range(0, len(batch), step):
                yield batch.slice(start, step)
                if hasattr(mmap, "MADV_DONTNEED"):
                    pages.madvise(mmap.MADV_DONTNEED)

    def count(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        with self.file.unchanged(), self.file.read_as("Arrow"):
            return sum(map(len, self._batches(self.names()[:1])))

    def find_nulls(self, names: Sequence[str]) -> set[str]:
        with self.file.read_as("Arrow"):
            return {n for batch in self._batches(names) for n in names if batch[n].null_count}

    def read(self, rows: Indices, names: Sequence[str]) -> RecordBatches:
        with self.file.read_as("Arrow"):
            yield from _picked(self._batches(names), rows, mapped=True)


def _map(file: File) -> mmap.mmap:
    with open(file.local_path(), "rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _open_ipc(pages: mmap.mmap, fields: list[int]) -> pa.ipc.RecordBatchReader:
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    opener = pa.ipc.open_file if pages[:6] == b"ARROW1" else pa.ipc.open_stream
    return opener(pa.py_buffer(pages), options=options)


class Parquet(TypedReader):
    format = "parquet"

    def __init__(self, file: File) -> None:
        with _open(file) as source:
            schema, footer = source.schema_arrow, source.metadata
            paths = source.reader.column_paths
        super().__init__(file, schema)
        self._leaves: dict[str, list[int]] = {}  # the physical columns under each name
        for position, path in enumerate(paths):
            self._leaves.setdefault(path[0], []).append(position)
        # The footer's own total can be wrong.
        self._sizes = [footer.row_group(g).num_rows for g in range(footer.num_row_groups)]

    def count(self) -> int:
        return sum(self._sizes)

    def find_nulls(self, names: Sequence[str]) -> set[str]:
        found = set()
        with _open(self.file) as source:
            for group, size in enumerate(self._sizes):
                chunks = source.metadata.row_group(group)
                for name in names if size else ():
                    if name in found:
                        continue
                    known = chunks.column(self._leaves[name][0]).statistics
                    if known is not None and known.has_null_count:
                        counts = iter([known.null_count])
                    else:
                        batches = _batches(source, group, self._leaves[name], _MOST_ROWS)
                        counts = (batch.column(0).null_count for batch in batches)
                    if any(counts):
                        found.add(name)
        return found

    def read(self, rows: Indices, names: Sequence[str]) -> RecordBatches:
        with _open(self.file) as source:
            for group, wanted in by_group(rows, self._sizes):
                if 2 * wanted[-1] >= self._sizes[group]:
                    _prefetch(self.file, source.metadata.row_group(group), self._columns(names))
                yield from self._read_group(source, group, wanted, names)

    def _columns(self, names: Sequence[str]) -> list[int]:
        return [leaf for name in names for leaf in self._leaves[name]]

    def _read_group(
        self, source: pq.ParquetFile, group: int, rows: Indices, names: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        """Each open column holds pages of its own, so few are open at a time.

        Columns of numbers go first, and their rows wait for the others.
        """
        width = max(_OPEN_COLUMNS, limits.BATCH_BYTES // (8 * self._sizes[group]))
        early = [name for name in names if is_plain(self.types[name])][: max(0, len(names) - width)]
        if not early or len(names) <= _NARROW:
            yield from _picked(self._sized_batches(source, group, names), rows)
            return
        are_early = set(early)
        late = [name for name in names if name not in are_early]
        step = max(1024, _WAITING_BYTES // self._row_bytes(early))
        for part in np.split(rows, range(step, len(rows), step)):
            streams = []
            for first in range(0, len(early), width):
                batches = self._sized_batches(source, group, early[first : first + width])
                streams.append(_drained(deque(_picked(batches, part))))
            streams.append(_picked(self._sized_batches(source, group, late), part))
            for parts in side_by_side(streams):
                columns = [column for batch in parts for column in batch.columns]
                yield pa.RecordBatch.from_arrays(columns, names=early + late)
                pa.default_memory_pool().release_unused()

    def _row_bytes(self, names: Sequence[str]) -> int:
        return sum(max(self.types[name].bit_width // 8, 1) for name in names)

    def _sized_batches(
        self, source: pq.ParquetFile, group: int, names: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        columns = self._columns(names)
        if all(is_plain(self.types[name]) for name in names):
            yield from _batches(source, group, columns, _rows_in_batch(self._row_bytes(names)))
            return
        # The footer gives encoded sizes, and a dictionary can hide a thousandfold growth. So
        # batches start small and follow what is decoded.
        chunks = source.metadata.row_group(group)
        stored = sum(chunks.column(column).total_uncompressed_size for column in columns)
        most = _rows_in_batch(stored / self._sizes[group])
        for batch in _batches(source, group, columns, min(most, 16)):
            fitting = _rows_in_batch(batch.get_total_buffer_size() / max(len(batch), 1))
            source.reader.set_batch_size(min(most, fitting, 8 * max(len(batch), 1)))
            yield batch


def _drained(batches: deque[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.popleft()


def _prefetch(file: File, group: pq.RowGroupMetaData, columns: list[int]) -> None:
    """Download neighbouring columns together, since they are read a page at a time in turn."""
    if not file.is_ranged:
        return
    spans: list[list[int]] = []
    for chunk in map(group.column, sorted(columns)):
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        if not spans or not 0 <= start - spans[-1][1] < 1 << 20:
            spans.append([start, start])
        spans[-1][1] = start + chunk.total_compressed_size
    for start, stop in spans:
        if start >= 0:
            file.prefetch(start, stop)


def _rows_in_batch(row_bytes: float) -> int:
    return max(1, min(_MOST_ROWS, int(limits.BATCH_BYTES / max(row_bytes, 1))))


def _batches(
    source: pq.ParquetFile, group: int, columns: list[int], rows: int
) -> Iterator[pa.RecordBatch]:
    # By position, since `ParquetFile.iter_batches` takes the dot in a name for a nested field.
    yield from source.reader.iter_batches(rows, [group], column_indices=columns, use_threads=False)


@contextmanager
def _open(file: File) -> Iterator[pq.ParquetFile]:
    # Columns are read side by side, and a zip's member can only be read forwards.
    with (
        file.read_as("Parquet"),
        file.open() if file.is_ranged else pa.OSFile(file.local_path()) as stream,
    ):
        yield pq.ParquetFile(
            stream,
            # Without these two, a whole row group is read at once.
            pre_buffer=False,
            buffer_size=_BUFFER_BYTES,
            # As nanoseconds, INT96 dates after 2262 wrap around.
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )
