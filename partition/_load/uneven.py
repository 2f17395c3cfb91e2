"""Loads whose number of samples is known only afterwards: flatten, max_errors and build_once.

Each row is loaded once in the job. The samples are numbered as one process would list them, and
then travel to wherever a dataset over that list would hold them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch.utils.data import IterableDataset

from partition._comm.collective import Collective
from partition._load.loading import RowError
from partition._load.pipeline import BATCH_ROWS, Pipeline
from partition._order.fold import Fold, Origin, origin_of
from partition._order.shuffles import Index, index_type, pick
from partition._order.strata import class_codes
from partition._store.encoding import encode
from partition._store.spans import edges_of
from partition._store.writer import Writer

_RUNS = 64  # for each rank: in turns, so that a source sorted by size still spreads evenly


class Made(NamedTuple):
    """The samples that this rank has loaded, and their numbers among the job's `total`."""

    writer: Writer
    items: Index
    total: int
    errors: list[RowError]


def load_share(
    pipeline: Pipeline, chosen: Index | range, parts: int, most_errors: int, is_one_stretch: bool
) -> Made:
    """Load the `chosen` rows on the first `parts` ranks."""
    ranks, loader = pipeline.ranks, pipeline.loader
    unit = BATCH_ROWS if loader.batched and loader.flatten else 1
    run = unit * max(
        1, -(-len(chosen) // (unit * parts * (1 if is_one_stretch or parts == 1 else _RUNS)))
    )
    starts = np.arange(ranks.rank * run, len(chosen) if ranks.rank < parts else 0, parts * run)
    turns = (starts[:, None] + np.arange(run)).ravel() if len(starts) else starts
    rows = pick(chosen, turns[turns < len(chosen)])
    counts, errors, pending = np.zeros(len(starts), np.int64), list[RowError](), 0
    budget = pipeline.budget(len(rows), None, is_uneven=True)
    with ExitStack() as stack, ExitStack() as on_failure:
        writer = on_failure.enter_context(pipeline.writer(0))
        bar = stack.enter_context(closing(pipeline.bar(len(rows))))
        for loaded in stack.enter_context(closing(pipeline.loaded(rows, bar, 0, None, run))):
            errors += loaded.errors
            require_few(errors, most_errors)
            counts[loaded.first // run] += len(loaded.block)
            pending += int(loaded.block.sizes().sum())
            if budget is not None and loaded.rows:
                size, pending = divmod(pending, loaded.rows)
                budget.check(np.full(loaded.rows, size))
            writer.append(loaded.block)
        made = _numbered(ranks, writer, counts, parts, errors)
        require_few(made.errors, most_errors)
        on_failure.pop_all()
    return made


def load_stream(pipeline: Pipeline, samples: Iterable[Any], on_failure: ExitStack) -> Made:
    """Store what an iterable gives, as it comes."""
    writer, budget = on_failure.enter_context(pipeline.writer(0)), pipeline.budget(0, None, True)
    for block in encode(samples):
        pipeline.ranks.check()
        if budget is not None:
            budget.check(block.sizes())
        writer.append(block)
    return _numbered(
        pipeline.ranks, writer, np.array([len(writer)] * (not pipeline.ranks.rank)), 1, []
    )


def _numbered(
    ranks: Collective, writer: Writer, counts: Index, parts: int, errors: list[RowError]
) -> Made:
    pooled = ranks.all_gather((counts, errors))
    sizes = np.zeros(sum(len(theirs) for theirs, _ in pooled), np.int64)
    for rank, (theirs, _) in enumerate(pooled[:parts]):
        sizes[rank::parts] = theirs
    edges = edges_of(sizes)
    own, kind = edges[ranks.rank :: parts][: len(counts)], index_type(int(edges[-1]))
    runs = [
        np.arange(first, first + count, dtype=kind)
        for first, count in zip(own, counts, strict=True)
    ]
    everyones = sorted({error for _, theirs in pooled for error in theirs})
    return Made(writer, np.concatenate([np.empty(0, kind), *runs]), int(edges[-1]), everyones)


def require_few(errors: list[RowError], most: int) -> None:
    if len({row for row, _ in errors}) > most:
        listed = "; ".join(
            f"row {row}: {cause[:200]}" for row, cause in errors[:2] + errors[2:][-1:]
        )
        raise RuntimeError(
            f"More than max_errors={most} rows could not be loaded ({listed}). Repair them, or "
            "raise max_errors."
        )


def fold_over(given: Fold, count: int, errors: list[RowError], is_flat: bool) -> Fold:
    """Return the fold of the `count` samples that the rows of the `given` one turned into."""
    sharding, world, history, _ = origin_of(given)
    if is_flat:
        sharding = replace(sharding, total=count, rows=None)
    elif errors:
        rows = sharding.row_numbers(np.arange(sharding.count))
        is_kept, classes = ~np.isin(rows, [row for row, _ in errors]), sharding.classes
        if classes is not None:
            classes = class_codes(classes[is_kept], count, None)
        sharding = replace(
            sharding, rows=rows[is_kept].astype(index_type(sharding.total)), classes=classes
        )
    if sharding.count != count:
        raise RuntimeError(
            "A row that rows= repeats failed to load only once. Make load repeatable."
        )
    return Fold(Origin(sharding, world, history))


def error_frame(errors: list[RowError]) -> pd.DataFrame:
    rows, causes = [row for row, _ in errors], [cause for _, cause in errors]
    return pd.DataFrame({"row": np.array(rows, np.int64), "error": pd.Series(causes, dtype=str)})


def built(make: Callable[[], Any]) -> Any:
    """Return what `make` gives: something indexed by number, or else an iterable."""
    made = make()
    if isinstance(made, Mapping | str | bytes) or not (
        hasattr(made, "__iter__") or hasattr(made, "__getitem__")
    ):
        raise TypeError(
            f"build_once needs make() to return a Dataset or an iterable of samples, not a "
            f"{type(made).__name__}. If it holds several splits, return one."
        )
    return made


def is_indexed(made: Any) -> bool:
    return (
        hasattr(made, "__len__")
        and hasattr(made, "__getitem__")
        and not isinstance(made, IterableDataset)
    )
