"""Fold and partition(): the rows that one rank trains on."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from partition._order import guards
from partition._order.checks import row_numbers, whole_number
from partition._order.content import content_digest
from partition._order.sharding import Assignment, History, Sharding
from partition._order.strata import class_codes
from partition._order.world import World, find_world

_STATE = ("_plan", "_seat", "_route", "_indices")


class Origin(NamedTuple):
    """What a fold follows from. Any rank can work out every other's from it."""

    sharding: Sharding
    world: World
    history: History
    content: str | None = None  # a digest of the rows, if the fold has seen them


class Fold:
    """One rank's row numbers, in order. `partition` makes it, and nothing changes it.

    >>> fold = partition(5, rank=1, world_size=2, shuffle=False)
    >>> list(fold), fold.is_padding.tolist(), fold.total
    ([1, 3, 0], [False, False, True], 5)
    """

    def __init__(self, origin: Origin, assignment: Assignment | None = None) -> None:
        self._origin, (sharding, world, history, _) = origin, origin
        if assignment is None:
            items = sharding.own_items(history, world.rank)
        else:
            items = sharding.items(assignment, world.rank)
        self._indices = sharding.row_numbers(items)
        self._indices.flags.writeable = False

    @property
    def indices(self) -> NDArray[np.int64]:
        """The row numbers."""
        return self._indices.view()  # a view of a read-only array cannot be made writable

    @property
    def is_padding(self) -> NDArray[np.bool_]:
        """True where a row is repeated only to make the folds equally long."""
        mask = np.zeros(len(self._indices), bool)
        mask[self._origin.sharding.real(self.rank) :] = True
        mask.flags.writeable = False
        return mask

    @property
    def total(self) -> int:
        """The number of rows in the data."""
        return self._origin.sharding.total

    @property
    def rank(self) -> int:
        return self._origin.world.rank

    @property
    def world_size(self) -> int:
        return self._origin.world.size

    @property
    def seed(self) -> int:
        return self._origin.sharding.seed

    @property
    def epoch(self) -> int:
        return self._origin.history[-1].epoch

    def __len__(self) -> int:
        guards.check_split(self._origin.world)
        return len(self._indices)

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self._indices), 4096):
            yield from self._indices[start : start + 4096].tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.indices.astype(dtype or np.int64, copy=bool(copy))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fold):
            return NotImplemented
        return repr(self) == repr(other) and np.array_equal(self.indices, other.indices)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return (
            f"Fold({len(self._indices)} of {self.total} rows, rank={self.rank}, "
            f"world_size={self.world_size}, seed={self.seed}, epoch={self.epoch})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Pickles and cache keys hold these names.
        return dict(zip(_STATE, (*self._origin[:3], self._indices), strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        *origin, self._indices = map(state.__getitem__, _STATE)
        self._origin = Origin(*origin)
        self._indices.flags.writeable = False


def origin_of(fold: Fold) -> Origin:
    return fold._origin


def note_content(fold: Fold, content: str | None) -> None:
    """Tell a fold that was made from a count which rows it is used for."""
    origin = origin_of(fold)
    fold._origin = origin._replace(content=origin.content or content)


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
        rows: Assignment only these row numbers, as the sampler would over a `Subset`.
        stratify: One label for each row of `data`. Every class is then spread evenly.
    """
    total = _count(data)
    world = find_world(rank, world_size, process_group)
    guards.check_source(data, world)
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
    return Fold(Origin(sharding, world, sharding.start(whole_number("epoch", epoch)), content))


def _has_length(data: Any) -> bool:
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
