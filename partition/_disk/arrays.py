"""The parts of arrays, tensors and frames: their exact values, however they lie in memory."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from partition._disk.graph import Raw, members
from partition._store.encoding import as_array
from partition._store.list_array import ListArray
from partition._store.spans import Array

_STEP_BYTES, _STEP_CELLS = 4 << 20, 1 << 16
_TIMES = (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray, pd.arrays.PeriodArray)


def parts_of_array(value: Any) -> Iterable[object] | None:
    """Return None for any other value, and for an array that is best known by its pickle."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        # A subclass keeps its mask or its unit beside the values.
        is_plain = kind in (np.ndarray, np.memmap, ListArray)
        extra = None if is_plain else (kind, getattr(value, "__dict__", None))
        return _array(np.asarray(value), extra)
    if issubclass(kind, torch.Tensor):
        return _tensor(value)
    if issubclass(kind, pd.api.extensions.ExtensionArray):
        return _column(value)
    if issubclass(kind, pa.Buffer):
        return ["buffer", Raw(hashlib.sha256(value).digest())]
    if kind is pd.DataFrame:
        columns = [column.array for _, column in value.items()]
        return ["frame", value.columns, value.index, value.attrs, columns]
    if kind is pd.Series:
        return ["series", value.name, value.index, value.attrs, value.array]
    return None


def _runs(array: Any) -> Iterator[Any]:
    array = array.reshape(1) if array.ndim == 0 else array
    step = max(1, _STEP_BYTES * len(array) // max(1, array.nbytes))
    return (array[start : start + step] for start in range(0, len(array), step))


def _array(array: Array, extra: object) -> Iterator[object]:
    yield from ("array", str(array.dtype), array.shape, extra)
    for run in _runs(array):
        if array.dtype.hasobject:
            yield from members(run.ravel().tolist())
        else:
            yield Raw(hashlib.sha256(run.tobytes()).digest())


def _tensor(tensor: torch.Tensor) -> Iterator[object]:
    yield from (type(tensor), str(tensor.dtype), vars(tensor))
    if torch.nn.parameter.is_lazy(tensor):
        return
    yield None if tensor.is_nested else tuple(tensor.shape)
    if tensor.is_nested:
        yield from tensor.unbind()
    elif tensor.is_quantized:
        yield from (tensor.int_repr(), tensor.dequantize())
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse().coalesce()
        yield from (str(tensor.layout), sparse.indices(), sparse.values())
    elif not tensor.is_meta:
        yield from (Raw(hashlib.sha256(as_array(r)[0].tobytes()).digest()) for r in _runs(tensor))


def _column(column: Any) -> Iterable[object] | None:
    dtype = column.dtype
    if type(column) is pd.arrays.NumpyExtensionArray:
        return _array(np.asarray(column), None)
    if type(column) is pd.Categorical:
        return ["categories", column.categories, column.ordered, column.codes]
    if type(column) in _TIMES:
        return ["times", dtype, column.asi8]
    if isinstance(dtype, pd.StringDtype):
        return _cells(column, object, None)
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return _cells(column, dtype.numpy_dtype, dtype.numpy_dtype.type(0))
    return None


def _cells(column: Any, dtype: Any, filler: object) -> Iterator[object]:
    """What lies under a missing cell is arbitrary, so it is replaced."""
    yield repr(column.dtype)
    for start in range(0, len(column), _STEP_CELLS):
        run = column[start : start + _STEP_CELLS]
        yield from _array(run.to_numpy(dtype, na_value=filler), Raw(run.isna().tobytes()))
