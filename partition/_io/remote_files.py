"""Files and folders behind a URL."""

import errno
import io
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import IO, Any, cast

from partition._io.containers import Address, Container, Member
from partition._io.file import File, Stamp, changed
from partition._io.folders import Child, Folder
from partition._io.remote import Remote, split_url
from partition._io.spool import BLOCK

_LEAST_AHEAD = 16  # blocks
_MOST_AHEAD = 256
_MOST_LOOKS = 16  # at single files, beyond which the folder is listed


@dataclass(eq=False, repr=False, kw_only=True)
class RemoteFolder(Folder, stored_as="RemoteFolder"):
    remote: Remote
    typed: str  # what follows the remote's URL in the user's

    def __post_init__(self) -> None:
        super().__post_init__()
        self._ahead: dict[str, list[Child]] = {}  # the folders that a walk has yet to ask for

    def _children(self, below: str, is_all_wanted: bool) -> list[Child]:
        if below not in self._ahead:
            if not (is_all_wanted and self.remote.is_object_store):
                return self.remote.children(self.root + below, at_any_depth=False)
            self._list_ahead(below)
        return self._ahead.pop(below)

    def _list_ahead(self, below: str) -> None:
        found = self.remote.children(self.root + below, at_any_depth=True)
        self._ahead[below] = []
        for path, is_folder, stamp in found:
            folder = below
            steps = path.split("/")
            for step in steps if is_folder else steps[:-1]:
                if (inner := f"{folder}{step}/") not in self._ahead:
                    self._ahead[inner] = []
                    self._ahead[folder].append((step, True, None))
                folder = inner
            if not is_folder:
                self._ahead[folder].append((steps[-1], False, stamp))

    def holds_anything(self) -> bool:
        """Whether an object store has keys below the root. The next walk uses the answer."""
        with suppress(PermissionError):  # reading may be allowed where listing is not
            self._list_ahead("")
        return bool(self._ahead.get(""))

    def walk(self) -> Iterator[tuple[str, Stamp | None]]:
        try:
            yield from super().walk()
        finally:
            self._ahead = {}
        self.remote.forget()  # fsspec would keep some objects for each file

    def stamps(self) -> dict[str, Stamp | None]:
        """Return the files as they are now."""
        self.remote.reconnect()
        with suppress(FileNotFoundError):
            return dict(replace(self).walk())
        return {}

    def real(self, name: str) -> str:
        return self.remote.url_of(self.root + name)

    def has_folder(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            return self.remote.look(self.root + name) is None
        return False

    def file(self, name: str, stamp: Stamp | None = None) -> File:
        name = self.root + name
        if stamp is None:
            return RemoteFile.of(self.remote, name, self.remote.look(name) or Stamp(0, ()))
        return RemoteFile.of(self.remote, name, stamp, self)

    def above(self) -> tuple[Folder, str] | None:
        head, path, tail = split_url(self.remote.url_of(self.root))
        parent, _, name = path.rstrip("/").rpartition("/")
        remote = replace(self.remote, url=head + parent + tail)
        folder = RemoteFolder(label=self.label, root="", glob=[], remote=remote, typed="")
        return (folder, name) if parent else None

    def address(self, stamp: Stamp | None) -> Address:
        return _address(stamp)

    def read(self, name: str, address: Address) -> bytes:
        return self.remote.whole(self.root + name, address.size)

    def verify(self, members: Iterable[Member]) -> None:
        marked = [(name, address) for name, address in members if address.crc]
        look = self.stamps().get if len(marked) > _MOST_LOOKS else partial(self._now, dict(marked))
        for name, address in marked:
            if _address(look(name)) != address:
                raise changed(self.remote.label_of(self.root + name))

    def _now(self, listed: dict[str, Address], name: str) -> Stamp | None:
        self.remote.forget()
        stamp = self.remote.look(self.root + name)
        if _address(stamp) == listed[name]:
            return stamp
        # Only a listing is sure to spell the marks as the first one did.
        folder, slash, own = (self.root + name).rpartition("/")
        children = self.remote.children(folder + slash, at_any_depth=False)
        return next((stamp for child, _, stamp in children if child == own), None)

    def state(self, names: Iterable[str]) -> Iterator[object]:
        now = self.stamps()
        yield self.remote.url_of(self.typed)
        for name in names:
            stamp = now.get(name)
            yield stamp and stamp.for_cache(f"{self.label}: {name}")


def _address(stamp: Stamp | None) -> Address:
    """Return the size, and a checksum of the surest mark, which is never 0."""
    if stamp is None:
        return Address()
    mark = "".join(stamp.marks[:1]).strip('"')
    return Address(stamp.size, crc=zlib.crc32(mark.encode()) or 1)


@dataclass(eq=False, repr=False, kw_only=True)
class RemoteFile(File, stored_as="RemoteFile"):
    """Its bytes are downloaded when first read."""

    remote: Remote
    name: str
    folder: RemoteFolder | None  # whose listing gave the marks

    is_ranged = True

    def __post_init__(self) -> None:
        self._is_unconfirmed = False
        self._blocks = -(-self.size // BLOCK)
        self._key = self.remote.url, self.name

    @classmethod
    def of(
        cls, remote: Remote, name: str, stamp: Stamp, folder: RemoteFolder | None = None
    ) -> "RemoteFile":
        size, marks = stamp
        label = remote.label_of(name)
        return cls(label=label, size=size, marks=marks, remote=remote, name=name, folder=folder)

    @property
    def path(self) -> str:
        return self.remote.url_of(self.name)

    @property
    def is_unconfirmed(self) -> bool:
        return self._is_unconfirmed

    def own_marks(self) -> tuple[str, ...]:
        if self.folder is None or self.remote.lists_alike:
            return self.marks
        return (self.remote.look(self.name) or self.stamp).marks

    def verify(self) -> None:
        verify_remote([self])

    def open(self, reads_ahead: bool = True) -> AbstractContextManager[IO[bytes]]:
        return cast(IO[bytes], _Stream(self, reads_ahead))

    def _held(self, block: int) -> bytes | None:
        size = min(BLOCK, self.size - block * BLOCK)
        return self.remote.spool.blocks.get(self._key, block, size)

    def span(self, start: int, stop: int, reads_ahead: bool) -> bytes:
        block = start // BLOCK
        last = -(-stop // BLOCK)
        parts = []
        while block < last:
            data = self._held(block) or self._fetch(block, last, reads_ahead)
            parts.append(data[max(0, start - block * BLOCK) : stop - block * BLOCK])
            block += -(-len(data) // BLOCK)
        return b"".join(parts)

    def prefetch(self, start: int, stop: int) -> None:
        blocks = self.remote.spool.blocks
        if stop - start > blocks.capacity() // 2:
            return
        block = start // BLOCK
        last = min(-(-stop // BLOCK), self._blocks)
        while (block := block + _run(blocks.held(self._key, block, last))) < last:
            block += -(-len(self._fetch(block, last, reads_ahead=False)) // BLOCK)

    def _fetch(self, first: int, last: int, reads_ahead: bool) -> bytes:
        blocks = self.remote.spool.blocks
        if reads_ahead:
            # The longer the run before it, the likelier it goes on. Columns are runs side by side.
            before = blocks.held(self._key, max(0, first - _MOST_AHEAD), first)
            last = max(last, first + max(_LEAST_AHEAD, 4 * _run(reversed(before))))
        last = min(last, first + _MOST_AHEAD, self._blocks)
        last = first + 1 + _run(not held for held in blocks.held(self._key, first + 1, last))
        start = first * BLOCK
        stop = min(last * BLOCK, self.size)
        self._is_unconfirmed = True
        data = self.remote.span(self.name, start, stop, self.size)
        if data is None:
            return self._fetch_whole(first)
        if len(data) != stop - start:
            raise self._fault(f"the server sent {len(data)} bytes where {stop - start} were due")
        blocks.put(self._key, self._blocks, first, data)
        return data

    def _fetch_whole(self, block: int) -> bytes:
        blocks = self.remote.spool.blocks

        def keep(stream: IO[bytes]) -> None:
            blocks.make_room(self.size)
            for number in range(self._blocks):
                data = b""
                while missing := min(BLOCK, self.size - number * BLOCK) - len(data):
                    if not (more := stream.read(missing)):
                        raise EOFError("the file is shorter than the server said")
                    data += more
                blocks.put(self._key, self._blocks, number, data)

        if self.size <= blocks.capacity():
            self.remote.download(self.name, self.size, keep)
        if data := self._held(block):
            return data
        raise self._fault(
            "the server gives only whole files, and the temporary folder has too little room. "
            "Download it first, or set TMPDIR"
        )

    def _fault(self, cause: str) -> OSError:
        return OSError(errno.EIO, f"{self.label} could not be read: {cause}.")


def _run(flags: Iterable[bool]) -> int:
    return len(list(takewhile(bool, flags)))


def verify_remote(files: Sequence[RemoteFile]) -> None:
    """Raise if any is not what it was. One listing serves the files of a folder or glob."""
    for remote in {file.remote for file in files}:
        remote.reconnect()  # first, since one answer may serve several
    groups = defaultdict(list)
    for file in files:
        groups[file.folder].append(file)
    for folder, group in groups.items():
        if folder is not None and (len(group) > 1 or not folder.remote.lists_alike):
            now = folder.stamps()
            for file in group:
                file.require(now.get(file.name.removeprefix(folder.root)))
        else:
            for file in group:
                try:
                    stamp = file.remote.look(file.name)
                except FileNotFoundError:
                    stamp = None
                file.require(stamp)
    for file in files:
        file._is_unconfirmed = False


@dataclass(eq=False, repr=False)
class NamedUrl(Container, stored_as="NamedUrl"):
    """One file with a URL of its own, and so perhaps with credentials of its own."""

    file: RemoteFile

    def __post_init__(self) -> None:
        self.label = self.file.label

    def read(self, name: str, address: Address) -> bytes:
        return self.file.remote.whole(self.file.name, self.file.size)

    def verify(self, members: Iterable[Member]) -> None:
        self.file.verify()

    def state(self, names: Iterable[str]) -> Iterator[object]:
        self.file.verify()
        yield self.file.path, self.file.stamp.for_cache(self.label)


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile, reads_ahead: bool) -> None:
        self._file = file
        self._reads_ahead = reads_ahead
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "a position before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._file.size
        if size is not None and size >= 0:
            stop = min(stop, start + size)
        data = self._file.span(start, stop, self._reads_ahead) if start < stop else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
