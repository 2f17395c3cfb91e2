"""RowReader: rows in any order, also out of archives that can only be read forwards."""

import errno
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from partition._io.archives import is_readable
from partition._io.containers import Container
from partition._io.scratch import Scratch
from partition._sources.files.catalog import Catalog, Numbers

_PASSES = 2  # over a compressed archive, after which its members are held


class _Inflated:
    """The members that one process has inflated ahead of their turn."""

    def __init__(self, rows: int) -> None:
        self.lock = threading.Lock()
        self.skipped = Counter[Container]()
        self.offsets = np.zeros(rows, np.int64)  # counted from 1, so that 0 is "not held"
        self.scratch: Scratch | None = None


class RowReader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # By process: a fork reads its parent's, but adds none.
        self._inflated: dict[int, _Inflated] = {}

    def __reduce__(self) -> Any:
        return RowReader, (self._catalog,)

    def _own(self) -> _Inflated:
        pid = os.getpid()
        if pid not in self._inflated:
            self._inflated.setdefault(pid, _Inflated(len(self._catalog)))
        return self._inflated[pid]

    def row(self, row: int) -> dict[str, Any]:
        catalog = self._catalog
        container = catalog.container(row)
        if container.inflated_size:
            data = self._from_compressed(container, row)
        else:
            data = container.read(*catalog.member(row))
        return {"path": catalog.path(row), "label": catalog.labels.item(row), "bytes": data}

    def _from_compressed(self, archive: Container, row: int) -> bytes:
        name, address = self._catalog.member(row)
        for held in list(self._inflated.values()):
            if held.scratch is not None and (offset := held.offsets.item(row)):
                return held.scratch.read(offset - 1, address.size)
        # A look at a few rows holds nothing, and reading all takes a bounded number of passes.
        skipped = self._own().skipped
        skipped[archive] += address.offset + (64 << 10)
        if skipped[archive] <= _PASSES * archive.inflated_size or not is_readable(address):
            return archive.read(name, address)
        owners = self._catalog.owners
        self.expect(np.flatnonzero(owners == owners[row]))
        return self._from_compressed(archive, row)

    def expect(self, rows: Numbers) -> None:
        """Inflate those of these rows that lie in compressed archives, in one pass over each."""
        if not self._catalog.has_compressed:
            return
        own = self._own()
        with own.lock:
            missing = np.unique(rows[own.offsets[rows] == 0])
            for container, found in self._catalog.by_container(missing):
                if container.inflated_size:
                    self._hold(own, container, found)

    def _hold(self, own: _Inflated, archive: Container, found: Numbers) -> None:
        member = self._catalog.member
        rows = [row for row in found.tolist() if is_readable(member(row)[1])]
        own.scratch = own.scratch or Scratch()
        offsets = []
        with closing(archive.read_each(map(member, rows))) as members:
            for data in members:
                try:
                    offsets.append(own.scratch.append(data) + 1)
                except OSError as error:
                    raise OSError(
                        error.errno or errno.EIO,
                        f"Rows of the compressed archive {archive.label} wait in "
                        f"{tempfile.gettempdir()}, which failed: {error.strerror}. Set TMPDIR to "
                        "a larger disk, or use a plain tar or a zip.",
                    ) from None
        own.offsets[rows] = offsets  # only now is the archive known to be unchanged


def in_order(catalog: Catalog) -> Iterator[dict[str, object]]:
    """Yield every row. What is held of an archive is let go once the rows have moved past it."""
    rows = np.arange(len(catalog))
    lasts = np.zeros(len(catalog.containers), np.int64)
    np.maximum.at(lasts, catalog.owners, rows)
    stops = np.flatnonzero(np.maximum.accumulate(lasts[catalog.owners]) == rows) + 1
    for run in np.split(rows, stops[:-1]):
        reader = RowReader(catalog)
        reader.expect(run)
        yield from map(reader.row, map(int, run))
        catalog.verify(run)
