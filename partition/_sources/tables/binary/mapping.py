"""Files that are read through a memory map."""

import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, TypeVar

from partition._sources.tables.files import File
from partition._sources.tables.zipped import Zipped

T = TypeVar("T")

# Windows has no path for an open file, and will not open one again that is marked for deletion.
NEEDS_NAME = sys.platform == "win32"


def keeping_two(make: Callable[[File], T]) -> Callable[[File], T]:
    """Remember the result for the last two files, but no longer than they are in use."""
    kept, lock = weakref.WeakKeyDictionary[File, T](), threading.Lock()

    def recall(file: File) -> T:
        if (made := kept.get(file)) is None:
            made = make(file)
            with lock:
                for old in list(kept)[:-1]:
                    kept.pop(old, None)
                kept[file] = made
        return made

    return recall


class _Copy:
    def __init__(self, file: File) -> None:
        self._file: IO[bytes]
        if NEEDS_NAME:
            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            self._file = open(os.path.join(self._folder.name, "copy"), "wb")  # noqa: SIM115
        else:  # with no name, a killed process leaves nothing behind
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        if file.size > shutil.disk_usage(tempfile.gettempdir()).free:
            raise ValueError(
                f"{file.label} is read from a copy of {file.size:,} bytes, for which "
                f"{tempfile.gettempdir()} has no room. Set TMPDIR to a larger disk."
            )
        with file.unchanged(), file.open() as stream:
            if file.blob is None or isinstance(file, Zipped):
                shutil.copyfileobj(stream, self._file, 1 << 20)
            else:
                file.blob.copy_to(self._file)
        self._file.flush()
        if NEEDS_NAME:
            self._file.close()

    def path(self) -> str:
        if self._file.closed:
            return self._file.name
        self._file.seek(0)  # on macOS, opening /dev/fd/N shares the position
        return f"/dev/fd/{self._file.fileno()}"


_copy = keeping_two(_Copy)


def mappable(file: File) -> str:
    """Return a path that can be mapped: the file's own, or that of a temporary copy."""
    return file.path if file.is_mappable else _copy(file).path()
