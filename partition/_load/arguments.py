"""PreloadedDataset's arguments, checked once."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from partition._order.checks import whole_number
from partition._order.fold import Fold, FoldSpec, spec_of
from partition._order.sharding import Sharding
from partition._order.world import find_world
from partition._store.forms import Sample


@dataclass(frozen=True)
class Arguments:
    load: Callable[[Sample], Sample] | None
    transform: Callable[[Sample], Sample] | None
    columns: object
    fold: Fold | None
    threads: int | None
    progress: bool | None
    cooperative: bool
    shared: bool | Literal["job"]
    cache: str | os.PathLike[str] | None
    cache_key: object
    max_memory: int | str | None
    num_workers: int
    batched: bool
    flatten: bool
    max_errors: int
    freeze: bool

    def __post_init__(self) -> None:
        if self.fold is not None and not isinstance(self.fold, Fold):
            raise TypeError(
                f"fold= takes what partition() returns, not a {type(self.fold).__name__}. "
                "To choose rows, pass partition(source, rows=...)."
            )
        if isinstance(self.shared, str) and self.shared != "job":
            raise ValueError(
                f'shared={self.shared!r} is no mode. Pass False, True (a copy a machine) or "job".'
            )
        if self.cache_key is not None and self.cache is None:
            raise ValueError("cache_key= names an entry of a cache. Pass cache=DIR as well.")
        whole_number("max_errors", self.max_errors, least=0)
        threads = 1 if self.threads is None else whole_number("threads", self.threads, least=1)
        if whole_number("num_workers", self.num_workers, least=0) and threads > 1:
            raise ValueError(
                "Pass threads= or num_workers=, not both: threads for a load that waits, and "
                "workers for one that computes in Python."
            )
        if self.batched and self.load is None:
            raise ValueError("batched=True says how load is called. Pass load= as well.")
        is_stratified = self.fold is not None and spec_of(self.fold).sharding.classes is not None
        if self.flatten and is_stratified:
            raise ValueError(
                "stratify= has a label for each row, but flatten=True deals samples. Leave it out."
            )

    def fold_of(self, total: int) -> Fold:
        """Return the fold that was given, or the dataset's own."""
        if self.fold is None:
            return _own_fold(total, is_whole=bool(self.shared))
        if self.fold.total != total:
            raise ValueError(
                f"The fold was made for {self.fold.total} rows, but the source has {total}. "
                "Make it with partition(source); rows= picks a subset."
            )
        return self.fold


def _own_fold(total: int, is_whole: bool) -> Fold:
    """Return a fold in the source's order. If all rows are at hand, only a loader shuffles."""
    world = find_world()
    sharding = Sharding(total, world.size, shuffle=not is_whole)
    return Fold(FoldSpec(sharding, world, sharding.start(0), ascending=not is_whole))
