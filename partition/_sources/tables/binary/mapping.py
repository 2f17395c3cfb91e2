"""Files that are read through a memory map."""

import os
import shutil
import tempfile
import weakref
from functools import lru_cache

from partition._sources.tables.files import File


class _Download:
    def __init__(self, file: File) -> None:
        # It has no name, so a killed process leaves nothing behind.
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        with file.unchanged(), file.open() as stream:
            shutil.copyfileobj(stream, copy, 1 << 20)
        copy.flush()
        self._copy = copy

    def path(self) -> str:
        self._copy.seek(0)  # on macOS, opening /dev/fd/N shares the position
        return self._copy.name if os.name == "nt" else f"/dev/fd/{self._copy.fileno()}"


_download = lru_cache(maxsize=2)(_Download)


def mappable(file: File) -> str:
    """Return a path that can be mapped: the file's own, or that of a temporary copy."""
    return file.path if file.is_local else _download(file).path()
