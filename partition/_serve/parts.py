"""See through any nesting of Subset and ConcatDataset, to the datasets that hold the samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from partition._load.placement import Placement
from partition._order.fold import Fold
from partition._order.shuffles import Index
from partition._serve.dataset import PreloadedDataset, placement_of


def _is_stock(dataset: Any, base: type) -> bool:
    """Whether its samples are those that the base class would give."""
    names = ("__getitem__", "__getitems__")
    return all(getattr(type(dataset), name, None) is getattr(base, name, None) for name in names)


def fold_of(dataset: Any) -> Fold | None:
    """Return a dataset's `.fold`, if that is ours. Classes for k-fold keep a number there."""
    fold = getattr(dataset, "fold", None)
    return fold if isinstance(fold, Fold) else None


def leaves(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Subset):
        yield from leaves(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for member in dataset.datasets:
            yield from leaves(member)
    else:
        yield dataset


class Parts:
    def __init__(self, dataset: Any) -> None:
        self.datasets: list[Any] = []
        self.is_stored = True  # whether no `__getitem__` of the user's own is in the way
        self.is_chain = True  # whether there is one dataset, inside nothing but Subsets
        self._tree = self._node(dataset)
        self.placements: list[Placement | None] = [
            placement_of(leaf) if isinstance(leaf, PreloadedDataset) else None
            for leaf in self.datasets
        ]

    def _node(self, dataset: Any) -> Any:
        base = next(
            (b for b in (Subset, ConcatDataset) if isinstance(dataset, b)), PreloadedDataset
        )
        self.is_stored &= _is_stock(dataset, base)
        if base is Subset:
            return _subset_indices(dataset), self._node(dataset.dataset)
        if base is ConcatDataset:
            self.is_chain = False
            return np.array([0, *dataset.cumulative_sizes]), list(map(self._node, dataset.datasets))
        if self.is_stored and dataset.transform is not None:
            self.is_stored = not placement_of(dataset).maps_samples  # which a gather would copy
        known = [number for number, leaf in enumerate(self.datasets) if leaf is dataset]
        self.datasets += [] if known else [dataset]
        return known[0] if known else len(self.datasets) - 1

    def in_dataset(self, indices: Index) -> Index:
        """Return the indices that the dataset of a chain has for these."""
        node = self._tree
        while not isinstance(node, int):
            indices, node = node[0].take(indices), node[1]
        return indices

    def locate(self, indices: Index) -> list[tuple[int, Any, Index]]:
        """Return each dataset that holds some of the indices: its number, which, and its own."""
        found = list(_locate(self._tree, slice(None), indices))
        if len(found) > len({number for number, _, _ in found}):  # one dataset, reached twice
            joined: list[Any] = []
            for number in sorted({number for number, _, _ in found}):
                _, which, own = zip(*(part for part in found if part[0] == number), strict=True)
                joined.append((number, np.concatenate(which), np.concatenate(own)))
            return joined
        return found


def _subset_indices(subset: Subset[Any]) -> Index:
    given, length = subset.indices, len(subset.dataset)  # type: ignore[arg-type]
    indices = (
        np.arange(given.start, given.stop, given.step)
        if type(given) is range
        else np.asarray(given)
    )
    if len(indices) and indices.dtype.kind not in "iu":
        raise TypeError(
            f"A Subset takes indices, not {indices.dtype} values. "
            "For a mask, pass numpy.flatnonzero(mask)."
        )
    low, high = (indices.min(), indices.max()) if len(indices) else (0, -1)
    if low < -length or high >= length:
        raise IndexError(
            f"A Subset has index {high if high >= length else low}, which is out of range for "
            f"{length} samples."
        )
    return (
        indices.astype(np.int64, copy=False) % max(1, length)
        if low < 0
        else indices.astype(np.int64, copy=False)
    )


def _locate(node: Any, which: Any, indices: Index) -> Iterator[tuple[int, Any, Index]]:
    if isinstance(node, int):
        yield node, which, indices
    elif not isinstance(node[1], list):
        yield from _locate(node[1], which, node[0].take(indices))
    else:
        members = np.searchsorted(node[0], indices, "right") - 1
        for member in np.unique(members).tolist():
            inside = np.flatnonzero(members == member)
            places = inside if isinstance(which, slice) else which[inside]
            yield from _locate(node[1][member], places, indices[inside] - node[0][member])
