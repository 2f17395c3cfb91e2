"""Each rank holds the rows that it visits, and trades them to visit others."""

from __future__ import annotations

import os
from collections.abc import Hashable
from contextlib import closing
from dataclasses import replace
from itertools import chain
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from partition._comm import moving
from partition._comm.channel import require_connection
from partition._comm.collective import Collective, together
from partition._frameworks.guards import check_exchange
from partition._load.digests import DatasetName
from partition._load.pipeline import Pipeline
from partition._load.placement import Placement
from partition._order.fold import Fold, FoldSpec, rows_of, spec_of
from partition._order.sharding import Assignment, digest
from partition._order.shuffles import Index, index_type
from partition._store.block import Block
from partition._store.fields import field
from partition._store.generations import Generations
from partition._store.spans import Array
from partition._store.store import Store
from partition._system.pages import trim_heap

_PADDING = -1  # in place of an item that is not sent


class FoldPlacement(Placement, stored_as="FoldPlacement"):
    is_whole = False
    index_hint = " An index is a position in the fold, not a row number."
    name: DatasetName | None = None
    # Kept only if an exchange would need the row that drop_last cut from this fold.
    pipeline: Pipeline | None = None

    def __init__(self, fold: Fold, store: Store, source: str | None, folder: str | None = None):
        """`folder` holds the store, if that is a cache entry."""
        super().__init__(fold, store, source)
        self._hold(folder)

    def _hold(self, folder: str | None) -> None:
        is_writable = folder is not None and os.access(folder, os.W_OK)
        self._generations = Generations(vars(self).pop("_store"), folder if is_writable else None)
        self._generations.is_lent = folder is not None  # to other jobs
        self._seen = 0  # the generation of `_fold`
        self._arrays: dict[tuple[int, Hashable], Array] = {}

    @property
    def store(self) -> Store:
        return self._generations.current()

    @property
    def generation(self) -> int:
        return self._generations.number

    def expect(self, generation: int | None) -> None:
        self._generations.expect(generation)

    @property
    def fold(self) -> Fold:
        if (generation := self.generation) != self._seen:  # in a worker, after its rank's exchange
            history, seed = self._generations.note()
            old = spec_of(self._fold)
            sharding = replace(old.sharding, seed=seed)
            self._fold = Fold(replace(old, sharding=sharding, history=history, ascending=False))
            self._seen = generation
        return self._fold

    def array(self, name: Hashable) -> Array:
        store = self.store
        if store.slots is not None:
            key = self.generation, name
            if key in self._arrays:
                return self._arrays[key].view()
            first = field(store.rows, name, slice(0, 1))
            if first.flags.owndata or 2 * first.nbytes * len(store) < store.nbytes:
                values = super().array(name)
                if not values.dtype.hasobject:
                    self._arrays[key] = values
                return values.view()
            # A copy of most of the data would stay beside it, so all of it is put in order.
            self._generations.put_in_order()
        values = super().array(name)
        self._generations.is_lent |= not values.flags.owndata
        return values

    def connect(self) -> None:
        require_connection(self.world, "exchange=")

    def _move(self, old: FoldSpec, new: FoldSpec, assignment: Assignment) -> None:
        with together(self.world, "exchange()") as ranks:
            check_exchange(self.fold)
            ranks.require_equal(
                {
                    "source": self.source,
                    **new.sharding.identity,
                    "current fold": old.history[-1],
                    "epoch and fraction": new.history[-1][:2],
                    "order of rows": digest(assignment.order[:4096]),
                }
            )
            DatasetName.require_same(self.name, ranks)
            items = self._items_by_slot(old)
            cut = self._load_cut(old.sharding.row_numbers(items[len(self.store) :]))
            ranks.all_gather(None)  # until every rank has come this far, a failure leaves all whole
            self._trade(ranks, cut, items, new, assignment)
        self.pipeline = None
        self._seen = self.generation
        self._arrays.clear()
        trim_heap()

    def _items_by_slot(self, spec: FoldSpec) -> Index:
        """Return the item in each slot, and then any that `drop_last` left unloaded."""
        store, sharding = self.store, spec.sharding
        held: Index
        if sharding.rows is None and not sharding.drop_last:
            held = rows_of(self.fold)[: spec.real]  # which spares a permutation of all rows
        else:
            held = sharding.held(self._assignment(spec), self.world.rank)
        stored = min(len(store), len(held))
        items = np.full(max(len(store), len(held)), _PADDING, index_type(sharding.count))
        items[store.where(slice(0, stored))] = held[:stored]
        items[len(store) :] = held[len(store) :]
        return items

    def _trade(
        self,
        ranks: Collective,
        cut: list[Block],
        items: Index,
        new: FoldSpec,
        assignment: Assignment,
    ) -> None:
        """Send all `items` away, and keep what comes in the order of its arrival."""
        where = new.sharding.destinations(assignment)

        def where_real(some: Index) -> tuple[Index, Index, Index]:
            which, owners, positions = where(some)
            is_real = some[which] != _PADDING
            return which[is_real], owners[is_real], positions[is_real]

        length = new.sharding.real(self.world.rank) if new.sharding.drop_last else self.length
        slots = np.full(length, -1, index_type(length))
        done = 0
        stored, writer = self._generations.withdraw(length, moving.round_bytes(ranks))
        with closing(writer):
            route = where_real if _PADDING in items else where
            for block, positions in moving.move(ranks, chain(stored, cut), items, route):
                slots.put(positions, np.arange(done, done + len(block), dtype=slots.dtype))
                done += len(block)
                writer.append(block)
            if done != length or -1 in slots:
                raise RuntimeError(f"The {done} samples that came do not fill {length} positions.")
            self._generations.publish(writer, slots, (new.history, new.sharding.seed))

    def _load_cut(self, rows: Index) -> list[Block]:
        if not len(rows):
            return []
        if self.pipeline is None:
            raise RuntimeError("A pickled dataset cannot load the row that drop_last left out.")
        return [block.pack() for block, _ in self.pipeline.samples(rows)]

    def _pack(self) -> dict[str, object]:
        values = super()._pack()
        if get_spawning_popen() is not None:  # a worker follows its rank's exchanges
            values["generations"] = self._generations, self._seen
        return values

    def _unpack(self, values: dict[str, Any]) -> None:
        super()._unpack(values)
        self._hold(None)
        if "generations" in values:
            self._generations, self._seen = values["generations"]
