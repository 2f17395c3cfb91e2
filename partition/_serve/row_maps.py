"""The RowMap of each kind of dataset that a loader can order."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from partition._load.placement import Placement
from partition._memo.dataset import CachedDataset
from partition._order.fold import Fold, FoldSpec, spec_of
from partition._order.row_map import RowMap
from partition._order.sharding import History, Sharding
from partition._order.shuffles import Index
from partition._order.world import World, find_world
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._serve.parts import Parts, fold_of, leaves
from partition._system.pickles import Stored


def _placements(dataset: Any) -> list[Placement]:
    return [placement_of(leaf) for leaf in leaves(dataset) if isinstance(leaf, PreloadedDataset)]


def is_whole(dataset: Any) -> bool:
    """Whether it reaches all rows of our datasets in it, and there is one."""
    whole = sum(placement.is_whole for placement in _placements(dataset))
    return 0 < whole == sum(fold_of(leaf) is not None for leaf in leaves(dataset))


def is_cached(dataset: Any) -> bool:
    """Whether it has a CachedDataset in it, and no fold."""
    found = list(leaves(dataset))
    has_fold = any(fold_of(leaf) is not None for leaf in found)
    return not has_fold and any(isinstance(leaf, CachedDataset) for leaf in found)


def row_map_of(dataset: Any, shuffle: bool) -> RowMap:
    rows: RowMap
    if isinstance(dataset, PreloadedDataset):
        rows = PreloadedRows(dataset)
    elif is_whole(dataset):
        return ViewRows(dataset, shuffle)
    elif is_cached(dataset):
        return CachedRows(dataset, shuffle, find_world())
    elif (fold := fold_of(dataset)) is not None:
        rows = OwnRows(dataset, fold.seed)
    else:
        fix = (
            "Pass it to PreloadedDataset or CachedDataset first, or set self.fold = "
            "partition(...) in your class."
        )
        if isinstance(dataset, Subset | ConcatDataset):
            fix = (
                'Make the datasets in it whole, with shared=True or shared="job". To stay with '
                "folds, choose rows with partition(rows=...), or pass Table a list of files."
            )
        raise TypeError(f"A {type(dataset).__name__} has no .fold from partition(). {fix}")
    if len(dataset) != rows.length:
        raise ValueError(
            f"The dataset has {len(dataset)} samples, but its fold has {rows.length} rows. Keep "
            "one sample for each row; filter before the split, with partition(rows=...) or "
            "flatten=True. A dataset that holds every row takes a stock DistributedSampler."
        )
    return rows


def require_one_world(dataset: Any) -> None:
    worlds = [(each.world.rank, each.world.size) for each in _placements(dataset)]
    for rank, size in (world for world in worlds if world != worlds[0]):
        raise ValueError(
            f"One dataset was made as rank {worlds[0][0]} of {worlds[0][1]}, and another as "
            f"{rank} of {size}. Give all the same process_group=."
        )


def source_rows(dataset: Any, indices: Index, held: Fold | None = None) -> Index:
    """Return the rows that indices stand for. Those of a ConcatDataset's members follow on.

    Args:
        held: The dataset's fold at the time, if it has one.
    """
    parts = Parts(dataset)
    folds = [fold_of(leaf) for leaf in parts.datasets]
    if held is not None and parts.datasets[0] is dataset and folds[0] is not None:
        folds = [held]
    totals = [
        len(leaf) if fold is None else fold.total
        for leaf, fold in zip(parts.datasets, folds, strict=True)
    ]
    rows = np.empty(len(indices), np.int64)
    for number, which, own in parts.locate(indices):
        if (fold := folds[number]) is not None:
            is_item = is_whole(parts.datasets[number])
            own = spec_of(fold).sharding.row_numbers(own) if is_item else fold.indices[own]
        rows[which] = own + np.int64(sum(totals[:number]))
    return rows


class _StoredRows(RowMap, Stored):
    """Asks its dataset only when it is used, since that may be half unpickled before."""

    _packed = ("_positions", "_dealt", "source", "_world")

    def _pack(self) -> dict[str, Any]:
        return {}

    def _unpack(self, values: dict[str, Any]) -> None:
        self._positions = None


class PreloadedRows(_StoredRows, stored_as="PreloadedRows"):
    def __init__(self, dataset: PreloadedDataset) -> None:
        self.dataset = dataset

    @property
    def fold(self) -> Fold:
        return placement_of(self.dataset).fold

    @property
    def seed(self) -> int:
        return placement_of(self.dataset).seed

    @property
    def is_whole(self) -> bool:
        return placement_of(self.dataset).is_whole

    @property
    def is_default(self) -> bool:
        return placement_of(self.dataset).is_default

    @property
    def is_sorted(self) -> bool:
        spec = spec_of(self.fold)
        return spec.ascending or (self.is_whole and self.is_default and not spec.sharding.shuffle)

    @property
    def source(self) -> str | None:
        return placement_of(self.dataset).source

    @property
    def generation(self) -> int | None:
        return placement_of(self.dataset).generation

    def guard(self) -> Callable[[], None]:
        return partial(placement_of(self.dataset).expect, self.generation)

    def connect(self) -> None:
        placement_of(self.dataset).connect()

    def follow(self, history: History, seed: int) -> None:
        placement_of(self.dataset).follow(history, seed)


class OwnRows(_StoredRows, stored_as="OwnRows"):
    """The rows of a user's own class, which may replace its fold."""

    def __init__(self, dataset: Any, first_seed: int) -> None:
        self.dataset = dataset
        self.first_seed = first_seed

    @property
    def fold(self) -> Fold:
        fold: Fold = self.dataset.fold
        return fold

    @property
    def seed(self) -> int:
        return self.first_seed


class _DealtRows(_StoredRows):
    """The rows of a dataset that has all, and no fold, dealt as DistributedSampler would."""

    _dealt: Fold | None = None

    def __init__(self, dataset: Any, shuffle: bool) -> None:
        self.dataset = dataset
        self.shuffle = shuffle

    @property
    def fold(self) -> Fold:
        if self._dealt is None or self._dealt.total != len(self.dataset):  # it may have grown
            sharding = Sharding(len(self.dataset), self.world.size, self.seed, self.shuffle)
            self._dealt = Fold(FoldSpec(sharding, self.world, sharding.start(0)))
        return self._dealt


class ViewRows(_DealtRows, stored_as="ViewRows"):
    """Subsets and concatenations of whole datasets."""

    is_whole = True

    @property
    def world(self) -> World:
        return _placements(self.dataset)[0].world

    @property
    def seed(self) -> int:
        return _placements(self.dataset)[0].seed

    @property
    def is_default(self) -> bool:
        return all(placement.is_default for placement in _placements(self.dataset))

    @cached_property
    def source(self) -> str:
        """A digest of which rows of which sources it has."""
        parts, length = Parts(self.dataset), len(self.dataset)
        sources = [placement.source if placement else None for placement in parts.placements]
        some = np.linspace(0, length - 1, min(length, 1024)).astype(np.int64)
        text = repr([sources, [(number, own.tolist()) for number, _, own in parts.locate(some)]])
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class CachedRows(_DealtRows, stored_as="CachedRows"):
    """A rank keeps to its fold of a CachedDataset, so a machine caches only its ranks' share."""

    is_default = True
    seed = 0

    def __init__(self, dataset: Any, shuffle: bool, world: World) -> None:
        super().__init__(dataset, shuffle)
        self._world = world

    @property
    def world(self) -> World:
        return self._world

    def indices(self, places: Index) -> Index:
        return self.fold.indices[places]

    def _pack(self) -> dict[str, Any]:
        return {"world": (self._world.rank, self._world.size, self._world.source)}

    def _unpack(self, values: dict[str, Any]) -> None:
        self._world = World(*values["world"])
