"""Container: a folder or an archive, whose members are each read whole."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from typing import NamedTuple

from partition._io.record import Record


class Address(NamedTuple):
    """What a container needs to find a member again. None is negative."""

    size: int = 0
    offset: int = 0
    stored: int = 0  # the size once compressed
    crc: int = 0
    method: int = 0
    name_crc: int = 0


Member = tuple[str, Address]


class Container(Record, ABC):
    label: str
    # If reaching a member means inflating all that lies before it, the size of it all.
    inflated_size = 0

    @abstractmethod
    def read(self, name: str, address: Address) -> bytes: ...

    def read_each(self, members: Iterable[Member]) -> Generator[bytes, None, None]:
        """Yield several members, which are given by rising offset."""
        return (self.read(*member) for member in members)

    def size(self, name: str, address: Address) -> int | None:
        return address.size

    def verify(self, members: Iterable[Member]) -> None:
        """Raise if one of these has changed, where reading it could not tell."""
        return

    @abstractmethod
    def state(self, names: Iterable[str]) -> Iterable[object]:
        """Yield where this is, and what changes with these members. Cache keys hash the text."""
