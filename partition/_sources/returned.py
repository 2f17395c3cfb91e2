"""What a batched `load` returns, as a Block."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._sources.columns import column_block
from partition._sources.frames import FrameSource, series_block
from partition._sources.tables.arrow_types import conform, normalise
from partition._store.block import Block
from partition._store.encoding import encode, is_raw, record, stacked
from partition._store.schema import concatenate


def returned_block(made: object, length: int | None, index: object) -> Block:
    """Return a dict for each entry of the columns. A ValueError goes on from "load"."""
    if not isinstance(made, Mapping | pd.DataFrame):
        raise ValueError(f"returns a dict of columns or a DataFrame, not a {type(made).__name__}.")
    if isinstance(made, pd.DataFrame) and not made.columns.is_unique:
        raise ValueError("returned several columns of one name. Rename them.")
    lengths = {key: _length(key, values) for key, values in made.items()}
    expected = next(iter(lengths.values()), 0) if length is None else length
    odd = [f"{count} entries in {key!r}" for key, count in lengths.items() if count != expected]
    if odd or (expected and not lengths):
        rule = "one for each row, unless flatten=True" if length is not None else "as many in each"
        raise ValueError(
            f"returned {odd[0] if odd else 'no column'} where {expected} were expected. "
            f"Return {rule}."
        )
    # A RangeIndex has been made anew, and says nothing of the rows.
    labels = [held.index for _, held in made.items() if isinstance(held, pd.Series | pd.DataFrame)]
    labels = [each for each in labels if not isinstance(each, pd.RangeIndex)]
    first: Any = next(iter(labels), None) if index is None or length is None else index
    if any(not each.equals(first) and each.isin(first).all() for each in labels):
        raise ValueError(
            "returned rows in another order, by their index. Entries count by position: keep the "
            "order of the rows, or restore it with .loc[rows.index]."
        )
    if not expected:
        return concatenate([])
    return record(tuple(lengths), [_column(values) for _, values in made.items()])


def _length(key: Hashable, values: Any) -> int:
    is_column = (
        isinstance(values, Sequence | pa.Array | pa.ChunkedArray) or getattr(values, "ndim", 0) > 0
    )
    if not is_column or isinstance(values, str | bytes):
        raise ValueError(
            f"returned one {type(values).__name__} for {key!r}. Return a list or an array, with "
            "an entry for each row."
        )
    return values.shape[0] if hasattr(values, "shape") else len(values)


def _column(values: Any) -> Block:
    if isinstance(values, pd.DataFrame):  # its rows, as vectors
        source = FrameSource(values, {0: list(values)})
        return source.block(np.arange(len(values))).columns[0]  # type: ignore[attr-defined, no-any-return]
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return series_block(pd.Series(values, dtype=values.dtype, copy=False))
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        return column_block(conform(array, normalise(array.type)))
    if is_raw(values):
        return copy.deepcopy(stacked(values))  # its maker may fill the same buffer again
    return concatenate(list(encode(values)))
