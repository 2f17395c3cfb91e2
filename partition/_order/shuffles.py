"""Seeded permutations. All come from torch's generator, so that saved states outlive NumPy's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Index = NDArray[np.integer[Any]]
CHUNK = 1 << 17  # work on this many numbers at a time leaves no large temporaries


def chunks(numbers: Index, least: int = 0) -> Iterator[Index]:
    step = max(CHUNK, least)
    return (numbers[first : first + step] for first in range(0, len(numbers), step))


def pick(rows: Index | range, items: Index) -> NDArray[np.int64]:
    """Return `rows[items]`."""
    if isinstance(rows, range):
        return np.multiply(items, rows.step, dtype=np.int64) + rows.start
    return rows[items].astype(np.int64, copy=False)


def index_type(count: int) -> type[np.int32] | type[np.int64]:
    """Return the narrower of the integer types that can number `count` things."""
    return np.int32 if count < 2**31 else np.int64


def permutation(count: int, seed: int | torch.Generator) -> Index:
    """Return DistributedSampler's permutation for `seed`, in half its memory where that fits."""
    generator = torch.Generator("cpu").manual_seed(seed) if isinstance(seed, int) else seed
    order = np.empty(count, index_type(count))  # torch's aligned buffers would scatter the heap
    torch.randperm(count, generator=generator, out=torch.from_numpy(order), device="cpu")
    return order


def keyed_generator(*key: int | str) -> torch.Generator:
    """Return a generator for which every part of `key` counts; a sum of them would collide."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest[:4], "little"))


def keyed_permutation(count: int, *key: int | str) -> Index:
    return permutation(count, keyed_generator(*key))


def inverse(order: Index) -> Index:
    """Return, for each value of a permutation, where it stands."""
    places = np.empty_like(order)
    for first in range(0, len(order), CHUNK):
        part = order[first : first + CHUNK]
        # NumPy scatters twice as fast when it has nothing to cast on the way.
        places[part.astype(np.intp)] = np.arange(first, first + len(part), dtype=order.dtype)
    return places
