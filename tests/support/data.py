"""Small datasets, and independent answers about them."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset, DistributedSampler

from partition import PackedList, partition


def sampler_rows(count, rank, world, epoch=0, **options):
    """Return what torch's own sampler yields."""
    sampler = DistributedSampler(range(count), world, rank, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


def ragged(row):
    """Return a sample whose size and content show which row it is."""
    return {"id": row, "x": np.full(row % 7 + 1, row, np.int32), "name": f"row {row}"}


def frame(count):
    ids = np.arange(count)
    return pd.DataFrame({"id": ids, "a": ids / 4, "b": -ids / 8, "name": [f"n{i}" for i in ids]})


def ids(batches):
    """Return the row numbers in batches of numbers, or of dicts with an id."""
    return [
        int(n) for batch in batches for n in (batch["id"] if isinstance(batch, dict) else batch)
    ]


def assert_same(ours, theirs):
    """Compare types and values, all the way down."""
    are_arrays = type(ours).__name__ == type(theirs).__name__ == "ndarray"  # or a file's lists
    assert are_arrays or type(ours) is type(theirs), (ours, theirs)
    if dataclasses.is_dataclass(ours):
        ours, theirs = ([getattr(v, f.name) for f in dataclasses.fields(v)] for v in (ours, theirs))
    if isinstance(ours, Mapping):
        assert getattr(ours, "note", None) == getattr(theirs, "note", None)
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(ours, np.ndarray | np.generic | float):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours is theirs or ours == theirs


class Own(Dataset):
    """A user's own class, whose samples are their row numbers."""

    def __init__(self, count, **options):
        self.fold = partition(count, **options)
        self.samples = PackedList(self.fold)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def segments():
    """Return the bytes in each of this process's segments, by inode."""
    found = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.exists() and "memfd:partition" in os.readlink(link):
            found[link.stat().st_ino] = link.stat().st_blocks * 512
    return found
