"""Part: one folder or archive, whose files are some of the rows."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """What a part needs to find a file again. None is negative."""

    size: int = 0
    offset: int = 0
    stored: int = 0  # the size once compressed
    crc: int = 0
    method: int = 0
    name_crc: int = 0


class Part(ABC):
    label: str
    # What goes before its files' own paths: for an archive, the folder in which it lies.
    base = ""
    # Whether reaching a file means inflating all that lies before it.
    is_forward_only = False
    inflated_size = 0

    @abstractmethod
    def entries(self, folders: set[str]) -> Iterable[tuple[str, Entry]]:
        """Yield each file's path and entry. Add to `folders` those that may hold none."""

    @abstractmethod
    def read(self, path: str, entry: Entry) -> bytes: ...

    def read_each(self, wanted: Iterable[tuple[str, Entry]]) -> Generator[bytes, None, None]:
        """Yield several files, which are given by rising offset."""
        return (self.read(path, entry) for path, entry in wanted)

    def size(self, path: str, entry: Entry) -> int | None:
        return entry.size

    @abstractmethod
    def state(self, paths: Iterable[str]) -> Iterable[Any]:
        """Yield where the part is, and what changes whenever one of these files does."""
