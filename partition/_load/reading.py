"""Read a source's rows in the order that suits it, or in the order that `load` must see."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from partition._order.shuffles import Index, inverse
from partition._sources.source import Blocks, Source
from partition._store.block import Block
from partition._store.writer import Writer

_FEWEST_SORTED, _MOST_PARTS = 1 << 20, 8


def is_ascending(rows: Index) -> bool:
    return bool((rows[1:] > rows[:-1]).all())


class Turns:
    """Distinct `rows` in the order in which they are read, and the positions that each fills."""

    def __init__(self, rows: Index, positions: Index | None = None, turns: Index | None = None):
        self.rows, self._positions, self._turns = rows, positions, turns

    def place(self, block: Block, first: int) -> tuple[Block, Index | None]:
        """Return the samples and positions for a block whose first row has this turn."""
        if self._positions is None:
            return block, None
        if self._turns is None:
            return block, self._positions[first : first + len(block)]
        span = slice(*np.searchsorted(self._turns, (first, first + len(block))))
        return block.take(self._turns[span] - first), self._positions[span]


def as_given(rows: Index, total: int) -> Turns:
    """Read each row where it first occurs."""
    seen = np.zeros(total, bool)
    seen[rows] = True
    if np.count_nonzero(seen) == len(rows):
        return Turns(rows)
    distinct, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    turns = inverse(order)[places]
    positions = np.argsort(turns, kind="stable")
    return Turns(distinct[order], positions, turns[positions])


def by_row(rows: Index, total: int) -> Iterator[Turns]:
    """Read in the order of the source. Many rows are sorted a part at a time, to save memory."""
    if is_ascending(rows):
        yield Turns(rows)
        return
    parts = min(_MOST_PARTS, -(-len(rows) // _FEWEST_SORTED))
    for part in range(parts):
        span = range(total * part // parts, total * (part + 1) // parts)
        is_inside = rows >= span.start
        is_inside &= rows < span.stop
        positions = np.flatnonzero(is_inside)
        del is_inside
        positions = positions[_sorting(rows[positions] - span.start, len(span))]
        some = rows[positions]
        if is_ascending(some):
            yield Turns(some, positions)
        else:
            distinct, turns = np.unique(some, return_inverse=True)
            yield Turns(distinct, positions, turns)
        del some, positions


def _sorting(rows: Index, total: int) -> Index:
    """Return `np.argsort(rows)`. Where rows are dense and distinct, a table is 4 times as fast.

    >>> _sorting(np.array([5, 0, 2]), 6).tolist(), _sorting(np.array([5, 0, 5]), 6).tolist()
    ([1, 2, 0], [1, 0, 2])
    """
    if total <= 8 * len(rows) < 2**31:
        places = np.full(total, -1, np.int32)
        places[rows] = np.arange(len(rows), dtype=np.int32)
        if len(order := places[np.flatnonzero(places >= 0)]) == len(rows):
            return order
    return np.argsort(rows)


def in_turn(
    source: Source, rows: Index, writer: Callable[[int], Writer], room: float, check: Any
) -> Blocks:
    """Yield rows in any order. A file's wait until all are read, in parts that fit the `room`."""
    if not source.is_sequential or is_ascending(rows):
        yield from source.read(rows)
        return
    step = len(rows)
    while len(rows):
        with writer(len(rows[:step])) as held, closing(_placed(source, rows[:step])) as read:
            for block, positions in read:
                check()
                held.append(block, positions)
                if step > 1 and len(held) < len(rows[:step]) and held.nbytes > room:
                    step = max(1, len(held) // 2)
                    break
            else:
                yield from held.blocks(packed=False)
                rows = rows[step:]


def _placed(source: Source, rows: Index) -> Generator[tuple[Block, Index | None], None, None]:
    for turns in by_row(rows, len(source)):
        with closing(source.read(turns.rows)) as blocks:
            done = 0
            for block in blocks:
                yield turns.place(block, done)
                done += len(block)
