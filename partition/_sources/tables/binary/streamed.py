"""Arrays that cannot be mapped, and are read a window of rows at a time."""

import math
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from partition._sources.tables import limits
from partition._sources.tables.binary.arrays import Arrays
from partition._sources.tables.file_reader import Indices, RecordBatches, side_by_side

Picks = Generator[NDArray[Any], None, None]


class Streamed(Arrays):
    @abstractmethod
    def _open(self) -> AbstractContextManager[Any]:
        """Open the file, and name it in its library's errors."""

    @abstractmethod
    def _pick(self, opened: Any, name: str, rows: Indices, room: int) -> Picks:
        """Yield these sorted rows of one column, reading about `room` bytes at a time."""

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        names, room = schema.names, limits.BATCH_BYTES // len(schema)
        with self._open() as opened, ExitStack() as stack:
            picks = [stack.enter_context(closing(self._pick(opened, n, rows, room))) for n in names]
            for parts in side_by_side(picks):
                columns = list(map(self._arrow, names, parts))
                yield pa.RecordBatch.from_arrays(columns, names=names)


def outline(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return an array that has this shape and type, and takes no memory."""
    return np.broadcast_to(np.empty((), dtype), shape)


def row_bytes(array: Any) -> int:
    return int(array.dtype.itemsize * math.prod(array.shape[1:]))


def windows(rows: Indices, step: int) -> Iterator[tuple[int, int, Indices]]:
    """Yield the start and stop of the rows in each `step` of the file, and their places there.

    >>> [(a, b, own.tolist()) for a, b, own in windows(np.array([1, 3, 9]), 4)]
    [(1, 4, [0, 2]), (9, 10, [0])]
    """
    done = 0
    while done < len(rows):
        start = rows.item(done)
        end = int(np.searchsorted(rows, (start // step + 1) * step))
        yield start, rows.item(end - 1) + 1, rows[done:end] - start
        done = end
