"""Block: some samples as columns. It is all that passes between sources, stores and ranks.

    [{"x": array([1, 2]), "y": 7},      Struct  x: Ragged  data 1 2 3, starts 0 2, shapes 2 1
     {"x": array([3]), "y": None}]              y: Union   tags 0 1, slots 0 0: Dense 7, Struct none

`take` copies only what has one size a row. The rest stays where it is until `pack`.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from partition._store.forms import DECODERS, NUMBERS, Form, Sample, rebuild, to_tensor
from partition._store.spans import Array, Index, as_slice, edges_of, joined, ranges, texts


class Block:
    form: Form

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Index | slice) -> Block:
        """Return these rows. A slice gives a view."""

    @abstractmethod
    def pack(self) -> Block:
        """Return the block with nothing in it but its own rows, all in order."""

    @abstractmethod
    def sizes(self) -> Index:
        """Return about how many bytes each row takes."""

    @abstractmethod
    def sample(self, row: int) -> Sample:
        """Return a copy of one row, as the type that it went in."""

    def samples(self) -> list[Sample]:
        return list(map(self.sample, range(len(self))))

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples())

    def hand_out(self) -> Iterator[Sample]:
        """Return the samples of a block that was just gathered, whose memory they may keep."""
        return iter(self)


def _take(array: Array, rows: Index | slice) -> Array:
    return array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)


def _value(form: Form, array: Array) -> Sample:
    if form.kind == "numbers":
        return array.tolist()
    copy = array.astype(form.detail, order="C")
    return copy if form.kind == "array" else to_tensor(form)(copy)


@dataclass
class Dense(Block):
    """Numbers, or arrays of one shape."""

    form: Form
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Index | slice) -> Dense:
        return Dense(self.form, _take(self.values, rows))

    def pack(self) -> Dense:
        return self

    def sizes(self) -> Index:
        return np.broadcast_to(np.int64(self.values[:1].nbytes), len(self))

    def sample(self, row: int) -> Sample:
        if self.form.kind in NUMBERS:
            return self.values.item(row)
        if self.form.kind == "scalar":
            return self.values[row]
        return _value(self.form, self.values[row, ...])

    def samples(self) -> list[Sample]:
        if self.form.kind in (*NUMBERS, "numbers"):
            return list(self.values.tolist())
        if self.form.kind == "scalar":
            return list(self.values)
        if not self.form.ndim:
            return super().samples()
        copies: Any = map(np.ndarray.copy, self.values)
        return list(copies if self.form.kind == "array" else map(to_tensor(self.form), copies))

    def hand_out(self) -> Iterator[Sample]:
        if self.form.kind not in ("array", "tensor") or not self.form.ndim:
            return iter(self)
        rows = iter(self.values)
        return rows if self.form.kind == "array" else map(to_tensor(self.form), rows)

    def ragged(self) -> Ragged:
        shape = self.values.shape[1:]
        shapes = np.broadcast_to(np.array(shape, np.int64), (len(self), len(shape)))
        return Ragged(
            self.form, self.values.ravel(), np.arange(len(self)) * math.prod(shape), shapes
        )


@dataclass
class Ragged(Block):
    """Arrays of unequal shape, or values held as bytes. Row i begins at `data[starts[i]]`."""

    form: Form
    data: Array
    starts: Index
    shapes: Index

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: Index | slice) -> Ragged:
        return Ragged(self.form, self.data, _take(self.starts, rows), _take(self.shapes, rows))

    def counts(self) -> Index:
        counts: Index = self.shapes[:, 0].astype(np.int64)
        for axis in range(1, self.shapes.shape[1]):
            counts *= self.shapes[:, axis]
        return counts

    def pack(self) -> Ragged:
        counts = self.counts()
        data = joined(self.data, self.starts, counts)
        return Ragged(self.form, data, edges_of(counts)[:-1], self.shapes)

    def sizes(self) -> Index:
        sizes: Index = self.counts() * self.data.itemsize + 4 * (1 + self.shapes.shape[1])
        return sizes

    def sample(self, row: int) -> Sample:
        start, shape = self.starts.item(row), self.shapes[row].tolist()
        values = self.data[start : start + math.prod(shape)]
        if decode := DECODERS.get(self.form.kind):
            return decode(values.data)
        return _value(self.form, values.reshape(shape))

    def samples(self) -> list[Sample]:
        kind, counts = self.form.kind, self.counts()
        if kind in ("text", "bytes") and (found := texts(self.data, self.starts, counts, kind)):
            return found
        spans = map(slice, self.starts.tolist(), (self.starts + counts).tolist())
        if kind in DECODERS:
            return list(map(DECODERS[kind], map(self.data.data.__getitem__, spans)))
        arrays = map(np.ndarray.reshape, map(self.data.__getitem__, spans), self.shapes.tolist())
        return list(map(_value, repeat(self.form), arrays))

    def hand_out(self) -> Iterator[Sample]:
        # An image is decoded in its turn, so that it is in the CPU's cache for its transform.
        return map(self.sample, range(len(self))) if self.form.kind == "image" else iter(self)


@dataclass
class Lists(Block):
    """Lists or long tuples. Row i is `lengths[i]` of the `members`, from `starts[i]` on."""

    form: Form
    members: Block
    starts: Index
    lengths: Index

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: Index | slice) -> Lists:
        return Lists(self.form, self.members, _take(self.starts, rows), _take(self.lengths, rows))

    def _own(self) -> Block:
        return self.members.take(ranges(self.starts, self.lengths))

    def pack(self) -> Lists:
        return Lists(self.form, self._own().pack(), edges_of(self.lengths)[:-1], self.lengths)

    def sizes(self) -> Index:
        return np.diff(edges_of(self._own().sizes())[edges_of(self.lengths)]) + 8

    def sample(self, row: int) -> Sample:
        start = self.starts.item(row)
        members = self.members.take(slice(start, start + self.lengths.item(row))).samples()
        return (self.form.type or list)(members)

    def samples(self) -> list[Sample]:
        members = self._own().samples()
        lists = [members[start:stop] for start, stop in pairwise(edges_of(self.lengths).tolist())]
        return list(map(self.form.type, lists)) if self.form.type else lists


@dataclass
class Struct(Block):
    """Containers with the same fields, and a column for each."""

    form: Form
    length: int
    columns: list[Block]

    def __len__(self) -> int:
        return self.length

    def take(self, rows: Index | slice) -> Struct:
        length = len(range(self.length)[rows] if isinstance(rows, slice) else rows)
        return Struct(self.form, length, [column.take(rows) for column in self.columns])

    def pack(self) -> Struct:
        return Struct(self.form, self.length, [column.pack() for column in self.columns])

    def sizes(self) -> Index:
        sizes = np.zeros(self.length, np.int64)
        for column in self.columns:
            sizes += column.values[:1].nbytes if isinstance(column, Dense) else column.sizes()
        return sizes

    def sample(self, row: int) -> Sample:
        return next(rebuild(self.form, [[column.sample(row) for column in self.columns]]))

    def samples(self) -> list[Sample]:
        return list(self)

    def __iter__(self) -> Iterator[Sample]:
        return self._joined(self.columns)

    def hand_out(self) -> Iterator[Sample]:
        return self._joined([column.hand_out() for column in self.columns])

    def _joined(self, columns: Sequence[Iterable[Sample]]) -> Iterator[Sample]:
        # One container at a time: a caller that drops each keeps reusing the same memory.
        return rebuild(
            self.form, zip(*columns, strict=True) if columns else repeat((), self.length)
        )


@dataclass
class Union(Block):
    """Values of several forms, such as integers and None. Row i is `parts[tags[i]][slots[i]]`."""

    parts: list[Block]
    tags: Index
    slots: Index
    form = Form("union")

    def __len__(self) -> int:
        return len(self.tags)

    def take(self, rows: Index | slice) -> Union:
        return Union(self.parts, _take(self.tags, rows), _take(self.slots, rows))

    def groups(self) -> list[tuple[Index, Block]]:
        """Return the rows of each form that occurs, and their values."""
        order = np.argsort(self.tags, kind="stable")
        runs = np.split(order, np.flatnonzero(np.diff(self.tags[order])) + 1) if len(order) else []
        return [
            (rows, self.parts[self.tags[rows[0]]].take(as_slice(self.slots[rows]))) for rows in runs
        ]

    def pack(self) -> Block:
        return union([(rows, part.pack()) for rows, part in self.groups()])

    def sizes(self) -> Index:
        sizes = np.empty(len(self), np.int64)
        for rows, part in self.groups():
            sizes[rows] = part.sizes() + 5
        return sizes

    def sample(self, row: int) -> Sample:
        return self.parts[self.tags.item(row)].sample(self.slots.item(row))

    def samples(self) -> list[Sample]:
        values = np.empty(len(self), object)
        for rows, part in self.groups():
            values[rows] = np.fromiter(part.samples(), object, len(rows))
        return list(values)


def union(groups: list[tuple[Index, Block]]) -> Block:
    """Return the block that has each group's values at its rows. The groups' forms differ."""
    if len(groups) < 2:
        return groups[0][1] if groups else Struct(Form("none"), 0, [])
    length = sum(len(rows) for rows, _ in groups)
    tags, slots = np.empty(length, np.min_scalar_type(len(groups))), np.empty(length, np.int64)
    for tag, (rows, _) in enumerate(groups):
        tags[rows], slots[rows] = tag, np.arange(len(rows))
    return Union([part for _, part in groups], tags, slots)


def columns_of(block: Block) -> Iterator[Block]:
    """Yield the columns of a block, looking into those that are containers with fields."""
    if isinstance(block, Struct):
        for column in block.columns:
            yield from columns_of(column)
    else:
        yield block


def detached(held: object) -> Any:
    """Return a block with copies of those arrays that are read-only, as a store's views are."""
    if isinstance(held, Block):
        return type(held)(*map(detached, vars(held).values()))
    if type(held) is list:
        return list(map(detached, held))
    return held.copy() if isinstance(held, np.ndarray) and not held.flags.writeable else held
