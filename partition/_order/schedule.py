"""Schedule: which indices a rank visits in an epoch, from its start or from part-way.

A schedule is pure, and every rank can work out every other's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partition._order.sharding import Assignment, History, Sharding
from partition._order.shuffles import Index, index_type, keyed_permutation
from partition._order.state import LoaderState

Known = tuple[History, Assignment] | None  # saves replaying the trades


class Order(NamedTuple):
    """What one rank has left to visit."""

    indices: Index
    longest: int  # the most that any rank has
    padding: int = -1  # which of the indices only repeats a row
    edges: Index | None = None  # of the batches, if it makes them; `longest` then counts those


@dataclass(frozen=True)
class Schedule:
    """Each rank visits its fold. An index is a position in that, or a row of a whole dataset."""

    sharding: Sharding
    rank: int
    is_whole: bool

    def identity(self) -> dict[str, Any]:
        return self.sharding.identity

    def at(self, state: LoaderState, known: Known = None, items: Index | None = None) -> Order:
        """`items` are this rank's after the state's history, if the caller has them at hand."""
        if self.is_whole and state.mixed:  # its fold is in order, but all rows are at hand
            shuffled = replace(self, sharding=replace(self.sharding, shuffle=True))
            return shuffled.at(replace(state, mixed=False))
        sharding, (earlier, done) = self.sharding, state.split(self.sharding.world_size)
        if earlier:
            positions, longest = self._redealt(replace(state, consumed=earlier))
        else:
            positions, longest = _positions(sharding, state, self.rank), sharding.length(0)
        indices = positions = positions[done:]
        if self.is_whole:
            if items is None:
                items = sharding.items(sharding.assign(state.history, known), self.rank)
            indices = np.asarray(items[positions], index_type(sharding.count))
        padding = np.flatnonzero(positions >= sharding.real(self.rank)).tolist()
        return Order(indices, max(0, longest - done), padding[0] if padding else -1)

    def _redealt(self, state: LoaderState) -> tuple[Index, int]:
        """Return the positions that other worlds left unseen, and the most that any rank has."""
        sharding, seen = self.sharding, np.zeros(self.sharding.count, bool)
        for world_size, samples in state.consumed:
            then, history = replace(sharding, world_size=world_size), state.history
            # With no trades to replay, every world dealt its own folds, as a new process would.
            assignment = then.assign(then.start(history[0].epoch) if len(history) == 1 else history)
            for rank, positions in enumerate(list(_unseen(then, state, assignment, seen))):
                seen[then.items(assignment, rank)[positions[:samples]]] = True
        unseen = list(_unseen(sharding, state, sharding.assign(state.history), seen))
        own, longest = unseen[self.rank], max(map(len, unseen))
        missing = longest - len(own) if sharding.dealt % sharding.world_size == 0 else 0
        fillers = _positions(sharding, state, self.rank)
        return np.concatenate([own, fillers[~np.isin(fillers, own)][:missing]]), longest


def _positions(sharding: Sharding, state: LoaderState, rank: int) -> Index:
    """Return a fold's positions in visiting order."""
    length, seed = sharding.length(rank), state.seed_over(sharding)
    if state.mixed:
        return keyed_permutation(length, "epoch", seed, state.epoch, rank)
    return np.arange(length, dtype=index_type(length))


def _unseen(
    sharding: Sharding, state: LoaderState, assignment: Assignment, seen: NDArray[np.bool_]
) -> Iterator[Index]:
    """Yield each rank's positions that hold unseen rows, in visiting order."""
    untouched = not seen.any()
    for rank in range(sharding.world_size):
        positions = _positions(sharding, state, rank)
        if not untouched:  # a first stretch visits the padding too
            is_real = positions < sharding.real(rank)
            positions = positions[is_real & ~seen[sharding.items(assignment, rank)[positions]]]
        yield positions
