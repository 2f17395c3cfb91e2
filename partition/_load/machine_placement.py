"""The ranks of a machine each load a part, and all map the whole."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from partition._comm import moving, sharing
from partition._comm.collective import Collective
from partition._load.placements import Load, Placement, stretch
from partition._load.plain_tables import check_budget, fill_stripes, plain_sample
from partition._load.reading import Turns
from partition._order.fold import Fold, origin_of
from partition._order.shuffles import Index
from partition._order.world import World
from partition._store.store import HEADER, Store
from partition._store.stripes import reserve, schema_like
from partition._system.segment import Segment


class MachinePlacement(Placement):
    is_whole, purpose = True, "shared=True"

    @classmethod
    def rows_held(
        cls, fold: Fold | None, world: World, ranks: Collective, folder: str
    ) -> list[Any]:
        return ["whole", None if fold is None else origin_of(fold).sharding.identity["rows"]]

    @classmethod
    def fill(cls, load: Load) -> Store:
        count, mates = (
            origin_of(load.fold).sharding.count,
            sharing.neighbours(load.ranks, load.pipeline.folder),
        )
        sharing.warn_of_copies(load.ranks, mates)
        machines = machines_of(load.ranks, mates)

        def where(items: Index) -> Any:
            found = [
                (np.asarray(machine), *owners(items, count, len(machine))) for machine in machines
            ]
            ranks = np.concatenate([machine[parts] for machine, parts, _ in found])
            return (
                np.tile(np.arange(len(items)), len(found)),
                ranks,
                np.concatenate([f[2] for f in found]),
            )

        return fill_machine(
            load, mates, stretch(count, mates.index(load.ranks.rank), len(mates)), where
        )


def machines_of(ranks: Collective, mates: list[int]) -> list[tuple[int, ...]]:
    return sorted(set(ranks.all_gather(tuple(mates))))


def owners(items: Index, count: int, parts: int) -> tuple[Index, Index]:
    """Return which of `parts` equal stretches each item lies in, and its position there."""
    edges = np.array([count * part // parts for part in range(parts)], np.int64)
    found = np.searchsorted(edges, items, "right") - 1
    return found, items - edges[found]


def fill_machine(load: Load, mates: list[int], items: Index, where: moving.Destinations) -> Store:
    """Return the store in which each of a machine's ranks has put its `items`, in turn."""
    ranks, entry, limits, offered = load.ranks, load.entry, load.pipeline.limits, None
    with ExitStack() as stack:
        if ranks.rank == mates[0]:
            offered = (
                entry.draft(load.on_failure) if entry else sharing.open_segment(stack, limits.tag)
            )
        target = sharing.attach(ranks, mates[0], offered)
    load.on_failure.callback(target.close)
    load = replace(
        load,
        pipeline=replace(
            load.pipeline, limits=replace(limits, ranks=max(len(mates), limits.ranks))
        ),
    )
    if (store := _in_stripes(load, mates, items, target)) is not None:
        return store
    if load.made is None:
        part = load.pipeline.run(origin_of(load.fold).sharding.row_numbers(items))
    else:
        part = load.receive(load.made, where, len(items))
    with part:
        store = sharing.merge(ranks, mates, part, target)
    if entry is None:
        return store
    # Another machine may have committed the entry first, and then the draft is gone.
    kept = entry.commit(store, offered[1], load.note) if offered else None
    receipt = ranks.all_gather(entry.receipt)[mates[0]]
    return entry.follow(receipt) if kept is None else kept


def _in_stripes(load: Load, mates: list[int], items: Index, target: Segment) -> Store | None:
    """Have each rank read some columns of all the machine's rows, if they are plain numbers."""
    ranks, pipeline, sample = load.ranks, load.pipeline, None
    if load.made is None and origin_of(load.fold).sharding.rows is None and len(items):
        sample = plain_sample(pipeline) if target.folder is None else None
    stripes = pipeline.source.stripes(mates.index(ranks.rank), len(mates)) if sample else []
    if sample and stripes:  # all judge the memory that is free, before any takes its part
        check_budget(pipeline, sample, len(items))
    stretches = ranks.all_gather(range(items[0], items[-1] + 1) if stripes else None)
    if sample is None or None in stretches:
        return None
    own = [stretches[rank] for rank in mates]
    if own[-1].stop - own[0].start == sum(map(len, own)):
        rows = np.arange(own[0].start, own[-1].stop)
    else:
        rows = np.concatenate([np.arange(each.start, each.stop) for each in own])
    schema, start = schema_like(sample, len(rows)), int(np.searchsorted(rows, items[0]))
    reserve(target, schema, start, start + len(items))
    ranks.all_gather(None)
    store = Store(target, HEADER, schema)
    fill_stripes(pipeline, store, stripes, [Turns(rows)])
    ranks.all_gather(None)  # every column is in place
    return store
