"""What Linux can do beyond Python's own calls: memory files, huge pages and a trimmed heap."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections import deque
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

HUGE = 2 << 20
_MOST_KEPT = 31 << 20  # glibc learns nothing from a piece of 32 MiB
_MFD_CLOEXEC, _MAP_FIXED, _MADV_COLLAPSE = 1, 0x10, 25


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    library.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
    library.madvise.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_int]
    return library


def memory_file(name: str) -> int | None:
    """Return a new memory file's descriptor, or None where the system has none or forbids them."""
    # Not os.memfd_create, which conda's builds of Python lack.
    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        return None
    descriptor: int = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    return descriptor if descriptor >= 0 else None


class _Mapping:
    """Some bytes of a file, placed so that a huge page of it takes one fault and not hundreds.

    It is the base of an array. Python's mmap would hold a descriptor for each.
    """

    def __init__(self, descriptor: int, offset: int, size: int, flags: int, writable: bool) -> None:
        skipped = offset % HUGE
        length = skipped + size + -(skipped + size) % HUGE
        room = _map(None, length + HUGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        weakref.finalize(self, _libc().munmap, room, length + HUGE).atexit = False
        access = mmap.PROT_READ | mmap.PROT_WRITE * writable
        start = room + -room % HUGE
        _map(start, length, access, flags | _MAP_FIXED, descriptor, offset - skipped)
        self.address = start + skipped
        data = self.address, not writable
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}


def _map(*arguments: int | None) -> int:
    address: int = _libc().mmap(*arguments)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def map_private(descriptor: int, offset: int, size: int) -> NDArray[np.uint8]:
    """Return some bytes of a file as a writable array that copies each page at its first change.

    The other pages are still the file's, so those bytes must not change while the array lives.
    """
    if sys.platform == "win32":
        raise OSError("Windows has no private mappings.")
    return np.asarray(_Mapping(descriptor, offset, size, mmap.MAP_PRIVATE, True))


def map_aligned(descriptor: int, size: int, writable: bool = False) -> memoryview:
    """Return the beginning of a file, with its huge pages as such."""
    return np.asarray(_Mapping(descriptor, 0, size, mmap.MAP_SHARED, writable)).data


def page_faults() -> int:
    """Return how many pages this thread has had to ask for."""
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_minflt


@cache
def has_huge_pages() -> bool:
    """Say whether the machine has them, and its owner has not switched them off."""
    settings = Path("/sys/kernel/mm/transparent_hugepage")
    with contextlib.suppress(OSError, ValueError):
        is_usual = int((settings / "hpage_pmd_size").read_text()) == HUGE
        return is_usual and "[never]" not in (settings / "enabled").read_text()
    return False


def make_huge(descriptor: int, offset: int) -> bool:
    """Back a memory file with a huge page at `offset`, keeping its content. Say if that worked."""
    try:
        os.posix_fallocate(descriptor, offset + HUGE - 1, 1)
        mapping = _Mapping(descriptor, offset, HUGE, mmap.MAP_SHARED, False)
    except OSError:
        return False
    # This fails before Linux 6.1, and when no such page is free.
    return not _libc().madvise(mapping.address, HUGE, _MADV_COLLAPSE)


@cache
def keep_heap(nbytes: int = _MOST_KEPT) -> None:
    """Have glibc reuse freed memory, of up to twice this size, and not fault it in again each time.

    It does so once it has seen a piece of this size freed. This one is never touched.
    """
    np.empty(nbytes, np.uint8)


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
