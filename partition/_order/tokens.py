"""Schedules of batches under a token budget.

Lengths fall into buckets 4% wide. Rows are shuffled within their bucket and cut into batches from
the longest down, so the batches differ in every epoch and their number does not. Some are then
halved, until every rank has as many.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partition._order.schedule import Floats, Order, Schedule, draw
from partition._order.sharding import Sharding
from partition._order.shuffles import Index, chunks, keyed_permutation
from partition._order.state import LoaderState

_WIDTH = 1.04


class _Pool(NamedTuple):
    """The rows to batch, in the job or on one rank."""

    names: Index  # by which each is marked as seen
    places: Index
    items: Index
    is_padding: bool = False  # a rank with nothing left must still take its steps


class _Batches(NamedTuple):
    """Shuffled batches, as stretches of a sorted pool."""

    members: Index
    starts: Index
    stops: Index
    is_repeat: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class TokenBudget:
    """What every rank knows of all rows, by item."""

    lengths: Index
    max_tokens: int
    max_rows: int | None
    weights: Floats | None
    rows_change: bool  # from epoch to epoch, on a rank

    @cached_property
    def _tops(self) -> Index:
        """The greatest length in each bucket that occurs, from the longest down."""
        present = np.unique(
            np.concatenate([[1], *map(np.unique, chunks(self.lengths))]).astype(np.int64)
        )
        present = present[present > 0]
        buckets = np.floor(np.log(present) / math.log(_WIDTH) + 1e-9)
        return np.asarray(present[np.diff(buckets, append=np.inf) > 0][::-1])

    @cached_property
    def buckets(self) -> NDArray[np.int16]:
        rising, count = self._tops[::-1], len(self._tops)
        parts = [
            (count - 1 - np.searchsorted(rising, part)).astype(np.int16)
            for part in chunks(self.lengths)
        ]
        return np.concatenate([np.empty(0, np.int16), *parts])

    def edges(self, items: Index) -> Index:
        """Return where the batches of these items begin once sorted, and where the last ends."""
        starts, at, stop = [], 0, 0
        counts = np.bincount(self.buckets[items], minlength=len(self._tops)).tolist()
        for top, count in zip(self._tops.tolist(), counts, strict=True):
            size, stop = min(self.max_tokens // top, self.max_rows or len(items) or 1), stop + count
            if at < stop:  # the last batch of a bucket fills up from the next
                starts.append(np.arange(at, stop, size))
                at = int(starts[-1][-1]) + size
        return np.concatenate([*starts, [len(items)]])

    def batches(self, items: Index, steps: int, *key: int) -> _Batches:
        members = keyed_permutation(len(items), "rows", *key)
        members = members[np.argsort(self.buckets[items[members]], kind="stable")]
        edges = self.edges(items)
        while len(edges) - 1 < min(steps, len(items)):
            sizes = np.diff(edges)
            largest = np.argsort(-sizes, kind="stable")[: steps + 1 - len(edges)]
            edges = np.union1d(edges, edges[largest] + sizes[largest] // 2)
        # With fewer rows than steps, some are visited twice.
        turns = keyed_permutation(steps if len(items) else 0, "batches", *key)
        order = turns % max(1, len(edges) - 1)
        return _Batches(members, edges[order], edges[order + 1], order != turns)


@dataclass(frozen=True)
class TokenSchedule(Schedule):
    """A step, not a sample, is the unit of its progress."""

    budget: TokenBudget

    def at(self, state: LoaderState) -> Order:
        earlier, done = state.split(self.sharding.world_size)
        seen = np.zeros(self.sharding.count if earlier else 0, bool)
        for turn, (world_size, steps) in enumerate(earlier):
            then = replace(self.sharding, world_size=world_size)
            dealt = self._deal(then, state.dealt_by(then), seen, turn, range(world_size))
            for pool, batches in list(dealt):
                seen[pool.names[_joined(batches, slice(steps))[0]]] = True
        [(pool, batches)] = self._deal(self.sharding, state, seen, len(earlier), [self.rank])
        members, edges = _joined(batches, slice(done, None))
        is_padding = np.repeat(batches.is_repeat[done:] | pool.is_padding, np.diff(edges))
        return Order(pool.places[members], len(edges) - 1, np.flatnonzero(is_padding), edges)

    def _deal(
        self,
        sharding: Sharding,
        state: LoaderState,
        seen: NDArray[np.bool_],
        turn: int,
        ranks: Sequence[int],
    ) -> Iterator[tuple[_Pool, _Batches]]:
        """Yield the batches of these ranks, in the `turn`-th world to work on the epoch."""
        world = sharding.world_size
        key = state.seed_over(sharding), state.epoch, turn
        pools = self._pools(sharding, state, seen)
        steps = self._steps(sharding, pools)
        if not turn:
            steps = max(steps, self._promised(sharding))
        if not self.is_whole:
            for rank in ranks:
                yield pools[rank], self.budget.batches(pools[rank].items, steps, *key, rank)
            return
        members, starts, stops, is_repeat = self.budget.batches(pools[0].items, steps * world, *key)
        for rank in ranks:
            own = slice(rank, None, world)
            yield pools[0], _Batches(members, starts[own], stops[own], is_repeat[own])

    def _pools(
        self, sharding: Sharding, state: LoaderState, seen: NDArray[np.bool_]
    ) -> list[_Pool]:
        """Return what is left to batch, in the job or on each rank."""
        weights = self.budget.weights
        key = state.seed_over(sharding), state.epoch
        if self.is_whole:
            names: Index = np.arange(sharding.count, dtype=np.min_scalar_type(-sharding.count - 1))
            names = names[~seen] if len(seen) else names
            items = names if weights is None else draw(weights, range(sharding.count), *key)[names]
            return [_Pool(names, items, items)]
        pools, assignment = [], sharding.assign(state.history)
        for rank in range(sharding.world_size):
            held = sharding.items(assignment, rank)
            places: Index = np.arange(min(len(held), sharding.real(rank)))
            places = places[~seen[held[places]]] if len(seen) else places
            is_padding = not len(places) and not (len(seen) and seen.all())
            if is_padding:
                places = np.arange(len(held))[:1]
            names = held[places]
            if weights is not None and len(places):
                own_key = *key, sharding.world_size, rank, int(seen.sum())
                places = draw(weights[held], range(len(places)), *own_key)
            pools.append(_Pool(names, places, held[places], is_padding))
        return pools

    def _steps(self, sharding: Sharding, pools: list[_Pool]) -> int:
        most = max(len(self.budget.edges(pool.items)) - 1 for pool in pools)
        return -(-most // sharding.world_size) if self.is_whole else most

    def _promised(self, sharding: Sharding) -> int:
        """Return steps enough for any epoch, since frameworks ask for a loader's length once."""
        budget = self.budget
        if not budget.rows_change or not sharding.count:
            return 0
        first = LoaderState(0, sharding.start(0))
        pools = self._pools(replace(sharding, seed=0), first, np.zeros(0, bool))
        rows = len(pools[0].items)
        some = budget.lengths[pools[0].items[:100_000]]
        spread = 6 * some.std() / max(some.mean(), 1) / math.sqrt(rows)
        steps = self._steps(sharding, pools)
        return min(
            math.ceil(steps * (1 + min(spread, 1))),
            max(steps, sharding.count // sharding.world_size),
        )

    def steps(self, state: LoaderState) -> int:
        """Return the length of a whole epoch."""
        pools = self._pools(self.sharding, state, np.zeros(0, bool))
        return max(self._steps(self.sharding, pools), self._promised(self.sharding))


def _joined(batches: _Batches, steps: slice) -> tuple[Index, Index]:
    """Return the members of these steps' batches, and the edges between them."""
    starts = batches.starts[steps]
    sizes = batches.stops[steps] - starts
    edges = np.concatenate([[0], np.cumsum(sizes)])
    return batches.members[np.repeat(starts - edges[:-1], sizes) + np.arange(edges[-1])], edges
