"""Find the folds that a dataset or source holds in place of all rows, however it is wrapped."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from torch.utils.data import ConcatDataset, Subset

from partition._order.world import World

if TYPE_CHECKING:
    from partition._order.fold import Fold

_TAKEN = "partition.fold"
_DEEPEST = 4
_MEMBERS = 16  # of a collection that are looked into, since it may hold a million


class Held(NamedTuple):
    world: World  # among which the rows are divided
    fold: Fold | None  # in which an index is a position, if that is known


def are_on() -> bool:
    return os.environ.get("PARTITION_GUARDS") != "0"


def folds_in(data: Any, depth: int = 0) -> Iterator[Held]:
    """Yield each fold through which the indices of `data` lead. No `__getattr__` is run."""
    if _is_fold(data):
        yield Held(data._spec.world, data)
    elif hasattr(type(data), "_split_among"):  # a PreloadedDataset
        fold = data._index_fold()
        if world := data._split_among() or (fold is not None and fold._spec.world):
            yield Held(world, fold)
    elif isinstance(data, pd.DataFrame | pd.Series):
        process, *place = str(data.attrs.get(_TAKEN)).split(" ", 3)
        if process == str(os.getpid()):
            yield Held(World(int(place[0]), int(place[1]), place[2]), None)
    elif isinstance(data, Subset | ConcatDataset):
        members = data.datasets if isinstance(data, ConcatDataset) else [data.dataset]
        for number, member in enumerate(members):
            yield from folds_in(member, depth if number < _MEMBERS else max(depth, _DEEPEST - 1))
    elif depth < _DEEPEST and hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__"):
        yield from _folds_in_attributes(data, depth)


def _folds_in_attributes(data: Any, depth: int) -> Iterator[Held]:
    members = list(_members(data))
    lent = [member.fold for member in members if hasattr(type(member), "_split_among")]
    for member in members:
        # A PreloadedDataset knows for itself whether it is whole.
        is_lent = any(member is fold for fold in lent)
        if not (_is_fold(member) and (is_lent or _has_every_row(len(data), member))):
            yield from folds_in(member, depth + 1)


def _members(data: Any) -> Iterator[Any]:
    if isinstance(getattr(type(data), "fold", None), property):
        with contextlib.suppress(Exception):
            yield data.fold
    attributes = vars(data) if type(data).__dictoffset__ else {}
    for value in list(attributes.values()):
        if type(value) in (list, tuple, dict):
            yield from islice(value.values() if type(value) is dict else value, _MEMBERS)
        else:
            yield value


def _is_fold(value: object) -> bool:
    return hasattr(type(value), "is_padding")


def _has_every_row(length: int, fold: Fold) -> bool:
    return length != len(fold) and length in (fold.total, fold._spec.sharding.count)


def split_among(data: object) -> World | None:
    """Return the ranks among which the rows of `data` are divided, unless all are here."""
    return next((held.world for held in folds_in(data) if held.world.size > 1), None)


def mark_taken(frame: pd.DataFrame, fold: Fold) -> None:
    """Note on a frame, and so on all that is made of it in this process, that it is a fold."""
    world = fold._spec.world
    if world.size > 1:
        frame.attrs[_TAKEN] = f"{os.getpid()} {world.rank} {world.size} {world.source}"


def check_source(source: object, world: World) -> World | None:
    """Raise if one rank's fold is about to be divided again. If it is kept, return its world."""
    held = split_among(source)
    if held is not None and world.size > 1 and not world.is_chosen and are_on():
        raise ValueError(
            f"The source already holds only rank {held.rank}'s fold, and would be split again. "
            "Pass the whole source, such as the Table itself. To keep all that is here, pass "
            "fold=partition(source, rank=0, world_size=1, shuffle=False)."
        )
    return held
