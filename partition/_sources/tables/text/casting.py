"""Unquoted rows as Arrow columns, cast from where their cells lie.

Arrow's CSV reader copies every cell and then walks each column with a stride. Casting the cells in
place uses the same number parsers, in a third less time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from partition._sources.tables.file_reader import Indices
from partition._sources.tables.text.quotes import Bytes
from partition._sources.tables.text.splitting import Split, copied, with_gaps

Edges = NDArray[np.int32]  # the last axis has a cell's start and its stop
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
    spans, step = np.empty((len(rows), len(texts), 2), np.int32), max(1, _CELLS // width)
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        edges = _edges(view, starts[part], stops[part], mark[0], width)
        if edges is None or not all(group.fill(part, view, edges) for group in groups):
            return None
        spans[part] = edges.take(texts, axis=1)
    columns = {position: copied(pa.string(), view, spans[:, n]) for n, position in enumerate(texts)}
    for group in groups:
        columns.update(group.columns())
    return [columns[position] for position in types]


def _edges(view: Bytes, starts: Indices, stops: Indices, mark: int, width: int) -> Edges | None:
    """Return where the cells of consecutive rows lie, or None if one is ragged."""
    marks = np.flatnonzero(view[starts[0] : stops[-1]] == mark)
    if len(marks) != len(starts) * (width - 1):
        return None
    edges = np.empty((len(starts), width, 2), np.int32)
    edges[:, 0, 0], edges[:, -1, 1] = starts, stops
    edges[:, :-1, 1] = (marks + starts[0]).reshape(len(starts), width - 1)
    np.add(edges[:, :-1, 1], 1, out=edges[:, 1:, 0])
    # Arrow trusts the edges, and the file may have changed since its rows were checked.
    return None if ((edges[:, 0, 1] < starts) | (edges[:, -1, 0] > stops)).any() else edges


class _Numbers:
    """The columns of one type."""

    def __init__(self, kind: pa.DataType, positions: list[int], rows: int, nulls: Sequence[str]):
        self._kind, self._positions, self._nulls = kind, np.array(positions), nulls
        self._values = np.empty((len(positions), rows), kind.to_pandas_dtype())
        self._is_null = np.zeros(self._values.shape, bool)

    def fill(self, rows: slice, view: Bytes, edges: Edges) -> bool:
        """Take in some rows, and say whether each cell is a finite number or a null."""
        edges, width = edges.take(self._positions, axis=1).reshape(-1, 2), len(self._positions)
        is_null = view.take(edges[:, 1] - 1) - np.uint8(ord("0")) > 9
        if is_null.any():
            words = np.flatnonzero(is_null & (edges[:, 0] < edges[:, 1]))
            if len(words):
                found = pc.is_in(copied(pa.string(), view, edges[words]), pa.array(self._nulls))
                is_null[words] = found.to_numpy(zero_copy_only=False)
            self._is_null[:, rows] = is_null.reshape(-1, width).T
        # Each cell's bit is followed by a zero, so that the cast skips the gaps.
        valid = np.packbits((~is_null).astype("<u2").view(np.uint8), bitorder="little")
        try:
            cast = with_gaps(pa.string(), view, edges, valid).cast(self._kind)
        except pa.ArrowException:
            return False
        values = np.frombuffer(cast.buffers()[1], self._values.dtype, len(cast))
        self._values[:, rows] = values[::2].reshape(-1, width).T
        return bool(np.isfinite(values).all())  # Arrow leaves zeros at the nulls

    def columns(self) -> Iterator[tuple[int, pa.Array]]:
        mask, rows = self._is_null.ravel() if self._is_null.any() else None, self._values.shape[1]
        flat = pa.array(self._values.ravel(), self._kind, mask)
        for number, position in enumerate(self._positions.tolist()):
            yield position, flat.slice(number * rows, rows)
