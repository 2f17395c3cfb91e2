"""Unquoted rows as Arrow columns, cast from where their cells lie.

Arrow's CSV reader copies every cell and then walks each column with a stride. Casting the cells in
place uses the same number parsers, in a third less time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from partition._sources.tables.file_reader import Indices
from partition._sources.tables.text.quotes import Bytes
from partition._sources.tables.text.splitting import Split, copied, with_gaps
from partition._store.spans import Index, as_slice

Spans = NDArray[np.int64]  # each is two int32: a cell's start and its stop
_CELLS = 1 << 16  # at a time, as each takes some 50 bytes on its way


def cast_cells(
    split: Split, rows: Indices, width: int, types: Mapping[int, pa.DataType], nulls: Sequence[str]
) -> list[pa.Array] | None:
    """Return columns of finite numbers and of text, or None where a CSV reader is better.

    An empty cell among numbers is a null, as is each of `nulls`.
    """
    positions, mark = defaultdict(list), split.syntax.mark
    for position in sorted(types):
        positions[types[position]].append(position)
    texts = positions.pop(pa.string(), [])
    are_numbers = all(pa.types.is_integer(k) or pa.types.is_floating(k) for k in positions)
    # Only a cell that ends in no digit is looked up among the nulls.
    is_clear = not any(text[-1:].isdigit() for text in (*nulls, mark.decode()))
    if split.has_quotes or 2 * len(texts) > len(types) or not (are_numbers and is_clear):
        return None
    data, starts = split.gathered(rows)
    view, stops = np.frombuffer(data, np.uint8), starts + split.stops[rows] - split.starts[rows]
    groups = [_Numbers(kind, own, len(rows), nulls) for kind, own in positions.items()]
    spans, step = np.empty((len(texts), len(rows)), np.int64), max(1, _CELLS // width)
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        cells = _find_cells(view, starts[part], stops[part], mark[0], width)
        if cells is None or not all(group.fill(part, view, cells) for group in groups):
            return None
        spans[:, part] = cells.spans.take(texts, axis=1).T
    columns = {
        position: copied(pa.string(), view, _edges(spans[n])) for n, position in enumerate(texts)
    }
    for group in groups:
        columns.update(group.columns())
    return [columns[position] for position in types]


class _Cells(NamedTuple):
    """Arrays with a line for each row, and an entry for each of its cells."""

    spans: Spans
    is_odd: NDArray[np.bool_]  # whether it ends in no digit


def _edges(spans: Spans) -> NDArray[np.int32]:
    return np.ascontiguousarray(spans).view(np.int32).reshape(-1, 2)


def _columns(values: NDArray[Any], which: Index | slice) -> NDArray[Any]:
    return values[:, which] if isinstance(which, slice) else values.take(which, axis=1)


def _find_cells(
    view: Bytes, starts: Indices, stops: Indices, mark: int, width: int
) -> _Cells | None:
    """Return the cells of consecutive rows, or None if one is ragged."""
    marks = _find(view[starts[0] : stops[-1]], mark)
    if len(marks) != len(starts) * (width - 1):
        return None
    lasts = np.empty((len(starts), width), np.int64)  # where each cell's last byte is
    np.add(marks.reshape(len(starts), width - 1), starts[0] - 1, out=lasts[:, :-1])
    lasts[:, -1] = stops - 1
    # Arrow trusts the edges, and the file may have changed since its rows were checked.
    if width > 1 and ((lasts[:, 0] + 1 < starts) | (lasts[:, -2] + 2 > stops)).any():
        return None
    is_odd = view.take(lasts) - np.uint8(ord("0")) > 9
    # A cell's stop and the next one's start are computed as the halves of one number.
    pairs = np.empty(lasts.size + 1, np.int64)
    np.multiply(lasts.ravel(), _pair(1, 1), out=pairs[1:])
    pairs[1:] += _pair(1, 2)
    edges = pairs.view(np.int32)[1:-1]
    edges[:: 2 * width] = starts
    return _Cells(edges.view(np.int64).reshape(lasts.shape), is_odd)


def _pair(first: int, second: int) -> int:
    return int(np.array([first, second], np.int32).view(np.int64)[0])


def _find(view: Bytes, byte: int) -> Indices:
    """Return where a byte is. Where it is four places or more apart, this takes half the time.

    >>> text = np.frombuffer(b"1.5,2.25,3,4", np.uint8)
    >>> _find(text[:10], ord(",")).tolist(), _find(text, ord(",")).tolist()
    ([3, 8], [3, 8, 10])
    """
    words = np.empty(len(view) // 4 + 1, "<u4")
    words[-1] = 0
    flags = words.view(bool)
    np.equal(view, byte, out=flags[: len(view)])
    is_held = words != 0
    if np.count_nonzero(is_held) != np.count_nonzero(flags):
        return np.flatnonzero(flags)
    places = np.flatnonzero(is_held)
    within = words.take(places)
    within *= np.uint32(0x00010203)  # the top byte becomes the number of the byte that was set
    within >>= np.uint32(24)
    places <<= 2
    places += within
    return places


class _Numbers:
    """The columns of one type."""

    def __init__(self, kind: pa.DataType, positions: list[int], rows: int, nulls: Sequence[str]):
        self._kind, self._positions, self._nulls = kind, np.array(positions), nulls
        self._values = np.empty((len(positions), rows), kind.to_pandas_dtype())
        self._is_null = np.zeros(self._values.shape, bool)

    def fill(self, rows: slice, view: Bytes, cells: _Cells) -> bool:
        """Take in some rows, and say whether each cell is a finite number or a null."""
        own, width = as_slice(self._positions), len(self._positions)
        edges, is_null = _edges(_columns(cells.spans, own)), _columns(cells.is_odd, own)
        # Each cell's bit is followed by a zero, so that the cast skips the gaps.
        valid = np.full(len(edges) // 4 + 1, 0b01010101, np.uint8)
        if is_null.any():
            is_null = is_null.flatten()
            words = np.flatnonzero(is_null & (edges[:, 0] < edges[:, 1]))
            if len(words):
                found = pc.is_in(copied(pa.string(), view, edges[words]), pa.array(self._nulls))
                is_null[words] = found.to_numpy(zero_copy_only=False)
            self._is_null[:, rows] = is_null.reshape(-1, width).T
            valid = np.packbits((~is_null).astype("<u2").view(np.uint8), bitorder="little")
        try:
            cast = with_gaps(pa.string(), view, edges, valid).cast(self._kind)
        except pa.ArrowException:
            return False
        values = np.frombuffer(cast.buffers()[1], self._values.dtype, len(cast))
        self._values[:, rows] = values[::2].reshape(-1, width).T
        return bool(np.isfinite(self._values[:, rows]).all())  # Arrow leaves zeros at the nulls

    def columns(self) -> Iterator[tuple[int, pa.Array]]:
        mask, rows = self._is_null.ravel() if self._is_null.any() else None, self._values.shape[1]
        flat = pa.array(self._values.ravel(), self._kind, mask)
        for number, position in enumerate(self._positions.tolist()):
            yield position, flat.slice(number * rows, rows)
