"""A user's own sampler under Accelerate: split among the ranks as there, unless it is split."""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler

from partition._system.generators import generators_kept
from partition.integrations._accelerator import from_all

_ENOUGH = 16  # batches, to tell two orders apart
_CHANGING = (
    *(torch.Generator, np.random.Generator, np.random.RandomState, random.Random),
    *(torch.Tensor, np.ndarray, Iterator),
)


def is_split(batches: object, peers: int) -> bool:
    """Whether a batch sampler gives the ranks different rows already. Collective.

    Args:
        peers: How many neighbouring processes must get the same rows.
    """
    orders = from_all(_first_batches(batches))
    if any(order != orders[rank - rank % peers] for rank, order in enumerate(orders)):
        raise RuntimeError(
            "The sampler gives tensor- or context-parallel peers different rows. Make it with the "
            "rank and size of the data-parallel group, or leave it out and build the dataset with "
            "fold=partition(source, process_group=...)."
        )
    return any(order != orders[0] for order in orders)


def _copied(value: object, is_sampler: bool = False) -> Any:
    """Copy what a pass may change. A dataset or a model that a sampler refers to stays shared."""
    is_sampler = is_sampler or isinstance(value, Sampler)
    if isinstance(value, _CHANGING) and not isinstance(value, Sampler):
        return copy.deepcopy(value)
    if isinstance(value, list):
        return list(value if value and isinstance(value[0], Number) else map(_copied, value))
    if not (is_sampler or isinstance(value, dict | set | deque)):
        return value
    twin = copy.copy(value)
    parts = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
    for name, held in list(parts.items()):
        parts[name] = _copied(held, "sampler" in f"{name} {type(held).__name__}".lower())
    return twin


def _first_batches(batches: Any) -> list[list[int]]:
    """Run a copy of the sampler, with the global generators alike on every rank."""
    try:
        trial = _copied(batches, is_sampler=True)
    except TypeError as error:
        raise TypeError(
            f"The sampler cannot be copied ({error}), to see whether it gives each rank rows of "
            "its own. Pass a list, or an object whose __iter__ starts afresh."
        ) from None
    with generators_kept(seed=0):
        return [list(map(int, batch)) for batch in islice(trial, _ENOUGH)]


class Shard:
    """This rank's batches of a batch sampler, and how much of each is not padding.

    Args:
        split: Puts Accelerate's BatchSamplerShard around one. None keeps every batch.
    """

    def __init__(self, batches: Any, split: Callable[[Any], Any] | None) -> None:
        self.batch_sampler, self._split = batches, split
        self.batch_size = getattr(batches, "batch_size", None)
        self.steps: list[tuple[int, int]] = []  # of this pass: each one's size, and its real rows

    def _with_epochs(self) -> list[Any]:
        parts = self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        return [part for part in parts if hasattr(part, "set_epoch")]

    @property
    def epoch(self) -> int | None:
        return next((part.epoch for part in self._with_epochs() if hasattr(part, "epoch")), None)

    def set_epoch(self, epoch: int) -> None:
        for part in self._with_epochs():
            part.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._split(self.batch_sampler) if self._split else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        steps = self.steps = []
        for batch, real in self._dealt(self._split) if self._split else self._kept():
            steps.append((len(batch), max(0, min(real, len(batch)))))
            yield batch

    def _dealt(self, split: Callable[[Any], Any]) -> Iterator[tuple[Any, int]]:
        measured = _Measured(self.batch_sampler)
        shard = split(measured)
        rank, size = shard.process_index, shard.num_processes
        for step, batch in enumerate(shard):
            if shard.split_batches:
                yield batch, measured.sizes[step] - rank * (shard.batch_size // size)
            else:
                yield batch, sum(measured.sizes[step * size + rank :][:1])

    def _kept(self) -> Iterator[tuple[Any, int]]:
        sampler: Any = getattr(self.batch_sampler, "sampler", None)
        is_known = type(self.batch_sampler) is BatchSampler and type(sampler) is DistributedSampler
        left = (
            len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) if is_known else 0
        )
        for batch in map(list, self.batch_sampler):
            yield batch, left if is_known else len(batch)
            left -= len(batch)


class _Measured:
    """A batch sampler that notes its batches' sizes, before the last is filled up."""

    def __init__(self, batches: Any) -> None:
        self._batches, self.sizes = batches, list[int]()
        self.batch_size = getattr(batches, "batch_size", None)
        self.drop_last = getattr(batches, "drop_last", False)

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in map(list, self._batches):
            self.sizes.append(len(batch))
            yield batch
