"""In which order each live dataset has last given its rows, so that `gather` can tell."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partition._frameworks import agreement
from partition._order.fold import Fold, spec_of

FIRST = 1024  # indices of a pass, which are enough to tell two orders apart


class Use(NamedTuple):
    dataset: Any
    has_passed: bool
    first: NDArray[np.int64] | None  # the indices with which its last whole pass began, if known


_USES: dict[int, Use] = {}  # by the dataset's id, the latest last; they hold it weakly
_COLUMNS: dict[int, weakref.ref[Fold]] = {}


def note_dataset(dataset: Any) -> None:
    _note(dataset, False, None)
    agreement.join(spec_of(dataset.fold).world)


def note_pass(dataset: Any, indices: ArrayLike | None) -> None:
    """Record that a pass over these indices, or over unknown ones, has come to its end."""
    _note(dataset, True, None if indices is None else np.asarray(indices)[:FIRST].astype(np.int64))


def _note(dataset: Any, has_passed: bool, first: NDArray[np.int64] | None) -> None:
    key = id(dataset)
    with contextlib.suppress(TypeError):  # a list, or a class with slots
        held = weakref.ref(dataset, lambda _, uses=_USES: uses.pop(key, None))  # type: ignore[misc]
        _USES.pop(key, None)
        _USES[key] = Use(held, has_passed, first)


def is_known(dataset: Any) -> bool:
    return id(dataset) in _USES


def uses() -> Iterator[Use]:
    """Yield the live datasets, the one that was used last first."""
    for use in reversed(list(_USES.values())):
        if (dataset := use.dataset()) is not None:
            yield use._replace(dataset=dataset)


def note_column(values: NDArray[Any], fold: Fold) -> None:
    _COLUMNS[id(values)] = weakref.ref(fold)
    weakref.finalize(values, _COLUMNS.pop, id(values), None)


def is_column(values: object, fold: Fold) -> bool:
    """Whether `column()` returned these very values, in this fold's order."""
    return id(values) in _COLUMNS and _COLUMNS[id(values)]() == fold
