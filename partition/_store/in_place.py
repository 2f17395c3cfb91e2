"""Reorder or replace a store's rows where they lie. No page is taken or freed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from partition._order.shuffles import CHUNK, Index, index_type, inverse
from partition._store.block import Block, Dense, Lists, Ragged, Struct, columns_of
from partition._store.spans import as_cells
from partition._store.store import Store

_SPARE_BYTES, _STRETCH_BYTES = 8 << 20, 512 << 10


def _arrays(block: Block) -> Iterator[Any]:
    """Yield the arrays that have one entry for each row."""
    for column in list[Any](columns_of(block)):
        if isinstance(column, Dense):
            yield column.values
        elif isinstance(column, Ragged | Lists):
            yield from (
                column.starts,
                column.shapes if isinstance(column, Ragged) else column.lengths,
            )
        else:
            yield from (column.tags, column.slots)


def row_type(block: Block) -> Any:
    """Return what blocks must share to take each other's place, or None if sizes vary."""
    if isinstance(block, Dense):
        return block.form, block.values.dtype.str, block.values.shape[1:]
    if not isinstance(block, Struct):
        return None
    columns = list(map(row_type, block.columns))
    return None if None in columns else (block.form, columns)


def put_in_order(store: Store, positions: Index, length: int) -> None:
    """Move row i to `positions[i]`. Of a row whose size varies, only the index moves."""
    is_filled = np.zeros(length, bool)
    is_filled[positions] = True
    if len(positions) != length or not is_filled.all():
        raise RuntimeError(f"The {len(positions)} samples do not fill {length} positions.")
    del is_filled
    for array in _arrays(store.writable()):
        if array.size:
            cells = as_cells(array)
            is_small = cells.nbytes <= max(_SPARE_BYTES, store.nbytes // 8, 8 * length)
            (_through_a_copy if is_small else _by_swaps)(cells, positions)


def _through_a_copy(cells: Any, positions: Index) -> None:
    ordered = np.empty_like(cells)
    for first in range(0, len(cells), CHUNK):
        ordered[positions[first : first + CHUNK]] = cells[first : first + CHUNK]
    cells[:] = ordered


def _by_swaps(cells: Any, positions: Index) -> None:
    """Fill a stretch at a time. The rows in the way move to where its rows have come from."""
    positions, slots = positions.copy(), inverse(positions)
    step = max(1, _STRETCH_BYTES // cells.itemsize)
    for start in range(0, len(cells), step):
        stop = start + step
        sources = slots[start:stop].astype(np.intp)
        vacated = sources[sources >= stop]
        in_the_way = np.flatnonzero(positions[start:stop] >= stop) + start
        ordered = cells.take(sources)
        cells[vacated] = cells.take(in_the_way)
        cells[start:stop] = ordered
        positions[vacated] = moved = positions[in_the_way]
        slots[moved] = vacated


class InPlace:
    """New rows of one size fill the places of those that have left, and are then put in order."""

    def __init__(self, store: Store) -> None:
        self._store, self._arrays = store, list(_arrays(store.writable()))
        self._positions = np.empty(len(store), index_type(len(store)))
        self._waiting: deque[tuple[Block, Index]] = deque()
        self._vacated = self._filled = 0

    def leaving(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yield the store's blocks in turn. Each must have been copied by the next `append`."""
        for block in blocks:
            self._vacated += len(block)
            yield block

    def append(self, block: Block, positions: Index) -> None:
        if len(block):
            self._waiting.append((block, positions))
        while self._waiting and self._filled < self._vacated:
            block, positions = self._waiting.popleft()
            count = min(len(block), self._vacated - self._filled)
            span, self._filled = slice(self._filled, self._filled + count), self._filled + count
            for target, values in zip(self._arrays, _arrays(block), strict=True):
                target[span] = values[:count]
            self._positions[span] = positions[:count]
            if count < len(block):
                self._waiting.appendleft((block.take(slice(count, None)), positions[count:]))

    def finish(self) -> None:
        if self._waiting:
            raise RuntimeError(f"More samples came than the {len(self._store)} that left.")
        put_in_order(self._store, self._positions[: self._filled], len(self._store))
