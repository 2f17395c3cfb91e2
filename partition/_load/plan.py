"""Plan: which samples each rank writes, and in which order. It is pure.

shared=False    rank r writes its fold, in the source's order, with any padding last
shared=True     each machine holds all items, and its ranks write one stretch each
shared="job"    the job holds all items, and its ranks write one stretch each
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from partition._comm.moving import Destinations
from partition._order.fold import Fold, rows_of, spec_of
from partition._order.shuffles import Index, index_type


def stretch(count: int, part: int, parts: int) -> Index:
    return np.arange(count * part // parts, count * (part + 1) // parts)


def slots_of(fold: Fold, count: int, length: int) -> Index | None:
    """Return where a store of `length` has the fold's positions, unless each is in its place.

    The first `count` lie in the source's order. Padding, or the row that `drop_last` cut, is last.
    """
    rows = rows_of(fold)[:count]
    if (rows[1:] >= rows[:-1]).all():
        return None
    slots: Index = np.arange(length, dtype=index_type(length))
    if fold.total <= 8 * len(rows):  # a table is then several times as fast as a sort, and smaller
        before = np.zeros(fold.total + 1, index_type(fold.total))
        before[1:][rows] = 1
        if np.cumsum(before, out=before, dtype=before.dtype)[-1] == len(rows):  # none is repeated
            slots[: len(rows)] = before[rows]
            return slots
    slots[np.argsort(rows)] = slots[: len(rows)].copy()
    return slots


class FoldPlan:
    """The fold's first `in_order` rows are stored in the source's order.

    `keeps_cut` says that the row which `drop_last` cuts is held too, for an exchange.
    """

    def __init__(self, fold: Fold, in_order: int, keeps_cut: bool) -> None:
        self._spec = spec = spec_of(fold)
        self._keeps_cut = keeps_cut and spec.sharding.drop_last
        self.length = spec.sharding.real(fold.rank) if self._keeps_cut else len(fold)
        self.fold_slots = slots_of(fold, in_order, self.length)
        self.rows: Index = rows_of(fold)
        if self.fold_slots is not None:
            self.rows = np.empty_like(self.rows)
            self.rows[self.fold_slots[: len(self.rows)]] = rows_of(fold)

    def destinations(self) -> Destinations:
        sharding = self._spec.sharding
        where = sharding.destinations(self._spec.assignment())
        if self._keeps_cut or not sharding.drop_last:
            return where

        def where_kept(items: Index) -> tuple[Index, Index, Index]:
            which, ranks, positions = where(items)
            is_kept = positions < self.length
            return which[is_kept], ranks[is_kept], positions[is_kept]

        return where_kept

    def slots(self, positions: Index) -> Index:
        """Return where to write the samples that were sent here for these positions."""
        return positions if self.fold_slots is None else self.fold_slots[positions]


class StretchPlan:
    """Each group of ranks in `copies` holds all items."""

    def __init__(self, fold: Fold, copies: Sequence[Sequence[int]]) -> None:
        sharding = spec_of(fold).sharding
        self._count = sharding.count
        self._copies = copies
        own = next(group for group in copies if fold.rank in group)
        self.rows = sharding.row_numbers(stretch(self._count, own.index(fold.rank), len(own)))
        self.length = len(self.rows)

    def destinations(self) -> Destinations:
        return self._where

    def _where(self, items: Index) -> tuple[Index, Index, Index]:
        ranks, positions = [], []
        for group in self._copies:
            edges = np.array([self._count * part // len(group) for part in range(len(group))])
            parts = np.searchsorted(edges, items, "right") - 1
            ranks.append(np.asarray(group)[parts])
            positions.append(items - edges[parts])
        which = np.tile(np.arange(len(items)), len(self._copies))
        return which, np.concatenate(ranks), np.concatenate(positions)

    def slots(self, positions: Index) -> Index:
        return positions


Plan = FoldPlan | StretchPlan
