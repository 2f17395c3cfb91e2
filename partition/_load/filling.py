"""Route a plan's samples to this rank, and write them to the store that will serve them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from partition._comm import moving, sharing
from partition._disk.entry import Entry
from partition._disk.entry_file import Note
from partition._load.pipeline import Parcels, Pipeline
from partition._load.plan import Plan, stretch
from partition._load.uneven import Unrouted
from partition._order.sharding import Sharding
from partition._order.shuffles import Index
from partition._store.block import Block
from partition._store.store import Store
from partition._store.writer import Writer
from partition._system.segment import Segment


def own_samples(pipeline: Pipeline, plan: Plan) -> Parcels:
    """Yield the samples of rows that this rank reads and loads itself."""
    with closing(pipeline.samples(plan.rows)) as parcels:
        yield from pipeline.budgeted(parcels, plan.length, plan.rows)


def dealt_samples(pipeline: Pipeline, plan: Plan, sharding: Sharding) -> Parcels:
    """Read one stretch of the source for all ranks, and load the rows that come for this one."""
    items = stretch(sharding.count, pipeline.ranks.rank, pipeline.ranks.size)
    if sharding.rows is not None:
        items = np.argsort(sharding.row_numbers(np.arange(sharding.count)), kind="stable")[items]
    with ExitStack() as stack:
        read = stack.enter_context(
            closing(pipeline.unloaded().samples(sharding.row_numbers(items)))
        )
        parcels = _routed(pipeline, plan, (block.pack() for block, _ in read), items)
        if pipeline.apply.load is None:
            yield from pipeline.budgeted(parcels, plan.length)
            return
        blocks = stack.enter_context(closing(pipeline.in_order(parcels, plan.length)))
        results = stack.enter_context(closing(pipeline.run(plan.rows, blocks)))
        loaded = ((result.block, None) for result in results)
        yield from pipeline.budgeted(loaded, plan.length, plan.rows)
        next(blocks, None)  # a rank with no rows has a stretch to read all the same


def received_samples(pipeline: Pipeline, plan: Plan, unrouted: Unrouted) -> Parcels:
    """Send away the samples that this rank has loaded, and yield those that come for it."""
    with closing(unrouted.spool):
        parcels = _routed(pipeline, plan, unrouted.spool.blocks(), unrouted.items)
        yield from pipeline.budgeted(parcels, plan.length)


def _routed(pipeline: Pipeline, plan: Plan, blocks: Iterable[Block], items: Index) -> Parcels:
    rounds = moving.in_rounds(pipeline.ranks, blocks)
    for block, positions in moving.move(pipeline.ranks, rounds, items, plan.destinations()):
        yield block, plan.slots(positions)


@dataclass
class Destination:
    """Where samples go: to memory, or to a cache entry. A failure closes what it has opened."""

    pipeline: Pipeline
    entry: Entry | None
    note: Note  # what the entry remembers
    on_failure: ExitStack

    def write_alone(self, parcels: Parcels, length: int) -> Store:
        if self.entry is not None:
            with self.pipeline.spooled(parcels, length) as spool:
                target, path = self.entry.draft(self.on_failure)
                spool.copy_to(target, spool.schema, {})
            return self.entry.commit(Store(target, spool.schema), path, self.note)
        target = Segment.create(tag=self.pipeline.limits.tag)
        self.on_failure.callback(target.close)
        with closing(Writer(target, self.pipeline.scratch(), length)) as writer, closing(parcels):
            for parcel in parcels:
                writer.append(*parcel)
            return writer.finish()

    def write_with(self, mates: Sequence[int], parcels: Parcels, length: int) -> Store:
        """Return the store in which each of a machine's ranks has put its samples, in turn."""
        ranks, entry = self.pipeline.ranks, self.entry
        draft = entry.draft(self.on_failure) if entry and ranks.rank == mates[0] else None
        target = sharing.shared_segment(ranks, mates[0], self.pipeline.limits.tag, draft)
        self.on_failure.callback(target.close)
        with self.pipeline.spooled(parcels, length) as part:
            store = sharing.merge(ranks, mates, part, target)
        if entry is None:
            return store
        # Another machine may have committed the entry first, and then the draft is gone.
        kept = entry.commit(store, draft[1], self.note) if draft else None
        receipt = ranks.all_gather(entry.receipt)[mates[0]]
        assert receipt is not None
        return entry.follow(receipt) if kept is None else kept
