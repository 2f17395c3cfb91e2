"""Reader: rows in any order, also out of archives that can only be read forwards."""

import errno
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from partition._sources.files.archives import is_readable
from partition._sources.files.catalog import Catalog, Numbers
from partition._sources.files.parts import Part
from partition._sources.scratch import Scratch

_PASSES = 2  # over a compressed archive, after which its members are held


class _Held:
    """The members that one process has inflated ahead of their turn."""

    def __init__(self, rows: int) -> None:
        self.lock, self.skipped = threading.Lock(), Counter[Part]()
        self.offsets = np.zeros(rows, np.int64)  # counted from 1, so that 0 is "not held"
        self.scratch: Scratch | None = None
        self.size = 0


class Reader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._held: dict[int, _Held] = {}  # by process: a fork reads its parent's, but adds none

    def __reduce__(self) -> Any:
        return Reader, (self._catalog,)

    def _own(self) -> _Held:
        pid = os.getpid()
        return self._held.get(pid) or self._held.setdefault(pid, _Held(len(self._catalog)))

    def row(self, row: int) -> dict[str, Any]:
        catalog = self._catalog
        part, label = catalog.part(row), catalog.labels.item(row)
        data = self._inflated(row) if part.is_forward_only else part.read(*catalog.place(row))
        return {"path": catalog.path(row), "label": label, "bytes": data}

    def _inflated(self, row: int) -> bytes:
        catalog = self._catalog
        part, (path, entry) = catalog.part(row), catalog.place(row)
        for held in list(self._held.values()):
            if held.scratch is not None and (offset := held.offsets.item(row)):
                return held.scratch.read(offset - 1, entry.size)
        own = self._own()
        # A look at a few rows holds nothing, and reading all takes a bounded number of passes.
        own.skipped[part] += entry.offset + (64 << 10)
        if own.skipped[part] <= _PASSES * part.inflated_size or not is_readable(entry):
            return part.read(path, entry)
        self.expect(np.flatnonzero(catalog.owners == catalog.owners[row]))
        return self._inflated(row)

    def expect(self, rows: Numbers) -> None:
        """Inflate those of these rows that lie in compressed archives, in one pass over each."""
        catalog = self._catalog
        if not any(part.is_forward_only for part in catalog.parts):
            return
        own = self._own()
        with own.lock:
            for part, found in catalog.by_part(np.unique(rows[own.offsets[rows] == 0])):
                if part.is_forward_only:
                    self._hold(own, part, found)

    def _hold(self, own: _Held, part: Part, found: Numbers) -> None:
        place = self._catalog.place
        rows = [row for row in found.tolist() if is_readable(place(row)[1])]
        scratch = own.scratch = own.scratch or Scratch()
        offsets = []
        with closing(part.read_each(map(place, rows))) as members:
            for data in members:
                try:
                    scratch.write(own.size, data)
                except OSError as error:
                    raise OSError(
                        error.errno or errno.EIO,
                        f"Rows of the compressed archive {part.label} wait in "
                        f"{tempfile.gettempdir()}, which failed: {error.strerror}. Set TMPDIR to "
                        "a larger disk, or use a plain tar or a zip.",
                    ) from None
                offsets.append(own.size + 1)
                own.size += len(data)
        own.offsets[rows] = offsets  # only now is the archive known to be unchanged


def in_order(catalog: Catalog) -> Iterator[dict[str, Any]]:
    """Yield every row. What is held of an archive is let go once the rows have moved past it."""
    rows, lasts = np.arange(len(catalog)), np.zeros(len(catalog.parts), np.int64)
    np.maximum.at(lasts, catalog.owners, rows)
    stops = np.flatnonzero(np.maximum.accumulate(lasts[catalog.owners]) == rows) + 1
    for run in np.split(rows, stops[:-1]):
        reader = Reader(catalog)
        reader.expect(run)
        yield from map(reader.row, map(int, run))
