"""Lets the guards see torch's own samplers, Subsets and loaders, which call nothing of ours.

Three constructors are wrapped. Over a dataset that holds no fold, each does what it did before.
So is the start of a process group, since a rank may end without having called anything of ours.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from partition._frameworks import agreement, checkpoints, guards, usage
from partition._order.content import content_digest
from partition._order.fold import FOLD_LENGTHS, Fold, spec_of
from partition._order.held import are_on, folds_in
from partition._order.world import job_world

_FACTS: dict[int, dict[str, object]] = {}  # by a dataset's id


def install() -> None:
    _after(DistributedSampler, "__init__", lambda sampler, *_, **__: guards.check_sampler(sampler))
    _after(Subset, "__init__", lambda subset, *_, **__: guards.check_subset(subset))
    _after(_BaseDataLoaderIter, "__init__", _watch)
    if dist.is_available() and hasattr(dist.distributed_c10d, "_update_default_pg"):
        _after(dist.distributed_c10d, "_update_default_pg", lambda _: agreement.join_job())
        agreement.join_job()


def _after(owner: object, name: str, check: Callable[..., None]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def checked(*args: object, **options: object) -> None:
        stock(*args, **options)
        check(*args, **options)

    setattr(owner, name, checked)


def _watch(iterator: Any, loader: DataLoader[object]) -> None:
    """Have the iterator of a stock loader over a fold report its passes, as FoldLoader does."""
    is_dealt = any(map(guards.is_fold_sampler, guards.samplers_of(loader)))
    if is_dealt or usage.is_known(loader.dataset) or any(folds_in(loader.dataset)):
        iterator._partition_passes = _IteratorWatch(loader)
        checkpoints.expect_late_state()
    elif _may_split_a_fold(loader):
        iterator._partition_passes = _IteratorWatch(loader, _facts_of(loader.dataset))
    else:
        return
    iterator.__class__ = _reporting(iterator.__class__)


def _may_split_a_fold(loader: DataLoader[Any]) -> bool:
    """Whether it splits what is as long as a fold. That is right if all ranks hold the same."""
    if not (FOLD_LENGTHS and are_on()) or isinstance(loader.dataset, IterableDataset):
        return False
    is_suspect = isinstance(loader.dataset, Sized) and len(loader.dataset) in FOLD_LENGTHS
    return is_suspect and guards.splitter(loader)[1] == job_world().size > 1


def _facts_of(dataset: Any) -> dict[str, object]:
    if (facts := _FACTS.get(id(dataset))) is None:
        facts = {"row count": len(dataset), agreement.SPLIT: content_digest(dataset)}
        with contextlib.suppress(TypeError):  # a list
            weakref.finalize(dataset, _FACTS.pop, id(dataset), None)
            _FACTS[id(dataset)] = facts
    return facts


@functools.cache
def _reporting(kind: Any) -> type:
    def deliver(self: Any) -> object:
        passes = self._partition_passes
        if passes.refusal is not None:  # an error in iter() would be hidden by Lightning's own
            raise RuntimeError(passes.refusal)
        try:
            batch = kind.__next__(self)
        except StopIteration:
            passes.ending(self)
            raise
        passes.delivering(self)
        return batch

    return type(kind.__name__, (kind,), {"__next__": deliver})


def _names_some_rows(sampler: object, dataset: Any) -> bool:
    """Whether it stands for a Subset, as in the usual split into training and validation."""
    kinds = SubsetRandomSampler, range, list, np.ndarray, torch.Tensor
    return isinstance(sampler, kinds) and len(sampler) < len(dataset)


class _IteratorWatch:
    """Follows a stock iterator, which persistent workers keep for several passes."""

    def __init__(self, loader: DataLoader[object], facts: dict[str, object] | None = None) -> None:
        self._facts = facts  # of a dataset that shows no fold
        batches: Any = loader.batch_sampler
        self._dataset = loader.dataset
        self._sampler: Any = loader.sampler
        if batches is not None:  # any but torch's own may do anything with its sampler
            self._sampler = batches.sampler if type(batches) is BatchSampler else None
        self.refusal = guards.second_split(loader)
        if self.refusal is None and _names_some_rows(self._sampler, loader.dataset):
            self.refusal = guards.wrong_choice(loader.dataset, "sampler of some indices")
        self._check = agreement.Check(None, "")
        self._steps = 0
        self._step = -1

    def delivering(self, iterator: _BaseDataLoaderIter) -> None:
        before, self._step = self._step, iterator._num_yielded
        if self._step != before + 1:
            self._steps = len(iterator) if isinstance(self._sampler, Sized) else self._step
            self._check = self._begin()
        if self._step == self._steps:
            if self._facts is None:
                usage.note_pass(self._dataset, self._indices())
            self._check.finish()
        else:
            self._check.poll()

    def ending(self, iterator: _BaseDataLoaderIter) -> None:
        if iterator._num_yielded:
            self._check.finish()
        else:  # other ranks may have a row or a batch more
            self._begin()

    def _begin(self) -> agreement.Check:
        if self._facts is not None:
            return agreement.begin(job_world(), self._facts, None)
        if guards.is_fold_sampler(self._sampler):
            world, facts, epoch = self._sampler._pass_facts()
            last = self._sampler._cursor.last  # which workers may have read to its end
            return agreement.begin(world, facts, None if epoch is None else last.epoch)
        if type(self._sampler) in (SequentialSampler, RandomSampler):
            for fold in (held.fold for held in folds_in(self._dataset) if held.fold is not None):
                return agreement.begin_over(spec_of(fold))
        return agreement.Check(None, "")

    def _indices(self) -> ArrayLike | None:
        sampler: Any = self._sampler
        if guards.is_fold_sampler(sampler):
            return sampler._cursor.last.delivered(usage.FIRST)  # type: ignore[no-any-return]
        is_fixed = type(sampler) is DistributedSampler and not sampler.shuffle
        if is_fixed or type(sampler) in (SequentialSampler, range, list, Fold):
            first = list(islice(sampler, usage.FIRST))
            return first if all(type(index) is int for index in first) else None
        return None
