"""The RowMap of each kind of dataset that a loader can order."""

from __future__ import annotations

import hashlib
from collections.abc import Sized
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from partition._load.placement import Placement
from partition._memo.dataset import CachedDataset
from partition._order.cursors import RowMap
from partition._order.fold import Fold, FoldSpec, rows_of, spec_of
from partition._order.sharding import History, Sharding
from partition._order.shuffles import Index
from partition._order.world import World, find_world
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._serve.parts import Parts, fold_of, leaves
from partition._system.pickles import Stored


def placements_in(dataset: object) -> list[Placement]:
    return [placement_of(leaf) for leaf in leaves(dataset) if isinstance(leaf, PreloadedDataset)]


def is_whole(dataset: object) -> bool:
    """Whether it reaches all rows of our datasets in it, and there is one."""
    whole = sum(placement.is_whole for placement in placements_in(dataset))
    return 0 < whole == sum(fold_of(leaf) is not None for leaf in leaves(dataset))


def is_cached(dataset: object) -> bool:
    """Whether it has a CachedDataset in it, and no fold."""
    has_fold = any(fold_of(leaf) is not None for leaf in leaves(dataset))
    return not has_fold and any(isinstance(leaf, CachedDataset) for leaf in leaves(dataset))


class FixedRows(Stored, stored_as="FixedRows"):
    """Rows that never move: those of a class with a `.fold`, or else dealt here.

    Args:
        shuffle: Whether to deal them shuffled, or None if the dataset has its fold.
    """

    _packed = ("world", "_dealt")
    _dealt: Fold | None = None
    generation = None
    is_whole = False
    source: str | None = None

    def __init__(self, dataset: Any, world: World, seed: int, shuffle: bool | None) -> None:
        self.dataset = dataset
        self.world = world
        self.seed = seed
        self.shuffle = shuffle
        self.is_default = shuffle is not None

    @property
    def fold(self) -> Fold:
        if self.shuffle is None:
            return self.dataset.fold  # type: ignore[no-any-return]
        if self._dealt is None or self._dealt.total != len(self.dataset):  # it may have grown
            sharding = Sharding(len(self.dataset), self.world.size, self.seed, self.shuffle)
            self._dealt = Fold(FoldSpec(sharding, self.world, sharding.start(0)))
        return self._dealt

    def expect(self, generation: int | None) -> None: ...

    def connect(self) -> None: ...

    def follow(self, history: History, seed: int) -> None: ...

    def _pack(self) -> dict[str, object]:
        return {"world": (self.world.rank, self.world.size, self.world.source)}

    def _unpack(self, values: dict[str, Any]) -> None:
        self.world = World(*values["world"])


def row_map_of(dataset: Any, shuffle: bool) -> RowMap:
    if isinstance(dataset, PreloadedDataset):
        _require_length(dataset, placement_of(dataset).length)
        return placement_of(dataset)
    if is_whole(dataset):
        placements = placements_in(dataset)
        view = FixedRows(dataset, placements[0].world, placements[0].seed, shuffle)
        view.is_whole = True
        view.is_default = all(placement.is_default for placement in placements)
        view.source = _digest(dataset)
        return view
    if is_cached(dataset):  # each rank keeps to a fold, so a machine caches only its ranks' share
        return FixedRows(dataset, find_world(), 0, shuffle)
    if (fold := fold_of(dataset)) is not None:
        _require_length(dataset, len(fold))
        return FixedRows(dataset, spec_of(fold).world, fold.seed, None)
    fix = "Wrap it in PreloadedDataset or CachedDataset, or set self.fold = partition(...) in it."
    if isinstance(dataset, Subset | ConcatDataset):
        fix = (
            'Make the datasets in it whole, with shared=True or shared="job". To stay with '
            "folds, choose rows with partition(rows=...), or pass Table a list of files."
        )
    raise TypeError(f"A {type(dataset).__name__} has no .fold from partition(). {fix}")


def _require_length(dataset: Sized, length: int) -> None:
    if len(dataset) != length:
        raise ValueError(
            f"The dataset has {len(dataset)} samples, but its fold has {length} rows. Keep one "
            "sample for each row; filter before the split, with partition(rows=...) or "
            "flatten=True. A dataset that holds every row takes a stock DistributedSampler."
        )


def _digest(view: Sized) -> str:
    """Return a digest of which rows of which sources it has."""
    parts = Parts(view)
    sources = [getattr(parts.placements.get(n), "source", None) for n in range(len(parts.datasets))]
    some = np.linspace(0, len(view) - 1, min(len(view), 1024)).astype(np.int64)
    text = repr([sources, [(number, own.tolist()) for number, _, own in parts.locate(some)]])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def source_rows(dataset: object, indices: Index, held: Fold | None = None) -> Index:
    """Return the rows that indices stand for. Those of a ConcatDataset's members follow on.

    Args:
        held: The dataset's fold at the time, if it has one.
    """
    parts = Parts(dataset)
    folds = [fold_of(leaf) for leaf in parts.datasets]
    if held is not None and parts.datasets[0] is dataset and folds[0] is not None:
        folds = [held]
    pairs = zip(parts.datasets, folds, strict=True)
    starts = np.cumsum([0, *(len(leaf) if fold is None else fold.total for leaf, fold in pairs)])
    rows = np.empty(len(indices), np.int64)
    for number, which, own in parts.locate(indices):
        if (fold := folds[number]) is not None:
            is_item = is_whole(parts.datasets[number])
            own = spec_of(fold).sharding.row_numbers(own) if is_item else rows_of(fold)[own]
        rows[which] = own + starts[number]
    return rows
