"""What every format provides for one file."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from partition._sources.tables.arrow_types import unify
from partition._sources.tables.files import File

Indices = NDArray[np.int64]
Batches = Generator[pa.RecordBatch, None, None]


class Reader(ABC):
    """One file of one format.

    A file has up to two whole-file passes: one that counts and one that surveys types. Each is
    split in a step that reads a range of bytes and changes nothing, and a step that takes in the
    results of all ranges. One rank alone and many together therefore run the same code.
    """

    format: ClassVar[str]
    columnar: ClassVar[bool] = False
    # Whether ranks gain by sharing the passes. If not, any range but the whole is never asked.
    shares_passes: ClassVar[bool] = False
    # Whether a column may first appear on any row.
    finds_names_late: ClassVar[bool] = False

    file: File
    _count: int | None = None

    @abstractmethod
    def names(self) -> list[str]:
        """Return all column names."""

    def first_names(self) -> list[str]:
        """Return the names that are known without a whole-file pass."""
        return self.names()

    def count(self) -> int:
        """Return the number of rows."""
        if self._count is None:
            with self.file.unchanged():
                found = self.count_range(0, self.file.size)
            self.accept_counts([found])
        assert self._count is not None
        return self._count

    @abstractmethod
    def count_range(self, start: int, stop: int) -> Any:
        """Count what begins in a range of the file's bytes."""

    def accept_counts(self, found: list[Any]) -> None:
        """Take in `count_range` of consecutive ranges that cover the file."""
        self._count = sum(found)

    def survey(self, names: Sequence[str]) -> None:
        """Learn the types of these columns, unless they are known."""
        if missing := self.unsurveyed(names):
            self.count()
            with self.file.unchanged():
                found = self.survey_range(0, self.file.size, missing)
            self.accept_surveys([found], missing)

    def unsurveyed(self, names: Sequence[str]) -> list[str]:
        """Return those of the names for which `field` needs a pass first."""
        return []

    def survey_range(self, start: int, stop: int, names: Sequence[str] | None) -> Any:
        """Gather evidence of types from a range of the file's bytes. None means all columns."""
        return None

    def accept_surveys(self, found: list[Any], names: Sequence[str] | None) -> None:
        """Take in `survey_range` of consecutive ranges that cover the file."""
        return

    @abstractmethod
    def field(self, name: str) -> pa.Field:
        """Return a surveyed column's type in this file, and whether it may hold a null."""

    @classmethod
    def settle(cls, readers: Sequence[Any], name: str, quiet: bool) -> pa.Field:
        """Return a surveyed column's type over several files. `quiet` leaves out warnings."""
        return unify(name, [(reader.file.label, reader.field(name)) for reader in readers])

    @abstractmethod
    def scan(self, rows: Indices, schema: pa.Schema) -> Batches:
        """Yield these sorted rows. The caller casts whatever is not yet of the schema's type."""

    def decisions(self) -> dict[str, Any]:
        """Return what was decided, under the keywords that override it."""
        return {"format": self.format}


def between(rows: Indices, start: int, stop: int) -> Indices:
    """Return the sorted rows that lie in a range, counted from its start."""
    low, high = np.searchsorted(rows, (start, stop))
    return rows[low:high] - start


def by_group(rows: Indices, sizes: Sequence[int] | Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each group that holds some of the sorted rows, with their positions in it.

    >>> [(group, local.tolist()) for group, local in by_group(np.array([1, 7, 8]), [3, 3, 3])]
    [(0, [1]), (2, [1, 2])]
    """
    starts = np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))
    cuts = np.searchsorted(rows, starts)
    for group in np.flatnonzero(np.diff(cuts)).tolist():
        yield group, rows[cuts[group] : cuts[group + 1]] - starts[group]
