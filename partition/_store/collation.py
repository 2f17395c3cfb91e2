"""Batches: what `default_collate` makes of samples, built from a Block without making those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from partition._store.block import Block, Dense, Lists, Ragged, Struct, Union
from partition._store.forms import NUMBERS, rebuild, to_tensor
from partition._store.spans import joined


def batches(block: Block, cuts: Sequence[slice], in_tuple: bool = False) -> Iterator[Any]:
    """Return a batch for each cut of a block that has just been taken, whose arrays it uses.

    No Python runs for each batch of plain columns, which would cost as much as its gather.
    `default_collate` leaves text as a tuple if a sequence holds it, which `in_tuple` says.
    """
    kind = block.form.kind
    if isinstance(block, Union) and (block.tags == block.tags[0]).all():
        return batches(block.parts[block.tags[0]].take(block.slots), cuts, in_tuple)
    if isinstance(block, Ragged) and block.form.detail and (block.shapes == block.shapes[0]).all():
        values = joined(block.data, block.starts, block.counts())
        block = Dense(block.form, values.reshape(len(block), *block.shapes[0]).copy())
    if isinstance(block, Dense) and _is_stackable(block.values.dtype):
        # Cut before it is a tensor, so that each tensor's storage is its own part alone.
        if kind != "numbers":
            return map(to_tensor(block.form), map(block.values.__getitem__, cuts))
        members = block.values.T.astype(NUMBERS[block.form.detail], order="C")
        return (list(map(to_tensor(block.form), members[:, cut])) for cut in cuts)
    if kind in ("text", "bytes"):
        texts = map(block.samples().__getitem__, cuts)
        return map(tuple, texts) if in_tuple else texts
    if kind == "shell":
        return (block.sample(cut.start) for cut in cuts)
    if isinstance(block, Lists) and (block.lengths == block.lengths[0]).all() and block.lengths[0]:
        starts = block.starts.astype(np.intp)
        columns = (block.members.take(starts + n) for n in range(block.lengths[0]))
        return map(list, zip(*(batches(column, cuts, True) for column in columns), strict=True))
    if isinstance(block, Struct) and block.columns and not _has_own_collate(block.form.type):
        in_tuple = kind in ("tuple", "namedtuple")
        rows = zip(*(batches(column, cuts, in_tuple) for column in block.columns), strict=True)
        if in_tuple:
            return starmap(block.form.type, rows) if block.form.type else map(list, rows)
        return rebuild(block.form, rows)
    if len(cuts) > 1:  # the rows of each batch may yet be alike
        return map(partial(_one_batch, block, in_tuple), cuts)
    samples: Any = tuple(block.samples()) if in_tuple else block.samples()
    return iter([default_collate(samples)])


def _one_batch(block: Block, in_tuple: bool, cut: slice) -> Any:
    part = block.take(cut)
    return next(batches(part, [slice(0, len(part))], in_tuple))


def _is_stackable(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and dtype.kind in "biufc" and dtype.char not in "gG"


def _has_own_collate(kind: type | None) -> bool:
    return kind is not None and any(issubclass(kind, other) for other in default_collate_fn_map)
