"""Values as bytes for another process, whose large arrays are read where they arrive."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Piece = bytes | memoryview

LINE = 64  # every array starts at a multiple of this
_LARGE = 16 << 10


def encode(value: object) -> list[Piece]:
    """Return the pieces that `decode` reads once they are joined. No large array is copied."""
    parts: list[Piece] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < _LARGE:
            return True
        parts.append(raw)
        return False

    parts.append(pickle.dumps(value, 5, buffer_callback=stays_inside))
    sizes = struct.pack(f"<{1 + len(parts)}q", len(parts), *map(len, parts))
    return [piece for part in (sizes, *parts) for piece in (part, bytes(-len(part) % LINE))]


def join(pieces: Iterable[Piece]) -> Bytes:
    return np.frombuffer(bytearray().join(pieces), np.uint8)


def decode(data: Bytes) -> Any:
    """Return the value, whose large arrays are views of `data`.

    >>> decode(join(encode({"x": np.arange(9000)})))["x"][-1].item()
    8999
    """
    memory = data.data
    (count,) = struct.unpack_from("<q", memory)
    end = 8 * (count + 1)
    parts = []
    for size in struct.unpack_from(f"<{count}q", memory, 8):
        start = end + -end % LINE
        end = start + size
        parts.append(memory[start:end])
    return pickle.loads(parts.pop(), buffers=parts)


def split(data: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    """Return the consecutive parts of these sizes, as views."""
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
