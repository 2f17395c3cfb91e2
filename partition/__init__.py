"""Preload only each rank's share of a dataset under distributed PyTorch."""

from partition._folds.fold import Fold, partition
from partition._loading.dataset import PreloadedDataset
from partition._loading.loader import FoldLoader
from partition._loading.sampler import FoldSampler
from partition._ranks.answers import describe, gather, value_counts
from partition._sources.tables import Table
from partition._store.packed_list import PackedList

__all__ = [
    "Fold",
    "FoldLoader",
    "FoldSampler",
    "PackedList",
    "PreloadedDataset",
    "Table",
    "describe",
    "gather",
    "partition",
    "value_counts",
]
