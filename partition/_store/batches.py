"""Batches built from a Block's columns, without making its samples."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np

from partition._store.block import Block, Dense, Lists, Ragged, Struct, Union
from partition._store.collate import Place, collate, collates_as_usual, has_own_collate
from partition._store.forms import NUMBERS, Form, rebuild, to_tensor
from partition._store.padding import padded
from partition._store.spans import Index, joined


def batches(block: Block, cuts: Sequence[slice], pad: object = None) -> Iterator[object]:
    """Return what `collate` makes of each cut of a block just taken, whose arrays it uses.

    No Python runs for each batch of plain columns, which would cost as much as its gather.
    """
    if not collates_as_usual():
        return (collate(block.take(cut).samples(), Place(pad)) for cut in cuts)
    return gathered(block, cuts, Place(pad))


class Gatherer(NamedTuple):
    """Makes batches of a block's rows. Its columns were looked at once, and not for each call."""

    one: Callable[[Index], object]
    several: Callable[[Index], Iterator[object]]  # a batch for each line of a matrix of rows
    classes: tuple[type, ...] = ()  # of its records, which may yet get a collate function


def gatherer_of(block: Block, slots: Index | None = None) -> Gatherer | None:
    """Return one, if the samples are plain columns, or records of those.

    Args:
        slots: Where each row lies in the block.
    """
    if slots is not None and (direct := gatherer_of(block)):
        return Gatherer(
            lambda rows: direct.one(slots.take(rows)),
            lambda rows: direct.several(slots.take(rows)),
            direct.classes,
        )
    form = block.form
    if isinstance(block, Dense) and _is_stackable(block.values.dtype) and form.kind != "numbers":
        take, convert = block.values.take, to_tensor(form)
        return Gatherer(
            lambda rows: convert(take(rows, 0)), lambda rows: map(convert, take(rows, 0))
        )
    if not (isinstance(block, Struct) and block.columns):
        return None
    members = [member for member in map(gatherer_of, block.columns) if member]
    if len(members) < len(block.columns):
        return None

    def several(rows: Index) -> Iterator[object]:
        return _records(form, zip(*[member.several(rows) for member in members], strict=True))

    ones = [member.one for member in members]
    classes = tuple(kind for member in members for kind in member.classes)
    if form.kind == "tuple":
        return Gatherer(lambda rows: [one(rows) for one in ones], several, classes)
    if form.kind == "dict":
        fields = list(zip(form.detail, ones, strict=True))
        return Gatherer(lambda rows: {key: one(rows) for key, one in fields}, several, classes)
    classes += (form.type,) if form.type else ()
    return Gatherer(lambda rows: next(several(rows[None])), several, classes)


def gathered(block: Block, cuts: Sequence[slice], place: Place) -> Iterator[object]:
    """Do as `batches`, given that `default_collate` is as usual."""
    kind, is_padded = block.form.kind, place.filler is not None
    if isinstance(block, Union) and (block.tags == block.tags[0]).all():
        return gathered(block.parts[block.tags[0]].take(block.slots), cuts, place)
    if isinstance(block, Ragged) and block.form.detail and _is_stackable(block.data.dtype):
        if is_padded and block.data.size:
            return padded(block, cuts, place)
        if (block.shapes == block.shapes[0]).all() and not is_padded:
            values = joined(block.data, block.starts, block.counts())
            block = Dense(
                block.form, values.reshape(len(block), *block.shapes[0]).astype(block.form.dtype)
            )
    if isinstance(block, Dense) and _is_stackable(block.values.dtype):
        values, convert = block.values, to_tensor(block.form)
        if kind == "numbers" and not is_padded:
            members = values.T.astype(NUMBERS[block.form.detail], order="C")
            return (list(map(convert, members[:, cut])) for cut in cuts)
        values = values.astype(NUMBERS[block.form.detail]) if kind == "numbers" else values
        # Cut before it is a tensor, so that each tensor's storage is its own part alone.
        return map(convert, map(values.__getitem__, cuts))
    if kind in ("text", "bytes"):
        texts = map(block.samples().__getitem__, cuts)
        return map(tuple, texts) if place.in_sequence else texts
    if kind == "shell":
        return (block.sample(cut.start) for cut in cuts)
    if isinstance(block, Lists) and _is_record(block, is_padded):
        starts = block.starts.astype(np.intp)
        columns = [block.members.take(starts + n) for n in range(block.lengths[0])]
        return map(list, _by_member(range(len(columns)), columns, cuts, place, True))
    if isinstance(block, Struct) and block.columns and not has_own_collate(block.form.type):
        is_tuple, keys = kind in ("tuple", "namedtuple"), [*block.form.detail, None]
        return _records(block.form, _by_member(keys, block.columns, cuts, place, is_tuple))
    if isinstance(block, Union) and {p.form.kind for p in block.parts} <= {"none", "text", "bytes"}:
        texts = map(block.samples().__getitem__, cuts)  # even where a whole batch is missing
        return map(tuple, texts) if place.in_sequence else texts
    if len(cuts) > 1:  # the rows of each batch may yet be alike
        return map(partial(_one_batch, block, place), cuts)
    return iter([collate(block.samples(), place)])


def _one_batch(block: Block, place: Place, cut: slice) -> object:
    part = block.take(cut)
    return next(gathered(part, [slice(0, len(part))], place))


def _by_member(
    keys: Iterable[Hashable],
    columns: list[Block],
    cuts: Sequence[slice],
    place: Place,
    in_sequence: bool,
) -> Iterator[tuple[object, ...]]:
    places = (place.enter(key, in_sequence=in_sequence) for key in keys)
    return zip(*map(gathered, columns, [cuts] * len(columns), places), strict=True)


def _records(form: Form, members: Iterable[Sequence[object]]) -> Iterator[object]:
    """Put each batch's members into the container that `collate` would."""
    if form.kind == "namedtuple":
        return starmap(form.type, members)
    return map(list, members) if form.kind == "tuple" else rebuild(form, members)


def _is_record(lists: Lists, is_padded: bool) -> bool:
    """Whether lists of one length are batched member by member, and not padded as numbers."""
    members = lists.members.parts if isinstance(lists.members, Union) else [lists.members]
    may_be_numbers = is_padded and any(m.form.kind in (*NUMBERS, "scalar") for m in members)
    return bool(
        lists.lengths[0] and (lists.lengths == lists.lengths[0]).all() and not may_be_numbers
    )


def _is_stackable(dtype: np.dtype[np.generic]) -> bool:
    return dtype.isnative and dtype.kind in "biufc" and dtype.char not in "gG"
