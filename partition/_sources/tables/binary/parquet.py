"""Parquet, streamed a few pages at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import is_plain
from partition._sources.tables.binary.mapping import keeping_two, mappable
from partition._sources.tables.binary.typed import TypedReader, picked
from partition._sources.tables.file_reader import Indices, RecordBatches, by_group
from partition._sources.tables.files import File
from partition._sources.tables.zipped import Zipped

_MOST_ROWS = 1 << 16
# Earlier versions overrun this buffer, and give wrong values or crash (GH-43949 and GH-48311).
_BUFFER_BYTES = 1 << 16 if pa.cpp_version_info >= (23, 0, 1) else 0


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
            columns = [leaf for name in names for leaf in self._leaves[name]]
            for group, wanted in by_group(rows, self._sizes):
                if 2 * wanted[-1] >= self._sizes[group]:
                    _prefetch(self.file, source.metadata.row_group(group), columns)
                yield from picked(self._sized_batches(source, group, columns, names), wanted)

    def _sized_batches(
        self, source: pq.ParquetFile, group: int, columns: list[int], names: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        kinds = [self.types[name] for name in names]
        if all(is_plain(kind) for kind in kinds):
            row_bytes = sum(max(kind.bit_width // 8, 1) for kind in kinds)
            yield from _batches(source, group, columns, _rows_in_batch(row_bytes))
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


def _prefetch(file: File, group: pq.RowGroupMetaData, columns: list[int]) -> None:
    """Download neighbouring columns together, since they are read a page at a time in turn."""
    if file.blob is None or isinstance(file, Zipped):
        return
    spans: list[list[int]] = []
    for chunk in map(group.column, sorted(columns)):
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        if not spans or not 0 <= start - spans[-1][1] < 1 << 20:
            spans.append([start, start])
        spans[-1][1] = start + chunk.total_compressed_size
    for start, stop in spans:
        if start >= 0:
            file.blob.prefetch(start, stop)


def _rows_in_batch(row_bytes: float) -> int:
    return max(1, min(_MOST_ROWS, int(limits.BATCH_BYTES / max(row_bytes, 1))))


def _batches(source: pq.ParquetFile, group: int, columns: list[int], rows: int) -> Any:
    # By position, since `ParquetFile.iter_batches` takes the dot in a name for a nested field.
    return source.reader.iter_batches(rows, [group], column_indices=columns, use_threads=False)


@keeping_two
def _footer(file: File) -> pq.FileMetaData:
    """A wide table is scanned many times, a few columns each, and its footer is slow to parse."""
    with _stream(file) as stream:
        return pq.read_metadata(stream)


def _stream(file: File) -> Any:
    # Columns are read side by side, and a zip's member can only be read forwards.
    return pa.OSFile(mappable(file)) if file.is_local or isinstance(file, Zipped) else file.open()


@contextmanager
def _open(file: File) -> Iterator[pq.ParquetFile]:
    with file.read_as("Parquet"), _stream(file) as stream:
        yield pq.ParquetFile(
            stream,
            metadata=_footer(file),
            # Without these two, a whole row group is read at once.
            pre_buffer=False,
            buffer_size=_BUFFER_BYTES,
            # As nanoseconds, INT96 dates after 2262 wrap around.
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )
