"""Fold and partition(): the rows that one rank trains on."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from partition._order.checks import row_numbers, whole_number
from partition._order.content import content_digest
from partition._order.held import check_source
from partition._order.sharding import Assignment, Exchange, History, Sharding
from partition._order.shuffles import Index, index_type
from partition._order.strata import class_codes
from partition._order.world import World, find_world
from partition._system.pages import trim_heap
from partition._system.pickles import Stored

_SHARDING = ("total", "world_size", "seed", "shuffle", "drop_last", "pad", "rows", "classes")
FOLD_LENGTHS: set[int] = set()  # of those that `partition` has made for one of several ranks


@dataclass(frozen=True)
class FoldSpec:
    """What a fold follows from. Any rank can work out every other's from it."""

    sharding: Sharding
    world: World
    history: History
    content: str | None = None  # a digest of the rows, if the fold has seen them
    ascending: bool = False  # whether each rank's rows are sorted, and not in the sampler's order

    @property
    def real(self) -> int:
        """The length of this rank's fold without its padding."""
        return min(self.sharding.real(self.world.rank), self.sharding.length(self.world.rank))

    def assignment(self) -> Assignment:
        """Return all ranks' items, in the order in which their folds hold them."""
        sharding = self.sharding
        assignment = sharding.assign(self.history)
        if self.ascending:
            for rank in range(sharding.world_size):
                assignment.order[rank : sharding.dealt : sharding.world_size].sort()
        return assignment


class Fold(Stored, stored_as="Fold"):
    """One rank's row numbers, in order. `partition` makes it, and nothing changes it.

    >>> fold = partition(5, rank=1, world_size=2, shuffle=False)
    >>> list(fold), fold.is_padding.tolist(), fold.total
    ([1, 3, 0], [False, False, True], 5)
    """

    _packed = ("_spec", "_indices", "_is_exchanged", "_positions")
    _is_exchanged = False
    _positions: Index | None = None  # see `sampler_positions`

    def __init__(self, spec: FoldSpec, assignment: Assignment | None = None) -> None:
        self._spec = spec
        if spec.ascending and spec.world.size == 1:
            items = np.arange(spec.sharding.count, dtype=np.int64)
        elif assignment is None:
            items = spec.sharding.own_items(spec.history, spec.world.rank)
        else:
            items = spec.sharding.items(assignment, spec.world.rank)
        if spec.ascending and spec.world.size > 1:
            self._positions = _sort(items, spec.real)
        self._indices: Index = spec.sharding.row_numbers(items).astype(index_type(self.total))
        self._indices.flags.writeable = False

    @property
    def indices(self) -> NDArray[np.int64]:
        """The row numbers."""
        self._indices = wide = self._indices.astype(np.int64, copy=False)
        wide.flags.writeable = False
        return wide.view()  # a view of a read-only array cannot be made writable

    @property
    def is_padding(self) -> NDArray[np.bool_]:
        """True where a row is repeated only to make the folds equally long."""
        mask = np.zeros(len(self._indices), bool)
        mask[self._spec.real :] = True
        mask.flags.writeable = False
        return mask

    @property
    def total(self) -> int:
        """The number of rows in the data."""
        return self._spec.sharding.total

    @property
    def rank(self) -> int:
        return self._spec.world.rank

    @property
    def world_size(self) -> int:
        return self._spec.world.size

    @property
    def seed(self) -> int:
        return self._spec.sharding.seed

    @property
    def epoch(self) -> int:
        return self._spec.history[-1].epoch

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self._indices), 4096):
            yield from self._indices[start : start + 4096].tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.indices.astype(dtype or np.int64, copy=bool(copy))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fold):
            return NotImplemented
        return repr(self) == repr(other) and np.array_equal(self._indices, other._indices)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return (
            f"Fold({len(self._indices)} of {self.total} rows, rank={self.rank}, "
            f"world_size={self.world_size}, seed={self.seed}, epoch={self.epoch})"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Fold:
        return self  # and so keeps its process group

    def _pack(self) -> dict[str, object]:
        sharding, world = self._spec.sharding, self._spec.world
        return {
            "sharding": {name: getattr(sharding, name) for name in _SHARDING},
            "world": (world.rank, world.size, world.source),
            "history": [tuple(step) for step in self._spec.history],
            "ascending": self._spec.ascending,
            "indices": self._indices.astype(np.int64, copy=False),
        }

    def _unpack(self, values: dict[str, Any]) -> None:
        self._spec = FoldSpec(
            Sharding(**values["sharding"]),
            World(*values["world"]),
            tuple(Exchange(*step) for step in values["history"]),
            ascending=values["ascending"],
        )
        self._indices = values["indices"]
        self._indices.flags.writeable = False

    def _upgrade(self, state: dict[str, Any]) -> None:
        from partition._legacy.folds import fold_values

        self._unpack(fold_values(state))


def spec_of(fold: Fold) -> FoldSpec:
    return fold._spec


def rows_of(fold: Fold) -> Index:
    """Return its `indices`, in half the memory for as long as no user has asked for those."""
    return fold._indices


def sampler_positions(fold: Fold) -> Index | None:
    """Return the fold's positions in the sampler's order, or None if it is in that order."""
    spec = fold._spec
    if fold._positions is not None or not spec.ascending:
        return fold._positions
    items = spec.sharding.own_items(spec.history, spec.world.rank)
    if spec.world.size > 1:
        positions = _sort(items, spec.real)
    else:
        positions = items.astype(index_type(len(items)))
    del items
    if fold.total > 1 << 16:
        trim_heap()  # the order of all ranks was needed for a moment
    return positions


def _sort(items: Index, count: int) -> Index:
    """Sort the first `count` items in place, and return where each item has gone."""
    order = np.argsort(items[:count])
    items[:count] = items.take(order)
    positions: Index = np.arange(len(items), dtype=index_type(len(items)))
    positions[order] = positions[:count].copy()
    return positions


def exchanged(old: Fold, spec: FoldSpec, assignment: Assignment) -> Fold:
    """Return the fold that takes another's place in a dataset."""
    new = Fold(spec, assignment)
    old._is_exchanged = new._is_exchanged = True
    return new


def is_exchanged(fold: Fold) -> bool:
    """Whether it is one of several that a dataset has held, all of the same length."""
    return fold._is_exchanged


def note_content(fold: Fold, content: str | None) -> None:
    """Tell a fold that was made from a count which rows it is used for."""
    fold._spec = replace(fold._spec, content=fold._spec.content or content)


def partition(
    data: SupportsIndex | Sized,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    process_group: Any = None,
    shuffle: bool = True,
    seed: int = 0,
    epoch: int = 0,
    drop_last: bool = False,
    pad: bool = True,
    rows: Any = None,
    stratify: Any = None,
) -> Fold:
    """Return the rows that this rank trains on: what `DistributedSampler` would yield.

    >>> partition(5, rank=1, world_size=2, shuffle=False).indices
    array([1, 3, 0])

    Args:
        data: A row count, or anything with a length.
        rank, world_size: Discovered from the process group or the launcher if left out.
        process_group: The data-parallel group, where that is not the whole job.
        shuffle, seed, epoch, drop_last: As in `DistributedSampler`.
        pad: If false, no row is repeated and lengths may differ by one.
        rows: Split only these row numbers, as the sampler would over a `Subset`.
        stratify: One label for each row of `data`. Every class is then spread evenly.
    """
    total = _count(data)
    world = find_world(rank, world_size, process_group)
    check_source(data, world)
    chosen = None if rows is None else row_numbers(rows, total)
    sharding = Sharding(
        total=total,
        world_size=world.size,
        seed=whole_number("seed", seed),
        shuffle=bool(shuffle),
        drop_last=bool(drop_last),
        pad=bool(pad),
        rows=chosen,
        classes=None if stratify is None else class_codes(stratify, total, chosen),
    )
    content = content_digest(data) if world.size > 1 and _has_length(data) else None
    if world.size > 1:
        FOLD_LENGTHS.update((sharding.length(0), sharding.length(world.size - 1)))
    return Fold(FoldSpec(sharding, world, sharding.start(whole_number("epoch", epoch)), content))


def _has_length(data: object) -> bool:
    return isinstance(data, Sized) and getattr(data, "ndim", 1) != 0


def _count(data: Any) -> int:
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise TypeError(
            f"partition() takes a count or something with a length, not the path {data!r}. "
            "Pass Table(path)."
        )
    if _has_length(data):
        return len(data)
    return whole_number("data (a row count, unless it has a length)", data, least=0)
