"""Segment: bytes that several processes can map, and that vanish with their last holder."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from multiprocessing import reduction
from typing import IO, Any

from partition._system import pages

PAGE = mmap.PAGESIZE
MEMORY_PREFIX = "partition-"
OPEN_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


@contextlib.contextmanager
def writing_to(folder: str | None) -> Iterator[None]:
    """Turn running out of room into an error that says where."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
            raise
        if folder is None:
            raise MemoryError(
                f"The system refused more memory for the samples ({error.strerror}). "
                "Use more machines, or pass cache=DIR to keep them in files."
            ) from error
        raise OSError(
            error.errno,
            f"No room for the samples in {folder} ({error.strerror}). Free some space there, "
            "or pass cache= a folder on a larger disk.",
        ) from error


class Segment:
    """An open file, in memory if `folder` is None.

    It is filled with write() and never through a mapping, because a full disk would then
    be a SIGBUS instead of an error.
    """

    def __init__(self, descriptor: int, folder: str | None) -> None:
        self.folder = folder
        self._wants_huge = folder is None and pages.has_huge_pages()
        self._huge: set[int] = set()  # where it has such pages
        self._file = io.FileIO(descriptor, "r+")
        self.close = weakref.finalize(self, self._file.close)
        self.close.atexit = False

    @classmethod
    def create(cls, folder: str | None = None, tag: str = "") -> Segment:
        """Return an empty, nameless segment: in `folder`, else in memory where that exists."""
        if folder is None and (descriptor := pages.memory_file(MEMORY_PREFIX + tag)) is not None:
            return cls(descriptor, None)
        folder = folder or tempfile.gettempdir()
        with writing_to(folder), tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()), folder)

    def fileno(self) -> int:
        return self._file.fileno()

    def identity(self) -> tuple[int, int]:
        """Return what two processes on a machine compare to know that they hold the same file."""
        status = os.fstat(self.fileno())
        return status.st_dev, status.st_ino

    def open(self, mode: str, offset: int) -> IO[bytes]:
        self._file.seek(offset)
        return open(self.fileno(), mode, closefd=False)

    def write(self, offset: int, data: Any) -> None:
        """Write bytes. Each system call hands the GIL to any threads that load, so they are few."""
        rest = memoryview(data)
        with writing_to(self.folder):
            while rest:
                count = self._write_some(offset, rest)
                rest, offset = rest[count:], offset + count

    def _write_some(self, offset: int, data: memoryview) -> int:
        if sys.platform == "win32":
            self._file.seek(offset)
            return self._file.write(data)
        return os.pwrite(self.fileno(), data, offset)

    def prefer_huge(self, start: int, stop: int) -> None:
        """Ask for the huge pages that begin from `start` to `stop`."""
        for offset in range(start + -start % pages.HUGE, stop, pages.HUGE):
            # After one refusal, asking again would only wait for the kernel to search again.
            if self._wants_huge and offset not in self._huge:
                self._wants_huge = pages.make_huge(self.fileno(), offset)
                self._huge.add(offset)

    def map(self, size: int) -> memoryview:
        """Map the first `size` bytes. Those that were never written are zeros."""
        if os.fstat(self.fileno()).st_size < size:
            self.write(size - 1, b"\0")
        if size > pages.HUGE and self.folder is None and pages.has_huge_pages():
            return pages.map_aligned(self.fileno(), size)
        return memoryview(mmap.mmap(self.fileno(), size, access=mmap.ACCESS_READ))

    def release(self, start: int, stop: int = sys.maxsize) -> None:
        """Give back the whole pages from `start` to `stop`, where the system can."""
        stop = min(stop, os.fstat(self.fileno()).st_size)
        start, stop = start + -start % PAGE, stop - stop % PAGE
        if stop > start and hasattr(mmap, "MADV_REMOVE"):
            self._huge.difference_update(range(start - start % pages.HUGE, stop, pages.HUGE))
            with (
                contextlib.suppress(OSError),  # not every file system has holes
                mmap.mmap(self.fileno(), stop - start, offset=start) as mapping,
            ):
                mapping.madvise(mmap.MADV_REMOVE)

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            import msvcrt

            handle = reduction.DupHandle(msvcrt.get_osfhandle(self.fileno()), 0x12019F)
        else:
            handle = reduction.DupFd(self.fileno())
        return _adopt, (handle, self.folder)


def _adopt(handle: Any, folder: str | None) -> Segment:
    descriptor = handle.detach()
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, 0)
    return Segment(descriptor, folder)
