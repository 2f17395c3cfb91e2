"""Scratch: bytes in a temporary file with no name, so a killed process leaves nothing behind."""

import os
import tempfile
import threading
import weakref


class Scratch:
    """Only the process that made it writes. Its threads and its forks may all read."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, offset: int, data: bytes) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # forks share the file's position
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)
