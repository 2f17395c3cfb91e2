"""Archive: what zips and tars share. A member is read by its offset, so no handle is shared."""

import posixpath
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from partition._io.containers import Address, Container, Member
from partition._io.file import File
from partition._io.patterns import Pattern, fixed_steps, is_hidden

MAX_MEMBER_BYTES = 1 << 30
_UNREADABLE = 255  # as a method


def is_readable(address: Address) -> bool:
    return address.method != _UNREADABLE and max(address.size, address.stored) <= MAX_MEMBER_BYTES


def unpacked_path(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def repeated(label: str, name: str) -> ValueError:
    return ValueError(
        f"{label} holds {name!r} twice, and one would hide the other. Write the archive again with "
        "a name for each. If the last is meant to replace the other, unpack it, or pass its path "
        "with keep_last=True."
    )


@dataclass(eq=False, repr=False)
class Archive(Container):
    file: File
    inside: list[str]  # the folder or glob that chooses members
    obstacles: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.label = self.file.label
        fixed = fixed_steps(self.inside)
        self._root = "/".join([*fixed, ""])
        self._is_one_member = False
        self._pattern = Pattern(self.inside[len(fixed) :])

    @abstractmethod
    def _directory(self, is_once: Callable[[str], object]) -> dict[str, Address | None]:
        """Return the address of each path, or None for a folder. Some may be there only once."""

    def root_steps(self) -> list[str]:
        """Return the folders that the members' paths begin below, once they are listed."""
        return fixed_steps(self.inside)[: -1 if self._is_one_member else None]

    def _unreadable(self, reason: str) -> Address:
        if reason not in self.obstacles:
            self.obstacles.append(reason)
        return Address(offset=self.obstacles.index(reason), method=_UNREADABLE)

    def _visible(self, path: str) -> str | None:
        """Return a path from the chosen folder on, unless it lies elsewhere or is hidden."""
        name = path[len(self._root) :]
        if not path.startswith(self._root) or not name or any(map(is_hidden, name.split("/"))):
            return None
        return name

    def _chosen(self, path: str) -> str | None:
        if path + "/" == self._root:
            return posixpath.basename(path)
        name = self._visible(path)
        return name if name and self._pattern.matches(name) else None

    def members(self, folders: set[str], keep_last: bool) -> Iterator[Member]:
        """Yield the chosen members, and add their folders to `folders`, also the empty ones."""
        with self.file.unchanged():
            directory = self._directory(lambda path: not keep_last and self._chosen(path))
        self._is_one_member = directory.get(self._root[:-1]) is not None
        for path, address in directory.items():
            folder = self._visible(path if address is None else posixpath.dirname(path))
            if folder and self._pattern.admits(folder.partition("/")[0], 0):
                folders.add(folder)
            if address is not None and (name := self._chosen(path)):
                yield name, address

    def _require_readable(self, name: str, address: Address) -> None:
        if address.method == _UNREADABLE:
            reason = self.obstacles[address.offset]
            raise ValueError(f"{self.label}: {name} {reason}. Unpack the archive first.")
        if (size := max(address.size, address.stored)) > MAX_MEMBER_BYTES:
            raise ValueError(
                f"{self.label}: {name} has {size:,} bytes, and the limit for a member is "
                f"{MAX_MEMBER_BYTES:,}. Unpack the archive, or leave it out with a glob."
            )

    def _verified(self, name: str, address: Address, data: bytes, has_crc: bool) -> bytes:
        if len(data) != address.size:
            raise self.file.damaged("an archive", f"{name} has another size than its header says")
        if has_crc and zlib.crc32(data) != address.crc:
            raise self.file.damaged("an archive", f"the checksum of {name} is wrong")
        return data

    def state(self, names: Iterable[str]) -> Iterator[object]:
        yield self.file.path, self._root, self.file.stamp.for_cache(self.label)
