"""gather, describe and value_counts: answers about all rows, from ranks that each hold some."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from partition._comm.collective import Collective, together
from partition._comm.summary import STATISTICS, summarise
from partition._order.fold import Fold, origin_of

_GROUP_BYTES = 32 << 20


@contextlib.contextmanager
def _asking(purpose: str, values: Any, fold: Fold) -> Iterator[tuple[Collective, Any]]:
    """Give the collective, and this rank's values without their padding."""
    if not isinstance(fold, Fold):
        raise TypeError(f"{purpose} takes the values, then their Fold, such as dataset.fold.")
    sharding, world, _, content = origin_of(fold)
    with together(world, purpose) as ranks:
        ranks.require_equal({**sharding.identity, "epoch": fold.epoch})
        known = next(filter(None, ranks.all_gather(content)), None)
        ranks.require_equal({"source and its order": content or known})
        if isinstance(values, dict | str) or not hasattr(values, "__len__"):
            raise TypeError(
                f"{purpose} takes an array, list or frame, not {type(values).__name__}."
            )
        if len(values) != len(fold.indices):
            raise ValueError(
                f"{purpose} got {len(values)} values for a fold of {len(fold.indices)} rows. Pass "
                "one for each position, in fold order, from a loader that neither shuffles nor "
                "drops. The fold of a Subset or ConcatDataset is partition(it, shuffle=False)."
            )
        real = len(values) - int(fold.is_padding.sum())
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu()
        yield ranks, getattr(values, "iloc", values)[:real]


def gather(values: Any, fold: Fold) -> Any:
    """Return all ranks' values in the order of the source's rows, each row once.

    Collective. `values` has one entry for each position of the fold, and the result is of its
    kind: an array, a tensor on the same device, a list, or a frame indexed by row number.

    >>> from partition import partition
    >>> fold = partition(4)
    >>> gather(fold.indices * 10, fold)
    array([ 0, 10, 20, 30])
    """
    with _asking("gather()", values, fold) as (ranks, own):
        pooled = ranks.all_gather((fold.indices[: len(own)], own))
        rows = np.concatenate([numbers for numbers, _ in pooled])
        order = np.argsort(rows, kind="stable")
        parts = [part for _, part in pooled if len(part)] or [own]
        if isinstance(parts[0], torch.Tensor):
            return torch.cat(parts)[order].to(getattr(values, "device", "cpu"))
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)[order]
        if isinstance(parts[0], pd.DataFrame | pd.Series):
            return pd.concat(parts).set_axis(rows).iloc[order]
        flat = [value for part in parts for value in part]
        return [flat[position] for position in order.tolist()]


def describe(values: Any, fold: Fold) -> pd.DataFrame:
    """Return what pandas' `describe()` would for the numeric columns of all ranks' rows.

    Collective, and exact, the quartiles too. No rank sees another's rows.

    >>> from partition import partition
    >>> describe([1.0, 2.0, 9.0], partition(3)).loc[["mean", "50%"], 0].tolist()
    [4.0, 2.0]
    """
    with _asking("describe()", values, fold) as (ranks, own):
        frame = _numeric_frame(own)
        # A rank with no rows may not know the columns.
        names = next(
            (n for n in ranks.all_gather(list(frame) if len(frame) else None) if n), list(frame)
        )
        ranks.require_equal({"numeric columns": list(frame) if len(frame) else names})
        if not names:
            raise ValueError("describe() found no numeric column. For labels, use value_counts().")
        frame = frame if len(frame) else pd.DataFrame(columns=names)
        step = max(1, min(256, _GROUP_BYTES // (8 * max(1, -(-fold.total // fold.world_size)))))
        parts = []
        for first in range(0, len(names), step):
            group = frame.iloc[:, first : first + step].to_numpy(np.float64, na_value=np.nan)
            parts.append(summarise(ranks, np.array(group.T, order="C")))
        return pd.DataFrame(np.concatenate(parts, axis=1), index=STATISTICS, columns=names)


def value_counts(values: Any, fold: Fold) -> pd.Series[int]:
    """Return how often each value occurs among all ranks' rows, the most frequent first.

    Collective. Ties are in the order of the values, so the index is one vocabulary for every
    rank, seed and world size. Missing values are left out, as in pandas.

    >>> from partition import partition
    >>> value_counts(["dog", "cat", "dog"], partition(3)).to_dict()
    {'dog': 2, 'cat': 1}
    """
    with _asking("value_counts()", values, fold) as (ranks, own):
        own = _numpy(own) if isinstance(own, torch.Tensor) else own
        if getattr(own, "ndim", 1) != 1:
            raise ValueError(f"value_counts() takes one label a row, not the shape {own.shape}.")
        counts = pd.Series(own).value_counts()
        pooled = [part for part in ranks.all_gather(counts) if len(part)] or [counts]
        totals: pd.Series[int] = pd.concat(pooled).groupby(level=0, observed=False).sum()
        return totals.sort_values(ascending=False, kind="stable")


def _numpy(tensor: torch.Tensor) -> Any:
    is_exotic = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks bfloat16
    return (tensor.float() if is_exotic else tensor).numpy()


def _numeric_frame(values: Any) -> pd.DataFrame:
    if isinstance(values, pd.DataFrame | pd.Series):
        return pd.DataFrame(values).select_dtypes("number", exclude=["timedelta", "complex"])
    array = _numpy(values) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.dtype == object:  # numbers among None, or text
        with contextlib.suppress(ValueError, TypeError):
            array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        return pd.DataFrame()
    return pd.DataFrame(array.reshape(len(array), int(np.prod(array.shape[1:]))), copy=False)
