"""A file's lists reach the user's code as arrays, to which `+` would add and not append.

They are stored as plain arrays. A dataset knows the paths at which its samples have them, and
guards those on the way out.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import numpy as np
import pandas as pd

from partition._store.forms import Sample

# Keys, places in tuples and names of attributes. None stands for every member of a list.
ListPath = tuple[Hashable, ...]
_LEAVES = frozenset({int, float, bool, str, bytes, type(None), np.ndarray})
_FEW = 8  # members of a list, which speak for the rest


class ListArray(np.ndarray[Any, Any]):
    """An array that refuses to be added to a Python list. What is made of it is a plain array."""

    def _require_no_list(self, other: object) -> None:
        if not isinstance(other, list | tuple):
            return
        if self.ndim > 1 and 0 < np.ndim(other) < self.ndim and len(other):
            return  # one number for each column
        raise TypeError(
            "A row's list is a NumPy array, so + with a Python list would add to each value "
            "instead of joining the two. To get Python lists, read the file with "
            "Table(path, raw=True), or call .tolist(). To add, write + np.array([...])"
        )

    def __add__(self, other: object) -> Any:
        self._require_no_list(other)
        return super().__add__(other)

    def __radd__(self, other: object) -> Any:
        self._require_no_list(other)
        return super().__radd__(other)

    def __iadd__(self, other: object) -> Any:
        self._require_no_list(other)
        return super().__iadd__(other)

    def __array_wrap__(
        self, array: object, context: object = None, return_scalar: bool = False
    ) -> Any:
        plain = np.asarray(array)
        return plain if plain.ndim else plain[()]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


# torch's default_convert knows an array by these names.
ListArray.__module__, ListArray.__name__ = "numpy", "ndarray"
ForkingPickler.register(ListArray, lambda array: (guarded, (np.asarray(array),)))


def guarded(value: Sample) -> Sample:
    """Return the value with a ListArray for each of its arrays."""
    kind = type(value)
    if kind is not np.ndarray:
        return {key: guarded(held) for key, held in value.items()} if kind is dict else value
    if value.dtype.hasobject and not {dict, np.ndarray}.isdisjoint(map(type, value.flat)):
        value = np.fromiter(map(guarded, value.flat), object, value.size).reshape(value.shape)
    return value.view(ListArray)


def with_lists(paths: Iterable[ListPath], sample: Sample) -> Sample:
    """Guard the arrays at these paths of a sample, or of a frame of rows, in place."""
    for path in paths:
        sample = _guarded_at(path, sample)
    return sample


def _guarded_at(path: ListPath, value: Sample) -> Sample:
    if not path:
        return guarded(value)
    key, rest = path[0], path[1:]
    if type(value) is dict or isinstance(value, MutableMapping):
        if key in value:
            value[key] = _guarded_at(rest, value[key]) if rest else guarded(value[key])
    elif isinstance(value, tuple):
        members = [_guarded_at(rest, each) if at == key else each for at, each in enumerate(value)]
        return tuple.__new__(type(value), members)
    elif type(value) is list and key is None:
        return [_guarded_at(rest, each) for each in value]
    elif isinstance(value, pd.DataFrame) and key in value:
        cells = np.fromiter(map(guarded, value[key]), object, len(value))
        value[key] = pd.Series(cells, value.index, object)
    elif is_dataclass(value) and isinstance(key, str) and hasattr(value, key):
        object.__setattr__(value, key, _guarded_at(rest, getattr(value, key)))
    return value


def note_paths(paths: list[ListPath], more: Iterable[ListPath]) -> None:
    """Add to `paths`, in an order that is the same in every process."""
    paths[:] = sorted({*paths, *more}, key=repr)


def note_lists(paths: list[ListPath], sample: Sample, path: ListPath = ()) -> Sample:
    """Return the sample. `paths` gains those at which it has a file's lists."""
    if type(sample) is ListArray:
        if path not in paths:
            note_paths(paths, [path])
    elif type(sample) not in _LEAVES:
        for key, member in _members(sample):
            if type(member) not in _LEAVES:
                note_lists(paths, member, (*path, key))
    return sample


def passing_lists(
    load: Callable[[Sample], Sample],
    given: list[ListPath],
    passed: list[ListPath],
    *,
    batched: bool,
    flatten: bool,
) -> Callable[[Sample], Sample]:
    """Return `load`, for rows with lists at `given`. `passed` gains the paths that they go to."""

    noted = partial(note_lists, passed)

    def guarded_load(row: Sample) -> Sample:
        made = load(with_lists(given, row))
        if batched:
            for key, column in made.items() if isinstance(made, Mapping | pd.DataFrame) else ():
                if isinstance(column, list | tuple | np.ndarray | pd.Series) and np.iterable(
                    column
                ):
                    for member in islice(column, _FEW):
                        noted(member, (key,))
        elif flatten and isinstance(made, Iterator):
            return map(noted, made)
        else:
            for sample in made if flatten and isinstance(made, list | tuple) else [made]:
                noted(sample)
        return made

    return guarded_load


def _members(value: Sample) -> Iterable[tuple[Hashable, Sample]]:
    if type(value) is dict:
        return value.items()
    if type(value) is list:
        return [(None, member) for member in value[:_FEW]]
    if isinstance(value, tuple):
        return enumerate(value)
    if isinstance(value, MutableMapping):
        return value.items()
    return getattr(value, "__dict__", {}).items() if is_dataclass(value) else ()
