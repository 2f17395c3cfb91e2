"""In which order each live dataset has last given its rows, so that `gather` can tell."""

from __future__ import annotations

import contextlib
import gc
import weakref
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partition._frameworks import agreement
from partition._order.fold import Fold, spec_of
from partition._order.held import folds_in

_Dataset: TypeAlias = Any  # the user's
FIRST = 1024  # rows of a pass, which are enough to tell two orders apart


class _Use(NamedTuple):
    dataset: weakref.ref[_Dataset]
    has_passed: bool
    first: NDArray[np.int64] | None  # the rows with which its last whole pass began, if known


_USES: dict[int, _Use] = {}  # by the dataset's id, the latest last
_COLUMNS: dict[int, NDArray[np.int64]] = {}  # the first rows of what column() returned, by its id


def note_dataset(dataset: _Dataset) -> None:
    _note(dataset, False, None)
    agreement.join(spec_of(dataset.fold).world)


def note_pass(dataset: _Dataset, indices: ArrayLike | None) -> None:
    """Record that a pass over these indices, or over unknown ones, has come to its end."""
    first = None if indices is None else np.asarray(indices)[:FIRST].astype(np.int64)
    if first is not None and (fold := _index_fold(dataset)) is not None:
        first = fold.indices[first]
    elif first is not None and (fold := _fold_of(dataset)) is not None:
        first = spec_of(fold).sharding.row_numbers(first)
    _note(dataset, True, first)


def _note(dataset: _Dataset, has_passed: bool, first: NDArray[np.int64] | None) -> None:
    key, forget = id(dataset), _USES.pop
    with contextlib.suppress(TypeError):  # a list, or a class with slots
        held = weakref.ref(dataset, lambda _: forget(key, None))
        forget(key, None)
        _USES[key] = _Use(held, has_passed, first)


def is_known(dataset: _Dataset) -> bool:
    return id(dataset) in _USES


def note_column(values: NDArray[np.generic], fold: Fold) -> None:
    _COLUMNS[id(values)] = fold.indices[:FIRST].copy()
    weakref.finalize(values, _COLUMNS.pop, id(values), None)


def other_order(fold: Fold, arrays: list[object]) -> str | None:
    """Return why these values for a fold may well be in another order than its own."""
    columns = [_COLUMNS[id(each)] for each in arrays if id(each) in _COLUMNS]
    if not all(np.array_equal(first, fold.indices[:FIRST]) for first in columns):
        return "column() returned them for another fold, such as the one before an exchange"
    if len(columns) == len(arrays):
        return None
    if _other_order(fold) is None:
        return None
    gc.collect()
    return _other_order(fold)


def _other_order(fold: Fold) -> str | None:
    live = [
        (use, data) for use in reversed(list(_USES.values())) if (data := use.dataset()) is not None
    ]
    for is_meant in (
        lambda data: _fold_of(data) is fold,
        lambda data: _fold_of(data) == fold,
        lambda data: _has_rows_of(data, fold),
    ):
        for use, data in live:
            if not is_meant(data):  # type: ignore[no-untyped-call]
                continue
            if use.has_passed:
                is_same = use.first is not None and np.array_equal(use.first, fold.indices[:FIRST])
                return None if is_same else "the last pass over these rows had another order"
            if (held := _index_fold(data)) is not None:
                is_same = np.array_equal(held.indices, fold.indices)
                return None if is_same else "a dataset holds these rows in another order"
    return None


def _index_fold(dataset: _Dataset) -> Fold | None:
    """Return the fold in which an index of the dataset is a position."""
    folds = (held.fold for held in folds_in(dataset) if held.fold is not None)
    return next((fold for fold in folds if len(fold) == len(dataset)), None)


def _fold_of(dataset: _Dataset) -> Fold | None:
    fold = getattr(dataset, "fold", None)
    return fold if isinstance(fold, Fold) else _index_fold(dataset)


def _has_rows_of(dataset: _Dataset, fold: Fold) -> bool:
    """Whether the fold may have been made for this dataset, or for its source."""
    if (own := _fold_of(dataset)) is None:
        return len(dataset) == fold.total
    ours, theirs = spec_of(own), spec_of(fold)
    is_other_data = None not in (ours.content, theirs.content) and ours.content != theirs.content
    is_same_rows = all(
        ours.sharding.identity[name] == theirs.sharding.identity[name]
        for name in ("row count", "rows")
    )
    return is_same_rows and ours.world.size == theirs.world.size and not is_other_data
