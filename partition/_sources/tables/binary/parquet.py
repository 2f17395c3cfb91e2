"""Parquet, streamed a few pages at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partition._io import File
from partition._sources.tables import limits
from partition._sources.tables.arrow_types import is_plain
from partition._sources.tables.binary.typed import TypedReader, picked
from partition._sources.tables.file_reader import Indices, RecordBatches, by_group, side_by_side

_MOST_ROWS = 1 << 16
_OPEN_COLUMNS = 16
_WAITING_BYTES = 256 << 20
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
        if not early:
            yield from picked(self._sized_batches(source, group, names), rows)
            return
        are_early = set(early)
        late = [name for name in names if name not in are_early]
        step = max(1024, _WAITING_BYTES // self._row_bytes(early))
        for part in np.split(rows, range(step, len(rows), step)):
            streams = []
            for first in range(0, len(early), width):
                batches = self._sized_batches(source, group, early[first : first + width])
                streams.append(_drained(deque(picked(batches, part))))
            streams.append(picked(self._sized_batches(source, group, late), part))
            for batches in side_by_side(streams):
                columns = [column for batch in batches for column in batch.columns]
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


def _batches(source: pq.ParquetFile, group: int, columns: list[int], rows: int) -> Any:
    # By position, since `ParquetFile.iter_batches` takes the dot in a name for a nested field.
    return source.reader.iter_batches(rows, [group], column_indices=columns, use_threads=False)


def _stream(file: File) -> Any:
    # Columns are read side by side, and a zip's member can only be read forwards.
    return pa.OSFile(file.local_path()) if not file.is_ranged else file.open()


@contextmanager
def _open(file: File) -> Iterator[pq.ParquetFile]:
    with file.read_as("Parquet"), _stream(file) as stream:
        yield pq.ParquetFile(
            stream,
            # Without these two, a whole row group is read at once.
            pre_buffer=False,
            buffer_size=_BUFFER_BYTES,
            # As nanoseconds, INT96 dates after 2262 wrap around.
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )
