"""Preload only each rank's share of a dataset under distributed PyTorch."""

import sys

from partition._memo.dataset import CachedDataset
from partition._memo.functions import cached
from partition._order.fold import Fold, partition
from partition._serve.answers import describe, gather, value_counts
from partition._serve.dataset import PreloadedDataset
from partition._serve.loader import FoldLoader
from partition._serve.sampler import FoldSampler
from partition._sources.files import Files
from partition._sources.tables import Table
from partition._store.packed_list import PackedList
from partition._system.pickles import ReleasedModules
from partition._system.pickles import _restore as _restore

__all__ = [
    "CachedDataset",
    "Files",
    "Fold",
    "FoldLoader",
    "FoldSampler",
    "PackedList",
    "PreloadedDataset",
    "Table",
    "cached",
    "describe",
    "gather",
    "partition",
    "value_counts",
]

sys.meta_path.append(ReleasedModules())
