"""Load a table of plain numbers a few columns at a time, straight to their places in a store."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing

import numpy as np

from partition._order.shuffles import Index
from partition._preload import reading
from partition._preload.pipeline import Pipeline
from partition._sources.source import Stripe
from partition._store.block import Block
from partition._store.segment import Segment
from partition._store.store import HEADER, Store
from partition._store.stripes import Stripes, reserve, schema_like


def find_stripes(
    pipeline: Pipeline, target: Segment, part: int, parts: int
) -> tuple[Block, list[Stripe]] | None:
    """Return a sample and this part's columns, if the load can go by columns."""
    is_plain = pipeline.loader.load is None and target.folder is None
    return pipeline.source.stripes(part, parts) if is_plain else None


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


def load_alone(pipeline: Pipeline, rows: Index, target: Segment) -> Store | None:
    """Return these rows, if their table is too wide to be read in one pass.

    By rows, most columns would wait in memory for the last, and all would then be reordered.
    """
    found = find_stripes(pipeline, target, 0, 1) if len(rows) else None
    if found is None or len(found[1]) < 2:
        return None
    sample, stripes = found
    check_budget(pipeline, sample, len(rows))
    schema = schema_like(sample, len(rows))
    reserve(target, schema, 0, len(rows))
    store = Store(target, HEADER, schema)
    fill_stripes(pipeline, store, stripes, reading.by_row(rows, len(pipeline.source)))
    return store
