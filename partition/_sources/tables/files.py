"""One file, local or remote, as it was when first seen."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, cast

import pyarrow as pa

_ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)
_CHANGE_MARKS = (
    *("etag", "generation", "md5hash", "content-md5", "digest", "sha", "blob_id"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "updated", "created"),
)


@dataclass(frozen=True)
class File:
    """A path or URL with the size and marks that show whether it has changed since."""

    path: str
    size: int
    marks: tuple[str, ...]
    label: str = field(compare=False)
    # Holds credentials, so it stays out of reprs and digests. None for a local file.
    storage: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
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
    def remote(cls, url: str, storage: Mapping[str, Any]) -> "File":
        """Look at a file through fsspec."""
        system, path = filesystem(url, storage)
        system.invalidate_cache()
        label = without_secrets(url)
        try:
            info = {key.lower(): value for key, value in system.info(path).items()}
        except FileNotFoundError:
            raise FileNotFoundError(f"{label} does not exist. Check the URL.") from None
        if info.get("size") is None:
            raise ValueError(f"The server does not give the size of {label}. Download it first.")
        marks = tuple(str(info[key]) for key in _CHANGE_MARKS if info.get(key))
        return cls(url, int(info["size"]), marks, label, storage)

    @property
    def is_local(self) -> bool:
        return self.storage is None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the raw bytes."""
        if self.storage is None:
            with open(self.path, "rb") as stream:
                yield stream
        else:
            system, path = filesystem(self.path, self.storage)
            # fsspec's default reads 50 MiB ahead, which is more than a rank may want in all.
            with system.open(path, "rb", block_size=1 << 20) as stream:
                yield stream

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` raw bytes."""
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(size)

    def verify(self) -> None:
        """Raise if the file is not what it was."""
        try:
            now = (
                File.local(self.path)
                if self.storage is None
                else File.remote(self.path, self.storage)
            )
        except FileNotFoundError:
            raise FileNotFoundError(f"{self.label} was removed after it was opened.") from None
        if now != self:
            raise RuntimeError(
                f"{self.label} changed after it was opened, so its row numbers no longer hold. "
                "Let the writer finish, then make a new Table."
            )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the file after a read, also a failed one: a change explains any other fault."""
        try:
            yield
        except Exception:
            self.verify()
            raise
        self.verify()

    @contextmanager
    def read_as(
        self, kind: str, complaints: tuple[type[Exception], ...] = _ARROW_ERRORS
    ) -> Iterator[None]:
        """Name the file in a library's complaints about its content."""
        try:
            yield
        except complaints as error:
            if isinstance(error, (MemoryError, PermissionError)) or getattr(error, "errno", None):
                raise
            raise self.damaged(kind, error) from error

    def empty(self) -> ValueError:
        return ValueError(f"{self.label} is empty. Write it again, or leave it out.")

    def damaged(self, kind: str, cause: object) -> ValueError:
        """Return the error for content that breaks its format."""
        return ValueError(
            f"{self.label} cannot be read as {kind}: {str(cause).strip().rstrip('.')}. "
            "If it is truncated or corrupt, copy or write it again."
        )


def filesystem(url: str, storage: Mapping[str, Any]) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path within it."""
    try:
        import fsspec
    except ImportError:
        raise RuntimeError(
            f"Reading {without_secrets(url)} needs fsspec. Install it, or the extra `remote`."
        ) from None
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, **storage))


def without_secrets(url: str) -> str:
    """Return a URL without its password or signed query.

    >>> without_secrets("https://me:secret@host/a.csv?token=secret")
    'https://host/a.csv'
    """
    scheme, _, rest = url.partition("://")
    if scheme.rpartition("::")[2].startswith("http"):
        rest = rest.partition("?")[0]
    host, slash, path = rest.partition("/")
    if ":" in host.rpartition("@")[0]:
        host = host.rpartition("@")[2]
    return f"{scheme}://{host}{slash}{path}"
