"""Whether two samples are the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from types import FunctionType
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from partition._store.images import is_image

PLAIN = frozenset({type(None), bool, int, str, bytes})
_DEEPEST, _MOST_FIELDS = 32, 100_000
_BRIEF = 64  # fields of a call, and numbers of a field
# The shares of an array's largest value that count as rounding. Another batch or processor takes
# other kernels, and numbers of 16 bits always have the last share.
SAME_CALL, OTHER_BATCH, OTHER_MACHINE, OF_HALVES = 1e-5, 1e-4, 1e-3, 0.02

Array = NDArray[Any]
Outline = dict[str, list[float]]  # by path, as JSON holds it


@dataclass
class Snapshot:
    """A sample's values under their paths, such as `sample[0]['x']`. Later calls leave it alone."""

    fields: dict[str, object] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    objects: dict[str, object] = field(default_factory=dict)  # that have an `==` of their own

    def objects_around(self, path: str) -> list[str]:
        return [start for start in self.objects if path.startswith((f"{start}.", f"{start}<"))]


def snapshot(sample: object) -> Snapshot:
    taken = Snapshot()
    _take(taken, sample, "sample", ())
    return taken


def _take(taken: Snapshot, value: object, path: str, above: tuple[int, ...]) -> None:
    if id(value) in above or len(above) > _DEEPEST or len(taken.kinds) > _MOST_FIELDS:
        return
    taken.kinds[path] = "image" if is_image(value) else type(value).__name__
    if type(value) in PLAIN:
        taken.fields[path] = value
    elif (array := _as_array(value)) is not None:
        taken.fields[path] = array
        taken.kinds[path] += f" of {getattr(value, 'dtype', array.dtype)}"
    elif isinstance(value, set | frozenset):
        taken.fields[path] = sorted(ascii(snapshot(member).fields) for member in value)
    else:
        if isinstance(value, list | tuple):
            taken.fields[path] = f"{len(value)} members"
        elif _has_own_equality(value):
            taken.objects[path] = value
        for step, member in _members(value):
            _take(taken, member, path + step, (*above, id(value)))


def _has_own_equality(value: object) -> bool:
    is_looked_into = isinstance(value, Mapping) or is_dataclass(value) or is_image(value)
    return not is_looked_into and any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


def _as_array(value: Any) -> Array | None:
    """Return a copy of the numbers, or None for anything but numbers in a regular shape."""
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.is_meta or value.is_quantized or value.layout != torch.strided:
            return None
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return np.array((value.float() if is_narrow else value).numpy(force=True))
    if isinstance(value, np.ndarray | np.generic):
        is_regular = not value.dtype.hasobject and value.dtype.names is None
        return np.array(value) if is_regular and not np.ma.isMaskedArray(value) else None
    if type(value) in (list, tuple) and set(map(type, value)) in ({int}, {float}, {bool}):
        return np.array(value)
    return np.array(value) if isinstance(value, float | complex) else None


def _members(value: Any) -> Iterable[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(_step(key, place), value[key]) for place, key in enumerate(value)]
    if isinstance(value, list | tuple):
        return [(f"[{place}]", member) for place, member in enumerate(value)]
    if is_dataclass(value) and not isinstance(value, type):
        counts = dict.fromkeys(getattr(value, "__dict__", ()), True)
        counts |= {each.name: each.compare for each in fields(value)}
        return [(f".{name}", getattr(value, name, None)) for name in counts if counts[name]]
    if is_image(value):
        pixels = np.frombuffer(value.tobytes(), np.uint8)
        return [(".mode", value.mode), (".size", value.size), (".pixels", pixels)]
    if isinstance(value, np.ndarray | np.generic):
        return [(".tolist()", value.tolist())]
    if isinstance(value, pd.DataFrame):
        return _members(dict(value.items()))
    if isinstance(value, pd.Series):
        return [(".index", value.index.to_numpy()), (".values", value.to_numpy())]
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return _members(value.unbind())
        if value.is_quantized:
            return [(".dequantize()", value.dequantize())]
        return [] if value.is_meta else [(".to_dense()", value.to_dense())]
    if isinstance(value, type | FunctionType):
        return [(".__name__", value.__name__)]
    return _pickled_parts(value)


def _step(key: object, place: int) -> str:
    is_spelled = type(key).__repr__ is not object.__repr__  # and not by its address
    return f"[{key!r}]" if is_spelled else f"[key {place}]"


def _pickled_parts(value: object) -> Iterator[tuple[str, object]]:
    try:
        parts = value.__reduce_ex__(4)
    except Exception:  # an open file or a lock says nothing of the sample
        return
    for place, part in enumerate([parts] if isinstance(parts, str) else parts[1:]):
        if place == 1 and type(part) is dict:
            yield from ((f".{name}", member) for name, member in part.items())
        else:
            yield f"<{place}>", list(part) if isinstance(part, Iterator) else part


def difference(
    first: Snapshot, second: Snapshot, rounding: float = 0.0, loosely: bool = False
) -> str | None:
    """Return the path of the first field that differs, or None.

    Floats may differ by the share `rounding`. `loosely`, that is also a share of the field's
    spread in `first`, and neither fields that only one has nor the type of a number count.

    >>> nan = float("nan")
    >>> difference(snapshot({"x": nan, "y": [1, "a"]}), snapshot({"x": nan, "y": [2, "a"]}))
    "sample['y'][0]"
    """
    for path in first.kinds | second.kinds:
        kind, other_kind = first.kinds.get(path, ""), second.kinds.get(path, "")
        one, other = first.fields.get(path), second.fields.get(path)
        if loosely:  # pandas turns a column of integers into floats, for one gap
            one, other = _as_number(one), _as_number(other)
        if not (kind and other_kind) or (kind != other_kind and not loosely):
            is_same = loosely
        elif isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
            is_same = _is_equal(one, other)
            if not is_same and rounding:
                spread = _spread(first, path) if loosely else 0.0
                is_same = _is_close(one, other, kind.endswith("float16"), rounding, spread)
        else:
            is_same = type(one) is type(other) and one == other
        if not is_same and not _lies_in_equal_objects(path, first, second):
            return path
    return None


def _as_number(value: object) -> object:
    return np.array(np.nan if value is None else value) if isinstance(value, int | None) else value


def _is_equal(one: Array, other: Array) -> bool:
    may_be_nan = {one.dtype.kind, other.dtype.kind} <= set("fcmM")
    return np.array_equal(one, other) or (may_be_nan and np.array_equal(one, other, True))


def _is_close(one: Array, other: Array, is_half: bool, rounding: float, spread: float) -> bool:
    if one.shape != other.shape or not {one.dtype.kind, other.dtype.kind} <= set("fc"):
        return False
    is_finite = np.isfinite(one) & np.isfinite(other)
    if not _is_equal(one[~is_finite], other[~is_finite]):
        return False
    wide = np.promote_types(one.dtype, np.float64)
    one, other = one[is_finite].astype(wide), other[is_finite].astype(wide)
    if one.size == 1 and not is_half and one == one.round() and other == other.round():
        return False  # a label or a count
    allowed = (OF_HALVES if is_half else rounding) * (np.abs(one).max() + 1.5 * spread)
    errors = np.abs(one - other)
    return bool(np.sqrt(np.mean(errors**2)) <= allowed and errors.max() <= 10 * allowed)


def _spread(samples: Snapshot, path: str) -> float:
    """Return the standard deviation of a field, over all samples."""
    inside = path.partition("]")[2]
    alike = [held for each, held in samples.fields.items() if each.partition("]")[2] == inside]
    parts = [held.ravel()[:: 1 + held.size // 4096] for held in alike if _is_numeric(held, "f")]
    values = np.concatenate([np.zeros(0), *parts])
    return float(values[np.isfinite(values)].std()) if np.isfinite(values).any() else 0.0


def _is_numeric(value: object, kinds: str) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype.kind in kinds


def _lies_in_equal_objects(path: str, first: Snapshot, second: Snapshot) -> bool:
    """Say whether the field is a detail, such as a memo, that an object's own `==` leaves out."""
    for start in first.objects_around(path):
        one, other = first.objects[start], second.objects.get(start)
        with contextlib.suppress(Exception):
            if one is not other and (one == other) is True:
                return True
    return False


def outline_of(calls: Iterable[Snapshot | None], only_short: bool = False) -> Outline:
    """Return some samples' numbers, in brief. Texts may hold paths, which differ by machine."""
    outline: Outline = {}
    for samples in filter(None, calls):
        numbers = {
            path: _as_number(held) for path, held in samples.fields.items() if held is not None
        }
        arrays = {
            path: held.ravel()
            for path, held in numbers.items()
            if _is_numeric(held, "biuf") and not samples.objects_around(path)
        }
        for path in sorted(arrays, key=lambda path: arrays[path].size)[:_BRIEF]:
            if arrays[path].size <= _BRIEF:
                outline[path] = arrays[path].tolist()
            elif not only_short:
                edges = np.arange(_BRIEF + 1) * arrays[path].size // _BRIEF
                sums = np.add.reduceat(arrays[path], edges[:-1], dtype=np.float64)
                outline[path] = (sums / np.diff(edges)).tolist()
    return outline


def outlines_differ(*outlines: Outline, rounding: float) -> str | None:
    one, other = (
        Snapshot({path: np.array(each[path]) for path in each}, dict.fromkeys(each, "array"))
        for each in outlines
    )
    return difference(one, other, rounding, loosely=True)
