"""What Linux can do beyond Python's own calls: memory files, huge pages, and a trimmed heap.

A shuffled batch touches a page for each sample, and finding small pages takes longer than copying
small samples. Memory files get huge pages only on request, and only through an aligned mapping.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
from collections import deque
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

HUGE = 2 << 20
SMALL = 4 * HUGE  # no huge pages below this, so that a small file stays small
_MAP_FIXED, _MADV_COLLAPSE, _MFD_CLOEXEC = 0x10, 25, 1


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return library


def memory_file(name: str) -> int | None:
    """Return a new memory file's descriptor, or None where the system has none or forbids them."""
    # Not os.memfd_create, which conda's builds of Python lack.
    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        return None
    descriptor: int = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    return descriptor if descriptor >= 0 else None


@cache
def has_huge_pages() -> bool:
    """Whether the machine has them, and its owner has not switched them off."""
    settings = Path("/sys/kernel/mm/transparent_hugepage")
    with contextlib.suppress(OSError, ValueError):
        is_usual = int((settings / "hpage_pmd_size").read_text()) == HUGE
        return is_usual and "[never]" not in (settings / "enabled").read_text()
    return False


def _map_aligned(descriptor: int, offset: int, size: int, access: int) -> tuple[mmap.mmap, int]:
    """Return a mapping, and the place in it at which `size` bytes of the file appear."""
    room = mmap.mmap(-1, size + HUGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    address = np.frombuffer(room, np.uint8).ctypes.data
    start, flags = address + -address % HUGE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc().mmap(start, size, access, flags, descriptor, offset) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return room, start - address


def map_aligned(descriptor: int, size: int, writable: bool) -> memoryview:
    room, start = _map_aligned(descriptor, 0, size, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    address = np.frombuffer(room, np.uint8).ctypes.data + start
    about = {"data": (address, not writable), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(room=room, __array_interface__=about)).data


def make_huge(descriptor: int, offset: int) -> bool:
    """Back the file with one huge page at `offset`, keeping its content. Say if that worked."""
    try:
        os.posix_fallocate(descriptor, offset + HUGE - 1, 1)
        room, start = _map_aligned(descriptor, offset, HUGE, mmap.PROT_READ)
        with room:
            room.madvise(_MADV_COLLAPSE, start, HUGE)
    except OSError:  # Linux before 6.1, or none is free
        return False
    return True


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
