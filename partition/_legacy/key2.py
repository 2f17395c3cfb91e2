"""How release f174433 digested our own objects, for the names of its entries in format 2.

It went by their pickles, so each is described here with the attributes that it had then.
"""

from __future__ import annotations

import copyreg
from collections import namedtuple
from typing import Any

import numpy as np

from partition._disk.fingerprint import Facts, Walk
from partition._disk.modules import Watch
from partition._legacy.tables import released_readers
from partition._order.fold import Fold, spec_of
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._sources.files import Files, catalog_of
from partition._sources.tables import Table, reader_of
from partition._store.packed_list import PackedList

# Both releases knew our classes by the names that they had in the first.
RELEASED_NAMES = {
    "Exchange": "partition._folds.plan.Step",
    "Fold": "partition._folds.fold.Fold",
    "FoldLoader": "partition._loading.loader.FoldLoader",
    "FoldSampler": "partition._loading.sampler.FoldSampler",
    "PreloadedDataset": "partition._loading.dataset.PreloadedDataset",
    "Sharding": "partition._folds.plan.Plan",
    "Table": "partition._tables.table.Table",
    "World": "partition._folds.discovery.Seat",
}
_SHARDING = ("total", "world_size", "seed", "shuffle", "drop_last", "pad", "rows", "classes")
_LONGEST_SPELLED = 8 << 17  # rows= that were a range


class _Called:
    """Was pickled as its class and its arguments."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.arguments


class World(_Called):
    pass


class Reader(_Called):
    pass


class Sharding:
    pass


Exchange = namedtuple("Exchange", "epoch fraction world_size")


def fold_state(fold: Fold, has_facts: bool) -> dict[str, object]:
    """`has_facts` says that a dataset had used the fold, which left a trace in its sharding."""
    spec = spec_of(fold)
    sharding, world = spec.sharding, spec.world
    plan = Sharding()
    vars(plan).update({name: getattr(sharding, name) for name in _SHARDING})
    if sharding.rows is not None and len(sharding.rows) <= _LONGEST_SPELLED:
        vars(plan)["rows"] = sharding.row_numbers(np.arange(sharding.count))
    if has_facts:
        vars(plan)["facts"] = sharding.identity
    return {
        "_plan": plan,
        "_seat": World(world.rank, world.size, world.source),
        "_route": tuple(Exchange(*step) for step in spec.history),
        "_indices": fold.indices,
    }


class Walk2(Walk):
    """`met` gains each object of ours that is met."""

    def __init__(
        self, has_facts: bool, met: list[object], watch: Watch, *, follows_names: bool = True
    ) -> None:
        super().__init__(watch, follows_names=follows_names)
        self._has_facts = has_facts
        self._met = met
        self._used: list[Fold] = []

    def _own_name(self, name: str) -> str:
        return RELEASED_NAMES.get(name, name)

    def _ours(self, value: Any) -> list[object]:
        kind = type(value)
        others = {name: held for name, held in vars(value).items() if name not in value._packed}
        state = self._state(value)
        self._met.append(value)
        if state is None:
            return super()._ours(value)
        return [kind, copyreg.__newobj__, (kind,), state | others, None, None]  # type: ignore[attr-defined]

    def _state(self, value: object) -> dict[str, Any] | None:
        if isinstance(value, Fold):
            is_used = any(value is fold for fold in self._used)
            return fold_state(value, self._has_facts or is_used)
        if isinstance(value, PackedList):
            return {"_store": value._store}
        if isinstance(value, Table):
            released = next(released_readers(reader_of(value)))
            return {"_reader": Facts(released.cache_identity())}
        if isinstance(value, Files):
            catalog = Facts(catalog_of(value).cache_identity())
            return {"_catalog": catalog, "_reader": Reader(catalog)}
        if isinstance(value, PreloadedDataset):
            self._used.append(value.fold)
            return {"_placement": Facts((value.fold, placement_of(value).store))}
        return None
