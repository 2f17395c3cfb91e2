"""Columns of a wide file, read before they are asked for.

Opening a file costs time for each of its columns, so opening it for every few is quadratic.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice

import numpy as np
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices, RecordBatches

_NARROW = 256


def window(columns: int, column_bytes: int) -> int:
    """Return how many more columns to read while a file is open: 0, or up to an eighth of it.

    Reading 8 KiB takes about as long as opening takes for one column, so more would gain little.

    >>> window(100, 800), window(8000, 800), window(8000, 10**8)
    (0, 1000, 0)
    """
    if columns <= _NARROW:
        return 0
    return min(columns // 8, max(2 * limits.BATCH_BYTES, columns << 13) // max(column_bytes, 1))


@dataclass
class _Sweep:
    """Scans of the same rows, each for other columns."""

    rows: bytes = b""
    served: set[str] = field(default_factory=set)
    held: dict[str, pa.ChunkedArray] = field(default_factory=dict)


class ReadAhead:
    def __init__(self) -> None:
        self._sweep = _Sweep()

    def scan(
        self,
        read: Callable[[Indices, Sequence[str]], RecordBatches],
        rows: Indices,
        names: Sequence[str],
        expected: Iterable[str],
        most: int,
    ) -> RecordBatches:
        """Yield `read(rows, names)`. From a sweep's second scan on, keep `most` more columns."""
        sweep, digest = self._sweep, hashlib.sha256(np.ascontiguousarray(rows).data).digest()
        if sweep.rows != digest or not sweep.served.isdisjoint(names):
            sweep = self._sweep = _Sweep(digest)
        is_first = not sweep.served
        sweep.served.update(names)
        columns = {name: sweep.held.pop(name, None) for name in names}
        if any(column is None for column in columns.values()):
            later = dropwhile(lambda name: name != names[0], expected)
            upcoming = (name for name in later if name not in sweep.served)
            ahead = [] if is_first else list(islice(upcoming, most))
            if not ahead:
                yield from read(rows, names)
                return
            sweep.held = {}
            if not (batches := list(read(rows, [*names, *ahead]))):
                return
            table = pa.Table.from_batches(batches)
            held = dict(zip(table.column_names, table.columns, strict=True))
            columns, sweep.held = {name: held.pop(name) for name in names}, held
        yield from pa.table(columns).to_batches()
