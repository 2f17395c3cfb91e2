"""Arrow IPC, as a file (Feather) or as a stream."""

import mmap
from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from partition._io import File
from partition._sources.tables import limits
from partition._sources.tables.binary.typed import TypedReader, picked
from partition._sources.tables.file_reader import Indices, RecordBatches


class Ipc(TypedReader):
    format = "arrow"

    def __init__(self, file: File) -> None:
        with file.read_as("Arrow"):
            schema = _open(_map(file), []).schema
        super().__init__(file, schema)

    def _batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield small slices of the file, so that few of its pages are resident at a time."""
        pages, wanted = _map(self.file), set(names)
        source = _open(pages, [n for n, name in enumerate(self.types) if name in wanted])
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
            yield from picked(self._batches(names), rows, mapped=True)


def _map(file: File) -> mmap.mmap:
    with open(file.local_path(), "rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _open(pages: mmap.mmap, fields: list[int]) -> pa.ipc.RecordBatchReader:
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    opener = pa.ipc.open_file if pages[:6] == b"ARROW1" else pa.ipc.open_stream
    return opener(pa.py_buffer(pages), options=options)
