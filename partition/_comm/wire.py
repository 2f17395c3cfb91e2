"""Values as bytes for another rank, with no copy of their large arrays."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
_LARGE, _LINE = 16 << 10, 64


def apart(value: Any) -> tuple[bytes, list[Bytes]]:
    """Return a pickle, and the large arrays that it leaves out."""
    buffers: list[Bytes] = []

    def is_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE:
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return not is_large

    return pickle.dumps(value, 5, buffer_callback=is_inside), buffers


def pieces(value: Any) -> list[Bytes]:
    """Return what `unpacked` reads once it is joined. Each array stays aligned."""
    text, buffers = apart(value)
    parts = [np.frombuffer(text, np.uint8), *buffers]
    parts.insert(0, np.array([len(parts), *map(len, parts)], "<i8").view(np.uint8))
    return [piece for part in parts for piece in (part, np.zeros(-len(part) % _LINE, np.uint8))]


def unpacked(data: Bytes) -> Any:
    """Return the value, whose large arrays are views of `data`."""
    count = int(data[:8].view("<i8")[0])
    at, parts = 8 * (count + 1), []
    for size in data[8:at].view("<i8").tolist():
        at += -at % _LINE
        parts.append(data[at : (at := at + size)].data)
    return pickle.loads(parts[0], buffers=parts[1:])
