"""FoldSampler: a cursor, for loaders that take one index at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from partition._order import guards
from partition._order.cursor import Cursor, Pass
from partition._order.state import LoaderState
from partition._serve.dataset import Position
from partition._serve.ordering import holder_of


class FoldSampler(DistributedSampler[int]):
    """Yields the positions of a dataset that has a `.fold`, without splitting it again.

    At the fold's own epoch that is fold order, which is `DistributedSampler`'s. At other epochs
    it is a permutation drawn from the seed, the epoch and the rank. Over a whole dataset, or
    Subsets and ConcatDatasets of such, it is `DistributedSampler`'s order in every epoch.

    >>> from partition import PreloadedDataset
    >>> list(FoldSampler(PreloadedDataset(["a", "b", "c"])))
    [0, 1, 2]
    """

    def __init__(self, dataset: Any, *, shuffle: bool = True) -> None:
        # DistributedSampler.__init__ is not called: it would compute the split again.
        self.dataset, self._cursor = dataset, Cursor(holder_of(dataset, shuffle), shuffle)
        sharding, world = self._cursor.sharding, self._cursor.world
        self.rank, self.num_replicas, self.seed = world.rank, world.size, sharding.seed
        self.num_samples, self.total_size = sharding.length(world.rank), sharding.dealt
        self.drop_last = sharding.drop_last

    def __getattr__(self, name: str) -> Any:
        if name not in ("epoch", "shuffle"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._cursor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self._cursor if name in ("epoch", "shuffle") else self, name, value)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        guards.check_split(self._cursor.world)
        return _Indices(self._cursor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. Under `FoldLoader(exchange=...)` this is collective."""
        self._cursor.set_epoch(epoch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cursor" not in state:  # pickled by the first release
            cursor = self._cursor = Cursor(holder_of(self.dataset, True), vars(self).pop("shuffle"))
            cursor.epoch, cursor.exchange = map(vars(self).pop, ("epoch", "_exchange"))


def cursor_of(sampler: FoldSampler) -> Cursor:
    return sampler._cursor


class _Indices(Iterator[int]):
    """A sampler's iterator. torchdata's StatefulDataLoader looks here for a state."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._pass: Pass | None = None

    def __next__(self) -> int:
        # Loaders make iterators that they never use, and some do so before set_epoch.
        current = self._pass = self._pass or self._cursor.begin()
        if current.received >= len(current.order.indices):
            current.received = current.order.longest
            raise StopIteration
        holder, index = self._cursor.holder, current.order.indices.item(current.received)
        holder.expect(current.generation)
        current.received += 1
        if current.generation is not None:
            index = Position(index)
            index.generation = current.generation
        return index

    def state_dict(self) -> dict[str, Any]:
        cursor = self._cursor
        state = cursor.reached(self._pass) if self._pass else cursor.resume or cursor.fresh()
        return state.to_json(cursor.identity())

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        cursor, self._pass = self._cursor, None
        state = LoaderState.from_json(saved, cursor.identity())
        if state.epoch >= cursor.epoch:
            cursor.load(state)
        elif state.consumed and cursor.schedule.at(state).longest:
            warnings.warn(
                f"The state was saved inside epoch {state.epoch}, and "
                f"set_epoch({cursor.epoch}) leaves the rest of that epoch out.",
                stacklevel=2,
            )
