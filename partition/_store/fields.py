"""One field of many samples, as an array."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import is_dataclass

import numpy as np
import torch

from partition._store.block import Block, Dense, Struct
from partition._store.forms import Sample
from partition._store.numbers import rounded
from partition._store.spans import Array, Index


def field(block: Block, key: Hashable, rows: Index | slice) -> Array:
    """Return one entry of these samples, or all for None: stacked if alike, else as objects."""
    if isinstance(block, Struct) and key in (block.form.detail or ()):
        block = block.columns[block.form.detail.index(key)]
    elif key is not None:
        rows = np.arange(len(block))[rows]
        return _stacked([_entry(block.sample(row), key) for row in map(int, rows)])
    column = block.take(rows)
    if isinstance(column, Dense) and column.form.kind != "numbers" and column.form.type is None:
        return np.asarray(column.values, column.values.dtype.newbyteorder("="))
    return _stacked(column.samples())


def joined_fields(parts: list[Array]) -> Array:
    """Return what `field` gave for several stores, as it would for one."""
    if len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
        return np.concatenate(parts)
    return _stacked([value for part in parts for value in part])


def _entry(sample: Sample, key: Hashable) -> Sample:
    if isinstance(sample, Mapping):
        if key in sample:
            return sample[key]
        held = f"the fields {list(sample)}"
    elif key in getattr(sample, "_fields", ()) or (
        is_dataclass(sample) and hasattr(sample, str(key))
    ):
        return getattr(sample, str(key))
    elif isinstance(sample, tuple | list):
        if isinstance(key, int) and -len(sample) <= key < len(sample):
            return sample[key]
        held = f"{len(sample)} entries, numbered from 0"
    else:
        held = f"one {type(sample).__name__}, which the name None gives"
    raise ValueError(f"There is no field {key!r}: a stored sample holds {held}.")


def _stacked(values: list[Sample]) -> Array:
    objects, kinds = np.fromiter(values, object, len(values)), set(map(type, values))
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        numbers = np.array(values)
        if rounded(values, numbers) is None:
            return numbers
        is_whole = all(issubclass(kind, int | np.integer) for kind in kinds)
        fits = is_whole and min(map(int, values)) >= 0
        return np.array(list(map(int, values)), np.uint64) if fits else objects
    if len(kinds) == 1 and issubclass(*kinds, np.generic):  # type: ignore[call-arg]
        return np.array(values)
    if not kinds <= {np.ndarray, torch.Tensor} or len({tuple(value.shape) for value in values}) > 1:
        return objects
    # NumPy has no bfloat16 or float8, and float32 holds every value of theirs.
    exotic = ("torch.bfloat", "torch.float8")
    arrays = [np.asarray(v.float() if str(v.dtype).startswith(exotic) else v) for v in values]
    whole = np.stack(arrays) if len({a.dtype.kind in "biufc" for a in arrays}) == 1 else objects
    pairs = ((a, b) for a, b in zip(arrays, whole, strict=True) if a.dtype != whole.dtype)
    is_exact = whole is objects or all(rounded(a.ravel(), np.ravel(b)) is None for a, b in pairs)
    return whole if is_exact else objects
