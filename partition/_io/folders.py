"""Folder: the one walk through a tree of files, and the folders on this machine."""

import os
import posixpath
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from partition._io.containers import Address, Container
from partition._io.file import DiskFile, File, Stamp, changed
from partition._io.patterns import Pattern, is_hidden

# A name, whether it is a folder's, and a file's stamp if listing it has shown that.
Child = tuple[str, bool, Stamp | None]
_NO_ADDRESS = Address()


@dataclass(eq=False, repr=False, kw_only=True)
class Folder(Container):
    """The files below a root that match a glob. Hidden ones are left out."""

    label: str
    root: str
    glob: list[str]

    def __post_init__(self) -> None:
        # What the last walk has met, by path from the root.
        self.entered: set[str] = set()
        self.passed: set[str] = set()

    @abstractmethod
    def _children(self, below: str, is_all_wanted: bool) -> Iterable[Child]:
        """Return all that is in a folder, or raise."""

    @abstractmethod
    def real(self, name: str) -> str:
        """Return the one name that all paths to a file or folder share. It may hold a secret."""

    @abstractmethod
    def has_folder(self, name: str) -> bool: ...

    @abstractmethod
    def file(self, name: str, stamp: Stamp | None = None) -> File: ...

    @abstractmethod
    def above(self) -> "tuple[Folder, str] | None":
        """Return the folder in which the root lies, and the root's name there."""

    def aliases(self, names: list[str]) -> dict[str, str]:
        """Return one name for all those of these files that links make the same."""
        return {}

    def subfolders(self) -> list[str]:
        return [name for name, is_folder, _ in self._children("", False) if is_folder]

    def has_match(self, below: str, glob: list[str]) -> bool:
        """Whether a file in this subfolder matches a glob."""
        inner = replace(self, root=posixpath.join(self.root, below, ""), glob=glob)
        return next(inner.walk(), None) is not None

    def address(self, stamp: Stamp | None) -> Address:
        return _NO_ADDRESS

    def walk(self) -> Iterator[tuple[str, Stamp | None]]:
        """Yield each file's path from the root, in no order.

        The walks of os and fsspec pass in silence over a folder that cannot be listed.
        """
        pattern = Pattern(self.glob)
        pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
        while pending:
            below, above = pending.pop()
            if (real := self.real(below)) in above:  # a link to a folder above it
                continue
            self.entered.add(below[:-1])
            depth = len(above)
            for name, is_folder, stamp in self._children(below, depth >= pattern.depth):
                path = below + name
                if not is_folder:
                    if not is_hidden(name) and pattern.matches(path):
                        yield path, stamp
                elif is_hidden(name) or not pattern.admits(name, depth):
                    self.passed.add(path)
                else:
                    pending.append((path + "/", (*above, real)))


@dataclass(eq=False, repr=False, kw_only=True)
class DiskFolder(Folder, stored_as="DiskFolder"):
    """Listing looks at no file, which on a network disk would take a request each."""

    @classmethod
    def at(cls, path: str) -> "DiskFolder":
        return cls(label=path or ".", root=os.path.join(os.getcwd(), path), glob=[])

    def _path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def _children(self, below: str, is_all_wanted: bool) -> Iterator[Child]:
        with os.scandir(self._path(below) or ".") as items:
            for item in items:
                # A broken link is a file that fails, not one that vanishes.
                if item.is_file() or item.is_dir() or not os.path.exists(item.path):
                    yield item.name, item.is_dir(), None

    def real(self, name: str) -> str:
        return os.path.realpath(self._path(name))

    def aliases(self, names: list[str]) -> dict[str, str]:
        real_folder = cache(self.real)
        places = {n: f"{real_folder(posixpath.dirname(n))}/{posixpath.basename(n)}" for n in names}
        named = {place: name for name, place in places.items()}
        # Links to one file elsewhere are left alone: Hugging Face stores equal files once.
        return {
            name: named.get(self.real(name) if os.path.islink(place) else place, named[place])
            for name, place in places.items()
        }

    def has_folder(self, name: str) -> bool:
        return os.path.isdir(self._path(name))

    def file(self, name: str, stamp: Stamp | None = None) -> File:
        label = name if self.label == "." else os.path.join(self.label, name)
        return DiskFile.at(self._path(name), label)

    def above(self) -> tuple[Folder, str] | None:
        parent, name = os.path.split(os.path.abspath(self.root))
        return (DiskFolder.at(parent), name) if name else None

    def read(self, name: str, address: Address) -> bytes:
        with open(self._path(name), "rb", buffering=0) as stream:
            before = os.fstat(stream.fileno())
            data = stream.read()
            if os.fstat(stream.fileno()).st_mtime_ns != before.st_mtime_ns:
                raise changed(self._path(name))
        return data

    def _status(self, name: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._path(name))
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def size(self, name: str, address: Address) -> int | None:
        return status[0] if (status := self._status(name)) else None

    def state(self, names: Iterable[str]) -> Iterator[object]:
        yield os.path.abspath(self.root)
        yield from map(self._status, names)
