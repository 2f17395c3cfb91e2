"""The Arrow type that holds a column of JSON values."""

import json
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import TEXT

# A form is one of these names, a list that holds the form of its elements, or a dict of forms.
Form = Any
NULL, BOOL, INT, FLOAT, STRING, MIXED = "null", "bool", "int", "float", "str", "mixed"
LONG, HUGE = "long", "huge"  # integers beyond float64's 53 bits, and beyond int64
ROUNDED = "rounded"  # such integers among floats
MAP = "map"  # objects with so many keys that they are data, and not worth a form each

_NUMBERS = (INT, LONG, HUGE, FLOAT, ROUNDED)
_TYPES = {NULL: pa.null(), BOOL: pa.bool_()}
_TYPES |= dict.fromkeys((INT, LONG), pa.int64()) | dict.fromkeys((FLOAT, ROUNDED), pa.float64())
_MOST_FIELDS = 256


def by_key(records: list[dict[str, object]]) -> dict[str, list[object]]:
    """Return the values under each key, in the order that the keys first appear."""
    if len(set(map(len, records))) == 1:  # then all have the first one's keys, or one lacks some
        with suppress(KeyError):
            return {key: list(map(itemgetter(key), records)) for key in records[0]}
    values = defaultdict(list)
    for record in records:
        for key, value in record.items():
            values[key].append(value)
    return values


def form_of(values: list[Any], depth: int = 1) -> Form:
    """Return the form that all these values have. Raises RecursionError past the nesting limit.

    >>> form_of([[1, 2.5], None]), form_of([{"a": 1}, {"b": "x"}]), form_of([1, "x"])
    (['float'], {'a': 'int', 'b': 'str'}, 'mixed')
    """
    if depth > limits.MAX_NESTING:
        raise RecursionError
    kinds = set(map(type, values))
    if type(None) in kinds:
        kinds.remove(type(None))
        values = [value for value in values if value is not None]
    if kinds == {list}:
        elements = values[0] if len(values) == 1 else list(chain.from_iterable(values))
        return [form_of(elements, depth + 1)]
    if kinds == {dict}:
        fields = by_key(values)
        if len(fields) > _MOST_FIELDS:
            form_of(list(chain.from_iterable(fields.values())), depth + 1)  # for the limit
            return MAP
        return {key: form_of(held, depth + 1) for key, held in fields.items()}
    if kinds == {int}:
        low, high = min(values), max(values)
        return (
            INT if max(-low, high) <= 2**53 else LONG if -(2**63) <= low <= high < 2**63 else HUGE
        )
    if kinds == {float}:
        return FLOAT
    if kinds == {int, float}:
        return merge(FLOAT, form_of([value for value in values if type(value) is int]))
    if kinds & {list, dict}:
        for kind in (list, dict):  # for the limit
            form_of([value for value in values if type(value) is kind], depth)
    return MIXED if len(kinds) > 1 else BOOL if bool in kinds else STRING if kinds else NULL


def merge(one: Form, other: Form) -> Form:
    """Return the form that holds the values of both."""
    if one == other or other == NULL:
        return one
    if one == NULL:
        return other
    if isinstance(one, list) and isinstance(other, list):
        return [merge(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        both = {key: merge(one.get(key, NULL), other.get(key, NULL)) for key in one | other}
        return both if len(both) <= _MOST_FIELDS else MAP
    if all(form == MAP or isinstance(form, dict) for form in (one, other)):
        return MAP
    if one in _NUMBERS and other in _NUMBERS:
        narrow, wide = sorted((one, other), key=_NUMBERS.index)
        return ROUNDED if wide == FLOAT and narrow != INT else wide
    return MIXED


def fits_arrow(form: Form) -> bool:
    """Whether a column is single values, or lists that `arrow_type` holds as they are."""
    if isinstance(form, list):
        return form[0] not in (HUGE, ROUNDED) and fits_arrow(form[0])
    return not isinstance(form, dict) and form not in (MAP, MIXED)


def arrow_type(form: Form) -> pa.DataType:
    if isinstance(form, list):
        return pa.large_list(arrow_type(form[0]))
    if isinstance(form, dict):
        return pa.struct([(key, arrow_type(held)) for key, held in form.items()])
    return _TYPES.get(form, TEXT)


def column(values: list[object], form: Form) -> pa.Array:
    """Return the values as `arrow_type(form)`."""
    try:
        return pa.array(values, arrow_type(form))
    except (pa.ArrowException, OverflowError):
        return pa.array([_fitted(value, form) for value in values], arrow_type(form))


def _fitted(value: Any, form: Form) -> object:
    if value is None:
        return None
    if isinstance(form, list):
        return [_fitted(element, form[0]) for element in value]
    if isinstance(form, dict):
        return {key: _fitted(held, form[key]) for key, held in value.items()}
    if form in (MIXED, HUGE, MAP) and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return float(value) if form in (FLOAT, ROUNDED) else value
