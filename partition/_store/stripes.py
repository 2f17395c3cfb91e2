"""A store of plain numbers, which is filled some columns at a time, or side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from partition._store.block import Block
from partition._store.schema import Schema, schema_of
from partition._store.spans import Index, as_cells
from partition._store.store import HEADER, Store, regions_of
from partition._system.segment import Segment


def schema_like(sample: Block, length: int) -> Schema:
    """Describe `length` samples that are dicts of numbers and vectors, as this one is."""
    ((form, variant),) = schema_of(sample).items()
    columns = tuple(
        {
            kind: held._replace(
                length=length, size=held.size * length, dtype=kind.dtype or held.dtype
            )
        }
        for column in variant.columns
        for kind, held in column.items()
    )
    return {form: variant._replace(length=length, columns=columns)}


def reserve(segment: Segment, schema: Schema, start: int, stop: int) -> None:
    """Take the memory of some rows now, since a mapping could not report that there is none."""
    for region in regions_of(schema, HEADER):
        span = region.offset + start * region.stride, region.offset + stop * region.stride
        region.prefer_huge(segment, *span)
        segment.allocate(*span)


class Stripes:
    def __init__(self, store: Store) -> None:
        rows: Any = store.writable()
        self._arrays = {
            key: each.values for key, each in zip(rows.form.detail, rows.columns, strict=True)
        }

    def write(self, rows: Index | slice, block: Any, members: Mapping[Any, slice]) -> None:
        """Put some fields of some rows in place. Of a vector, `block` has its `members` or all."""
        for key, column in zip(block.form.detail, block.columns, strict=True):
            target = self._arrays[key]
            if target.ndim == 1:
                target[rows] = column.values
            else:
                cells = as_cells(column.values)
                target[:, members.get(key, slice(None))].view(cells.dtype)[:, 0][rows] = cells
