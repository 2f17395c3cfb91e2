"""The arithmetic of dealing rows to ranks, for all ranks at once and without a process group.

An *item* is a position in the list of rows being dealt: the row number itself, unless `rows=`
picked a subset. An *assignment* is one permutation of the items, of which rank r takes every
`world_size`-th, starting at r:

    order    3 0 4 1 2 | 3      rank 0: 3 4 2
    rank     0 1 0 1 0 | 1      rank 1: 0 1 3, where the last one is padding
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partition._order.shuffles import (
    CHUNK,
    Index,
    index_type,
    inverse,
    keyed_permutation,
    permutation,
    pick,
)
from partition._order.strata import fillers, stratified


class Exchange(NamedTuple):
    """One change of the assignment: a new one (fraction 1) or a trade of part of the last."""

    epoch: int
    fraction: float
    world_size: int


# A full assignment and the partial trades since. Any rank can replay it, in a world of any size.
History = tuple[Exchange, ...]


class Assignment(NamedTuple):
    order: Index
    padding: Index


@dataclass(frozen=True, eq=False)
class Sharding:
    """Everything that the ranks' folds have in common, in every epoch."""

    total: int
    world_size: int
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    pad: bool = True
    rows: Index | range | None = None
    classes: Index | None = None

    @property
    def count(self) -> int:
        """The number of items."""
        return self.total if self.rows is None else len(self.rows)

    @property
    def dealt(self) -> int:
        """The sum of the folds' lengths."""
        if self.drop_last:
            return self.count - self.count % self.world_size
        return self.count + (-self.count % self.world_size if self.pad else 0)

    def length(self, rank: int) -> int:
        return len(range(rank, self.dealt, self.world_size))

    def real(self, rank: int) -> int:
        """Return the fold's length without its padding, and with the row that `drop_last` cut."""
        return len(range(rank, self.count, self.world_size))

    def row_numbers(self, items: Index) -> NDArray[np.int64]:
        return items.astype(np.int64, copy=False) if self.rows is None else pick(self.rows, items)

    def start(self, epoch: int) -> History:
        """Return the history of a new assignment."""
        return (Exchange(epoch, 1.0, self.world_size),)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What two shardings must share to deal the same rows, in a world of any size."""
        return {
            "row count": self.total,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "pad": self.pad,
            "rows": None if self.rows is None else digest(self.rows),
            "stratify": None if self.classes is None else digest(self.classes),
        }

    def advance(self, history: History, epoch: int, fraction: float) -> History:
        """Return the history at `epoch` of a run that exchanges `fraction` before every epoch."""
        past = tuple(step for step in history if step.epoch <= epoch)
        if past and past[-1].epoch == epoch:
            return past
        if fraction == 1 or not past:
            return self.start(epoch)
        missed = range(past[-1].epoch + 1, epoch + 1)
        return (*past, *(Exchange(each, fraction, self.world_size) for each in missed))

    def extend(self, history: History, epoch: int, fraction: float) -> History:
        """Return `history` after an exchange."""
        if fraction == 1:
            return self.start(epoch)
        return (*history, Exchange(epoch, fraction, self.world_size))

    def assign(
        self, history: History, known: tuple[History, Assignment] | None = None
    ) -> Assignment:
        """Replay `history`, starting from the `known` assignment if that lies on it."""
        if known is None or history[: len(known[0])] != known[0]:
            known = history[:1], self._first(history[0])
        return reduce(self.trade, history[len(known[0]) :], known[1])

    def _order(self, first: Exchange) -> Index:
        if self.shuffle:
            return permutation(self.count, self.seed + first.epoch)
        return np.arange(self.count, dtype=index_type(self.count))

    def _padding(self, order: Index) -> Index:
        count = max(0, self.dealt - self.count)
        some = order if self.classes is None else fillers(order, self.classes, count)
        return some[np.arange(count) % max(1, len(some))]

    def _first(self, first: Exchange) -> Assignment:
        order = dealt = self._order(first)
        if self.classes is not None:
            kept = self.count - (self.count % first.world_size if self.drop_last else 0)
            dealt = np.empty_like(order)
            for items, places in stratified(order, self.classes, first.world_size, kept):
                dealt[places] = items
        return Assignment(dealt, self._padding(order))

    def own_items(self, history: History, rank: int) -> NDArray[np.int64]:
        """Return one rank's fold. A stratified one is found without laying out the others'."""
        world = self.world_size
        if self.classes is None or history != self.start(history[0].epoch):
            return self.items(self.assign(history), rank)
        order, kept = self._order(history[0]), min(self.count, self.dealt)
        strata = stratified(order, self.classes, world, kept)
        own = [items[(places % world == rank) & (places < kept)] for items, places in strata]
        padding = self._padding(order)[(rank - self.count) % world :][:1]
        return np.concatenate([*own, padding], dtype=np.int64)[: self.length(rank)]

    def trade(self, assignment: Assignment, step: Exchange) -> Assignment:
        """Pool `fraction` of each rank's items, deal those again, and reshuffle every fold."""
        epoch, fraction, world = step
        order, length = assignment.order.copy(), self.count // world
        given = min(length, max(1, round(fraction * length))) if fraction else 0
        slots = keyed_permutation(length, "pick", self.seed, epoch)[:given].astype(np.int64)
        targets = (slots[:, None] * world + np.arange(world)).ravel()
        sources = targets[keyed_permutation(len(targets), "trade", self.seed, epoch)]
        if self.classes is not None:  # trading within a class keeps every rank's counts
            targets, sources = (
                places[np.argsort(self.classes[order[places]], kind="stable")]
                for places in (targets, sources)
            )
        order[targets] = order[sources]
        for rank in range(world):
            own = order[rank::world]
            own[:] = own[keyed_permutation(len(own), "mix", self.seed, epoch, rank)]
        return Assignment(order, assignment.padding)

    def items(self, assignment: Assignment, rank: int) -> NDArray[np.int64]:
        """Return the items of one rank's fold, in order."""
        own = assignment.order[rank : self.dealt : self.world_size]
        items = np.empty(self.length(rank), np.int64)
        items[: len(own)] = own
        items[len(own) :] = assignment.padding[(rank - self.count) % self.world_size :][:1]
        return items

    def held(self, assignment: Assignment, rank: int) -> Index:
        """Return the fold's items without its padding, but with any that `drop_last` cut.

        A row dropped in one epoch is needed in another, so an exchange keeps it on some rank.
        """
        return assignment.order[rank :: self.world_size]

    def destinations(self, assignment: Assignment) -> Callable[[Index], tuple[Index, Index, Index]]:
        """Return what says where items belong: which of them, on which rank, at which position.

        An item that also pads a fold is listed once more for each time that it does.
        """
        standing, padding = inverse(assignment.order), assignment.padding

        def where(items: Index) -> tuple[Index, Index, Index]:
            which, places = np.arange(len(items)), standing.take(items)
            if len(padding):
                candidates = np.flatnonzero(np.isin(items, padding))
                again, pads = np.nonzero(items[candidates, None] == padding)
                which = np.append(which, candidates[again])
                places = np.append(places, self.count + pads)
            positions = places // self.world_size  # several times as fast as divmod
            return which, places - positions * self.world_size, positions

        return where


def digest(numbers: Index | range) -> str:
    """Return a short name for these numbers that is the same on every machine."""
    found = hashlib.sha256()
    for first in range(0, len(numbers), CHUNK):
        part = pick(numbers, np.arange(first, min(len(numbers), first + CHUNK)))
        found.update(part.astype("<i8", copy=False).data)
    return found.hexdigest()[:16]
