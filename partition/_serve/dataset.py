"""PreloadedDataset: one rank's rows, loaded once into memory that workers share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch.utils.data import Dataset

from partition._frameworks import usage
from partition._load.arguments import Arguments
from partition._load.placement import Placement
from partition._load.preload import preload
from partition._load.uneven import error_frame
from partition._order.checks import share, whole_number
from partition._order.fold import Fold, spec_of
from partition._order.world import World
from partition._sources.objects import Deferred
from partition._store.batches import batches
from partition._store.collate import collate
from partition._store.list_array import guarded, with_lists
from partition._store.packed_list import position_in
from partition._system.pickles import Stored

D = TypeVar("D", bound="PreloadedDataset")


class Position(int):
    """An index that remembers which rows it was drawn for, also in a worker's queue."""

    generation: int


class PreloadedDataset(Dataset[Any], Stored, stored_as="PreloadedDataset"):
    """This rank's fold of `source`, loaded once and packed into memory that workers share.

    `dataset[i]` is row `fold.indices[i]`. A slice or an array of positions gives a collated batch.

    >>> from partition import partition
    >>> words = ["a", "bb", "ccc", "dddd"]
    >>> fold = partition(words, rank=1, world_size=2, shuffle=False)
    >>> list(PreloadedDataset(words, load=len, fold=fold))
    [2, 4]

    Args:
        source: A path, Table, DataFrame, sequence or map-style Dataset.
        load: Runs once for each of this rank's rows. Its result is stored.
        fold: The rows to load. By default `partition(source)`.
        columns: The columns of a row, or a dict such as `{"x": ["f0", "f1"], "y": "label"}`, in
            which a list becomes one vector.
        transform: Runs on a stored sample at every access.
        threads: How many run `load`. By default it runs in the caller's, as a plain loop would.
        progress: Whether to show a bar. By default long loads do, on a terminal.
        cooperative: Collective. Each rank parses a part of the file and sends the rows on.
        shared: Collective. Keep one whole copy a machine (True) or one in the job ("job");
            `dataset[i]` is then row `i`.
        cache: A folder in which to keep the packed samples, for this run and the next.
        cache_key: Stands for `load`, and for a source whose changes cannot be seen.
        max_memory: This rank's own limit, in bytes or as text such as "20GB".
        num_workers: How many processes run `load`, for work that holds the GIL.
        batched: `load` gets many rows, as a DataFrame or a list, and returns columns.
        flatten: Collective. `load` returns or yields any number of samples for a row.
        max_errors: Collective. How many rows of the job may fail to load, and be left out.
        freeze: Keep the first result of a `load` that is random, instead of refusing it.
    """

    _packed = ("_placement",)

    def __init__(
        self,
        source: Any,
        load: Callable[[Any], Any] | None = None,
        *,
        fold: Fold | None = None,
        columns: Sequence[str] | Mapping[Any, str | Sequence[str]] | None = None,
        transform: Callable[[Any], Any] | None = None,
        threads: int | None = None,
        progress: bool | None = None,
        cooperative: bool = False,
        shared: bool | Literal["job"] = False,
        cache: str | os.PathLike[str] | None = None,
        cache_key: str | None = None,
        max_memory: int | str | None = None,
        num_workers: int = 0,
        batched: bool = False,
        flatten: bool = False,
        max_errors: int = 0,
        freeze: bool = False,
    ) -> None:
        for name, function in (("load", load), ("transform", transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}.")
        arguments = Arguments(
            load=load,
            transform=transform,
            columns=columns,
            fold=fold,
            threads=threads,
            progress=progress,
            cooperative=cooperative,
            shared=shared,
            cache=cache,
            cache_key=cache_key,
            max_memory=max_memory,
            num_workers=num_workers,
            batched=batched,
            flatten=flatten,
            max_errors=max_errors,
            freeze=freeze,
        )
        self._placement = preload(source, arguments)
        self.transform = transform
        usage.note_dataset(self)

    @classmethod
    def build_once(cls: type[D], make: Callable[[], Any], **options: Any) -> D:
        """Return `PreloadedDataset(list(make()), **options)`, calling `make` on one rank alone.

        Collective. `make` returns a Dataset or any iterable of samples, which is then freed.

        >>> list(PreloadedDataset.build_once(lambda: (n * n for n in range(3)), shared=True))
        [0, 1, 4]
        """
        if not callable(make):
            raise TypeError(
                f"build_once takes a function that makes the dataset, not a {type(make).__name__}, "
                "which every rank has built already. Pass lambda: MyDataset(...)."
            )
        dataset = cls.__new__(cls)
        PreloadedDataset.__init__(dataset, Deferred(make), **options)
        return dataset

    def with_transform(self: D, function: Callable[[Any], Any] | None) -> D:
        """Return a view of the same stored samples, with `function` in place of the transform."""
        if function is not None and not callable(function):
            raise TypeError(f"transform must be a function, not {function!r}.")
        view = object.__new__(type(self))
        vars(view).update(vars(self), transform=function)
        return view

    @property
    def errors(self) -> pd.DataFrame:
        """The rows that `max_errors` left out, and why. It is the same on every rank."""
        return error_frame(list(self._placement.errors))

    @property
    def fold(self) -> Fold:
        """The rows that this rank trains on. An exchange replaces it."""
        return self._placement.fold

    @property
    def nbytes(self) -> int:
        """The size of the packed samples and their index."""
        return self._placement.store.nbytes

    def _split_among(self) -> World | None:
        """Return the ranks among which the rows are divided, unless all are here."""
        placement = self._placement
        is_split = not placement.is_whole and placement.world.size > 1
        return placement.world if is_split else placement.split_among

    def _index_fold(self) -> Fold | None:
        """Return the fold, if an index is a position in it."""
        return None if self._placement.is_whole else self.fold

    def _content_digest(self) -> str | None:
        return spec_of(self.fold).content

    def __len__(self) -> int:
        return self._placement.length

    def __getitem__(self, index: Any) -> Any:
        placement = self._placement
        generation = index.generation if type(index) is Position else placement.generation
        transform = transform_of(self)
        try:
            if isinstance(index, slice | list) or getattr(index, "ndim", 0) > 0:
                return self._batch(index)
            position = position_in(placement.length, index, placement.index_hint)
            if transform is not None and self.transform is not None and placement.maps_samples:
                return placement.transformed(position, transform)
            sample = placement.sample(position)
        finally:
            placement.expect(generation)  # or the bytes were being replaced while they were read
        return sample if transform is None else transform(sample)

    def _batch(self, index: Any) -> object:
        length, is_slice = self._placement.length, isinstance(index, slice)
        positions = np.arange(*index.indices(length)) if is_slice else np.asarray(index)
        if positions.ndim != 1 or not len(positions) or positions.dtype.kind not in "iu":
            raise IndexError("A batch needs a flat list of positions, with at least one in it.")
        for extreme in (positions.min(), positions.max()):
            position_in(length, extreme)
        positions = positions.astype(np.int64) % length
        transform = None if self.transform is None else transform_of(self)
        if transform is not None and self._placement.maps_samples:
            return collate([self._placement.transformed(n, transform) for n in positions.tolist()])
        block = self._placement.take(positions)
        if transform is None:
            return next(batches(block, [slice(0, len(block))]))
        return collate([transform(sample) for sample in block.hand_out()])

    def __iter__(self) -> Iterator[Any]:
        generation = self._placement.generation
        for position in range(self._placement.length):
            self._placement.expect(generation)
            yield self[position]

    def column(self, name: Any) -> NDArray[Any]:
        """Return one field of the fold's stored samples, read-only and in fold order."""
        values = self._read_only(name, self._placement.column(name))
        usage.note_column(values, self.fold, self, name)
        return values

    def array(self, name: Any) -> NDArray[Any]:
        """Return one field of the stored sample at every index, read-only.

        It is no copy where the field has one shape and lies on this machine. With
        `shared="job"`, call it on every rank.
        """
        values = self._read_only(name, self._placement.array(name))
        if not self._placement.is_whole:
            usage.note_column(values, self.fold, self, name)
        return values

    def _read_only(self, name: object, values: NDArray[Any]) -> NDArray[Any]:
        if (() if name is None else (name,)) in self._placement.lists:
            values = guarded(values)
        values.flags.writeable = False
        return values

    def exchange(self, epoch: int, fraction: float = 1.0) -> None:
        """Trade rows with the other ranks, so as to hold `epoch`'s fold. Collective.

        With a `fraction` below 1, only that share of each fold is dealt again.
        """
        epoch, fraction = whole_number("epoch", epoch), share("fraction", fraction)
        spec = spec_of(self.fold)
        if fraction:
            history = spec.sharding.extend(spec.history, epoch, fraction)
            self._placement.follow(history, spec.sharding.seed)

    def _pack(self) -> dict[str, object]:
        return {"placement": self._placement}

    def _unpack(self, values: dict[str, Any]) -> None:
        self._placement = values["placement"]
        usage.note_dataset(self)

    def _upgrade(self, state: dict[str, Any]) -> None:
        from partition._legacy.datasets import dataset_attributes

        vars(self).update(dataset_attributes(state))
        usage.note_dataset(self)

    def __repr__(self) -> str:
        length = self._placement.length
        return f"{type(self).__name__}({length} samples, {self.nbytes} bytes, {self.fold})"


def placement_of(dataset: PreloadedDataset) -> Placement:
    return dataset._placement


def transform_of(dataset: PreloadedDataset) -> Callable[[Any], Any] | None:
    """Return what turns a stored sample into the dataset's."""
    transform, paths = dataset.transform, dataset._placement.lists
    if not paths:
        return transform
    if transform is None:
        return partial(with_lists, paths)
    return lambda sample: transform(with_lists(paths, sample))
