"""Scratch: a temporary file with no name, so that a killed process leaves nothing behind."""

import io
import os
import shutil
import sys
import tempfile
import threading
import weakref
from typing import IO

# Windows has no path for an open file, and will not open one again that is marked for deletion.
NEEDS_NAME = sys.platform == "win32"


def free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


class Scratch:
    """Only the process that made it writes. Its threads and its forks may all read."""

    def __init__(self, in_memory: bool = False, has_path: bool = False) -> None:
        self.size = 0
        self.in_memory = in_memory
        self._lock = threading.Lock()
        self._file: IO[bytes]
        if in_memory:
            self._file = io.BytesIO()
        elif has_path and NEEDS_NAME:
            folder = tempfile.mkdtemp()
            self._file = open(os.path.join(folder, "copy"), "w+b")  # noqa: SIM115
            weakref.finalize(self, _remove, self._file, folder)
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        """Return the offset at which `data` now lies."""
        with self._lock:
            offset = self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()
            self.size += len(data)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread") and not self.in_memory:  # forks share the file's position
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def path(self) -> str:
        if NEEDS_NAME:
            return self._file.name
        self._file.seek(0)  # on macOS, opening /dev/fd/N shares the position
        return f"/dev/fd/{self._file.fileno()}"


def _remove(file: IO[bytes], folder: str) -> None:
    file.close()
    shutil.rmtree(folder, ignore_errors=True)
