"""Schedule: what a rank visits in an epoch, from its start or from part-way.

A schedule is pure, and every rank can work out every other's. It speaks of *places*: in a fold,
counted in the sampler's order, or among all items of a whole dataset. A RowMap turns those into
the dataset's indices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from partition._order.sharding import Assignment, Sharding
from partition._order.shuffles import CHUNK, Index, index_type, keyed_generator, keyed_permutation
from partition._order.state import LoaderState

Floats = NDArray[np.float64]


class Order(NamedTuple):
    """What one rank has left to visit."""

    indices: Index
    longest: int  # the most that any rank has
    padding: Index = np.empty(0, np.int64)  # where in the indices a row is only repeated
    edges: Index | None = None  # of the batches, if it makes them; `longest` then counts those

    def without_padding(self) -> Order:
        indices = np.delete(self.indices, self.padding)
        if self.edges is None:
            return Order(indices, len(indices))
        edges = np.unique(self.edges - np.searchsorted(self.padding, self.edges))
        return Order(indices, len(edges) - 1, edges=edges)


@dataclass(frozen=True)
class Schedule:
    """Each rank visits its fold once."""

    sharding: Sharding
    rank: int
    is_whole: bool

    def at(self, state: LoaderState) -> Order:
        if not self.is_whole:
            return self._in_fold(state)
        # All rows are at hand, so they are dealt anew in place of reordering the fold.
        sharding = self.sharding
        if state.mixed or state.ascending:
            sharding = replace(sharding, shuffle=state.mixed)
        plain = replace(state, mixed=False, ascending=False)
        order = Schedule(sharding, self.rank, False).at(plain)
        items = sharding.own_items(state.history, self.rank)
        return order._replace(indices=items[order.indices].astype(index_type(sharding.count)))

    def _in_fold(self, state: LoaderState) -> Order:
        sharding = self.sharding
        earlier, done = state.split(sharding.world_size)
        if earlier:
            places, real, longest = self._redealt(replace(state, consumed=earlier))
        else:
            places = _visits(sharding, state, self.rank)
            real, longest = len(places), sharding.length(0)
        is_padding = places >= sharding.real(self.rank)
        is_padding[real:] = True
        return Order(places[done:], max(0, longest - done), np.flatnonzero(is_padding[done:]))

    def _redealt(self, state: LoaderState) -> tuple[Index, int, int]:
        """Return the places to visit, how many other worlds left unseen, and any rank's most."""
        sharding = self.sharding
        seen = np.zeros(sharding.count, bool)
        for world_size, samples in state.consumed:
            then = replace(sharding, world_size=world_size)
            assignment = then.assign(state.dealt_by(then).history)
            for rank, places in enumerate(list(_unseen(then, state, assignment, seen))):
                seen[then.items(assignment, rank)[places[:samples]]] = True
        assignment = sharding.assign(state.history)
        unseen = list(_unseen(sharding, state, assignment, seen))
        own, longest = unseen[self.rank], max(map(len, unseen))
        missing = longest - len(own) if sharding.dealt % sharding.world_size == 0 else 0
        fillers = _visits(sharding, state, self.rank, assignment)
        return np.concatenate([own, fillers[~np.isin(fillers, own)][:missing]]), len(own), longest


def _visits(
    sharding: Sharding, state: LoaderState, rank: int, assignment: Assignment | None = None
) -> Index:
    """Return a fold's places in visiting order."""
    length = sharding.length(rank)
    if state.mixed:
        return keyed_permutation(length, "epoch", state.seed_over(sharding), state.epoch, rank)
    places: Index = np.arange(length, dtype=index_type(length))
    if state.ascending:
        items = sharding.items(assignment or sharding.assign(state.history), rank)
        real = sharding.real(rank)
        places[:real] = np.argsort(items[:real])
    return places


def _unseen(
    sharding: Sharding, state: LoaderState, assignment: Assignment, seen: NDArray[np.bool_]
) -> Iterator[Index]:
    """Yield each rank's places that hold unseen rows, in visiting order."""
    untouched = not seen.any()
    for rank in range(sharding.world_size):
        places = _visits(sharding, state, rank, assignment)
        if not untouched:  # a first stretch visits the padding too
            is_real = places < sharding.real(rank)
            places = places[is_real & ~seen[sharding.items(assignment, rank)[places]]]
        yield places


@dataclass(frozen=True)
class WeightedSchedule(Schedule):
    """Over a whole dataset there is one series of draws, dealt by stride. A fold has its own."""

    weights: Callable[[], Floats]  # for each place, now: an exchange changes them

    def at(self, state: LoaderState) -> Order:
        world, seed = self.sharding.world_size, state.seed_over(self.sharding)
        earlier, done = state.split(world)
        first = sum(size * samples for size, samples in earlier)
        rest = replace(self.sharding, total=max(0, self.sharding.count - first), rows=None)
        key = [seed, state.epoch]
        if self.is_whole:
            turns = range(first + self.rank, first + rest.dealt, world)
        else:
            turns = range(rest.length(self.rank))
            key += [world, self.rank, first]
        weights = self.weights()
        indices = draw(weights, turns[done:] if len(weights) else range(0), *key)
        return Order(indices, max(0, rest.length(0) - done))


def draw(weights: Floats, turns: range, *key: int | str) -> Index:
    """Return the draws at these turns of the endless series that `key` names."""
    drawn, done = np.empty(len(turns), index_type(len(weights))), 0
    if not turns:
        return drawn
    edges, generator = np.cumsum(weights / weights.max()), keyed_generator("draws", *key)
    last = np.searchsorted(edges, edges[-1])  # rounding must not reach a last weight of 0
    for first in range(0, turns[-1] + 1, CHUNK):
        numbers = torch.rand(CHUNK, dtype=torch.float64, generator=generator, device="cpu").numpy()
        own = numbers[turns[done] - first :: turns.step][: len(turns) - done]
        drawn[done : done + len(own)] = np.searchsorted(edges, own * edges[-1], "right").clip(
            0, last
        )
        done += len(own)
    return drawn
