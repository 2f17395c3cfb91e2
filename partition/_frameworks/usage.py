"""In which order each live dataset has last given its rows, to tell what values stand for."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from partition._frameworks import agreement
from partition._order.fold import Fold, is_exchanged, rows_of, spec_of
from partition._order.held import folds_in
from partition._order.shuffles import pick

_Dataset: TypeAlias = Any  # the user's
FIRST = 1024  # rows of a pass, which are enough to tell two orders apart


class _Use(NamedTuple):
    dataset: weakref.ref[_Dataset]
    has_passed: bool
    first: NDArray[np.int64] | None  # the rows with which its last whole pass began, if known


_USES: dict[int, _Use] = {}  # by the dataset's id, the latest last
_COLUMNS: dict[int, NDArray[np.int64]] = {}  # the first rows of what column() returned, by its id
_NAMES: dict[int, tuple[weakref.ref[_Dataset], set[Hashable]]] = {}  # of the columns asked for
_EXCHANGED = "an exchange has changed the dataset's rows, and they may be from before or after it"


def note_dataset(dataset: _Dataset) -> None:
    _note(dataset, False, None)
    agreement.join(spec_of(dataset.fold).world)


def note_pass(dataset: _Dataset, indices: ArrayLike | None) -> None:
    """Record that a pass over these indices, or over unknown ones, has come to its end."""
    first = None if indices is None else np.asarray(indices)[:FIRST].astype(np.int64)
    if first is not None and (fold := _index_fold(dataset)) is not None:
        first = pick(rows_of(fold), first)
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


def note_column(
    values: NDArray[np.generic], fold: Fold, dataset: _Dataset = None, name: Hashable = None
) -> None:
    """Record that `dataset.column(name)` is, or would be, these values."""
    _COLUMNS[id(values)] = rows_of(fold)[:FIRST].astype(np.int64)
    weakref.finalize(values, _COLUMNS.pop, id(values), None)
    if dataset is None:
        return
    if id(dataset) not in _NAMES:
        _NAMES[id(dataset)] = weakref.ref(dataset), set()
        weakref.finalize(dataset, _NAMES.pop, id(dataset), None)
    _NAMES[id(dataset)][1].add(name)


def other_order(fold: Fold, arrays: list[object]) -> str | None:
    """Return why these values for a fold may well be in another order than its own."""
    if any(is_other_column(each, rows_of(fold)) for each in arrays):
        return "column() returned them for another fold, such as the one before an exchange"
    doubt = _EXCHANGED if is_exchanged(fold) else _other_use(fold, only_passes=False)
    return None if doubt is None or all(_is_column(each, fold) for each in arrays) else doubt


def other_padding(fold: Fold, values: object) -> str | None:
    """Return why these values may well stand for other rows than the fold's, once the last goes."""
    spec = spec_of(fold)
    doubt = None
    if spec.sharding.dealt < spec.sharding.count and is_exchanged(fold):
        doubt = _EXCHANGED  # and drop_last left out other rows then
    elif spec.real < len(fold) and id(values) not in _COLUMNS:
        doubt = _other_use(fold, only_passes=True)
    return None if doubt is None or _is_column(values, fold) else doubt


def may_be_stale(values: object, fold: Fold) -> bool:
    """Whether values by position may be those of another fold than this one."""
    is_doubted = is_exchanged(fold) and not _is_column(values, fold)
    return is_doubted or is_other_column(values, rows_of(fold))


def is_other_column(values: object, rows: NDArray[np.integer]) -> bool:
    """Whether `column()` returned them, for other rows than these or in another order."""
    return id(values) in _COLUMNS and not np.array_equal(_COLUMNS[id(values)], rows[:FIRST])


def _is_column(values: object, fold: Fold) -> bool:
    """Whether they are what `column()` has given for this fold, or equal to that."""
    if id(values) in _COLUMNS:
        return not is_other_column(values, rows_of(fold))
    return any(
        _are_equal(values, dataset.column(name))
        for held, names in list(_NAMES.values())
        if (dataset := held()) is not None and dataset.fold == fold
        for name in list(names)
    )


def _are_equal(values: object, column: NDArray[np.generic]) -> bool:
    try:
        own = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
        return np.array_equal(own, column, equal_nan=own.dtype.kind == column.dtype.kind == "f")
    except (TypeError, ValueError):  # rows of unequal length, or a type that NumPy lacks
        return False


def _other_use(fold: Fold, only_passes: bool) -> str | None:
    if _latest_use(fold, only_passes) is None:
        return None
    gc.collect()
    return _latest_use(fold, only_passes)


def _latest_use(fold: Fold, only_passes: bool) -> str | None:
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
                is_same = use.first is not None and np.array_equal(use.first, rows_of(fold)[:FIRST])
                return None if is_same else "the last pass over these rows had another order"
            if (held := _index_fold(data)) is not None:
                is_same = only_passes or np.array_equal(rows_of(held), rows_of(fold))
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
