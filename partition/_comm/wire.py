"""Values as bytes for another process, whose large arrays are read where they arrive."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

LINE = 64  # every array starts at a multiple of this
_LARGE = 16 << 10
_PADDING = np.zeros(LINE, np.uint8)


def encode(value: object) -> list[Bytes]:
    """Return the pieces that `decode` reads once they are joined. No large array is copied."""
    arrays: list[Bytes] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE:
            return True
        arrays.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    text = pickle.dumps(value, 5, buffer_callback=stays_inside)
    parts = [np.frombuffer(text, np.uint8), *arrays]
    sizes = np.array([len(parts), *map(len, parts)], "<i8").view(np.uint8)
    return [piece for part in (sizes, *parts) for piece in (part, _PADDING[: -len(part) % LINE])]


def decode(data: Bytes) -> Any:
    """Return the value, whose large arrays are views of `data`.

    >>> decode(np.concatenate(encode({"x": np.arange(9000)})))["x"][-1].item()
    8999
    """
    count = int(data[:8].view("<i8")[0])
    end = 8 * (count + 1)
    parts = []
    for size in data[8:end].view("<i8").tolist():
        start = end + -end % LINE
        end = start + size
        parts.append(data[start:end].data)
    return pickle.loads(parts[0], buffers=parts[1:])


def split(data: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    """Return the consecutive parts of these sizes, as views."""
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
