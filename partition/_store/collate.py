"""Collate single samples. This is the slow way, which the gather must equal.

Wherever `default_collate` works, the result is its own. Beyond it, a missing number is NaN, an
array of text or objects is a list, a dataclass holds its batched fields, and sequences are padded.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as stock

from partition._store.numbers import as_floats, would_round

_USUAL: dict[type | tuple[type, ...], object] = {
    torch.Tensor: stock.collate_tensor_fn,
    np.ndarray: stock.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): stock.collate_numpy_scalar_fn,
    float: stock.collate_float_fn,
    int: stock.collate_int_fn,
    str: stock.collate_str_fn,
    bytes: stock.collate_str_fn,
}
_IN_COLUMNS: set[type] = {torch.Tensor, np.ndarray, *np.sctypeDict.values(), type(None)}
_IN_COLUMNS |= {bool, int, float, str, bytes, list, tuple, dict, OrderedDict}


class Place(NamedTuple):
    """Where some values lie in a sample, and what `pad=` says about that place."""

    pad: object = None  # a value, or a dict of them by field
    path: tuple[Hashable, ...] = ()
    in_sequence: bool = False  # `default_collate` leaves text as a tuple there, else as a list

    def enter(self, key: Hashable, *, in_sequence: bool = False) -> Place:
        pad = self.pad.get(key) if isinstance(self.pad, Mapping) else self.pad
        return Place(pad, (*self.path, key), in_sequence)

    @property
    def filler(self) -> Any:
        return None if isinstance(self.pad, Mapping) else self.pad

    def __str__(self) -> str:
        return "The field " + ".".join(map(repr, self.path)) if self.path else "The sample"


def collate(values: Sequence[object], place: Place = Place()) -> object:  # noqa: B008
    fault: Exception | None = None
    if place.pad is None:
        try:
            return default_collate(tuple(values) if place.in_sequence else list(values))  # type: ignore[arg-type]
        except (TypeError, RuntimeError, ValueError, KeyError, AttributeError) as error:
            fault = error
    present = [value for value in values if value is not None and value is not pd.NA]
    if len(present) < len(values):
        return _with_missing(values, present, place)
    first = values[0]
    if place.filler is not None and all(map(_can_be_padded, values)):
        return _padded(values, place)
    if isinstance(first, np.ndarray) and first.dtype.kind in "OUS" and first.ndim:
        return collate([np.asarray(value).tolist() for value in values], place)
    if all(type(value) is np.uint64 for value in values):  # which torch takes only as an array
        return torch.from_numpy(np.array(values))
    if not has_own_collate(type(first)) and (batch := _by_member(values, place)) is not None:
        return batch
    if fault is None:
        return collate(values, place._replace(pad=None))
    raise _refusal(values, place, fault) from fault


def has_own_collate(kind: type | None) -> bool:
    table = stock.default_collate_fn_map
    return kind is not None and any(issubclass(kind, other) for other in table)


def collates_as_usual() -> bool:
    """Whether `default_collate` is as torch made it, for all that is stored in columns."""
    table = stock.default_collate_fn_map
    if table != _USUAL:
        changed = [key for key in table.keys() | _USUAL.keys() if table.get(key) != _USUAL.get(key)]
        if any(issubclass(kind, tuple(changed)) for kind in _IN_COLUMNS):
            return False
    return torch.empty(0).device.type == "cpu"


def _by_member(values: Sequence[Any], place: Place) -> object:
    first = values[0]
    if isinstance(first, Mapping) and all(isinstance(value, Mapping) for value in values):
        if odd := next((v.keys() ^ first.keys() for v in values if v.keys() != first.keys()), None):
            raise RuntimeError(
                f"{place} has the key {min(odd, key=repr)!r} in only some samples of a batch. "
                "Give all the same keys in load=, or pass a collate_fn."
            )
        members = {key: collate([v[key] for v in values], place.enter(key)) for key in first}
        batch = copy.copy(first) if isinstance(first, MutableMapping) else {}
        batch.update(members)
        return batch
    if dataclasses.is_dataclass(first) and all(type(value) is type(first) for value in values):
        record = copy.copy(first)
        for name in field_names(first):
            column = [getattr(value, name) for value in values]
            object.__setattr__(record, name, collate(column, place.enter(name)))
        return record
    if not all(isinstance(value, tuple | list) and len(value) == len(first) for value in values):
        return None
    keys = getattr(first, "_fields", range(len(first)))
    columns = zip(keys, zip(*values, strict=True), strict=True)
    batched = [collate(column, place.enter(key, in_sequence=True)) for key, column in columns]
    return type(first)(*batched) if hasattr(first, "_fields") else batched


def map_leaves(function: Callable[[Any], object], value: Any) -> object:
    """Rebuild dicts, lists and tuples around what a function makes of all else, subclasses too.

    >>> map_leaves(abs, {"x": [-1, (-2,)]})
    {'x': [1, (2,)]}
    """
    kind = type(value)
    if kind is dict:
        return {key: map_leaves(function, held) for key, held in value.items()}
    if kind in (list, tuple):
        return kind([map_leaves(function, held) for held in value])
    return function(value)


def field_names(record: Any) -> tuple[str, ...]:
    """Return a dataclass's fields that are set, and its other attributes."""
    declared = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return tuple(dict.fromkeys([*declared, *getattr(record, "__dict__", ())]))


def _with_missing(values: Sequence[object], present: list[object], place: Place) -> object:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in present):
        return torch.from_numpy(as_floats(values, str(place)))
    if all(isinstance(value, str | bytes) for value in present):
        return tuple(values) if place.in_sequence else list(values)
    raise TypeError(
        f"{place} is None in some samples of a batch, and a {type(present[0]).__name__} in others. "
        "Say in load= what a missing one becomes, or pass a collate_fn."
    )


def _can_be_padded(value: Any) -> bool:
    if type(value) is list:
        return all(isinstance(member, int | float | np.number | np.bool_) for member in value)
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return (is_array or isinstance(value, torch.Tensor)) and value.ndim > 0


def _padded(values: Sequence[Any], place: Place) -> torch.Tensor:
    tensors = [v if isinstance(v, torch.Tensor) else torch.from_numpy(np.array(v)) for v in values]
    for odd in (tensor for tensor in tensors if tensor.ndim != tensors[0].ndim):
        raise RuntimeError(
            f"{place} has the shapes {tuple(tensors[0].shape)} and {tuple(odd.shape)}, and pad= "
            "cannot join unequal numbers of axes. Make them alike in load=, as convert('RGB') "
            "does for images."
        )
    # An empty list has no type of its own.
    typed = [t.dtype for t, v in zip(tensors, values, strict=True) if len(v) or type(v) is not list]
    dtype = typed[0] if typed else torch.from_numpy(np.array(place.filler)).dtype
    for other in set(typed):
        dtype = torch.promote_types(dtype, other)
    for value, tensor in zip(values, tensors, strict=True) if dtype.is_floating_point else ():
        if type(value) is list or not tensor.is_floating_point():
            exact = value if type(value) is list else tensor.flatten().tolist()
            pairs = zip(exact, tensor.to(dtype).flatten().tolist(), strict=True)
            for held in (a for a, b in pairs if isinstance(a, int | np.integer) and int(a) != b):
                raise would_round(str(place), int(held))
    shape = tuple(map(max, zip(*(tensor.shape for tensor in tensors), strict=True)))
    batch = tensors[0].new_empty((len(tensors), *shape), dtype=dtype)
    if any(tensor.shape != shape for tensor in tensors):
        batch.fill_(filler_as(dtype, place))
    for number, tensor in enumerate(tensors):
        batch[number][tuple(slice(size) for size in tensor.shape)] = tensor
    return batch


def filler_as(dtype: torch.dtype, place: Place) -> Any:
    """Return the value to pad with, after making sure that this dtype holds it."""
    value = place.filler
    if dtype.is_floating_point or dtype.is_complex:
        fits = not torch.finfo(dtype).max < abs(value) < math.inf
    else:
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        fits = low <= value <= high and value == int(value)
    if not fits:
        raise ValueError(
            f"{place} holds {dtype}, which cannot be padded with {value!r}. Give it a value of "
            "its own in pad={...}, or store it as a wider type."
        )
    return value if dtype.is_floating_point or dtype.is_complex else int(value)


def _refusal(values: Sequence[object], place: Place, fault: Exception) -> Exception:
    first = values[0]
    if "equal size" in str(fault):
        entry = reduce(lambda inner, key: f"{{{key!r}: {inner}}}", reversed(place.path), "0")
        own = f", or its own entry in pad={entry}" if place.path else ""
        fix = (
            f"Give FoldLoader a value to pad it with: pad=0{own}."
            if all(map(_can_be_padded, values))
            else "FoldLoader's pad= joins arrays and flat lists of numbers, so make nested ones "
            "arrays in load. For anything else, pass a collate_fn."
        )
        return RuntimeError(f"{place} cannot be batched: {str(fault).rstrip('.')}. {fix}")
    held = f"{first.dtype} values" if hasattr(first, "dtype") else f"{type(first).__name__} objects"
    return TypeError(
        f"{place} holds {held}, which cannot be batched ({str(fault)[:120]}). Turn it into an "
        "array, a number or text at the end of transform= or else of load=, leave it out with "
        "columns=, or pass a collate_fn."
    )
