"""Placement: where a dataset's samples lie, and how a rank gets at them by index."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from partition._load.apply import RowError
from partition._order.fold import Fold, FoldSpec, exchanged, spec_of
from partition._order.sharding import Assignment, History
from partition._order.shuffles import Index
from partition._order.world import World
from partition._store.block import Block
from partition._store.fields import field
from partition._store.forms import Sample
from partition._store.lengths import Lengths, lengths_of
from partition._store.list_array import ListPath
from partition._store.mapped import MappedSamples, has_large_samples
from partition._store.spans import Array
from partition._store.store import Store
from partition._system.pickles import Stored


class Placement(Stored, stored_as="Placement"):
    """As it is, this has every sample in one store on this machine."""

    is_whole = True  # whether an index is an item of the data, and not a position in the fold
    is_remote = False  # whether some samples lie on other machines
    index_hint = ""
    errors: tuple[RowError, ...] = ()
    lists: Sequence[ListPath] = ()  # where a sample has arrays for the lists of its file
    split_among: World | None = None  # set if the source was one rank's fold already
    is_default = False  # whether the dataset made its own fold
    known: tuple[History, Assignment] | None = None  # saves replaying the trades

    def __init__(self, fold: Fold, store: Store, source: str | None) -> None:
        spec = spec_of(fold)
        self.world = spec.world
        self.length = spec.sharding.count if self.is_whole else len(fold)
        self.seed = fold.seed  # its first, whatever an exchange makes of it
        self.source = source  # a digest of the data, for loader states
        self._fold = fold
        self._store = store
        self._mapped = MappedSamples()
        self.maps_samples = has_large_samples(store) and not self.is_remote

    @property
    def fold(self) -> Fold:
        return self._fold

    @property
    def store(self) -> Store:
        return self._store

    @property
    def row_bytes(self) -> float:
        return self.store.nbytes / max(1, len(self.store))

    @property
    def needs_decoding(self) -> bool:
        return self.store.needs_decoding

    @property
    def generation(self) -> int | None:
        """What changes with the samples, if they can change."""
        return None

    def expect(self, generation: int | None) -> None:
        """Raise unless the samples are still those of `generation`."""

    def take(self, indices: Index) -> Block:
        return self.store.take(indices)

    def sample(self, index: int) -> Sample:
        return self.store.sample(index)

    def transformed(self, index: int, transform: Callable[[Sample], Sample]) -> Sample:
        """Return what becomes of a large sample, of which only that is copied."""
        return self._mapped.transformed(self.store, index, transform)

    def array(self, name: Hashable) -> Array:
        """Return one field for every index."""
        return self._field(name, slice(0, self.length))

    def column(self, name: Hashable) -> Array:
        """Return one field of the fold's samples."""
        return self._field(name, self.own_indices())

    def _field(self, name: Hashable, indices: Index | slice) -> Array:
        store = self.store
        return field(store.rows, name, store.where(indices))

    def own_indices(self) -> Index:
        """Return the indices of the fold's samples."""
        if not self.is_whole:
            return np.arange(self.length)
        spec = spec_of(self.fold)
        return spec.sharding.items(self._assignment(spec), self.world.rank)

    def lengths(self) -> Lengths:
        store = self.store
        indices = store.where(slice(0, self.length))
        return {key: held[indices] for key, held in lengths_of(store.rows).items()}

    def cache_identity(self) -> tuple[Fold, Store]:
        return self.fold, self.store

    def connect(self) -> None:
        """Raise now if `follow` could not reach the other ranks later. Collective."""

    def follow(self, history: History, seed: int) -> None:
        """Become the fold at the end of `history`, in the sampler's order."""
        old = spec_of(self.fold)
        if (history, seed) == (old.history, old.sharding.seed):
            return
        sharding = old.sharding
        shuffle = sharding.shuffle or self.is_default
        if (seed, shuffle) != (sharding.seed, sharding.shuffle):
            sharding = replace(sharding, seed=seed, shuffle=shuffle)
        new = replace(old, sharding=sharding, history=history, ascending=False)
        assignment = sharding.assign(history, self.known if sharding is old.sharding else None)
        self._move(old, new, assignment)
        self._fold = exchanged(self._fold, new, assignment)
        self.known = (history, assignment) if len(history) > 1 else None

    def _assignment(self, spec: FoldSpec) -> Assignment:
        return spec.assignment() if self.known is None else self.known[1]

    def _move(self, old: FoldSpec, new: FoldSpec, assignment: Assignment) -> None:
        """Bring the samples of the new fold here."""

    def __getstate__(self) -> None:
        return None

    def _pack(self) -> dict[str, object]:
        split = self.split_among
        return {
            "fold": self.fold,
            "store": self.store,
            "source": self.source,
            "seed": self.seed,
            "errors": self.errors,
            "split_among": split and (split.rank, split.size, split.source),
            "is_default": self.is_default,
            "lists": self.lists,
        }

    def _unpack(self, values: dict[str, Any]) -> None:
        Placement.__init__(self, values["fold"], values["store"], values["source"])
        self.seed = values["seed"]
        self.errors = values["errors"]
        self.split_among = values["split_among"] and World(*values["split_among"])
        self.is_default = values["is_default"]
        self.lists = values["lists"]

    def _upgrade(self, state: dict[str, Any]) -> None:
        from partition._legacy.datasets import placement_values

        self._unpack(placement_values(state))
