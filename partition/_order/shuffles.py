"""Seeded permutations. All come from torch's generator, so that saved states outlive NumPy's."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Index = NDArray[np.integer[Any]]


def index_type(count: int) -> type[np.int32] | type[np.int64]:
    """Return the narrower of the integer types that can number `count` things."""
    return np.int32 if count < 2**31 else np.int64


def permutation(count: int, seed: int) -> Index:
    """Return DistributedSampler's permutation for `seed`, in half its memory where that fits."""
    generator = torch.Generator(device="cpu").manual_seed(seed)
    order = np.empty(count, index_type(count))  # torch's aligned buffers would scatter the heap
    torch.randperm(count, generator=generator, out=torch.from_numpy(order), device="cpu")
    return order


def keyed_permutation(count: int, *key: int | str) -> Index:
    """Return a permutation for which every part of `key` counts; a sum of them would collide."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return permutation(count, int.from_bytes(digest[:4], "little"))


def inverse(order: Index) -> Index:
    """Return, for each value of a permutation, where it stands."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order), dtype=order.dtype)
    return places
