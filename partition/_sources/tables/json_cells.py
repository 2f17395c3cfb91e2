"""JSON values that no Arrow type holds as they are, carried through Arrow as their text.

A struct would give every object the keys of all others, in one order, and each key one type.
"""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from partition._sources.tables.arrow_types import TEXT, objects
from partition._sources.tables.infer.json_types import BOOL, FLOAT, INT, LONG, Form, form_of

_DTYPES = {BOOL: np.bool_, INT: np.int64, LONG: np.int64, FLOAT: np.float64}


def json_type(form: Form) -> pa.DataType:
    """Return the type that marks such a column. A file's own types have lost their metadata."""
    return pa.struct([pa.field("json", TEXT, metadata={"form": json.dumps(form)})])


def is_json(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.num_fields == 1 and kind[0].metadata)


def encoded(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Return parsed JSON values as a column of a `json_type`."""
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    missing = pa.array([value is None for value in values], pa.bool_())
    texts = pa.array(list(map(encode, values)), TEXT)
    return pa.StructArray.from_arrays([texts], fields=list(kind), mask=missing)


def decoded(array: pa.Array) -> list[Any]:
    """Return the values of such a column, with each list as an array.

    >>> decoded(encoded([{"a": [1]}, {"b": 2.5}], json_type({"a": ["int"], "b": "float"})))
    [{'a': array([1])}, {'b': 2.5}]
    """
    form = json.loads(array.type[0].metadata[b"form"])
    return [_with_arrays(json.loads(text), form) for text in array.field(0).to_pylist()]


def _with_arrays(value: Any, form: Form) -> Any:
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
