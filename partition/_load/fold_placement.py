"""Each rank holds the rows that it visits, and trades them to visit others."""

from __future__ import annotations

import math
import os
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._comm import moving
from partition._comm.channel import require_connection
from partition._comm.collective import Collective, alone, together
from partition._load.placements import Load, Placement, stretch
from partition._load.plain_tables import empty_store, fill_rows, load_alone, plain_sample
from partition._load.twins import Twin
from partition._order.cursor import Holder
from partition._order.fold import Fold, Origin, origin_of
from partition._order.sharding import Assignment, digest
from partition._order.shuffles import Index, pick
from partition._order.world import World
from partition._store.block import Block
from partition._store.fields import field
from partition._store.in_place import InPlace, row_type
from partition._store.store import HEADER, Store, size_of
from partition._store.stripes import schema_like
from partition._store.versioned import VersionedStore
from partition._store.writer import Home, Writer
from partition._system.pages import trim_heap
from partition._system.segment import Segment


class FoldPlacement(Placement):
    index_hint = " An index is a position in the fold, not a row number."
    twin: Twin | None = None

    def __init__(self, fold: Fold, store: Store, source: str | None, load: Load | None = None):
        Holder.__init__(self, fold)
        folder = load.entry.folder if load and load.entry else None
        self._versions = VersionedStore(
            store, folder if folder and os.access(folder, os.W_OK) else None
        )
        self._seen, self.source, self._spare = 0, source, None
        store.is_lent = folder is not None  # to other jobs
        # Kept only if an exchange would need the row that drop_last cut from this fold.
        if load and len(store) < origin_of(fold).sharding.real(fold.rank):
            self._spare = replace(load.pipeline, ranks=alone(), progress=False)

    @classmethod
    def rows_held(
        cls, fold: Fold | None, world: World, ranks: Collective, folder: str
    ) -> list[Any]:
        if fold is None:
            return ["default", world.rank, world.size]
        return ["fold", fold.total, digest(fold.indices)]

    @classmethod
    def fill(cls, load: Load) -> Store:
        memory, entry = Segment.create(tag=load.pipeline.limits.tag), load.entry
        load.on_failure.callback(memory.close)
        # On its way to an entry, a fold that easily fits is put in order in memory, unless reading
        # takes far longer than sorting on disk would.
        pipeline, room = load.pipeline, math.inf
        if entry is not None:
            room = 0 if pipeline.source.is_parsed else pipeline.limits.spare()

        def home(nbytes: int) -> tuple[Segment, int] | None:
            return (memory, HEADER) if memory.folder is None and nbytes <= room else None

        if entry is None:
            return _in_place(load, home) or _own_rows(load, home).finish(memory)
        with closing(memory):
            made = _in_place(load, home) or load.on_failure.enter_context(_own_rows(load, home))
            segment, path = entry.draft(load.on_failure)
            store = made.finish(segment) if isinstance(made, Writer) else made
            return entry.commit(store.move_to(segment), path, load.note)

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
            (history, seed), old = self._versions.note(), origin_of(self._fold)
            self._fold = Fold(
                old._replace(sharding=replace(old.sharding, seed=seed), history=history)
            )
            self._seen = generation
        return self._fold

    def array(self, name: Any) -> NDArray[Any]:
        values = super().array(name)
        self.store.is_lent |= not values.flags.owndata  # so an exchange leaves these bytes alone
        return values

    def column(self, name: Any) -> NDArray[Any]:
        return field(self.store.rows, name, np.arange(self.length))

    def connect(self) -> None:
        require_connection(self.world, "exchange=")

    def _reassign(self, old: Origin, new: Origin) -> Assignment:
        sharding, world, current, _ = old
        with ExitStack() as stack, together(world, "exchange()") as ranks:
            store, before = self.store, sharding.assign(current, self.known)
            known = (current, before) if new.sharding is sharding else None
            after, held = (
                new.sharding.assign(new.history, known),
                sharding.held(before, world.rank).copy(),
            )
            ranks.require_equal(
                {
                    "source": self.source,
                    **new.sharding.identity,
                    "current fold": current[-1],
                    "epoch and fraction": new.history[-1][:2],
                    "order of rows": (digest(before.order[:4096]), digest(after.order[:4096])),
                }
            )
            Twin.require_same(self.twin, ranks)
            del before, known
            spare = self._load_cut(sharding.row_numbers(held[len(store) :]))
            length = sharding.real(world.rank) if sharding.drop_last else self.length
            # Until every rank has come this far, a failure leaves all whole.
            kinds = ranks.all_gather(row_type(store.rows) if not spare else None)
            is_even = kinds[0] is not None and kinds.count(kinds[0]) == len(kinds)
            is_own = not store.is_lent and store.segment.folder is None
            self._versions.withdraw()
            where, writer = sharding.destinations(after), None
            if is_even and is_own and 0 < length == len(store):
                places = InPlace(store)
                blocks = places.leaving(store.scan(moving.round_bytes(ranks)))
                for parcel in moving.move(ranks, blocks, held, where):
                    places.append(*parcel)
                places.finish()
            else:
                writer = stack.enter_context(self._versions.writer(length))
                if (arrival := store.arrival(len(held))) is not None:  # padding is not sent
                    held[: len(arrival)] = held[arrival]
                leave = store.scan if store.is_lent else store.drain
                blocks = chain(leave(moving.round_bytes(ranks), arrival), spare)
                for parcel in moving.move(ranks, blocks, held, where):
                    writer.append(*parcel)
            self._versions.publish(writer, (new.history, new.sharding.seed))
        self._spare, self._seen = None, self.generation
        trim_heap()
        return after

    def _load_cut(self, rows: Index) -> list[Block]:
        if not len(rows):
            return []
        if self._spare is None:
            raise RuntimeError("A pickled dataset cannot load the row that drop_last left out.")
        with self._spare.run(rows) as writer:
            return list(writer.blocks())

    def __getstate__(self) -> dict[str, Any]:
        # `load` may be a lambda, and workers have no use for it.
        changed = {"_spare": None, "twin": None, "_seen": self._versions.pickled_generation}
        return super().__getstate__() | changed


def _is_dealt(load: Load) -> bool:
    """Whether each rank reads a stretch of the source for all."""
    # Other sources than files are read by row, so nothing would be read twice. A batched load
    # takes its frames straight from the file.
    is_cooperative = load.is_cooperative and load.ranks.size > 1
    return (
        is_cooperative and load.pipeline.source.is_sequential and not load.pipeline.loader.batched
    )


def _in_place(load: Load, home: Home) -> Store | None:
    """Return the fold, if it is plain numbers that are best written straight to their places."""
    pipeline, rows = load.pipeline, load.fold.indices
    if load.made is not None or not len(rows) or not (sample := plain_sample(pipeline)):
        return None
    if (place := home(size_of(schema_like(sample, len(rows))))) is None:
        return None
    if not _is_dealt(load):
        return load_alone(pipeline, sample, rows, place[0])
    with closing(_dealt(load)) as parcels:
        return fill_rows(empty_store(pipeline, sample, len(rows), place[0]), parcels)


def _dealt(load: Load) -> Generator[tuple[Block, Index], None, None]:
    """Read one stretch of the source for all ranks, and yield what comes for this one."""
    ranks, length = load.ranks, len(load.fold.indices)
    sharding, _, history, _ = origin_of(load.fold)
    anywhere = sharding.destinations(sharding.assign(history))

    def where(items: Index) -> Any:
        found = anywhere(items)
        return [part[found[2] < length] for part in found] if sharding.drop_last else found

    items = stretch(sharding.count, ranks.rank, ranks.size)
    if sharding.rows is not None:
        items = np.argsort(pick(sharding.rows, np.arange(sharding.count)), kind="stable")[items]
    with closing(load.pipeline.read(sharding.row_numbers(items))) as blocks:
        yield from moving.move(ranks, moving.in_rounds(ranks, blocks), items, where)


def _own_rows(load: Load, home: Home) -> Writer:
    pipeline, rows = load.pipeline, load.fold.indices
    if load.made is not None:  # a sample that drop_last cuts is kept: it cannot be loaded again
        sharding, world, history, _ = origin_of(load.fold)
        length = sharding.real(world.rank) if sharding.drop_last else len(rows)
        where = sharding.destinations(sharding.assign(history))
        return load.receive(load.made, where, length, home)
    if not _is_dealt(load):
        return pipeline.run(rows, None, home)
    has_load = pipeline.loader.load is not None
    with closing(_dealt(load)) as parcels:
        received = load.collect(parcels, len(rows), None if has_load else home)
    if not has_load:
        return received
    with received:
        return pipeline.run(rows, received.blocks(), home)
