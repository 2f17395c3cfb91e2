"""Copy many runs of values out of one array in a single call."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array = NDArray[Any]
Index = NDArray[np.integer[Any]]

_LONG_RUN = 2048  # bytes, from which Python's cost for each is less than Arrow's second copy


def edges_of(lengths: Index) -> NDArray[np.int64]:
    """Return where runs of these lengths start when laid end to end, and where the last ends."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:], dtype=np.int64)
    return edges


def as_slice(rows: Index) -> Index | slice:
    """Return consecutive rows as a slice, which takes them without a copy."""
    first = int(rows[0]) if len(rows) else 0
    is_run = not len(rows) or (rows[-1] == first + len(rows) - 1 and (np.diff(rows) == 1).all())
    return slice(first, first + len(rows)) if is_run else rows


def as_cells(values: Array) -> Array:
    """Return each row as one element, which NumPy moves several times as fast."""
    if values.ndim == 1 or not values.size:
        return values
    flat = np.ascontiguousarray(values).reshape(len(values), -1)
    return flat.view(np.dtype((np.void, flat[0].nbytes)))[:, 0]


def ranges(starts: Index, lengths: Index) -> Index | slice:
    """Return the positions of all the runs, in turn."""
    edges = edges_of(lengths)
    return as_slice(np.repeat(starts - edges[:-1], lengths) + np.arange(edges[-1]))


def _spans(data: Array, starts: Index, counts: Index, kind: pa.DataType) -> pa.Array:
    # Seen as Arrow offsets, these make every odd element a span. take() reads no others, but it
    # reserves memory by the mean of all, which the first and the last offset give.
    edges = np.zeros(2 * len(starts) + 2, np.int64)
    edges[1:-1:2] = starts
    edges[2::2] = edges[1:-1:2] + counts
    edges[-1] = min(len(data), 3 * int(counts.sum()))
    edges *= data.itemsize
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data.view(np.uint8))]
    both = pa.Array.from_buffers(kind, 2 * len(starts) + 1, buffers)
    odds = pa.py_buffer(np.arange(1, 2 * len(starts), 2, dtype=np.int64))
    picks = pa.Array.from_buffers(pa.int64(), len(starts), [None, odds])
    return pc.call_function("take", [both, picks], memory_pool=pa.system_memory_pool())


def joined(data: Array, starts: Index, counts: Index) -> Array:
    """Return the runs back to back: a view, if they lie so already."""
    first, total = int(starts[0]) if len(starts) else 0, int(counts.sum())
    if not total or (starts[1:] == starts[:-1] + counts[:-1]).all():
        return data[first : first + total]
    if total * data.itemsize > _LONG_RUN * len(starts):
        begins = starts.astype(np.int64) * data.itemsize
        runs = map(slice, begins.tolist(), (begins + counts * data.itemsize).tolist())
        memory = data.view(np.uint8).data
        return np.frombuffer(bytearray().join(map(memory.__getitem__, runs)), data.dtype)
    return np.frombuffer(
        _spans(data, starts, counts, pa.large_binary()).buffers()[2], data.dtype, total
    )


def texts(data: Array, starts: Index, counts: Index, kind: str) -> list[str] | list[bytes] | None:
    """Return the runs as str or bytes, or None for a lone surrogate, which Arrow refuses."""
    values = _spans(
        data, starts, counts, pa.large_string() if kind == "text" else pa.large_binary()
    )
    try:
        return values.to_numpy(False).tolist()  # type: ignore[no-any-return]
    except (pa.ArrowException, UnicodeError):
        return None
