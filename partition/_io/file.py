"""File: one file, wherever it is, as it was when first seen."""

import os
import re
import stat
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import IO, ClassVar, NamedTuple

import pyarrow as pa

from partition._io.record import Record
from partition._io.scratch import Scratch, free_bytes

_COPIES = weakref.WeakKeyDictionary["File", Scratch]()
_COPYING = threading.Lock()
_ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)
_NOT_OF_CONTENT = (MemoryError, PermissionError, ConnectionError, FileNotFoundError)
# Left to itself, xopen trusts a name such as .gz over the content, takes any text that begins
# with "BZh" for bz2, and misses the frame that pzstd writes first.
_SIGNATURES = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}


class Stamp(NamedTuple):
    """What changes when a file does. The marks are times, or a server's ETag."""

    size: int
    marks: tuple[str, ...]

    def for_cache(self, label: str) -> tuple[int, tuple[str, ...]]:
        if not self.marks:
            raise ValueError(
                f"{label} has no ETag or time that would show a change, so it cannot be cached. "
                "Download it first."
            )
        return self.size, self.marks


@dataclass(eq=False, repr=False, kw_only=True)
class File(Record, ABC):
    label: str  # for messages, and so without credentials
    size: int
    marks: tuple[str, ...]
    # The columns that its folders spell, such as `year=2024`.
    hive: dict[str, str | None] = field(default_factory=dict)

    # Whether any range of it can be downloaded by itself.
    is_ranged: ClassVar[bool] = False

    @property
    @abstractmethod
    def path(self) -> str:
        """The absolute path, or the URL with its credentials."""

    @abstractmethod
    def open(self, reads_ahead: bool = True) -> AbstractContextManager[IO[bytes]]:
        """Open the raw bytes."""

    @abstractmethod
    def verify(self) -> None:
        """Raise if the file is not what it was."""

    @property
    def outermost(self) -> "File":
        """The file itself, or the archive that it is a member of."""
        return self

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.marks)

    @property
    def is_local(self) -> bool:
        return isinstance(self.outermost, DiskFile)

    @property
    def is_unconfirmed(self) -> bool:
        """Whether bytes have been downloaded since the file was last seen unchanged."""
        return False

    def own_marks(self) -> tuple[str, ...]:
        """Return the marks that a look at this file alone gives. A listing may spell others."""
        return self.marks

    def prefetch(self, start: int, stop: int) -> None:
        """Download in few requests what many small reads will ask for."""
        return

    def local_path(self) -> str:
        """Return a path that can be mapped: the file's own, or that of a temporary copy."""
        return _copy(self).path()

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` raw bytes."""
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(size)

    def require(self, now: Stamp | None) -> None:
        """Raise unless this is still its stamp. None says that the file is gone."""
        if now is None:
            raise FileNotFoundError(f"{self.label} was removed after it was opened.")
        if now != self.stamp:
            raise changed(self.label)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the file after a read, also a failed one: a change explains any other fault.

        After a good read of a remote file, the check waits for `verify_all`, which takes one
        request for many files.
        """
        try:
            yield
        except (ConnectionError, PermissionError):
            raise
        except Exception:
            self.verify()
            raise
        if self.is_local:
            self.verify()

    @contextmanager
    def read_as(
        self, kind: str, complaints: tuple[type[Exception], ...] = _ARROW_ERRORS
    ) -> Iterator[None]:
        """Name the file in a library's complaints about its content."""
        try:
            yield
        except complaints as error:
            if isinstance(error, _NOT_OF_CONTENT) or getattr(error, "errno", None):
                raise
            if isinstance(error.__context__, ConnectionError | PermissionError):
                raise error.__context__ from None  # which zipfile takes for a damaged archive
            raise self.damaged(kind, error) from error

    def empty(self) -> ValueError:
        return ValueError(f"{self.label} is empty. Write it again, or leave it out.")

    def damaged(self, kind: str, cause: object) -> ValueError:
        """Return the error for content that breaks its format."""
        return ValueError(
            f"{self.label} cannot be read as {kind}: {str(cause).strip().rstrip('.')}. "
            "If it is truncated or corrupt, copy or write it again."
        )


@dataclass(eq=False, repr=False, kw_only=True)
class DiskFile(File, stored_as="DiskFile"):
    absolute: str

    @classmethod
    def at(cls, path: str, label: str) -> "DiskFile":
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(
                f"{label} does not exist (looked for {os.path.abspath(path)}). Check the path."
            ) from None
        if not stat.S_ISREG(found.st_mode):
            raise ValueError(f"{label} is a pipe or a device. Save its content to a file first.")
        marks = (str(found.st_mtime_ns), str(found.st_ctime_ns))
        absolute = os.path.join(os.getcwd(), path)
        return cls(absolute=absolute, label=label, size=found.st_size, marks=marks)

    @property
    def path(self) -> str:
        return self.absolute

    def open(self, reads_ahead: bool = True) -> AbstractContextManager[IO[bytes]]:
        return open(self.absolute, "rb")

    def local_path(self) -> str:
        return self.absolute

    def verify(self) -> None:
        try:
            now = DiskFile.at(self.absolute, self.label).stamp
        except FileNotFoundError:
            now = None
        self.require(now)


def changed(label: str) -> RuntimeError:
    return RuntimeError(
        f"{label} changed after it was opened, so its rows no longer hold. "
        "Let the writer finish, then open it anew."
    )


def brief(names: Sequence[str]) -> str:
    """Return the first names, for a message."""
    shown = ", ".join(repr(name[:60]) for name in names[:20]) or "none"
    return shown + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def compression_of(first: bytes) -> str | None:
    """Return xopen's name for the compression that these first bytes show."""
    return next((name for name, magic in _SIGNATURES.items() if re.match(magic, first)), None)


def _copy(file: File) -> Scratch:
    """Keep the copies of the last two files, but no longer than the files are in use."""
    if (copy := _COPIES.get(file)) is not None:
        return copy
    if file.size > free_bytes():
        raise ValueError(
            f"{file.label} is read from a copy of {file.size:,} bytes, for which "
            f"{tempfile.gettempdir()} has no room. Set TMPDIR to a larger disk."
        )
    copy = Scratch(has_path=True)
    with file.unchanged(), file.open() as stream:
        while data := stream.read(8 << 20):
            copy.append(data)
    with _COPYING:
        for old in list(_COPIES)[:-1]:
            _COPIES.pop(old, None)
        return _COPIES.setdefault(file, copy)
