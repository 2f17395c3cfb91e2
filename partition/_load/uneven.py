"""Loads whose number of samples is known only afterwards: flatten, max_errors and build_once.

Each row is loaded once in the job. The samples are numbered as one process would list them, and
then travel to wherever a dataset over that list would hold them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch.utils.data import IterableDataset

from partition._comm.collective import Collective
from partition._load.apply import RowError
from partition._load.checks import LoadChecks
from partition._load.pipeline import Pipeline
from partition._load.reading import BATCH_ROWS
from partition._load.recording import Recording
from partition._order.fold import Fold, spec_of
from partition._order.shuffles import Index, index_type, pick
from partition._order.strata import class_codes
from partition._store.encoding import encode
from partition._store.spans import edges_of
from partition._store.writer import BlockSpool

_RUNS = 64  # for each rank: in turns, so that a source sorted by size still spreads evenly


class Unrouted(NamedTuple):
    """The samples that this rank has loaded, and their numbers among the job's `total`."""

    spool: BlockSpool
    items: Index
    total: int
    errors: list[RowError]


def load_share(
    pipeline: Pipeline,
    checks: LoadChecks,
    spool: BlockSpool,
    fold: Fold,
    parts: int,
    most_errors: int,
    in_one_run: bool,
) -> Unrouted:
    """Load the rows that `fold` chooses on the first `parts` ranks."""
    rank, sharding = pipeline.ranks.rank, spec_of(fold).sharding
    chosen = range(sharding.total) if sharding.rows is None else sharding.rows
    unit = BATCH_ROWS if pipeline.apply.batched and pipeline.apply.flatten else 1
    runs = parts if in_one_run or parts == 1 else parts * _RUNS
    run = unit * max(1, -(-len(chosen) // (unit * runs)))
    starts = np.arange(rank * run, len(chosen) if rank < parts else 0, parts * run)
    turns = (starts[:, None] + np.arange(run)).ravel() if len(starts) else starts
    rows = pick(chosen, turns[turns < len(chosen)])
    del turns
    counts = np.zeros(len(starts), np.int64)
    errors: dict[int, RowError] = {}
    budget = pipeline.budget(len(rows))
    held = pending = 0  # the bytes of all samples, and of those whose rows are not counted yet
    results = pipeline.run(rows, run=run)
    with checks.around(pipeline, rows, sharding), closing(results):
        for loaded in results:
            errors |= {error[0]: error for error in loaded.errors}
            if len(errors) > most_errors:
                require_few(list(errors.values()), most_errors)
            counts[loaded.first // run] += len(loaded.block)
            if budget is not None:
                nbytes = int(loaded.block.sizes().sum())
                held += nbytes
                pending += nbytes
                if loaded.done:
                    size, pending = divmod(pending, loaded.done)
                    budget.check(np.full(loaded.done, size))
                else:
                    pipeline.limits.check_held(held, held - nbytes)
            spool.append(loaded.block)
    return _numbered(pipeline.ranks, spool, counts, parts, list(errors.values()))


def load_stream(pipeline: Pipeline, spool: BlockSpool, samples: Iterable[object]) -> Unrouted:
    """Store what an iterable gives on rank 0, as it comes."""
    for block, _ in pipeline.budgeted(((block, None) for block in encode(samples)), 0):
        pipeline.ranks.check()
        spool.append(block)
    counts = np.array([len(spool)] if pipeline.ranks.rank == 0 else [], np.int64)
    return _numbered(pipeline.ranks, spool, counts, 1, [])


def _numbered(
    ranks: Collective, spool: BlockSpool, counts: Index, parts: int, errors: list[RowError]
) -> Unrouted:
    """`counts` has the number of samples in each of this rank's runs."""
    pooled = ranks.all_gather((counts, errors))
    sizes = np.zeros(sum(len(theirs) for theirs, _ in pooled), np.int64)
    for rank, (theirs, _) in enumerate(pooled[:parts]):
        sizes[rank::parts] = theirs
    edges = edges_of(sizes)
    total = int(edges[-1])
    kind = index_type(total)
    runs = zip(edges[ranks.rank :: parts], counts, strict=False)
    items = [np.arange(first, first + count, dtype=kind) for first, count in runs]
    everyones = sorted({error for _, theirs in pooled for error in theirs})
    return Unrouted(spool, np.concatenate([np.empty(0, kind), *items]), total, everyones)


def require_few(errors: list[RowError], most: int) -> None:
    if len({row for row, _ in errors}) > most:
        shown = errors[:2] + errors[2:][-1:]
        listed = "; ".join(f"row {row}: {cause[:200]}" for row, cause in shown)
        raise RuntimeError(
            f"More than max_errors={most} rows could not be loaded ({listed}). Repair them, or "
            "raise max_errors."
        )


def require_samples(fold: Fold, unrouted: Unrouted, is_flat: bool) -> None:
    rows = spec_of(fold).sharding.count
    if is_flat and rows and not unrouted.total:
        raise ValueError(
            f"With flatten=True, load gave no sample for any of the {rows:,} rows. It must return "
            "or yield them."
        )


def fold_over(given: Fold, count: int, errors: list[RowError], is_flat: bool) -> Fold:
    """Return the fold of the `count` samples that the rows of the `given` one turned into."""
    spec = spec_of(given)
    sharding = spec.sharding
    if is_flat:
        sharding = replace(sharding, total=count, rows=None)
    elif errors:
        rows = sharding.row_numbers(np.arange(sharding.count))
        is_kept = ~np.isin(rows, [row for row, _ in errors])
        sharding = replace(sharding, rows=rows[is_kept].astype(index_type(sharding.total)))
        if sharding.classes is not None:
            sharding = replace(
                sharding, classes=class_codes(sharding.classes[is_kept], count, None)
            )
    if sharding.count != count:
        raise RuntimeError(
            "A row that rows= repeats failed to load only once. Make load repeatable."
        )
    return Fold(replace(spec, sharding=sharding, content=None))


def error_frame(errors: Iterable[RowError]) -> pd.DataFrame:
    frame = pd.DataFrame(list(errors), columns=["row", "error"])
    return frame.astype({"row": np.int64, "error": str})


def built(make: Callable[[], Any], recording: Recording | None) -> Any:
    """Return what `make` gives: something indexed by number, or else an iterable."""
    made = make() if recording is None else recording.of(make)()
    is_sequence = hasattr(made, "__iter__") or hasattr(made, "__getitem__")
    if isinstance(made, Mapping | str | bytes) or not is_sequence:
        raise TypeError(
            f"build_once needs make() to return a Dataset or an iterable of samples, not a "
            f"{type(made).__name__}. If it holds several splits, return one."
        )
    return made if recording is None or is_indexed(made) else recording.each_of(made)


def is_indexed(made: object) -> bool:
    has_index = hasattr(made, "__len__") and hasattr(made, "__getitem__")
    return has_index and not isinstance(made, IterableDataset)
