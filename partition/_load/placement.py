"""Placement: where a dataset's rows live, how they come there, and how a rank gets at them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._comm import moving
from partition._comm.collective import Collective
from partition._disk.entry import Entry
from partition._load.loading import RowError
from partition._load.pipeline import Pipeline
from partition._load.uneven import Made
from partition._order.cursor import Holder
from partition._order.fold import Fold, Origin, origin_of
from partition._order.sharding import Assignment, History
from partition._order.shuffles import Index
from partition._order.world import World
from partition._store.block import Block
from partition._store.fields import field
from partition._store.lengths import Lengths, lengths_of
from partition._store.store import Store
from partition._store.writer import Home, Writer


@dataclass
class Load:
    """One rank's load. All that it opens is closed with `on_failure`, to free the memory."""

    ranks: Collective
    pipeline: Pipeline
    fold: Fold
    entry: Entry | None
    note: Any  # what the entry remembers
    is_cooperative: bool
    made: Made | None  # the samples, if they have been loaded already on whichever rank
    on_failure: ExitStack

    def receive(
        self, made: Made, where: moving.Destinations, length: int, home: Home | None = None
    ) -> Writer:
        """Send samples to where they belong, and return the `length` that belong here."""
        with made.writer:
            rounds = moving.in_rounds(self.ranks, made.writer.blocks())
            return self.collect(moving.move(self.ranks, rounds, made.items, where), length, home)

    def collect(
        self, parcels: Iterable[tuple[Block, Index]], length: int, home: Home | None
    ) -> Writer:
        """Return the `length` samples that come, each with its position."""
        received = self.on_failure.enter_context(self.pipeline.writer(length, home))
        budget = self.pipeline.budget(length, None, is_uneven=True)
        for block, positions in parcels:
            if budget is not None and len(block):
                budget.check(block.sizes())
            received.append(block, positions)
        return received


class Placement(Holder, ABC):
    purpose = ""  # what messages call its load, if that is collective
    index_hint = ""
    is_remote = False  # whether some rows must be prepared before they can be taken
    errors: tuple[RowError, ...] = ()
    split_among: World | None = None  # set if the source was one rank's fold already

    def __init__(self, fold: Fold, store: Store, source: str | None, load: Load | None = None):
        super().__init__(fold)
        self._store, self.source = store, source

    @classmethod
    @abstractmethod
    def rows_held(
        cls, fold: Fold | None, world: World, ranks: Collective, folder: str
    ) -> list[Any]:
        """Return what names this rank's rows in a cache key, without counting the source."""

    @classmethod
    @abstractmethod
    def fill(cls, load: Load) -> Store: ...

    @property
    def store(self) -> Store:
        return self._store

    @property
    def row_bytes(self) -> float:
        return self.store.nbytes / max(1, len(self.store))

    @property
    def needs_decoding(self) -> bool:
        return self.store.needs_decoding

    def prepare(self, indices: Index) -> Callable[[], Block]:
        """Start to bring rows here, and return the function that gives them."""
        return partial(self.take, indices)

    def take(self, indices: Index) -> Block:
        return self.store.take(indices)

    def sample(self, index: int) -> Any:
        return self.store.rows.sample(index)

    def array(self, name: Any) -> NDArray[Any]:
        """Return one field for every index."""
        return field(self.store.rows, name, slice(0, self.length))

    def column(self, name: Any) -> NDArray[Any]:
        """Return one field of the fold's samples."""
        sharding, world, history, _ = origin_of(self.fold)
        items = sharding.items(sharding.assign(history, self.known), world.rank)
        return field(self.store.rows, name, items)

    def lengths(self) -> Lengths:
        return lengths_of(self.store.rows.take(slice(0, self.length)))

    def cache_identity(self) -> Any:
        return self.fold, self.store

    def follow(self, history: History, seed: int) -> None:
        old = origin_of(self.fold)
        if (history, seed) != (old.history, old.sharding.seed):
            sharding = (
                old.sharding if seed == old.sharding.seed else replace(old.sharding, seed=seed)
            )
            new = old._replace(sharding=sharding, history=history)
            assignment = self._reassign(old, new)
            self._fold = Fold(new, assignment)
            self.known = (history, assignment) if len(history) > 1 else None

    def _reassign(self, old: Origin, new: Origin) -> Assignment:
        return new.sharding.assign(
            new.history, self.known if new.sharding is old.sharding else None
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fold": self.fold, "known": None}


def stretch(count: int, part: int, parts: int) -> Index:
    return np.arange(count * part // parts, count * (part + 1) // parts)
