"""Catalog: every file's path, label and place, in a few arrays that forks can share."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._io import verify_all
from partition._io.archives import Archive
from partition._io.containers import Address, Container, Member
from partition._io.record import Record

Numbers = NDArray[Any]

_SIZED_ROWS = 64


def encoded(path: str) -> bytes:
    """With a zero for each slash, paths sort folder by folder."""
    return path.replace("/", "\0").encode("utf-8", "surrogatepass")


def decoded(text: bytes | bytearray) -> str:
    return text.decode("utf-8", "surrogatepass").replace("\0", "/")


@dataclass(eq=False, repr=False)
class Catalog(Record, stored_as="Catalog"):
    label: str
    classes: list[str]
    # By container:
    containers: list[Container]
    bases: list[str]  # what `text` has before a member's own path
    prefixes: list[str]  # what a row's path has there instead, if any two would be the same
    # By row:
    text: bytes
    ends: Numbers
    owners: Numbers
    labels: Numbers
    addresses: list[Numbers]  # one for each field, or none if all would be zero

    def _upgrade(self, state: Any) -> None:
        from partition._legacy.files import catalog_fields

        self._unpack(catalog_fields(state))

    def __len__(self) -> int:
        return len(self.owners)

    @cached_property
    def has_compressed(self) -> bool:
        return any(container.inflated_size for container in self.containers)

    def container(self, row: int) -> Container:
        return self.containers[int(self.owners.item(row))]

    def _name(self, row: int) -> str:
        return decoded(self.text[self.ends.item(row) : self.ends.item(row + 1)])

    def path(self, row: int) -> str:
        if not self.prefixes:
            return self._name(row)
        return self.prefixes[int(self.owners.item(row))] + self.member(row)[0]

    def member(self, row: int) -> Member:
        """Return what a row's container knows it by."""
        base = self.bases[int(self.owners.item(row))]
        address = Address(*[column.item(row) for column in self.addresses])
        return self._name(row)[len(base) :], address

    def by_container(self, rows: Numbers) -> Iterator[tuple[Container, Numbers]]:
        """Yield the containers of these rows, each with its own by rising offset."""
        keys = [self.owners[rows]]
        if self.addresses:
            keys.insert(0, self.addresses[Address._fields.index("offset")][rows])
        rows = rows[np.lexsort(keys)]
        for own in np.split(rows, np.flatnonzero(np.diff(self.owners[rows])) + 1):
            if len(own):
                yield self.container(own.item(0)), own

    def verify(self, rows: Numbers) -> None:
        """Raise if one of these rows, which have been read, is a remote file that has changed."""
        for container, own in self.by_container(np.asarray(rows, np.int64)):
            container.verify(map(self.member, map(int, own)))

    def verify_archives(self) -> None:
        verify_all(each.file for each in self.containers if isinstance(each, Archive))

    @cached_property
    def digest(self) -> str:
        """Of all paths and labels, and some sizes. It is the same for a copy elsewhere."""
        sampled = np.unique(np.linspace(0, len(self) - 1, _SIZED_ROWS).astype(int)).tolist()
        sizes = [self.container(row).size(*self.member(row)) for row in sampled]
        digest = hashlib.sha256(ascii((self.classes, self.prefixes, sizes)).encode())
        digest.update(self.text)
        for numbers in (self.ends, self.labels):
            digest.update(numbers.astype("<i8").tobytes())
        return digest.hexdigest()[:16]

    def cache_identity(self) -> str:
        """Return a digest that changes with any file, as the files are now."""
        self.verify_archives()
        digest = hashlib.sha256(self.digest.encode())
        for container, rows in self.by_container(np.arange(len(self))):
            for fact in container.state(self._name(row) for row in map(int, rows)):
                digest.update(ascii(fact).encode())
        return digest.hexdigest()
