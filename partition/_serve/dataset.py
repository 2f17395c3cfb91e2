"""PreloadedDataset: one rank's rows, loaded once into memory that workers share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, default_collate

from partition._order import guards
from partition._order.checks import share, whole_number
from partition._order.cursor import Holder
from partition._order.fold import Fold, origin_of
from partition._preload.placements import Placement
from partition._preload.preload import Options, preload
from partition._store.collation import batches
from partition._store.packed_list import position_in


class Position(int):
    """An index that remembers which rows it was drawn for, also in a worker's queue."""

    generation: int


class PreloadedDataset(Dataset[Any]):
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
        shared: Collective. Keep one whole copy a machine; `dataset[i]` is then row `i`.
        cache: A folder in which to keep the packed samples, for this run and the next.
        cache_key: Stands for `load`, and for a source whose changes cannot be seen.
        max_memory: This rank's own limit, in bytes or as text such as "20GB".
    """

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
        shared: bool = False,
        cache: str | os.PathLike[str] | None = None,
        cache_key: str | None = None,
        max_memory: int | str | None = None,
    ) -> None:
        for name, function in (("load", load), ("transform", transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}.")
        options = Options(
            fold, threads, progress, cooperative, shared, cache, cache_key, max_memory
        )
        self._placement, self.transform = preload(source, columns, load, options), transform

    @property
    def fold(self) -> Fold:
        """The rows that this rank trains on. An exchange replaces it."""
        return self._placement.fold

    @property
    def nbytes(self) -> int:
        """The size of the packed samples and their index."""
        return self._placement.store.nbytes

    def __len__(self) -> int:
        if not self._placement.is_whole:
            guards.check_split(self._placement.world)
        return self._placement.length

    def __getitem__(self, index: Any) -> Any:
        placement = self._placement
        generation = index.generation if type(index) is Position else placement.generation
        try:
            if isinstance(index, slice | list) or getattr(index, "ndim", 0) > 0:
                return self._batch(index)
            sample = placement.sample(position_in(placement.length, index, placement.index_hint))
        finally:
            placement.expect(generation)  # or the bytes were being freed while they were read
        return sample if self.transform is None else self.transform(sample)

    def _batch(self, index: Any) -> Any:
        length, is_slice = self._placement.length, isinstance(index, slice)
        positions = np.arange(*index.indices(length)) if is_slice else np.asarray(index)
        if positions.ndim != 1 or not len(positions) or positions.dtype.kind not in "iu":
            raise IndexError("A batch needs a flat list of positions, with at least one in it.")
        for extreme in (positions.min(), positions.max()):
            position_in(length, extreme)
        block = self._placement.take(positions.astype(np.int64) % length)
        if self.transform is None:
            return next(batches(block, [slice(0, len(block))]))
        return default_collate(list(map(self.transform, block.samples())))

    def __iter__(self) -> Iterator[Any]:
        generation = self._placement.generation
        for position in range(self._placement.length):
            self._placement.expect(generation)
            yield self[position]

    def column(self, name: Any) -> NDArray[Any]:
        """Return one field of the fold's stored samples, read-only and in fold order."""
        values = self._placement.column(name)
        values.flags.writeable = False
        return values

    def exchange(self, epoch: int, fraction: float = 1.0) -> None:
        """Trade rows with the other ranks, so as to hold `epoch`'s fold. Collective.

        With a `fraction` below 1, only that share of each fold is dealt again.
        """
        epoch, fraction = whole_number("epoch", epoch), share("fraction", fraction)
        sharding, _, history = origin_of(self.fold)
        if fraction:
            self._placement.follow(sharding.extend(history, epoch, fraction))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_placement" not in state:  # pickled by the first release
            self._placement = vars(self).pop("_shelf")(vars(self))

    def __repr__(self) -> str:
        length = self._placement.length
        return f"{type(self).__name__}({length} samples, {self.nbytes} bytes, {self.fold})"


def placement_of(dataset: PreloadedDataset) -> Placement:
    return dataset._placement


def holder_of(dataset: Any) -> Holder:
    """Return the rows of a dataset that has a `.fold`."""
    fold = getattr(dataset, "fold", None)
    if not isinstance(fold, Fold):
        raise TypeError(
            f"A {type(dataset).__name__} has no .fold. Set self.fold = partition(...) in its "
            "__init__. For train and validation sets, use partition(rows=...), not Subset."
        )
    holder = placement_of(dataset) if isinstance(dataset, PreloadedDataset) else _Own(dataset)
    if len(dataset) != holder.length:
        raise ValueError(
            f"The dataset has {len(dataset)} samples, but its fold has {holder.length} rows. Keep "
            "one sample for each row; filter before the split, with partition(rows=...). "
            "A dataset that holds every row takes a stock DistributedSampler."
        )
    return holder


class _Own(Holder):
    """The rows of a user's own class, which may replace its fold."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.fold)
        self._dataset = dataset

    @property
    def fold(self) -> Fold:
        return self._dataset.fold  # type: ignore[no-any-return]
