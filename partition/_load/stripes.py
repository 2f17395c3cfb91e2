"""Share a Parquet table of plain numbers by having each rank write some columns of all rows.

A row group is decoded from its beginning, however few of its rows are wanted. So ranks that each
took a stretch of the rows would need twice the time.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from partition._comm.sharing import shared_segment
from partition._load.pipeline import Pipeline
from partition._sources.source import Fields
from partition._sources.tabular import TableSource
from partition._store.block import Block, Dense, Struct
from partition._store.schema import schema_of
from partition._store.spans import Array, as_cells
from partition._store.store import Store
from partition._system.pages import HUGE, map_aligned
from partition._system.segment import Segment, writing_to

_FEWEST_COLUMNS = 16


def striped_fields(pipeline: Pipeline) -> Fields | None:
    """Return the columns of each field, if the source is such a table and is stored as it is."""
    source = pipeline.source
    is_stored = pipeline.apply.load is None and pipeline.folder is None
    if sys.platform != "linux" or not is_stored or not isinstance(source, TableSource):
        return None
    fields = source.columns_of_numbers()
    return fields if len(source) and sum(map(len, fields.values())) >= _FEWEST_COLUMNS else None


def in_stripes(pipeline: Pipeline, fields: Fields, mates: Sequence[int]) -> Store:
    """Return the store of all rows, which this machine's ranks have filled. Collective."""
    ranks, rows = pipeline.ranks, np.arange(len(pipeline.source))
    part, parts = mates.index(ranks.rank), len(mates)
    target = shared_segment(ranks, mates[0], pipeline.limits.tag, None)
    store = _reserved(pipeline, part, parts, target)
    memory = map_aligned(target.fileno(), store.end, writable=True)
    arrays = {
        key: np.ndarray((len(rows), view[0].size), view.dtype, memory, store.offset(view))
        for key, view in _arrays(store.rows).items()
    }
    members = [(key, n) for key, names in fields.items() for n in range(len(names))]
    spans: dict[object, slice] = {}
    for key, n in members[len(members) * part // parts : len(members) * (part + 1) // parts]:
        spans[key] = slice(spans[key].start if key in spans else n, n + 1)
    own = {key: fields[key][span] for key, span in spans.items()}
    stripe = replace(pipeline, source=TableSource(pipeline.source.data, own))
    done = 0
    with closing(stripe.run(rows if own else rows[:0])) as results:
        for loaded in results:
            for key, values in _arrays(loaded.block).items():
                cells = as_cells(values)
                place = arrays[key][done : done + len(cells), spans[key]]
                place.view(cells.dtype)[:, 0] = cells
            done += loaded.done
    ranks.all_gather(None)  # every column is in place
    return store


def _arrays(block: Block) -> dict[object, Array]:
    assert isinstance(block, Struct)
    columns = zip(block.form.detail, block.columns, strict=True)
    return {key: column.values for key, column in columns if isinstance(column, Dense)}


def _reserved(pipeline: Pipeline, part: int, parts: int, target: Segment) -> Store:
    """Take the store's memory now, since a mapping could not report that there is none."""
    assert isinstance(pipeline.source, TableSource)
    length, first = len(pipeline.source), pipeline.source.zeros()
    pipeline.limits.check_size(int(first.sizes()[0]), -(-length // parts))
    pipeline.ranks.all_gather(None)  # all have judged the free memory before any takes its part
    ((form, sample),) = schema_of(first).items()
    columns = tuple(
        {kind: one._replace(length=length, size=one.size * length, dtype=kind.dtype or one.dtype)}
        for column in sample.columns
        for kind, one in column.items()
    )
    store = Store(target, {form: sample._replace(length=length, columns=columns)})
    start, stop = store.end * part // parts, store.end * (part + 1) // parts
    target.prefer_huge(start, min(stop, store.end - HUGE))
    with writing_to(target.folder):
        os.posix_fallocate(target.fileno(), start, stop - start)
    pipeline.ranks.all_gather(None)
    return store
