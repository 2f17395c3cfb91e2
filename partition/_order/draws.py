"""Schedules that draw rows with replacement, by weight."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from partition._order.schedule import Known, Order, Schedule
from partition._order.shuffles import CHUNK, Index, index_type, keyed_generator
from partition._order.state import LoaderState

Floats = NDArray[np.float64]


def checked_weights(weights: Any, length: int, what: str) -> Floats:
    """Return a copy of one weight for each of `length` indices."""
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().cpu().double().numpy()
    try:
        values = np.array(weights, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"weights= needs one number for each {what}.") from None
    if values.shape != (length,):
        raise ValueError(
            f"weights= has shape {values.shape}, but needs one number for each {what}, of which "
            f"there are {length}. For class weights, pass class_weights[dataset.array(label)]."
        )
    if length and not (values.min() >= 0 and values.max() < np.inf):
        index = int(np.argmin(np.isfinite(values) & (values >= 0)))
        kind = "NaN" if np.isnan(values[index]) else "negative" if values[index] < 0 else "infinite"
        raise ValueError(
            f"weights= is {kind} at index {index} ({values[index]}). Give every row a finite "
            "weight of at least 0."
        )
    if length and not values.any():
        raise ValueError(f"weights= is 0 for each {what}. Give at least one a weight above 0.")
    return values


def weights_digest(weights: Floats) -> str:
    return hashlib.sha256(weights.astype("<f8", copy=False).data).hexdigest()[:16]


def draw(weights: Floats, places: range, *key: int | str) -> Index:
    """Return the draws at these places of the endless series that `key` names."""
    drawn, done = np.empty(len(places), index_type(len(weights))), 0
    if not places:
        return drawn
    edges, generator = np.cumsum(weights / weights.max()), keyed_generator("draws", *key)
    last = np.searchsorted(edges, edges[-1])  # rounding must not reach a last weight of 0
    for first in range(0, places[-1] + 1, CHUNK):
        numbers = torch.rand(CHUNK, dtype=torch.float64, generator=generator, device="cpu").numpy()
        own = numbers[places[done] - first :: places.step][: len(places) - done]
        drawn[done : done + len(own)] = np.searchsorted(edges, own * edges[-1], "right").clip(
            0, last
        )
        done += len(own)
    return drawn


@dataclass(frozen=True)
class WeightedSchedule(Schedule):
    """Over a whole dataset there is one series of draws, dealt by stride. A fold has its own."""

    weights: Callable[[], Floats]  # for each index, now: an exchange changes them

    def at(self, state: LoaderState, known: Known = None, items: Index | None = None) -> Order:
        world, seed = self.sharding.world_size, state.seed_over(self.sharding)
        earlier, done = state.split(world)
        first = sum(size * samples for size, samples in earlier)
        rest = replace(self.sharding, total=max(0, self.sharding.count - first), rows=None)
        if self.is_whole:
            places, key = range(first + self.rank, first + rest.dealt, world), ()
        else:
            places, key = range(rest.length(self.rank)), (world, self.rank, first)  # type: ignore[assignment]
        weights = self.weights()
        indices = draw(
            weights, places[done:] if len(weights) else range(0), seed, state.epoch, *key
        )
        return Order(indices, max(0, rest.length(0) - done))
