"""FoldSampler: a cursor, for loaders that take one index at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler

from partition._frameworks import guards, lightning
from partition._frameworks.ranks import first_ranks_seed
from partition._order.checks import whole_number
from partition._order.cursors import Batching, Cursor, Pass
from partition._order.schedule_cursor import ScheduleCursor, SchedulePass
from partition._order.state import Json, LoaderState
from partition._order.world import ARGUMENTS, World
from partition._peers import standstill
from partition._serve.dataset import Position
from partition._serve.parts import fold_of
from partition._serve.row_maps import placements_in, row_map_of
from partition._system.pickles import Stored

_ALONE = World(0, 1, ARGUMENTS)  # fits any mesh, as a user's sampler does, which is split later


class FoldSampler(Stored, DistributedSampler[int], stored_as="FoldSampler"):
    """Yields this rank's indices of a dataset that has a `.fold`, without splitting it again.

    The fold's own epoch has `DistributedSampler`'s order, and other epochs reshuffle the fold.
    Over a whole dataset, or Subsets and ConcatDatasets of such, every epoch has
    `DistributedSampler`'s order.

    >>> from partition import PreloadedDataset
    >>> list(FoldSampler(PreloadedDataset(["a", "b", "c"]), shuffle=False))
    [0, 1, 2]
    """

    _packed = ("rank",)

    def __init__(self, dataset: Any, *, shuffle: bool = True) -> None:
        # DistributedSampler.__init__ is not called: it would compute the split again.
        rows = row_map_of(dataset, shuffle)
        for other in (placement.world for placement in placements_in(dataset)):
            if (other.rank, other.size) != (rows.world.rank, rows.world.size):
                raise ValueError(
                    f"One dataset was made as rank {rows.world.rank} of {rows.world.size}, and "
                    f"another as {other.rank} of {other.size}. Give all the same process_group=."
                )
        self._cursor = ScheduleCursor(rows, shuffle, rows.fold.epoch, fold_of(dataset) is None)
        sharding = self._cursor.sharding
        self.dataset = dataset
        self.rank = rows.world.rank
        self.num_replicas = rows.world.size
        self.num_samples = sharding.length(self.rank)
        self.total_size = sharding.dealt
        self.drop_last = sharding.drop_last

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._cursor.epoch = whole_number("epoch", epoch)
        self._cursor.is_told_epochs = True

    @property
    def shuffle(self) -> bool:
        return self._cursor.shuffle

    @shuffle.setter
    def shuffle(self, shuffle: bool) -> None:
        self._cursor.shuffle = shuffle

    @property
    def seed(self) -> int:
        return self._cursor.rows.seed if self._cursor.seed is None else self._cursor.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._cursor.seed = whole_number("seed", seed)

    def __len__(self) -> int:
        return self._cursor.sharding.length(self.rank)

    def __iter__(self) -> Iterator[int]:
        return _Indices(self._cursor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. Under `FoldLoader(exchange=...)` this is collective."""
        consult_framework(self._cursor)
        if self._cursor.exchange:
            guards.check_world(self._cursor.world)
        self._cursor.set_epoch(epoch)

    def _pass_facts(self) -> tuple[World, Json, int | None]:
        return self._cursor.common_facts()

    def _pack(self) -> dict[str, object]:
        return {"rank": self.rank}

    def _unpack(self, values: dict[str, Any]) -> None:
        self.rank = values["rank"]

    def _upgrade(self, state: Any) -> None:
        from partition._legacy.loaders import sampler_attributes

        vars(self).update(sampler_attributes(state))


def cursor_of(sampler: FoldSampler) -> ScheduleCursor:
    return sampler._cursor


def consult_framework(cursor: Cursor, checks_mesh: bool = True) -> None:
    """Hand the cursor what Lightning or Fabric asks for, if one of them is calling."""
    framework = lightning.detect(cursor.world if cursor.is_own_order and checks_mesh else _ALONE)
    cursor.counts_from_zero = framework is not None and framework.counts_from_zero
    if framework is not None:
        cursor.suggest_seed(partial(first_ranks_seed, framework.seed, world=cursor.world))


def begin_pass(cursor: Cursor, batching: Batching, opened: Pass | None = None) -> Pass:
    if cursor.is_own_order:
        guards.check_world(cursor.world)
        if cursor.resumes_inside:
            guards.check_skip()
    if isinstance(cursor, ScheduleCursor) and cursor.exchange and not cursor.is_told_epochs:
        standstill.watch()  # a look at a batch on one rank would begin an exchange
    consult_framework(cursor)
    return cursor.begin(batching, opened)


class _Indices(Iterator[int]):
    """A sampler's iterator. torchdata's StatefulDataLoader looks here for a state."""

    def __init__(self, cursor: ScheduleCursor) -> None:
        self._cursor = cursor
        self._pass: SchedulePass | None = None

    def _begin(self) -> SchedulePass:
        current = begin_pass(self._cursor, Batching())
        assert isinstance(current, SchedulePass)
        current.is_counted = False
        self._pass = current
        self._generation = self._cursor.rows.generation
        return current

    def __next__(self) -> int:
        # Loaders make iterators that they never use, and some do so before set_epoch.
        current = self._pass or self._begin()
        if current.received >= current.steps:
            current.end()
            raise StopIteration
        self._cursor.rows.expect(self._generation)
        index: int = current.order.indices.item(current.received)
        current.received += 1
        if self._generation is not None:
            index = Position(index)
            index.generation = self._generation
        return index

    def state_dict(self) -> Json:
        cursor, current = self._cursor, self._pass
        if current is not None and current.has_ended and not cursor.is_told_epochs:
            return current.start.following.to_json(cursor.identity())
        return cursor.position(current).to_json(cursor.identity())

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._pass = None
        state = LoaderState.from_json(saved, self._cursor.identity())
        if state.epoch >= self._cursor.epoch or not self._cursor.is_told_epochs:
            self._cursor.load(state)
