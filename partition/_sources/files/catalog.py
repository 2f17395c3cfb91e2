"""Catalog: every file's path, label and place, in a few arrays that forks can share."""

import hashlib
import os
import warnings
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from partition._sources.files.archives import Archive
from partition._sources.files.classes import NO_CLASS, classify
from partition._sources.files.discovery import Discovery, below_common_folder
from partition._sources.files.folders import LocalFolder
from partition._sources.files.parts import Entry, Part
from partition._sources.tables.files import verify_all
from partition._sources.tables.listing import Location, label_of
from partition._sources.tables.names import brief

Numbers = NDArray[Any]

_SIZED_ROWS = 64


class Catalog:
    """Paths are kept with a zero for each slash, so that they sort folder by folder."""

    def __init__(self, path: Location | Sequence[Location], storage: Mapping[str, Any] | None):
        discovery = Discovery(storage)
        self.parts: list[Part] = []
        text, ends, owners = bytearray(), array("q", [0]), array("I")
        entries, homes, folders = array("Q"), array("I"), dict[str, int]()
        for part, found in discovery.parts(path):
            has_entries = not isinstance(part, LocalFolder)
            for name, entry in found:
                name = part.base + name
                text += name.replace("/", "\0").encode("utf-8", "surrogatepass")
                if has_entries:  # those of loose files are all zero, and are filled in here
                    entries.frombytes(bytes(8 * (len(entry) * len(owners) - len(entries))))
                    entries.extend(entry)
                ends.append(len(text))
                owners.append(len(self.parts))
                homes.append(folders.setdefault(name.rpartition("/")[0], len(folders)))
            self.parts.append(part)
        self.label = label_of(path)
        if not owners:
            raise FileNotFoundError(f"No files were found at {self.label}. Check the path.")
        archives = [part.file for part in self.parts if isinstance(part, Archive)]
        verify_all(archives)
        is_packed = len(archives) == len(self.parts) and not any(p.base for p in self.parts)
        self.classes, labels = classify(
            folders, discovery.folders, is_packed and not discovery.looks_inside, self.label
        )
        order = self._sort(text, ends, np.asarray(owners))
        self.owners = _narrow(np.asarray(owners)[order])
        self.labels = np.array(labels, np.int32)[np.asarray(homes)[order]]
        if entries:
            entries.frombytes(bytes(8 * (len(Entry()) * len(owners) - len(entries))))
        columns: Any = np.asarray(entries).reshape(-1, len(Entry())).T if entries else []
        self._entries = [_narrow(column[order]) for column in columns]
        self._warn_of_strays()

    def _sort(self, text: bytearray, ends: "array[int]", owners: Numbers) -> Numbers:
        """Keep the paths in order. If parts share a path, each part's name goes before its own."""
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(text)]
        paths = pa.Array.from_buffers(pa.large_binary(), len(owners), buffers)
        order = pc.sort_indices(paths).to_numpy()
        paths, self._prefixes = paths.take(order), []
        if len(self.parts) > 1 and pc.any(pc.equal(paths[1:], paths[:-1])).as_py():
            places = [part.label.replace(os.sep, "/").rstrip("/") for part in self.parts]
            self._prefixes = [f"{name}/" for name in below_common_folder(places)]
            by_name = sorted(range(len(places)), key=lambda n: self._prefixes[n].split("/"))
            again = np.argsort(np.argsort(by_name)[owners[order]], kind="stable")
            order, paths = order[again], paths.take(again)
        self._ends = _narrow(np.frombuffer(paths.buffers()[1], np.int64, len(owners) + 1))
        self._text: bytes = paths.buffers()[2][: int(self._ends[-1])].to_pybytes()
        del paths
        pa.default_memory_pool().release_unused()
        return np.asarray(order)

    def _warn_of_strays(self) -> None:
        strays = np.flatnonzero(self.labels == NO_CLASS)
        if self.classes and len(strays):
            names = brief([self.path(row) for row in strays[:5].tolist()])
            warnings.warn(
                f"{self.label} has {len(strays)} file{'s' * (len(strays) > 1)} in no class "
                f"folder, with the label {NO_CLASS}: {names}. To leave such files out, end the "
                "path in a glob such as '*/*.jpg'.",
                stacklevel=4,
            )

    def __len__(self) -> int:
        return len(self.owners)

    def part(self, row: int) -> Part:
        return self.parts[int(self.owners.item(row))]

    def _name(self, row: int) -> str:
        text = self._text[self._ends.item(row) : self._ends.item(row + 1)]
        return text.decode("utf-8", "surrogatepass").replace("\0", "/")

    def path(self, row: int) -> str:
        if not self._prefixes:
            return self._name(row)
        return self._prefixes[int(self.owners.item(row))] + self.place(row)[0]

    def place(self, row: int) -> tuple[str, Entry]:
        """Return what a row's part knows it by."""
        entry = Entry(*[column.item(row) for column in self._entries])
        return self._name(row)[len(self.part(row).base) :], entry

    def by_part(self, rows: Numbers) -> Iterator[tuple[Part, Numbers]]:
        """Yield the parts that hold some of these rows, each with its own by rising offset."""
        offsets = [self._entries[Entry._fields.index("offset")][rows]] if self._entries else []
        rows = rows[np.lexsort([*offsets, self.owners[rows]])]
        for own in np.split(rows, np.flatnonzero(np.diff(self.owners[rows])) + 1):
            if len(own):
                yield self.part(own.item(0)), own

    @cached_property
    def digest(self) -> str:
        """Of all paths and labels, and some sizes. It is the same for a copy elsewhere."""
        sampled = np.unique(np.linspace(0, len(self) - 1, _SIZED_ROWS).astype(int)).tolist()
        sizes = [self.part(row).size(*self.place(row)) for row in sampled]
        digest = hashlib.sha256(ascii((self.classes, self._prefixes, sizes)).encode())
        digest.update(self._text)
        for numbers in (self._ends, self.labels):
            digest.update(numbers.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def cache_identity(self) -> str:
        """Return a digest that changes with any file, as the files are now."""
        verify_all(part.file for part in self.parts if isinstance(part, Archive))
        digest = hashlib.sha256(self.digest.encode())
        for part, rows in self.by_part(np.arange(len(self))):
            for fact in part.state(self._name(row) for row in map(int, rows)):
                digest.update(ascii(fact).encode())
        return digest.hexdigest()


def _narrow(numbers: Numbers) -> Numbers:
    return numbers.astype(np.min_scalar_type(numbers.max()))
