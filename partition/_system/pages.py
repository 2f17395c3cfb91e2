"""What Linux can do beyond Python's own calls: memory files, and a trimmed heap."""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from functools import cache

import numpy as np
import pyarrow as pa

_MFD_CLOEXEC = 1


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int | None:
    """Return a new memory file's descriptor, or None where the system has none or forbids them."""
    # Not os.memfd_create, which conda's builds of Python lack.
    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        return None
    descriptor: int = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    return descriptor if descriptor >= 0 else None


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
