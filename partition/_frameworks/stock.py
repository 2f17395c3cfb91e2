"""Lets the guards see torch's own samplers, Subsets and loaders, which call nothing of ours.

Three constructors are wrapped. Over a dataset that holds no fold, each does what it did before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from partition._frameworks import agreement, checkpoints, guards, usage
from partition._order.fold import Fold, spec_of
from partition._order.held import folds_in


def install() -> None:
    _after_init(DistributedSampler, lambda sampler, *_, **__: guards.check_sampler(sampler))
    _after_init(Subset, lambda subset, *_, **__: guards.check_subset(subset))
    _after_init(_BaseDataLoaderIter, _watch)


def _after_init(kind: Any, check: Callable[..., None]) -> None:
    stock = kind.__init__

    @functools.wraps(stock)
    def checked(self: object, *args: Any, **options: Any) -> None:
        stock(self, *args, **options)
        check(self, *args, **options)

    kind.__init__ = checked


def _watch(iterator: Any, loader: DataLoader[Any]) -> None:
    """Have the iterator of a stock loader over a fold report its passes, as FoldLoader does."""
    guards.check_loader(loader)
    *batchers, sampler = guards.samplers_of(loader)
    folds = [held.fold for held in folds_in(loader.dataset) if held.fold is not None]
    is_plain = all(type(batcher) is BatchSampler for batcher in batchers)
    if guards.is_fold_sampler(sampler) or folds or usage.is_known(loader.dataset):
        iterator._partition_watch = _StockPass(loader.dataset, sampler if is_plain else None, folds)
        iterator.__class__ = _reporting(type(iterator))
        checkpoints.expect_late_state()


class _StockPass:
    """The passes of one iterator. `sampler` is None if a batch sampler may do anything with it."""

    def __init__(self, dataset: Any, sampler: Any, folds: list[Fold]) -> None:
        self._dataset, self._sampler, self._folds = dataset, sampler, folds
        self._check: agreement.Check | None = None
        self._steps: int | None = None
        self._step = -1

    def delivering(self, iterator: Any) -> None:
        step, self._step = self._step, iterator._num_yielded
        if self._step != step + 1 or self._step == 1:  # persistent workers keep their iterator
            self._begin(iterator)
        if self._step == self._steps:
            usage.note_pass(self._dataset, self._first_indices())
            if self._check is not None:
                self._check.finish()
        elif self._check is not None:
            self._check.poll()

    def _begin(self, iterator: Any) -> None:
        sampler = self._sampler
        is_sized = hasattr(sampler, "__len__")
        self._steps = len(iterator) if is_sized else self._step
        if guards.is_fold_sampler(sampler):
            self._check = agreement.begin(*sampler._pass_facts())
        elif self._folds and type(sampler) in (SequentialSampler, RandomSampler):
            self._check = agreement.begin(*agreement.about(spec_of(self._folds[0])))

    def _first_indices(self) -> Any:
        sampler = self._sampler
        if guards.is_fold_sampler(sampler):
            return sampler._cursor.last.delivered()
        is_fixed = type(sampler) is DistributedSampler and not sampler.shuffle
        if is_fixed or type(sampler) in (SequentialSampler, range, list, Fold):
            return [index for index, _ in zip(sampler, range(usage.FIRST), strict=False)]
        return None


@functools.cache
def _reporting(kind: Any) -> type:
    def deliver(self: Any) -> Any:
        batch = kind.__next__(self)
        self._partition_watch.delivering(self)
        return batch

    return type(kind.__name__, (kind,), {"__next__": deliver})
