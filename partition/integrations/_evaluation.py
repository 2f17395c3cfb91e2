"""Trainer's evaluation, with each row once and its predictions in the order of the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from partition._frameworks import agreement
from partition._frameworks.ranks import from_all
from partition._order.fold import FoldSpec
from partition._order.shuffles import Index
from partition.integrations._gathering import are_tensors, gather_objects, gather_tensors


def in_source_order(gathered: Any, rows: Index) -> Any:
    """Sort the gathered steps by their rows, where they form one array."""
    order = np.argsort(rows, kind="stable")
    return recursively_apply(
        lambda held: held[order],
        gathered,
        test_type=lambda held: isinstance(held, np.ndarray) and held.shape[:1] == order.shape,
    )


def ranks_of_all(rank: int, size: int, rows: object) -> list[int]:
    """Return each process's rank in a world that the user chose. Collective.

    Args:
        rows: What tells one dataset from another.
    """
    pooled = from_all((rank, size, rows))
    ranks = [theirs[0] for theirs in pooled]
    if set(ranks) != set(range(size)) or any(theirs[1:] != (size, rows) for theirs in pooled):
        raise ValueError(
            f"To evaluate, the processes must hold all {size} folds of one dataset, but they hold "
            f"folds {ranks}, or of different data. Give each the whole source, and leave out "
            "partition()'s rank= and world_size=, or pass the data-parallel group as "
            "process_group=."
        )
    return ranks


class Steps:
    """Evaluation batches, as many on every rank.

    Where the ranks' rows do not come out even, the last step is one sample a rank. Padding then
    shares no batch with a real row, whose loss it would change.

    Args:
        count, size: Of all rows, and of a batch.
        rank, ranks: The data-parallel rank of this process, and of each.
        is_whole: Whether every rank has all rows, so that a step can be a run of them.
    """

    def __init__(self, count: int, size: int, rank: int, ranks: list[int], is_whole: bool) -> None:
        self._count, self._rank, self._ranks, self.is_whole = count, rank, ranks, is_whole
        world = self._world = len(set(ranks))
        self._firsts = {rank: process for process, rank in reversed(list(enumerate(ranks)))}
        even, spare = divmod(count, world)
        edges = [*range(0, even, size), even, *[even + 1] * bool(spare)]
        self._spans = [range(*pair) for pair in pairwise(edges)]

    def __len__(self) -> int:
        return len(self._spans)

    def _places(self, span: range, rank: int) -> range:
        """Return a rank's places in the list of all rows. Padding has none."""
        first, last = span.start * self._world, min(span.stop * self._world, self._count)
        if self.is_whole:
            return range(first, last)[rank * len(span) : (rank + 1) * len(span)]
        return range(first + rank, last, self._world)

    def __iter__(self) -> Iterator[list[int]]:
        for span in self._spans:
            places = self._places(span, self._rank)
            yield list(places if self.is_whole or not places else span) or [0]

    def kept(self, step: int) -> list[list[bool]]:
        span = self._spans[step]
        return [
            [self._firsts[rank] == process and bool(self._places(span, rank))] * len(span)
            for process, rank in enumerate(self._ranks)
        ]

    def places(self) -> Index:
        """Return the place of each row that is gathered."""
        ranks = list(dict.fromkeys(self._ranks))
        parts = (self._places(span, rank) for span in self._spans for rank in ranks)
        return np.fromiter((place for part in parts for place in part), np.int64, self._count)


class Evaluation(DataLoader[Any]):
    """A loader over Steps, with the attributes that Accelerate reads from one of its own."""

    end_of_dataloader = False
    remainder = 0

    def __init__(
        self,
        loader: DataLoader[Any],
        steps: Steps,
        spec: FoldSpec,
        accelerator: Accelerator,
        by_object: bool,
    ) -> None:
        items = steps.places() if steps.is_whole else spec.assignment().order[steps.places()]
        self.rows = spec.sharding.row_numbers(items)  # of the samples, as they are gathered
        self.base_dataloader = loader
        self._steps = steps
        self._spec = spec
        self._accelerator = accelerator
        self._by_object = by_object
        self._kept: list[list[bool]] = []

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":  # while being unpickled
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        state = self._accelerator.gradient_state
        state._add_dataloader(self)
        try:
            for step, batch in enumerate(self.base_dataloader):
                self._kept = self._steps.kept(step)
                self.end_of_dataloader = step == len(self) - 1
                if self.end_of_dataloader:
                    agreement.begin(*agreement.about(self._spec)).finish()
                yield batch
        finally:
            state._remove_dataloader(self)

    def gather(self, values: Any) -> Any:
        """Return this step's values from all ranks, for the real rows alone."""
        size = len(self._kept[0])
        if are_tensors(values) and not self._by_object:
            # Trainer repeats a loss for a full batch, however short this one is.
            own = recursively_apply(lambda tensor: tensor[:size] if tensor.ndim else tensor, values)
            return gather_tensors(self._accelerator, own, self._kept)
        return tree_map(self._gather_objects, values, is_leaf=lambda held: isinstance(held, list))

    def _gather_objects(self, values: Sequence[Any] | torch.Tensor) -> Any:
        size = len(self._kept[0])
        if not isinstance(values, torch.Tensor):
            is_rows = len(values) == size
            return gather_objects(values, self._kept) if is_rows else [*map(self.gather, values)]
        own = torch.atleast_1d(values)[:size].cpu()
        return torch.stack(gather_objects(own, self._kept)).to(values.device)
