"""Schedules of batches under a token budget.

Lengths fall into buckets 4% wide. Rows are shuffled within their bucket and cut into batches from
the longest down, so the batches differ in every epoch and their number does not. Some are then
halved, until every rank has as many.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from partition._order.draws import Floats, draw
from partition._order.schedule import Known, Order, Schedule
from partition._order.sharding import Sharding
from partition._order.shuffles import Index, chunks, keyed_permutation
from partition._order.state import LoaderState

_WIDTH = 1.04
Pool = tuple[Index, Index, Index]  # rows to batch: the names that mark them seen, indices, items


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

    def batches(self, items: Index, steps: int, *key: int) -> tuple[Index, Index, Index]:
        """Return `steps` shuffled batches: places in `items`, and their starts and stops."""
        places = keyed_permutation(len(items), "rows", *key)
        places, edges = (
            places[np.argsort(self.buckets[items[places]], kind="stable")],
            self.edges(items),
        )
        while len(edges) - 1 < min(steps, len(items)):
            sizes = np.diff(edges)
            largest = np.argsort(-sizes, kind="stable")[: steps + 1 - len(edges)]
            edges = np.union1d(edges, edges[largest] + sizes[largest] // 2)
        # With fewer rows than steps, some are visited twice.
        order = keyed_permutation(steps if len(items) else 0, "batches", *key) % max(
            1, len(edges) - 1
        )
        return places, edges[order], edges[order + 1]


@dataclass(frozen=True)
class TokenSchedule(Schedule):
    """A step, not a sample, is the unit of its progress."""

    budget: TokenBudget

    def at(self, state: LoaderState, known: Known = None, items: Index | None = None) -> Order:
        sharding, (earlier, done) = self.sharding, state.split(self.sharding.world_size)
        seen = np.zeros(sharding.count if earlier else 0, bool)
        for turn, (world_size, steps) in enumerate(earlier):
            then = replace(sharding, world_size=world_size)
            history = (
                then.start(state.history[0].epoch) if len(state.history) == 1 else state.history
            )
            for names, _, _ in list(
                self._plans(then, replace(state, history=history), seen, turn, slice(0, steps))
            ):
                seen[names] = True
        _, indices, edges = next(
            self._plans(sharding, state, seen, len(earlier), slice(done, None), self.rank)
        )
        return Order(indices, len(edges) - 1, edges=edges)

    def _plans(
        self,
        sharding: Sharding,
        state: LoaderState,
        seen: NDArray[np.bool_],
        turn: int,
        part: slice,
        only: int | None = None,
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Yield each rank's names, indices and edges, for a `part` of its steps."""
        world, key = sharding.world_size, (state.seed_over(sharding), state.epoch, turn)
        pools = self._pools(sharding, state, seen)
        steps = self._steps(sharding, pools)
        if not turn:
            steps = max(steps, self._promised(sharding))
        for rank in range(world) if only is None else [only]:
            names, indices, items = pools[0 if self.is_whole else rank]
            if not self.is_whole:
                places, starts, stops = self.budget.batches(items, steps, *key, rank)
            elif rank == (only or 0):
                places, all_starts, all_stops = self.budget.batches(items, steps * world, *key)
            if self.is_whole:
                starts, stops = all_starts[rank::world], all_stops[rank::world]
            sizes = (stops - starts)[part]
            edges = np.concatenate([[0], np.cumsum(sizes)])
            own = places[np.repeat(starts[part] - edges[:-1], sizes) + np.arange(edges[-1])]
            yield names[own], indices[own], edges

    def _pools(self, sharding: Sharding, state: LoaderState, seen: NDArray[np.bool_]) -> list[Pool]:
        """Return what is left to batch, in the job or on each rank."""
        weights, key = self.budget.weights, (state.seed_over(sharding), state.epoch)
        if self.is_whole:
            names: Index = (
                np.flatnonzero(~seen)
                if len(seen)
                else np.arange(sharding.count, dtype=np.min_scalar_type(-sharding.count - 1))
            )
            items = names if weights is None else draw(weights, range(sharding.count), *key)[names]
            return [(names, items, items)]
        pools, assignment = list[Pool](), sharding.assign(state.history)
        for rank in range(sharding.world_size):
            held = sharding.items(assignment, rank)
            positions: Index = np.arange(min(len(held), sharding.real(rank)))
            positions = positions[~seen[held[positions]]] if len(seen) else positions
            if not len(positions) and (not len(seen) or not seen.all()):
                positions = np.arange(len(held))[:1]  # it must still take its steps
            names = held[positions]
            if weights is not None and len(positions):
                positions = draw(
                    weights[held],
                    range(len(positions)),
                    *key,
                    sharding.world_size,
                    rank,
                    int(seen.sum()),
                )
            pools.append((names, positions, held[positions]))
        return pools

    def _steps(self, sharding: Sharding, pools: list[Pool]) -> int:
        most = max(len(self.budget.edges(items)) - 1 for _, _, items in pools)
        return -(-most // sharding.world_size) if self.is_whole else most

    def _promised(self, sharding: Sharding) -> int:
        """Return steps enough for any epoch, since frameworks ask for a loader's length once."""
        budget = self.budget
        if not budget.rows_change or not sharding.count:
            return 0
        first = LoaderState(0, sharding.start(0))
        pools = self._pools(replace(sharding, seed=0), first, np.zeros(0, bool))
        rows, some = len(pools[0][2]), budget.lengths[pools[0][2][:100_000]]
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
