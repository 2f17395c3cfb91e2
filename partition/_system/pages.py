"""What Linux can do beyond Python's own calls: memory files, private views, a trimmed heap."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from collections import deque
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_MFD_CLOEXEC = 1


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    library.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
    return library


def memory_file(name: str) -> int | None:
    """Return a new memory file's descriptor, or None where the system has none or forbids them."""
    # Not os.memfd_create, which conda's builds of Python lack.
    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        return None
    descriptor: int = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    return descriptor if descriptor >= 0 else None


class _Mapping:
    """The base of an array over mapped pages. Python's mmap would hold a descriptor for each."""

    def __init__(self, address: int, skipped: int, size: int) -> None:
        data = address + skipped, False
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc().munmap, address, skipped + size).atexit = False


def map_private(descriptor: int, offset: int, size: int) -> NDArray[np.uint8]:
    """Return some bytes of a file as a writable array that copies each page at its first change.

    The other pages are still the file's, so those bytes must not change while the array lives.
    """
    if sys.platform == "win32":
        raise OSError("Windows has no private mappings.")
    skipped = offset % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(
        None, skipped + size, access, mmap.MAP_PRIVATE, descriptor, offset - skipped
    )
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, skipped, size))


def trim_heap() -> None:
    """Give back the pages that Arrow and glibc keep after large buffers are freed."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def trim_own_heap() -> None:
    """Give back the free end of this thread's heap, which `trim_heap` does only for the first.

    glibc does so when that end has grown past a threshold, of up to 64 MiB. These pieces
    are never touched, and join the end together, when the last of them is freed.
    """
    pieces = deque(np.empty(1 << 20, np.uint8) for _ in range(96))
    while pieces:
        pieces.popleft()
