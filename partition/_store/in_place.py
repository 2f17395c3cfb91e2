"""Replace a store's rows where they lie, if every row has one size. No page is taken or freed."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from partition._order.shuffles import Index, index_type, inverse
from partition._store.block import Block, Dense, Struct
from partition._store.store import Store, place


def _arrays(block: Block) -> Iterator[Any]:
    """Yield each column's values, or None for one that is not dense."""
    if isinstance(block, Struct):
        for column in block.columns:
            yield from _arrays(column)
    else:
        yield block.values if isinstance(block, Dense) else None


def row_type(block: Block) -> Any:
    """Return what blocks must share to take each other's place, or None if sizes vary."""
    if isinstance(block, Dense):
        return block.form, block.values.dtype.str, block.values.shape[1:]
    if not isinstance(block, Struct):
        return None
    columns = list(map(row_type, block.columns))
    return None if None in columns else (block.form, columns)


class InPlace:
    """New rows fill the places of those that have left, and are put in order at the end."""

    def __init__(self, store: Store) -> None:
        memory, self._length = mmap.mmap(store.segment.fileno(), store.end), len(store)
        rows, _ = place(
            store.schema, store.start, lambda at, kind, shape: np.ndarray(shape, kind, memory, at)
        )
        self._arrays, self._room = list(_arrays(rows)), max(16 << 20, store.nbytes // 8)
        self._positions = np.empty(self._length, index_type(self._length))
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
        is_filled = np.zeros(self._length, bool)
        is_filled[self._positions[: self._filled]] = True
        if self._waiting or not is_filled.all():
            raise RuntimeError(f"The samples that came do not fill {self._length} positions.")
        order, step = (
            inverse(self._positions).astype(np.intp),
            max(8, self._room // self._length // 8 * 8),
        )
        for array in self._arrays:
            rows = array.reshape(self._length, array.size // self._length).view(np.uint8)
            # A stripe of every row at a time, so that the copy in between stays small.
            for stripe in (
                rows[:, first : first + step] for first in range(0, rows.shape[1], step)
            ):
                cells = stripe.view(np.dtype((np.void, stripe.shape[1])))[:, 0]
                cells[:] = cells[order]
