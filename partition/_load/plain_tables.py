"""Load a table of plain numbers straight to its places in a store, whose size is known."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing

import numpy as np

from partition._load import reading
from partition._load.pipeline import Pipeline
from partition._order.shuffles import Index
from partition._sources.source import Stripe
from partition._store.block import Block
from partition._store.store import HEADER, Store
from partition._store.stripes import Stripes, reserve, schema_like
from partition._system.segment import Segment


def plain_sample(pipeline: Pipeline) -> Block | None:
    """Return a sample that all will be like, if that is known."""
    return pipeline.source.plain_sample() if pipeline.loader.load is None else None


def check_budget(pipeline: Pipeline, sample: Block, rows: int) -> None:
    if budget := pipeline.budget(rows, None):
        budget.check(np.repeat(sample.sizes(), min(rows, 1000)))


def fill_stripes(
    pipeline: Pipeline, store: Store, stripes: list[Stripe], parts: Iterable[reading.Turns]
) -> None:
    """Write these columns of all the store's rows, whose memory has been reserved."""
    columns, written = Stripes(store), 0
    with closing(pipeline.bar(len(store))) as bar:
        for turns in parts:
            for stripe in stripes:
                done = 0
                with closing(stripe.read(turns.rows)) as blocks:
                    for block in blocks:
                        pipeline.ranks.check()
                        placed, positions = turns.place(block, done)
                        span = slice(done, done + len(block)) if positions is None else positions
                        columns.write(span, placed, stripe.members)
                        done, written = done + len(block), written + len(placed)
                        bar.reach(written // len(stripes))
    if written != len(store) * len(stripes):
        raise RuntimeError(
            f"Rank {pipeline.loader.rank} loaded {written // len(stripes)} of {len(store)} rows."
        )


def empty_store(pipeline: Pipeline, sample: Block, length: int, target: Segment) -> Store:
    check_budget(pipeline, sample, length)
    schema = schema_like(sample, length)
    reserve(target, schema, 0, length)
    return Store(target, HEADER, schema)


def load_alone(pipeline: Pipeline, sample: Block, rows: Index, target: Segment) -> Store | None:
    """Return these rows, unless one pass could simply append them.

    By rows, most columns of a wide table would wait in memory for the last.
    """
    source, stripes = pipeline.source, pipeline.source.stripes(0, 1)
    if len(stripes) < 2 and reading.is_ascending(rows):
        return None
    store = empty_store(pipeline, sample, len(rows), target)
    stripes = stripes or [Stripe(source.read, {})]
    fill_stripes(pipeline, store, stripes, reading.by_row(rows, len(source)))
    return store


def fill_rows(store: Store, parcels: Iterable[tuple[Block, Index]]) -> Store:
    """Write whole rows at their positions, which must fill the store."""
    columns, is_filled = Stripes(store), np.zeros(len(store), bool)
    for block, positions in parcels:
        if len(block):
            columns.write(positions, block, {})
            is_filled[positions] = True
        del block, positions  # views of a whole round
    if not is_filled.all():
        raise RuntimeError(f"{is_filled.sum()} samples came for {len(store)} positions.")
    return store
