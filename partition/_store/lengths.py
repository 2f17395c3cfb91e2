"""How long each sample's sequences are."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from partition._store.block import Block, Dense, Lists, Ragged, Struct, Union
from partition._store.spans import Index

# By whether a field is text or bytes, and its path: the size of its first axis in each sample.
FieldKey = tuple[bool, tuple[Hashable, ...]]
Lengths = dict[FieldKey, Index]


def lengths_of(block: Block) -> Lengths:
    return dict(_lengths(block, ()))


def _lengths(block: Block, path: tuple[Hashable, ...]) -> Iterator[tuple[FieldKey, Index]]:
    if isinstance(block, Dense) and block.form.ndim:
        size = block.values.shape[1]
        yield (False, path), np.broadcast_to(np.min_scalar_type(size).type(size), len(block))
    elif isinstance(block, Ragged) and (block.form.detail or block.form.kind in ("text", "bytes")):
        yield (not block.form.detail, path), block.shapes[:, 0]
    elif isinstance(block, Lists):
        if len(block) and block.lengths.min() == block.lengths.max() <= 16:  # used as a tuple
            for n in range(block.lengths[0]):
                yield from _lengths(
                    block.members.take(block.starts.astype(np.intp) + n), (*path, n)
                )
        yield (False, path), block.lengths
    elif isinstance(block, Struct):
        for key, column in zip(block.form.detail or (), block.columns, strict=False):
            yield from _lengths(column, (*path, key))
    elif isinstance(block, Union):
        parts = [(rows, dict(_lengths(part, path))) for rows, part in block.groups()]
        yield from scattered(len(block), parts).items()


def scattered(count: int, parts: Sequence[tuple[Index | slice, Lengths]]) -> Lengths:
    """Put together the lengths of several parts, each at its rows. A missing field has 0."""
    whole = {}
    for key in dict.fromkeys(key for _, lengths in parts for key in lengths):
        held = [(rows, lengths[key]) for rows, lengths in parts if key in lengths]
        whole[key] = np.zeros(count, np.result_type(*(values for _, values in held)))
        for rows, values in held:
            whole[key][rows] = values
    return whole
