"""Exact summary statistics of columns that are spread over ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._comm.collective import Collective

STATISTICS = ["count", "mean", "std", "min", "25%", "50%", "75%", "max"]

Floats = NDArray[np.float64]
_QUARTILES = np.array([0.25, 0.5, 0.75])
_SIGN = np.uint64(1 << 63)
_WAYS = np.uint64(16)


def summarise(ranks: Collective, columns: Floats) -> Floats:
    """Return STATISTICS for each row of `columns`, which is sorted in place. NaN is skipped."""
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
