"""Schema: the forms that a run of samples has, and how much of each. It fixes their layout.

`lay_out` makes the arrays for a schema, and `Filler` copies blocks into them in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from partition._store.block import Block, Dense, Lists, Ragged, Struct, Union
from partition._store.forms import NONE, Form
from partition._store.numbers import narrowest
from partition._store.spans import Index, as_cells


class Variant(NamedTuple):
    """The values of one form."""

    length: int = 0
    size: int = 0  # their elements in all
    longest: int = 0  # axis or list
    dtype: str = ""  # that holds them; arrays that share a shape keep their own, for views
    shape: tuple[int, ...] | None = None  # if they share one
    columns: tuple[Schema, ...] = ()


Schema = dict[Form, Variant]
Allocate = Callable[[DTypeLike, tuple[int, ...]], Any]


def length_of(schema: Schema) -> int:
    return sum(variant.length for variant in schema.values())


def schema_of(block: Block) -> Schema:
    """Describe a packed block."""
    parts = block.parts if isinstance(block, Union) else [block]
    return {part.form: _variant(part) for part in parts if len(part)}


def _variant(part: Block) -> Variant:
    if isinstance(part, Dense):
        values, shape = part.values, part.values.shape[1:]
        dtype = narrowest(values) if _has_axes(part.form) else values.dtype
        return Variant(len(part), values.size, max(shape, default=0), dtype.str, shape)
    if isinstance(part, Ragged):
        return Variant(len(part), len(part.data), int(part.shapes.max()), part.data.dtype.str)
    if isinstance(part, Lists):
        members = (schema_of(part.members),)
        return Variant(len(part), len(part.members), int(part.lengths.max()), columns=members)
    assert isinstance(part, Struct)
    if odd := [len(column) for column in part.columns if len(column) != len(part)]:
        raise ValueError(f"A block of {len(part)} samples was given a column of {odd[0]}.")
    return Variant(len(part), columns=tuple(map(schema_of, part.columns)))


def _has_axes(form: Form) -> bool:
    return form.kind in ("array", "tensor") and form.ndim > 0


def width_of(schema: Schema) -> int:
    """Return the number of columns, each of which costs some Python in every block."""
    return sum(max(1, sum(map(width_of, variant.columns))) for variant in schema.values())


def kinds_in(schema: Schema) -> set[str]:
    inner = (kinds_in(column) for variant in schema.values() for column in variant.columns)
    return {form.kind for form in schema}.union(*inner)


def merged(one: Schema, other: Schema) -> Schema:
    """Describe one run followed by the other."""
    return one | {f: _sum(one[f], later) if f in one else later for f, later in other.items()}


def _sum(one: Variant, other: Variant) -> Variant:
    return Variant(
        one.length + other.length,
        one.size + other.size,
        max(one.longest, other.longest),
        one.dtype if one.dtype == other.dtype else np.result_type(one.dtype, other.dtype).str,
        one.shape if one.shape == other.shape else None,
        tuple(map(merged, one.columns, other.columns)),
    )


def to_plain(schema: Schema) -> list[object]:
    """Return the schema without any class of ours, for a format that outlives their names."""
    return [(tuple(f), *v[:-1], list(map(to_plain, v.columns))) for f, v in schema.items()]


def from_plain(plain: list[Any]) -> Schema:
    return {Form(*f): Variant._make([*v, tuple(map(from_plain, held))]) for f, *v, held in plain}


def _counter(most: int) -> np.dtype[np.generic]:
    return np.dtype(np.min_scalar_type(most) if most < 2**32 else np.int64).newbyteorder("<")


def lay_out(schema: Schema, allocate: Allocate) -> Block:
    """Return the block of a schema. The order in which it asks for arrays is a stored format."""
    parts, length = [_part(*item, allocate) for item in schema.items()], length_of(schema)
    if len(parts) < 2:
        return parts[0] if parts else Struct(NONE, 0, [])
    return Union(parts, *(allocate(_counter(most), (length,)) for most in (len(parts), length)))


def _part(form: Form, variant: Variant, allocate: Allocate) -> Block:
    length, size, longest, dtype, shape, schemas = variant
    if shape is not None:
        return Dense(form, allocate(form.dtype if _has_axes(form) else dtype, (length, *shape)))
    columns = [lay_out(schema, allocate) for schema in schemas]
    if not dtype and form.kind != "list":
        return Struct(form, length, columns)
    starts = allocate(_counter(size), (length,))
    if not dtype:
        return Lists(form, columns[0], starts, allocate(_counter(longest), (length,)))
    shapes = allocate(_counter(longest), (length, max(1, form.ndim)))
    return Ragged(form, allocate(dtype, (size,)), starts, shapes)


class Filler:
    """Copies packed blocks into `target`, in turn, behind the samples that are `done`."""

    def __init__(self, target: Block, done: Schema) -> None:
        self.target, self.done = target, done

    def append(self, block: Block, then: Schema | None = None) -> None:
        """`then` is what will be done with this block, if the caller knows."""
        _fill(self.target, self.done, block)
        self.done = then or merged(self.done, schema_of(block))


def _fill(target: Block, done: Schema, block: Block) -> None:
    if not len(block):
        return
    parts = block.parts if isinstance(block, Union) else [block]
    earlier, targets = [done.get(part.form, Variant()) for part in parts], [target]
    if isinstance(target, Union):
        numbers = {part.form: number for number, part in enumerate(target.parts)}
        ours = np.array([numbers[part.form] for part in parts])
        tags: Index = np.zeros(len(block), np.intp)
        slots: Index = np.arange(len(block))
        if isinstance(block, Union):
            tags, slots = block.tags, block.slots
        at = slice(length_of(done), length_of(done) + len(block))
        target.tags[at] = ours[tags]
        target.slots[at] = np.array([variant.length for variant in earlier])[tags] + slots
        targets = [target.parts[number] for number in ours]
    for triple in zip(targets, earlier, parts, strict=True):
        _fill_part(*triple)


def _fill_part(target: Any, done: Variant, part: Any) -> None:
    at = slice(done.length, done.length + len(part))
    if isinstance(target, Dense):
        target.values[at] = part.values
    elif isinstance(target, Ragged):
        part = part.ragged() if isinstance(part, Dense) else part
        target.starts[at], target.shapes[at] = part.starts + done.size, part.shapes
        target.data[done.size : done.size + len(part.data)] = part.data
    elif isinstance(target, Lists):
        target.starts[at], target.lengths[at] = part.starts + done.size, part.lengths
        _fill(target.members, done.columns[0] if done.columns else {}, part.members)
    else:
        earlier: Sequence[Schema] = done.columns or [{}] * len(part.columns)
        for triple in zip(target.columns, earlier, part.columns, strict=True):
            _fill(*triple)


def concatenate(blocks: Sequence[Block]) -> Block:
    """Return packed blocks as one."""
    if len(blocks) == 1:
        return blocks[0]
    schemas = list(accumulate(map(schema_of, blocks), merged, initial=Schema()))
    filler = Filler(lay_out(schemas[-1], lambda dtype, shape: np.empty(shape, dtype)), {})
    for block, then in zip(blocks, schemas[1:], strict=True):
        filler.append(block, then)
    return filler.target


def interleave(blocks: Sequence[Any], rows: Sequence[Index]) -> Block:
    """Return packed blocks as one, which has each at its `rows`. Those leave no gap."""
    first, length = blocks[0], sum(map(len, rows))
    if all(type(block) is type(first) and block.form == first.form for block in blocks):
        if isinstance(first, Struct):
            columns = zip(*(block.columns for block in blocks), strict=True)
            return Struct(first.form, length, [interleave(column, rows) for column in columns])
        if (
            isinstance(first, Dense)
            and len({(b.values.shape[1:], b.values.dtype) for b in blocks}) == 1
        ):
            values = np.empty((length, *first.values.shape[1:]), first.values.dtype)
            for block, own in zip(blocks, rows, strict=True):
                as_cells(values)[own] = as_cells(block.values)
            return Dense(first.form, values)
    order = np.empty(length, np.intp)
    order[np.concatenate(rows)] = np.arange(length)
    return concatenate(blocks).take(order)
