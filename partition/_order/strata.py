"""Order rows so that dealing them in turn spreads every class evenly, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from partition._order.shuffles import CHUNK, Index, chunks, inverse, pick


def class_codes(labels: object, total: int, rows: Index | range | None) -> Index:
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
    rows = range(total) if rows is None else rows
    codes, known, done = np.empty(len(rows), np.uint8), values[:0], 0
    while done < len(rows):
        stop = min(len(rows), done + max(CHUNK, len(known)))
        some = np.concatenate([known, values[pick(rows, np.arange(done, stop))]])
        found, earlier = pd.factorize(some, use_na_sentinel=False), len(known)
        known = np.asarray(found[1], values.dtype)
        codes = codes.astype(np.min_scalar_type(len(known)), copy=False)
        codes[done:stop], done = found[0][earlier:], stop
    numbers = inverse(np.argsort(_counts(codes), kind="stable")).astype(codes.dtype)
    for part in chunks(codes):
        part[:] = numbers[part]
    return codes


def _counts(codes: Index) -> Index:
    counts = np.zeros(int(codes.max(initial=0)) + 1, np.int64)
    for part in chunks(codes, len(counts)):
        counts += np.bincount(part, minlength=len(counts))
    return counts


def _turns(groups: Index, counts: Index) -> Index:
    """Return how many of each one's group came before it, `counts` included, and add to those."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups, minlength=len(counts))
    turns = np.empty(len(groups), np.int64)
    turns[order] = np.arange(len(groups)) + np.repeat(counts - (np.cumsum(sizes) - sizes), sizes)
    counts += sizes
    return turns


def stratified(
    order: Index, codes: Index, world_size: int, dealt: int
) -> Iterator[tuple[Index, Index]]:
    """Yield the items of `order`, and their places in an even deal.

    Each class is dealt as one run, so its counts on two ranks differ by at most one. A rank then
    keeps its items in their first order, or it would train one class at a time.
    """
    counts = _counts(codes)
    by_class, by_rank = np.cumsum(counts) - counts, np.zeros(world_size, np.int64)
    for items in chunks(order, len(counts)):
        places = _turns(codes[items], by_class)
        is_dealt = places < dealt
        ranks = (places[is_dealt] % world_size).astype(np.min_scalar_type(world_size))
        places[is_dealt] = _turns(ranks, by_rank) * world_size + ranks
        yield items, places


def fillers(order: Index, codes: Index, count: int) -> Index:
    """Return the first items of the last class. Padding continues its run, which stays even."""
    last, found = codes.max(initial=0), [order[:0]]
    for items in chunks(order):
        if sum(map(len, found)) < count:
            found.append(items[codes[items] == last][:count])
    return np.concatenate(found)[:count]
