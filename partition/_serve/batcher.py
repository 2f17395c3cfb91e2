"""Batcher: the batches of some indices, in one gather where possible, else from single samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch.utils.data import Dataset, default_collate

from partition._order.shuffles import Index
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._store.collation import batches

_MOST_AT_ONCE = 2048


class Run(NamedTuple):
    """The indices of a few batches, and each batch's part of them."""

    indices: Index
    cuts: Sequence[slice]


@lru_cache(maxsize=8)
def _cuts(count: int, size: int) -> list[slice]:
    return [slice(at, at + size) for at in range(0, count, size)]


def runs(indices: Index, size: int, rows: int) -> Iterator[Run]:
    """Cut indices into runs of whole batches, of about `rows` in all."""
    step = size * max(1, rows // size)
    parts = (indices[at : at + step] for at in range(0, len(indices), step))
    return (Run(part, _cuts(len(part), size)) for part in parts)


class Batcher(Dataset[Any]):
    """Makes what a stock loader's fetcher would. To a worker it is a dataset indexed by Runs."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        self.dataset, self._collate, self._is_batched = dataset, collate, is_batched
        is_stock = type(dataset).__getitem__ is PreloadedDataset.__getitem__
        is_stored = is_stock and not hasattr(dataset, "__getitems__")
        self.placement = placement_of(dataset) if is_stored else None
        self.is_gathered = is_stored and dataset.transform is None and collate is default_collate

    def rows_in(self, nbytes: int) -> int:
        """Return how many rows to take together, for about `nbytes`."""
        if self.placement is None:
            return 1
        return min(_MOST_AT_ONCE, int(nbytes / max(1, self.placement.row_bytes)))

    def __getitem__(self, run: Run) -> list[Any]:
        return list(self.batches(run))

    def batches(self, run: Run) -> Iterator[Any]:
        if self.placement is None:
            parts = (self._fetch(run.indices[cut].tolist()) for cut in run.cuts)
        elif self.is_gathered:
            return batches(self.placement.take(run.indices), run.cuts)
        else:
            parts = map(
                self._transformed,
                map(self.placement.take(run.indices).samples().__getitem__, run.cuts),
            )  # type: ignore[assignment]
        return map(self._collate, parts if self._is_batched else (part[0] for part in parts))

    def _transformed(self, samples: list[Any]) -> list[Any]:
        transform = self.dataset.transform
        return samples if transform is None else list(map(transform, samples))

    def _fetch(self, indices: list[int]) -> Any:
        if self._is_batched and getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]
