"""See through any nesting of Subset and ConcatDataset, to the datasets that hold the samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from partition._order.checks import integers
from partition._order.fold import Fold
from partition._order.shuffles import Index
from partition._serve.dataset import PreloadedDataset, placement_of

_Lookup = Callable[[Index], Index]


class Part(NamedTuple):
    """The share that one dataset has in some indices."""

    number: int
    which: Index | slice
    indices: Index  # its own


def fold_of(dataset: object) -> Fold | None:
    """Return a dataset's `.fold`, if that is ours. Classes for k-fold keep a number there."""
    fold = getattr(dataset, "fold", None)
    return fold if isinstance(fold, Fold) else None


def leaves(dataset: object) -> Iterator[object]:
    if isinstance(dataset, Subset):
        yield from leaves(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for member in dataset.datasets:
            yield from leaves(member)
    else:
        yield dataset


class Parts:
    """`lookup` turns a dataset's indices into those of its distinct leaves, laid end to end."""

    def __init__(self, dataset: object) -> None:
        self.datasets: list[Any] = []
        self.is_stored = True  # whether samples can be taken without calling `__getitem__`
        self._edges = [0]
        self.lookup = self._lookup_of(dataset)
        self.placements = {
            number: placement_of(leaf)
            for number, leaf in enumerate(self.datasets)
            if isinstance(leaf, PreloadedDataset)
        }

    def _lookup_of(self, dataset: Any) -> _Lookup:
        kinds = (kind for kind in (Subset, ConcatDataset) if isinstance(dataset, kind))
        base = next(kinds, PreloadedDataset)
        for name in ("__getitem__", "__getitems__"):
            self.is_stored &= getattr(type(dataset), name, None) is getattr(base, name, None)
        if base is Subset:
            return partial(_in_subset, _subset_indices(dataset), self._lookup_of(dataset.dataset))
        if base is ConcatDataset:
            edges = np.array([0, *dataset.cumulative_sizes])
            return partial(_in_members, edges, list(map(self._lookup_of, dataset.datasets)))
        if self.is_stored and dataset.transform is not None:
            self.is_stored = not placement_of(dataset).maps_samples  # which a gather would copy
        if id(dataset) not in map(id, self.datasets):
            self.datasets.append(dataset)
            self._edges.append(self._edges[-1] + len(dataset))
        start = self._edges[list(map(id, self.datasets)).index(id(dataset))]
        return partial(np.add, start, dtype=np.int64) if start else np.asarray

    def locate(self, indices: Index) -> list[Part]:
        indices = self.lookup(indices)
        if len(self.datasets) == 1:
            return [Part(0, slice(None), indices)]
        return list(_split(np.array(self._edges), indices))


def _split(edges: Index, indices: Index) -> Iterator[Part]:
    numbers = np.searchsorted(edges, indices, "right") - 1
    for number in np.unique(numbers).tolist():
        which = np.flatnonzero(numbers == number)
        yield Part(number, which, indices[which] - edges[number])


def _in_subset(chosen: Index, lookup: _Lookup, indices: Index) -> Index:
    return lookup(chosen.take(indices))


def _in_members(edges: Index, lookups: list[_Lookup], indices: Index) -> Index:
    found = np.empty(len(indices), np.int64)
    for number, which, own in _split(edges, indices):
        found[which] = lookups[number](own)
    return found


def _subset_indices(subset: Any) -> Index:
    given, length = subset.indices, len(subset.dataset)
    if type(given) is range:
        given = np.arange(given.start, given.stop, given.step)
    elif type(given) is list and given and type(given[0]) is int:
        with suppress(TypeError, OverflowError):
            given = integers(given)
    indices = np.asarray(given)
    if len(indices) and indices.dtype.kind not in "iu":
        raise TypeError(
            f"A Subset takes indices, not {indices.dtype} values. "
            "For a mask, pass numpy.flatnonzero(mask)."
        )
    low, high = (int(indices.min()), int(indices.max())) if len(indices) else (0, -1)
    if low < -length or high >= length:
        raise IndexError(
            f"A Subset has index {high if high >= length else low}, which is out of range for "
            f"{length} samples."
        )
    indices = indices.astype(np.int64, copy=False)
    return indices % length if low < 0 else indices
