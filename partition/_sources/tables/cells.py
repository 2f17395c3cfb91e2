"""Python values out of Arrow columns.

JSON values that no Arrow type holds as they are travel as their text. A struct would give every
object the keys of all others, in one order, and each key one type.
"""

import json
from datetime import datetime, time, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from partition._sources.tables.arrow_types import (
    TEXT,
    has_no_nan,
    is_any_list,
    is_plain,
    list_offsets,
    objects,
)
from partition._sources.tables.infer.json_types import BOOL, FLOAT, INT, LONG, Form, form_of

_PYTHON_NUMBERS = (pa.int64(), pa.float64(), pa.bool_())
_DTYPES = {BOOL: np.bool_, INT: np.int64, LONG: np.int64, FLOAT: np.float64}


def cells(array: pa.Array) -> list[object]:
    """Return a scanned column's values. A cell's type never depends on which rows are read.

    >>> cells(pa.array([1.5, None])), cells(pa.array([[1, 2], None]))
    ([1.5, nan], [array([1, 2]), None])
    """
    kind = array.type
    if array.null_count and not types.is_floating(kind):
        if array.null_count == len(array):
            return [None] * len(array)
        present = iter(cells(array.drop_null()))
        return [next(present) if valid else None for valid in _numpy(array.is_valid()).tolist()]
    if is_plain(kind):
        values = _numpy(array)
        return values.tolist() if kind in _PYTHON_NUMBERS else list(values)
    if types.is_large_string(kind) or types.is_large_binary(kind):
        return list(_numpy(array))
    if is_json(kind):
        return decoded(array)
    if kind == pa.time64("ns"):
        return list(map(_time_of_day, _numpy(array.view(pa.int64())).tolist()))
    if types.is_struct(kind):
        names = [field.name for field in kind]
        columns = [cells(child) for child in array.flatten()]
        rows = zip(*columns, strict=True) if columns else [()] * len(array)
        return [dict(zip(names, row, strict=True)) for row in rows]
    if is_any_list(kind):
        return _lists(array)
    try:
        return list(array.to_pylist())
    except (OverflowError, ValueError):
        return [_moment(array.slice(row, 1)) for row in range(len(array))]


def _numpy(array: pa.Array) -> NDArray[np.generic]:
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _lists(array: pa.Array) -> list[object]:
    dense = _dense(array)
    if dense is not None:
        return [row.copy() for row in dense]
    flat = array.flatten()
    spans = list(pairwise(list_offsets(array).tolist()))
    dense = _dense(flat)
    if dense is not None:
        return [dense[start:stop].copy() for start, stop in spans]
    if _is_numeric(flat.type):
        # Only the cells that hold a null fall back on objects.
        parts = (flat.slice(start, stop - start) for start, stop in spans)
        return [objects(cells(p)) if (d := _dense(p)) is None else d.copy() for p in parts]
    values = objects(cells(flat))
    return [values[start:stop].copy() for start, stop in spans]


def _is_numeric(kind: pa.DataType) -> bool:
    return _is_numeric(kind.value_type) if types.is_fixed_size_list(kind) else is_plain(kind)


def _dense(array: pa.Array) -> NDArray[np.generic] | None:
    """Return the column as one numeric array, where it is one."""
    shape = [len(array)]
    while types.is_fixed_size_list(array.type) and not array.null_count:
        shape.append(array.type.list_size)
        array = array.flatten()
    if not is_plain(array.type) or (array.null_count and has_no_nan(array.type)):
        return None
    return _numpy(array).reshape(shape)


def _moment(single: pa.Array) -> object:
    try:
        return single[0].as_py()
    except (OverflowError, ValueError):
        # Python's datetime ends with the year 9999.
        return _numpy(single)[0]


def _time_of_day(nanoseconds: int) -> time | pd.Timedelta:
    """Return a `time`, or the span since midnight where its microseconds would not be exact."""
    if nanoseconds % 1000:
        return pd.Timedelta(nanoseconds, "ns")
    return (datetime.min + timedelta(microseconds=nanoseconds // 1000)).time()


def json_type(form: Form) -> pa.DataType:
    """Return the type that marks such a column. A file's own types have lost their metadata."""
    return pa.struct([pa.field("json", TEXT, metadata={"form": json.dumps(form)})])


def is_json(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.num_fields == 1 and kind[0].metadata)


def encoded(values: list[object], kind: pa.DataType) -> pa.Array:
    """Return parsed JSON values as a column of a `json_type`."""
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    missing = pa.array([value is None for value in values], pa.bool_())
    texts = pa.array(list(map(encode, values)), TEXT)
    return pa.StructArray.from_arrays([texts], fields=list(kind), mask=missing)


def decoded(array: pa.Array) -> list[object]:
    """Return the values of such a column, with each list as an array.

    >>> decoded(encoded([{"a": [1]}, {"b": 2.5}], json_type({"a": ["int"], "b": "float"})))
    [{'a': array([1])}, {'b': 2.5}]
    """
    form = json.loads(array.type[0].metadata[b"form"])
    return [_with_arrays(json.loads(text), form) for text in array.field(0).to_pylist()]


def _with_arrays(value: object, form: Form) -> object:
    if type(value) is dict:
        forms = form if isinstance(form, dict) else {}
        for key, held in value.items():
            if isinstance(held, dict | list):
                value[key] = _with_arrays(held, forms.get(key))
        return value
    if type(value) is not list:
        return value
    # Lists in one place share a dtype where they can, so that empty and whole ones batch too.
    element = form[0] if isinstance(form, list) else None
    if not isinstance(element, dict | list) and element not in _DTYPES:
        element = form_of(value)
    dtype = _DTYPES.get(element) if isinstance(element, str) else None
    if dtype is np.float64 or (dtype and None not in value):
        return np.array(value, dtype)
    return objects([_with_arrays(held, element) for held in value])
