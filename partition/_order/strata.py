"""Order rows so that dealing them in turn spreads every class evenly."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from partition._order.shuffles import Index, inverse


def class_codes(labels: Any, total: int, rows: NDArray[np.int64] | None) -> Index:
    """Number the classes of the dealt rows, giving the largest class the last number."""
    if isinstance(labels, str):
        raise TypeError(
            f"stratify= takes the labels themselves, not a name. For a Table, pass "
            f"Table(path, columns=[{labels!r}]).take(range(len(table)))."
        )
    if isinstance(labels, torch.Tensor):
        labels = labels.detach().cpu().numpy()
    values = np.asarray(labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.shape != (total,):
        raise ValueError(
            f"stratify= has shape {values.shape}, but needs one label for each of the {total} "
            "rows of the data, also when rows= picks only some."
        )
    codes = pd.factorize(values if rows is None else values[rows], use_na_sentinel=False)[0]
    by_size = np.argsort(np.bincount(codes), kind="stable")
    return inverse(by_size).astype(np.min_scalar_type(len(by_size)))[codes]


def stratified(order: Index, codes: Index, world_size: int, dealt: int) -> tuple[Index, Index]:
    """Return `order` rearranged for an even deal, and the items that may pad it.

    Each class becomes one run, so its counts on two ranks differ by at most one. Padding
    continues the last run, which keeps that true.
    """
    places = np.argsort(codes[order], kind="stable")
    last_class = order[places[len(places) - np.count_nonzero(codes == codes.max(initial=0)) :]]
    for rank in range(world_size):
        places[rank:dealt:world_size].sort()  # or each rank would train one class at a time
    return order[places], last_class
