"""Schedules that draw rows with replacement, by weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from partition._order.schedule import Order, Schedule
from partition._order.shuffles import CHUNK, Index, index_type, keyed_generator
from partition._order.state import LoaderState

Floats = NDArray[np.float64]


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
