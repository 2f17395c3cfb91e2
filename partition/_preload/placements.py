"""Placement: where a dataset's rows live, how they come there, and how a rank gets at them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._cache.entry import Entry
from partition._comm import moving, sharing
from partition._comm.channel import require_connection
from partition._comm.collective import Collective, alone, together
from partition._order.cursor import Holder
from partition._order.fold import Fold, Origin, origin_of
from partition._order.sharding import Assignment, History, digest
from partition._order.shuffles import Index
from partition._order.world import World
from partition._preload.pipeline import Pipeline
from partition._store.block import Block
from partition._store.fields import field
from partition._store.pages import trim_heap
from partition._store.segment import Segment
from partition._store.store import Store
from partition._store.versioned import VersionedStore
from partition._store.writer import Writer


@dataclass
class Load:
    """One rank's load. All that it opens is closed with `on_failure`, to free the memory."""

    ranks: Collective
    pipeline: Pipeline
    fold: Fold
    entry: Entry | None
    note: Any  # what the entry remembers
    is_cooperative: bool
    on_failure: ExitStack


class Placement(Holder, ABC):
    purpose = ""  # what messages call its load, if that is collective
    index_hint = ""

    def __init__(self, fold: Fold, store: Store, source: str | None, load: Load | None = None):
        super().__init__(fold)
        self._store, self.source = store, source

    @classmethod
    @abstractmethod
    def rows_held(cls, fold: Fold | None, world: World) -> list[Any]:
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

    def take(self, indices: Index) -> Block:
        return self.store.take(indices)

    def sample(self, index: int) -> Any:
        return self.store.rows.sample(index)

    @abstractmethod
    def column(self, name: Any) -> NDArray[Any]:
        """Return one field of the fold's samples."""

    def follow(self, history: History) -> None:
        origin = origin_of(self.fold)
        if history != origin.history:
            assignment = self._reassign(origin, history)
            self._fold = Fold(origin._replace(history=history), assignment)
            self.known = (history, assignment) if len(history) > 1 else None

    def _reassign(self, origin: Origin, history: History) -> Assignment:
        return origin.sharding.assign(history, self.known)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fold": self.fold, "known": None}


class FoldPlacement(Placement):
    """Each rank holds the rows that it visits, and trades them to visit others."""

    index_hint = " An index is a position in the fold, not a row number."

    def __init__(self, fold: Fold, store: Store, source: str | None, load: Load | None = None):
        Holder.__init__(self, fold)
        folder = load and load.entry and load.entry.folder
        self._versions = VersionedStore(
            store, folder if folder and os.access(folder, os.W_OK) else None
        )
        self._is_cached, self._seen, self.source = bool(folder), 0, source
        # Kept only if an exchange would need the row that drop_last cut from this fold.
        is_cut = self.length < origin_of(fold).sharding.real(fold.rank)
        self._spare = (
            replace(load.pipeline, ranks=alone(), progress=False) if load and is_cut else None
        )

    @classmethod
    def rows_held(cls, fold: Fold | None, world: World) -> list[Any]:
        if fold is None:
            return ["default", world.rank, world.size]
        return ["fold", fold.total, digest(fold.indices)]

    @classmethod
    def fill(cls, load: Load) -> Store:
        # Other sources than files are read by row, so nothing would be read twice.
        is_dealt = (
            load.is_cooperative and load.ranks.size > 1 and load.pipeline.source.is_sequential
        )
        with _dealt(load) if is_dealt else load.pipeline.run(load.fold.indices) as writer:
            if load.entry is None:
                return writer.finish(Segment.create(tag=load.pipeline.limits.tag))
            segment, path = load.entry.draft(load.on_failure)
            return load.entry.commit(writer.finish(segment), path, load.note)

    @property
    def store(self) -> Store:
        return self._versions.current()

    @property
    def generation(self) -> int:
        return self._versions.generation

    def expect(self, generation: int) -> None:
        self._versions.expect(generation)

    @property
    def fold(self) -> Fold:
        if (generation := self.generation) != self._seen:  # in a worker, after its rank's exchange
            history = self._versions.note()
            self._fold, self._seen = (
                Fold(origin_of(self._fold)._replace(history=history)),
                generation,
            )
        return self._fold

    def column(self, name: Any) -> NDArray[Any]:
        return field(self.store.rows, name, np.arange(self.length))

    def connect(self) -> None:
        require_connection(self.world, "exchange=")

    def _reassign(self, origin: Origin, history: History) -> Assignment:
        sharding, world, current = origin
        with ExitStack() as stack, together(world, "exchange()") as ranks:
            store, old = self.store, sharding.assign(current, self.known)
            new, held = (
                sharding.assign(history, (current, old)),
                sharding.held(old, world.rank).copy(),
            )
            facts = {"source": self.source, **sharding.identity, "current fold": current[-1]}
            orders = digest(old.order[:4096]), digest(new.order[:4096])
            ranks.require_equal(
                facts | {"epoch and fraction": history[-1][:2], "order of rows": orders}
            )
            del old
            spare = self._load_cut(sharding.row_numbers(held[len(store) :]))
            length = sharding.real(world.rank) if sharding.drop_last else self.length
            writer = stack.enter_context(self._versions.writer(length))
            ranks.all_gather(None)  # until every rank has come this far, a failure leaves all whole
            self._versions.withdraw()
            own = store.scan(moving.round_bytes(ranks), free=not self._is_cached)
            moving.move(ranks, chain(own, spare), held, sharding.destinations(new), writer)
            self._versions.publish(writer, history)
        self._is_cached, self._spare, self._seen = False, None, self.generation
        trim_heap()
        return new

    def _load_cut(self, rows: Index) -> list[Block]:
        if not len(rows):
            return []
        if self._spare is None:
            raise RuntimeError("A pickled dataset cannot load the row that drop_last left out.")
        with self._spare.run(rows) as writer:
            return list(writer.blocks())

    def __getstate__(self) -> dict[str, Any]:
        # `load` may be a lambda, and workers have no use for it. They start from a fresh look.
        return super().__getstate__() | {"_spare": None, "_seen": self._versions.pickled_generation}


def _dealt(load: Load) -> Writer:
    """Each rank reads one stretch of the file, and the rows travel to their owners."""
    ranks, pipeline, (sharding, _, history) = load.ranks, load.pipeline, origin_of(load.fold)
    low, high = (sharding.count * part // ranks.size for part in (ranks.rank, ranks.rank + 1))
    items = np.arange(low, high)
    if sharding.rows is not None:
        items = np.argsort(sharding.rows, kind="stable")[low:high]
    rows, anywhere = load.fold.indices, sharding.destinations(sharding.assign(history))

    def where(items: Index) -> Any:
        found = anywhere(items)
        return [part[found[2] < len(rows)] for part in found] if sharding.drop_last else found

    received = load.on_failure.enter_context(pipeline.writer(len(rows)))
    with replace(pipeline, load=None).run(sharding.row_numbers(items)) as read:
        moving.move(ranks, read.blocks(), items, where, received)
    if pipeline.load is None:
        return received
    with received:
        return pipeline.run(rows, received.blocks())


class MachinePlacement(Placement):
    """The ranks of a machine each load a part, and all map the whole."""

    is_whole, purpose = True, "shared=True"

    @classmethod
    def rows_held(cls, fold: Fold | None, world: World) -> list[Any]:
        return ["whole", None if fold is None else origin_of(fold).sharding.identity["rows"]]

    @classmethod
    def fill(cls, load: Load) -> Store:
        ranks, entry, sharding = load.ranks, load.entry, origin_of(load.fold).sharding
        mates, limits = sharing.neighbours(ranks, load.pipeline.folder), load.pipeline.limits
        sharing.warn_of_copies(ranks, mates)
        place, offered = mates.index(ranks.rank), None
        with ExitStack() as stack:
            if place == 0:
                offered = (
                    entry.draft(load.on_failure)
                    if entry
                    else sharing.open_segment(stack, limits.tag)
                )
            target = sharing.attach(ranks, mates[0], offered)
        load.on_failure.callback(target.close)
        items = np.arange(*(sharding.count * part // len(mates) for part in (place, place + 1)))
        limits = replace(limits, ranks=max(len(mates), limits.ranks))
        with replace(load.pipeline, limits=limits).run(sharding.row_numbers(items)) as part:
            store = sharing.merge(ranks, mates, part, target)
        return entry.commit(store, offered[1], load.note) if entry and offered else store

    def column(self, name: Any) -> NDArray[Any]:
        sharding, world, history = origin_of(self.fold)
        return field(
            self.store.rows, name, sharding.items(sharding.assign(history, self.known), world.rank)
        )
