"""One file, local or remote, as it was when first seen."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, cast

import pyarrow as pa

from partition._sources.tables.remote.blob import Blob, BlobStream, look_again
from partition._sources.tables.remote.credentials import without_secrets
from partition._sources.tables.remote.location import Remote, Stat
from partition._sources.tables.remote.spool import Spool

_ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)
_NOT_OF_CONTENT = (MemoryError, PermissionError, ConnectionError, FileNotFoundError)


@dataclass(frozen=True)
class File:
    """A path or URL with the size and marks that show whether it has changed since."""

    path: str = field(repr=False)  # a URL may hold credentials
    size: int
    marks: tuple[str, ...]
    label: str = field(compare=False)
    blob: Blob | None = field(default=None, compare=False, repr=False)  # None for a local file
    # The columns that its folders spell, such as `split=train`.
    hive: dict[str, str | None] = field(default_factory=dict, compare=False)

    @classmethod
    def local(cls, path: str) -> "File":
        """Look at a file on this machine."""
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(
                f"{path} does not exist (looked for {os.path.abspath(path)}). Check the path."
            ) from None
        if not stat.S_ISREG(found.st_mode):
            raise ValueError(f"{path} is a pipe or a device. Save its content to a file first.")
        marks = (str(found.st_mtime_ns), str(found.st_ctime_ns))
        return cls(os.path.join(os.getcwd(), path), found.st_size, marks, path)

    @classmethod
    def remote(cls, remote: Remote, path: str, found: Stat, spool: Spool) -> "File":
        """Return a file as a listing has shown it."""
        url, blob = remote.url_of(path), Blob(remote, path, found.size, spool)
        return cls(url, found.size, found.marks, without_secrets(url), blob)

    @property
    def seen(self) -> Stat:
        return Stat(self.size, self.marks)

    @property
    def is_local(self) -> bool:
        return self.blob is None

    @property
    def is_mappable(self) -> bool:
        """Whether `path` names a file on this machine that holds just these bytes."""
        return self.is_local

    @contextmanager
    def open(self, reads_ahead: bool = True) -> Iterator[IO[bytes]]:
        """Open the raw bytes."""
        if self.blob is None:
            with open(self.path, "rb") as stream:
                yield stream
        else:
            yield cast(IO[bytes], BlobStream(self.blob, reads_ahead))

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` raw bytes."""
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(size)

    def verify(self) -> None:
        """Raise if the file is not what it was."""
        verify_all([self])

    def changed(self) -> RuntimeError:
        return RuntimeError(
            f"{self.label} changed after it was opened, so its row numbers no longer hold. "
            "Let the writer finish, then open it anew."
        )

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


def verify_all(files: Iterable[File]) -> None:
    """Raise if any is not what it was."""
    files = list(files)
    remote = look_again(file.blob for file in files if file.blob is not None)
    for file in files:
        now = _look_at(file.path) if file.blob is None else remote[file.blob]
        if now is None:
            raise FileNotFoundError(f"{file.label} was removed after it was opened.")
        if now != file.seen:
            raise file.changed()
        if file.blob is not None:
            file.blob.is_unconfirmed = False


def _look_at(path: str) -> Stat | None:
    try:
        return File.local(path).seen
    except FileNotFoundError:
        return None
