"""Arrow columns as Blocks, with no Python for each row of numbers, text or bytes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from partition._sources.source import Fields
from partition._sources.tables.arrow_types import has_no_nan, is_plain
from partition._sources.tables.cells import cells
from partition._store.block import Block
from partition._store.encoding import (
    encode,
    of_bytes,
    of_numbers,
    of_runs,
    record,
    stacked,
    with_nones,
)
from partition._store.numbers import rounded, would_round
from partition._store.schema import concatenate
from partition._store.spans import Array

_TILE_BYTES = 512 << 10
Vectors = Mapping[Hashable, np.dtype[np.generic]]


def vectors_of(
    fields: Fields,
    schema: Mapping[Hashable, pa.Field],
    why_text: Callable[[Any], str] = lambda name: "",
) -> Vectors:
    """Return the dtype of each field that is a list of columns."""
    lists = {key: held for key, held in fields.items() if isinstance(held, list)}
    for key, held in lists.items():
        for name in (name for name in held if not is_plain(schema[name].type)):
            kind = "text" if types.is_large_string(schema[name].type) else schema[name].type
            raise ValueError(
                f"Column {name!r} holds {kind}{why_text(name)}, so it cannot be part of the vector "
                f"{key!r}. Give it a field of its own, or a numeric type with Table(dtype=...)."
            )
    return {key: _vector_dtype([schema[name] for name in held]) for key, held in lists.items()}


def _vector_dtype(members: Sequence[pa.Field]) -> np.dtype[np.generic]:
    """Return the type that holds all of a vector's columns, with NaN for missing values."""
    holed = any(member.nullable and has_no_nan(member.type) for member in members)
    kinds = {member.type for member in members}
    return np.result_type(*(kind.to_pandas_dtype() for kind in kinds), *[np.float64] * holed)


def to_block(columns: Mapping[Hashable, pa.Array], fields: Fields, vectors: Vectors) -> Block:
    """Return a dict of `fields` for each row. `vectors` has the dtype of those that are lists."""
    members = [
        _vector(held, columns, vectors[key]) if key in vectors else column_block(columns[held])
        for key, held in fields.items()
    ]
    return record(tuple(fields), members)


def _numbers(column: pa.Array) -> Array:
    """Return a numeric column's values, with NaN where one is missing."""
    if column.null_count and types.is_boolean(column.type):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def _vector(
    names: list[Hashable], columns: Mapping[Hashable, pa.Array], dtype: np.dtype[np.generic]
) -> Block:
    members = [_numbers(columns[name]) for name in names]
    for name, values in zip(names, members, strict=True) if dtype.kind == "f" else ():
        if values.itemsize == 8 and types.is_integer(columns[name].type):
            integers = _numbers(columns[name].drop_null())
            if (value := rounded(integers, integers.astype(dtype))) is not None:
                raise would_round(f"Column {name!r}", value)
    matrix = np.empty((len(members[0]), len(members)), dtype)
    if len(members) < 8:
        np.stack(members, axis=1, out=matrix, casting="unsafe")
        return stacked(matrix)
    # A tile fits the CPU's cache. Without the gap, its lines would fight for one place there.
    step = max(1024, _TILE_BYTES // (len(members) * dtype.itemsize))
    tile = np.empty((len(members), min(step, len(matrix)) + 16), dtype)
    for start in range(0, len(matrix), step):
        part = matrix[start : start + step]
        lines = tile[:, : len(part)]
        for line, values in zip(lines, members, strict=True):
            line[:] = values[start : start + step]
        part[:] = lines.T
    return stacked(matrix)


def column_block(column: pa.Array) -> Block:
    if column.null_count and not types.is_floating(column.type):
        present = _raw(column.drop_null())
        block = None if present is None else with_nones(present, _numbers(column.is_valid()))
    else:
        block = _raw(column)
    return concatenate(list(encode(cells(column)))) if block is None else block


def _raw(column: pa.Array) -> Block | None:
    kind, flat, shape = column.type, column, [len(column)]
    if is_plain(kind):
        return of_numbers(_numbers(column))
    if not len(column):
        return None
    if types.is_large_string(kind) or types.is_large_binary(kind):
        _, offsets, data = column.buffers()
        edges = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
        data = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
        return of_bytes(data, np.diff(edges), is_text=types.is_large_string(kind))
    if types.is_large_list(kind):
        flat = column.flatten()
    while (
        types.is_fixed_size_list(kind)
        and types.is_fixed_size_list(flat.type)
        and not flat.null_count
    ):
        shape.append(flat.type.list_size)
        flat = flat.flatten()
    if not is_plain(flat.type) or (flat.null_count and has_no_nan(flat.type)):
        return None
    if types.is_large_list(kind):
        return of_runs(_numbers(flat), _numbers(column.value_lengths()))
    return stacked(_numbers(flat).reshape(shape))
