"""What every format provides for one file."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from partition._io import File
from partition._sources.tables.arrow_types import unify
from partition._sources.tables.keywords import AskedType, Layout

Indices = NDArray[np.int64]
RawRows = Generator[list[object], None, None]
RecordBatches = Generator[pa.RecordBatch, None, None]
_Rows = TypeVar("_Rows", pa.RecordBatch, NDArray[np.generic])


class FileReader(ABC):
    """One file of one format."""

    format: ClassVar[str]
    # Whether a column may first appear on any row.
    finds_names_late: ClassVar[bool] = False

    file: File

    @abstractmethod
    def names(self) -> list[str]:
        """Return all column names."""

    def top_names(self) -> list[str]:
        """Return the names that a header gives, or that stand in for one."""
        return []

    def early_names(self) -> list[str]:
        """Return the names that are known without a scan of types."""
        return self.names()

    @abstractmethod
    def count(self) -> int:
        """Return the number of rows."""

    def infer_types(self, names: Sequence[str]) -> None:
        """Read what `field` needs to know about these columns, unless it is known."""
        return

    @abstractmethod
    def field(self, name: str) -> pa.Field:
        """Return a column's type in this file, and whether it may hold a null."""

    def first_text(self, name: str) -> tuple[str, int, str] | None:
        """Return the file, line and text of a column's first cell that is known to be no number."""
        return None

    @classmethod
    def settle(cls, readers: Sequence[Any], name: str, asked: AskedType) -> pa.Field:
        """Return a column's type over several files, or raise if that is left open."""
        return unify(name, [(reader.file.label, reader.field(name)) for reader in readers])

    @abstractmethod
    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        """Yield these sorted rows. The caller casts whatever is not yet of the schema's type."""

    def records(self, rows: Indices, names: Sequence[str] | None) -> RawRows:
        """Yield these sorted rows as the format's own library gives them, a few at a time."""
        raise ValueError(f"{self.file.label} reads as {self.format}, which has no raw rows.")

    @property
    def is_settled(self) -> bool:
        """Whether `decisions` is known without reading more."""
        return True

    def layout(self) -> Layout:
        """Return keywords that give the same rows, with nothing left to decide about them."""
        return self.decisions()

    def decisions(self) -> Layout:
        """Return what was decided, under the keywords that override it."""
        return {"format": self.format}


def as_record(row: object) -> dict[str, object]:
    """Return a raw row by column. A JSON row that is no object is the column `value`."""
    return row if isinstance(row, dict) else {"value": row}


def by_group(rows: Indices, sizes: Sequence[int] | Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each group that holds some of the sorted rows, with their positions in it.

    >>> [(group, local.tolist()) for group, local in by_group(np.array([1, 7, 8]), [3, 3, 3])]
    [(0, [1]), (2, [1, 2])]
    """
    starts = np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))
    cuts = np.searchsorted(rows, starts)
    for group in np.flatnonzero(np.diff(cuts)).tolist():
        own = rows[cuts[group] : cuts[group + 1]]
        yield group, own - starts[group] if starts[group] else own


def side_by_side(streams: Sequence[Iterator[_Rows]]) -> Iterator[list[_Rows]]:
    """Yield the same rows of each stream, however their batches are cut.

    >>> list(side_by_side([iter(["abc"]), iter(["A", "BC"])]))
    [['a', 'A'], ['bc', 'BC']]
    """
    heads = [next(stream, None) for stream in streams]
    while len(batches := [head for head in heads if head is not None]) == len(streams):
        count = min(map(len, batches))
        yield [batch if len(batch) == count else batch[:count] for batch in batches]
        heads = [
            batch[count:] if len(batch) > count else next(stream, None)
            for batch, stream in zip(batches, streams, strict=True)
        ]
