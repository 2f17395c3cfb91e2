"""Excerpt: the rows of delimited text that are parsed in one call."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.text.splitting import RowSpans

_COLUMN_BYTES = 4096  # of text, which are worth a column's fixed cost


class Excerpt(NamedTuple):
    """Some rows, cut out of their chunks, so that Arrow parses no others."""

    data: pa.Buffer
    rows: int
    longest: int  # in bytes
    has_quotes: bool

    @classmethod
    def of(cls, spans: RowSpans, rows: Indices | None = None) -> "Excerpt":
        rows = np.arange(len(spans)) if rows is None else rows
        longest = int((spans.stops - spans.starts).max())
        return cls(spans.gathered(rows), len(rows), longest, spans.has_quotes)


def joined(excerpts: Iterable[Excerpt], width: int) -> Iterator[Excerpt]:
    """Join two or more, since a batch costs time for each column."""
    enough = max(limits.BLOCK_BYTES * 3 // 8, min(_COLUMN_BYTES * width, limits.BATCH_BYTES))
    waiting: list[Excerpt] = []
    size = rows = 0
    for excerpt in excerpts:
        if waiting and len(excerpt.data) > limits.BATCH_BYTES:  # a long row is not copied
            size = rows = 0
            yield _drained(waiting)
        size += len(excerpt.data)
        rows += excerpt.rows
        if size < enough:  # as a copy, since a single row may keep its whole chunk alive
            excerpt = excerpt._replace(data=pa.py_buffer(excerpt.data.to_pybytes()))
        waiting.append(excerpt)
        del excerpt
        is_full = size > limits.BATCH_BYTES or 2 * rows > limits.BATCH_ROWS
        if is_full or (size >= enough and len(waiting) > 1):
            size = rows = 0
            yield _drained(waiting)
    if waiting:
        yield _drained(waiting)


def _drained(waiting: list[Excerpt]) -> Excerpt:
    pieces, rows, longest, has_quotes = zip(*waiting, strict=True)
    waiting.clear()
    data = pieces[0] if len(pieces) == 1 else pa.py_buffer(b"".join(pieces))
    return Excerpt(data, sum(rows), max(longest), any(has_quotes))
