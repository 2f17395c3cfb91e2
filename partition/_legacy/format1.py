"""Read the records of format 1, which old cache entries and pickles hold, into a Store.

A record has its fixed-size leaves, then the extents of the others, then their bytes. An extent is
a byte count (32 bits for text, else 64) or a shape (64 bits an axis); a negative one means None.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from partition._store.encoding import encode
from partition._store.forms import DECODERS, Form, to_tensor
from partition._store.spans import Index
from partition._store.store import Store
from partition._store.writer import store_of
from partition._system.segment import Segment


def migrate(content: memoryview, layout: Sequence[object], segment: Segment | None = None) -> Store:
    """`content` runs from the first record on, and `layout` is as it was stored."""
    return store_of(encode(samples_in(content, layout)), segment)


def samples_in(
    content: memoryview, layout: Sequence[Any], chosen: Index | slice = slice(None)
) -> Iterator[object]:
    length, base, _, _, templates, lanes = layout
    memory = memoryview(content)
    starts, _, kinds = (
        np.frombuffer(memory, dtype, length, at - base) if dtype else np.full(length, constant)
        for dtype, at, constant in lanes
    )
    records = zip(map(int, starts[chosen]), map(templates.__getitem__, kinds[chosen]), strict=True)
    return (_hang(tree, _leaves(memory, at - base, leaves)) for at, (tree, leaves) in records)


def _leaves(memory: memoryview, at: int, leaves: Any) -> Iterator[object]:
    values: list[Any] = [None] * len(leaves)
    extents = {}

    def read(number: int, shape: Any) -> int:
        kind, dtype, _, view = leaves[number]
        if not dtype:
            values[number] = DECODERS[kind](memory[at : at + shape[0]])
            return int(shape[0])
        array: Any = np.ndarray(shape, dtype, memory, at).copy()
        value = to_tensor(Form(kind, type=view or None))(array) if kind == "tensor" else array
        values[number] = (
            array.item() if kind == "number" else array[()] if kind == "scalar" else value
        )
        return int(array.nbytes)

    varying = [n for n, (_, dtype, shape, _) in enumerate(leaves) if not dtype or -1 in shape]
    for number in sorted(set(range(len(leaves))).difference(varying)):
        at += read(number, leaves[number][2])
    for number in varying:
        kind, _, shape, _ = leaves[number]
        code = "<i" if kind == "text" else f"<{max(1, len(shape))}q"
        extents[number] = struct.unpack_from(code, memory, at)
        at += struct.calcsize(code)
    for number, extent in extents.items():
        at += read(number, extent) if extent[0] >= 0 else 0
    return iter(values)


def _hang(tree: Any, values: Iterator[Any]) -> object:
    if tree is None or tree[0] == "none":
        return next(values) if tree is None else None
    members = [_hang(child, values) for child in tree[1]]
    return dict(zip(tree[2], members, strict=True)) if tree[0] == "dict" else tuple(members)
