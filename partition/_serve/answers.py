"""gather, describe and value_counts: answers about all rows, from ranks that each hold some."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader

from partition._comm.collective import Collective, together
from partition._frameworks import lightning, usage
from partition._order.fold import Fold, spec_of
from partition._order.schedule_cursor import SchedulePass
from partition._order.shuffles import Index
from partition._serve.loader import FoldLoader, cursor_in, rows_of_last_pass
from partition._serve.row_maps import source_rows
from partition._serve.sampler import FoldSampler, cursor_of

Values: TypeAlias = Any  # the user's, with one entry a sample
_PASS = "the loader's last pass"
_GROUP_BYTES = 32 << 20
_STATISTICS = ["count", "mean", "std", "min", "25%", "50%", "75%", "max"]
Floats = NDArray[np.float64]
_QUARTILES = np.array([0.25, 0.5, 0.75])
_SIGN = np.uint64(1 << 63)
_WAYS = np.uint64(16)


def gather(values: Values, fold: Fold | DataLoader[Values], *, by_position: bool = False) -> Values:
    """Return all ranks' values in the order of the source's rows, each row once. Collective.

    >>> from partition import FoldLoader, PreloadedDataset
    >>> loader = FoldLoader(PreloadedDataset(range(4)), batch_size=3, shuffle=True)
    >>> gather(torch.cat([batch * 10 for batch in loader]), loader)
    tensor([ 0, 10, 20, 30])

    Args:
        values: An array, tensor, list or frame with one entry a sample, or a dict or tuple of
            such. The result is of the same kind; a frame is indexed by row number.
        fold: The loader in the order of whose last pass the values are, or the Fold in whose
            order they are.
        by_position: Says that the values are in the Fold's order, where that is in doubt.
    """
    arrays = tree_leaves(dict(values) if isinstance(values, Mapping) else values, _is_leaf)
    if not isinstance(fold, Fold):
        with _over_pass("gather()", fold, arrays) as (ranks, rows):
            return _pooled(ranks, values, rows, _PASS)
    with _over_fold("gather()", fold) as ranks:
        _refuse("gather()", None if by_position else usage.other_order(fold, arrays))
        return _pooled(ranks, values, fold.indices, "the fold")


def _refuse(purpose: str, doubt: str | None) -> None:
    if doubt is not None:
        raise ValueError(
            f"{purpose} takes the values to be in the order of the fold, but {doubt}. For a "
            f"loader's outputs, call {purpose[:-1]}values, loader). If the values are in the order "
            "of fold.indices, pass by_position=True."
        )


@contextlib.contextmanager
def _over_pass(
    purpose: str, loader: Any, arrays: list[Values]
) -> Iterator[tuple[Collective, Index]]:
    """Give the source's row for each sample of the loader's last pass."""
    # Accelerate's and Fabric's wrappers
    loader = getattr(loader, "base_dataloader", getattr(loader, "_dataloader", loader))
    sampler = getattr(loader, "sampler", None)
    if not (isinstance(loader, FoldLoader) or isinstance(sampler, FoldSampler)):
        raise TypeError(
            f"{purpose} takes the values, then the FoldLoader that gave their samples, a "
            "DataLoader with a FoldSampler, or a Fold such as dataset.fold, not a "
            f"{type(loader).__name__}."
        )
    cursor = cursor_in(loader) if isinstance(loader, FoldLoader) else cursor_of(loader.sampler)
    with together(cursor.world, purpose) as ranks:
        # With samplers of their own, ranks may each have another Subset.
        ranks.require_equal(cursor.identity() if cursor.is_own_order else {})
        _require_same_source(ranks, cursor.rows.fold)
        if (copied := lightning.pass_of_copy(cursor)) is not None:
            rows = source_rows(loader.dataset, copied.delivered())
        elif cursor.last is None:
            raise ValueError(f"{purpose} found no pass of this loader. Call it after the pass.")
        elif isinstance(loader, FoldLoader):
            rows = rows_of_last_pass(loader)
        else:
            assert isinstance(cursor.last, SchedulePass)
            rows = _rows_of_stock_pass(loader, cursor.last)
        if any(usage.is_other_column(each, rows) for each in arrays):
            raise ValueError(
                f"{purpose} got what column() returned, which is in the order of its fold and not "
                f"of {_PASS}. Pass dataset.fold with it, or take the values from the batches."
            )
        yield ranks, rows


def _rows_of_stock_pass(loader: DataLoader[Values], last: SchedulePass) -> Index:
    if loader.num_workers and not getattr(loader, "in_order", True):
        raise ValueError("The order of a pass with in_order=False is not known. Leave that out.")
    indices = last.delivered()
    dropped = len(indices) % (loader.batch_size or 1) if loader.drop_last else 0
    return source_rows(loader.dataset, indices[: len(indices) - dropped], last.fold)


@contextlib.contextmanager
def _over_fold(purpose: str, fold: Fold) -> Iterator[Collective]:
    spec = spec_of(fold)
    with together(spec.world, purpose) as ranks:
        ranks.require_equal({**spec.sharding.identity, "epoch": fold.epoch})
        _require_same_source(ranks, fold)
        yield ranks


def _require_same_source(ranks: Collective, fold: Fold) -> None:
    content = spec_of(fold).content
    known = next(filter(None, ranks.all_gather(content)), None)
    ranks.require_equal({"source and its order": content or known})


@contextlib.contextmanager
def _each_row_once(
    purpose: str, values: Values, order: Fold | DataLoader[Values], by_position: bool
) -> Iterator[tuple[Collective, Values]]:
    """Give those of this rank's values that no other sample, here or on another rank, repeats."""
    if isinstance(order, Fold):
        with _over_fold(purpose, order) as ranks:
            own = _checked(purpose, len(order), "the fold", values)
            _refuse(purpose, None if by_position else usage.other_padding(order, values))
            by_place: Values = getattr(own, "iloc", own)
            yield ranks, by_place[: spec_of(order).real]
        return
    with _over_pass(purpose, order, [values]) as (ranks, rows):
        own = _checked(purpose, len(rows), _PASS, values)
        pooled = ranks.all_gather(rows)
        places = np.sort(_earliest(pooled)[1]) - sum(map(len, pooled[: ranks.rank]))
        places = places[(places >= 0) & (places < len(rows))]
        yield ranks, _joined(rows[places], places, own)


def _is_leaf(values: Values) -> bool:
    """Whether it holds one entry a sample. A tuple of numbers or texts does."""
    if isinstance(values, tuple):
        return not (values and all(map(_is_sequence, values)))
    return not isinstance(values, Mapping)


def _is_sequence(values: Values) -> bool:
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return is_sized and not isinstance(values, str | bytes)


def _checked(purpose: str, count: int, whose: str, values: Values) -> Values:
    """Return the values, which must be `count`, on the CPU."""
    if isinstance(values, Mapping) or not _is_sequence(values):
        raise TypeError(f"{purpose} takes an array, list or frame, not {type(values).__name__}.")
    if len(values) != count:
        raise ValueError(
            f"{purpose} got {len(values)} values for the {count} samples of {whose}. Pass one for "
            "each sample, in its order; join the outputs of batches with torch.cat."
        )
    return values.detach().cpu() if isinstance(values, torch.Tensor) else values


def _pooled(ranks: Collective, values: Values, rows: Index, whose: str) -> Values:
    values = dict(values) if isinstance(values, Mapping) else values
    own = tree_map(partial(_checked, "gather()", len(rows), whose), values, is_leaf=_is_leaf)
    pooled = [part for part in ranks.all_gather((rows, own)) if len(part[0])] or [(rows, own)]
    join = partial(_joined, *_earliest([theirs for theirs, _ in pooled]))
    joined = tree_map(join, *(theirs for _, theirs in pooled), is_leaf=_is_leaf)
    return tree_map(_on_device_of, joined, values, is_leaf=_is_leaf) if len(rows) else joined


def _earliest(passes: list[Index]) -> tuple[Index, Index]:
    """Return the distinct rows of all ranks' passes, and a place of each in their concatenation.

    Padding comes last in a fold, so of a row's occurrences the earliest in any pass is taken.
    """
    order = np.argsort(np.concatenate([np.arange(len(rows)) for rows in passes]), kind="stable")
    distinct, places = np.unique(np.concatenate(passes)[order], return_index=True)
    return distinct, order[places]


def _joined(rows: Index, places: Index, *parts: Values) -> Values:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)[places]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[places]
    if isinstance(parts[0], pd.DataFrame | pd.Series):
        return pd.concat(parts).iloc[places].set_axis(rows)
    flat = [value for part in parts for value in part]
    return [flat[place] for place in places.tolist()]


def _on_device_of(joined: Values, own: Values) -> Values:
    return joined.to(own.device) if isinstance(own, torch.Tensor) else joined


def describe(
    values: Values, fold: Fold | DataLoader[Values], *, by_position: bool = False
) -> pd.DataFrame:
    """Return what pandas' `describe()` would for the numeric columns of all ranks' rows.

    Collective, and exact, the quartiles too. No rank sees another's values. The arguments are
    those of `gather`.

    >>> from partition import partition
    >>> describe([1.0, 2.0, 9.0], partition(3)).loc[["mean", "50%"], 0].tolist()
    [4.0, 2.0]
    """
    with _each_row_once("describe()", values, fold, by_position) as (ranks, own):
        frame = _numeric_frame(own)
        # A rank with no rows may not know the columns.
        names = next(
            (n for n in ranks.all_gather(list(frame) if len(frame) else None) if n), list(frame)
        )
        ranks.require_equal({"numeric columns": list(frame) if len(frame) else names})
        if not names:
            raise ValueError("describe() found no numeric column. For labels, use value_counts().")
        frame = frame if len(frame) else pd.DataFrame(columns=names)
        step = max(1, min(256, _GROUP_BYTES // (8 * max(1, *ranks.all_gather(len(frame))))))
        parts = []
        for first in range(0, len(names), step):
            group = frame.iloc[:, first : first + step].to_numpy(np.float64, na_value=np.nan)
            parts.append(_summarise(ranks, np.array(group.T, order="C")))
        return pd.DataFrame(np.concatenate(parts, axis=1), index=_STATISTICS, columns=names)


def value_counts(
    values: Values, fold: Fold | DataLoader[Values], *, by_position: bool = False
) -> pd.Series[int]:
    """Return how often each value occurs among all ranks' rows, the most frequent first.

    Collective. Ties are in the order of the values, so the index is one vocabulary for every
    rank, seed and world size. Missing values are left out, as in pandas. The arguments are
    those of `gather`.

    >>> from partition import partition
    >>> value_counts(["dog", "cat", "dog"], partition(3)).to_dict()
    {'dog': 2, 'cat': 1}
    """
    with _each_row_once("value_counts()", values, fold, by_position) as (ranks, own):
        own = _numpy(own) if isinstance(own, torch.Tensor) else own
        if getattr(own, "ndim", 1) != 1:
            raise ValueError(f"value_counts() takes one label a row, not the shape {own.shape}.")
        counts = pd.Series(own).value_counts()
        pooled = [part for part in ranks.all_gather(counts) if len(part)] or [counts]
        totals: pd.Series[int] = pd.concat(pooled).groupby(level=0, observed=False).sum()
        return totals.sort_values(ascending=False, kind="stable")


def _numpy(tensor: torch.Tensor) -> Values:
    is_exotic = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks bfloat16
    return (tensor.float() if is_exotic else tensor).numpy()


def _numeric_frame(values: Values) -> pd.DataFrame:
    if isinstance(values, pd.DataFrame | pd.Series):
        return pd.DataFrame(values).select_dtypes("number", exclude=["timedelta", "complex"])
    array = _numpy(values) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.dtype == object:  # numbers among None, or text
        with contextlib.suppress(ValueError, TypeError):
            array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        return pd.DataFrame()
    return pd.DataFrame(array.reshape(len(array), int(np.prod(array.shape[1:]))), copy=False)


def _summarise(ranks: Collective, columns: Floats) -> Floats:
    """Return _STATISTICS for each row of `columns`, which is sorted in place. NaN is skipped."""
    columns.sort(axis=1)
    present = [column[: np.searchsorted(column, np.nan)] for column in columns]
    with np.errstate(all="ignore"):
        own = [(len(v), v.sum(), v.min(initial=np.inf), v.max(initial=-np.inf)) for v in present]
        counts, sums, lows, highs = np.transpose(ranks.all_gather(np.array(own)), (2, 0, 1))
        count, low, high = counts.sum(axis=0), lows.min(axis=0), highs.max(axis=0)
        # Squares are taken around the mean: near 1e9, those around zero lose the whole variance.
        rough = sums.sum(axis=0) / count
        gaps = (values - centre for values, centre in zip(present, rough, strict=True))
        drift, squares = _sum(ranks, np.array([(gap.sum(), (gap**2).sum()) for gap in gaps])).T
        mean = np.where(np.isfinite(rough), rough + drift / count, rough)
        deviation = np.sqrt(np.maximum(squares - drift**2 / count, 0) / (count - 1))

        places = np.maximum(count - 1, 0)[:, None] * _QUARTILES
        nths = np.concatenate([np.floor(places), np.ceil(places)], axis=1)
        found = _order_statistics(ranks, present, nths, *np.where(count > 0, (low, high), 0))
        below, above = np.split(found, 2, axis=1)
        quartiles = np.where(below == above, below, below + (above - below) * (places % 1))
    rest = np.where(count > 0, np.stack([mean, deviation, low, *quartiles.T, high]), np.nan)
    return np.concatenate([count[None], rest])


def _sum(ranks: Collective, values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.sum(ranks.all_gather(values), axis=0))


def _order_statistics(
    ranks: Collective, present: list[Floats], nths: Floats, low: Floats, high: Floats
) -> Floats:
    """Find the values at these sorted positions by narrowing their bits, four a round."""
    start, stop = (np.broadcast_to(_keys(edge)[:, None], nths.shape) for edge in (low, high + 0.0))
    ways = np.arange(1, _WAYS + 1, dtype=np.uint64)
    while (start < stop).any():
        step = (stop - start) // _WAYS + np.uint64(1)
        pivots = np.minimum(
            start[..., None] + step[..., None] * ways - np.uint64(1), stop[..., None]
        )
        own = [
            np.searchsorted(v, p, "right") for v, p in zip(present, _floats(pivots), strict=True)
        ]
        way = np.argmax(_sum(ranks, np.array(own)) > nths[..., None], axis=-1)
        start = start + step * way.astype(np.uint64)
        stop = np.take_along_axis(pivots, way[..., None], -1)[..., 0]
    return _floats(start) + 0.0


def _keys(values: Floats) -> NDArray[np.uint64]:
    """Return integers that sort as the floats do."""
    bits = values.view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _floats(keys: NDArray[np.uint64]) -> Floats:
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
