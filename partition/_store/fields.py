"""One field of many samples, as an array."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._store.block import Block, Dense, Struct
from partition._store.spans import Index


def field(block: Block, key: Any, rows: Index | slice) -> NDArray[Any]:
    """Return one entry of these samples: stacked if they are alike, else as objects."""
    if not (isinstance(block, Struct) and key in (block.form.detail or ())):
        rows = np.arange(len(block))[rows]
        return _stacked([_entry(block.sample(row), key) for row in map(int, rows)])
    column = block.columns[block.form.detail.index(key)].take(rows)
    if isinstance(column, Dense) and column.form.kind != "numbers" and column.form.type is None:
        return np.asarray(column.values)
    return _stacked(column.samples())


def _entry(sample: Any, key: Any) -> Any:
    if isinstance(sample, Mapping):
        if key in sample:
            return sample[key]
        held = f"the fields {list(sample)}"
    elif key in getattr(sample, "_fields", ()) or (
        is_dataclass(sample) and hasattr(sample, str(key))
    ):
        return getattr(sample, key)
    elif isinstance(sample, tuple | list):
        if isinstance(key, int) and -len(sample) <= key < len(sample):
            return sample[key]
        held = f"{len(sample)} entries, numbered from 0"
    else:
        held = f"one {type(sample).__name__}; return a dict or a tuple from load to have fields"
    raise ValueError(f"There is no field {key!r}: a stored sample holds {held}.")


def _stacked(values: list[Any]) -> NDArray[Any]:
    if all(isinstance(value, int | float | np.generic) for value in values):
        return np.array(values)
    shapes = {getattr(value, "shape", None) for value in values}
    if len(shapes) == 1 and None not in shapes:
        # NumPy has no bfloat16 or float8, and float32 holds every value of theirs.
        exotic = str(values[0].dtype).startswith(("torch.bfloat", "torch.float8"))
        return np.stack([value.float() if exotic else value for value in values])
    return np.fromiter(values, object, len(values))
