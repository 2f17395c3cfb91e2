"""Trainer's evaluation, with each row once and its predictions in the order of the source."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, Dataset

from partition._frameworks import agreement, guards
from partition._order.fold import spec_of
from partition._order.held import split_among
from partition._order.shuffles import Index
from partition._serve.loader import FoldLoader
from partition._serve.parts import fold_of
from partition._serve.row_maps import row_map_of, source_rows
from partition.integrations._accelerator import batch_share, data_parallel, from_all, peers
from partition.integrations._gathering import GatheredLoader, Values


class Evaluation(GatheredLoader):
    """Batches that are as many on every rank. Over a whole dataset, a step is a run of rows.

    Where the ranks' rows do not come out even, the last step is one sample a rank. Padding then
    shares no batch with a real row, whose loss it would change.
    """

    def __init__(
        self, dataset: Dataset[Values], size: int, accelerator: Accelerator, **options: object
    ) -> None:
        assert isinstance(dataset, Sized)
        rows = row_map_of(dataset, shuffle=False)
        spec = self._spec = spec_of(rows.fold)
        sharding = spec.sharding
        guards.check_world(spec.world)
        rank, world = data_parallel(spec.world, accelerator, is_movable=rows.is_whole)
        if not rows.is_whole and not sharding.length(world - 1):
            raise ValueError(
                f"To evaluate, each of the {world} ranks needs a fold with a row in it, and this "
                f"is {rows.fold}. Use partition()'s default padding."
            )
        first = rank * peers(accelerator)
        if world * peers(accelerator) != accelerator.num_processes:
            held = split_among(dataset) if world == 1 else None
            first = _first_process(
                rank, world, (sharding.identity, rows.source, spec.content, held)
            )
        size = batch_share(accelerator, size, world)
        count = sharding.count if rows.is_whole else min(sharding.count, sharding.dealt)
        even, spare = divmod(count, world)
        self._batches = [range(at, min(at + size, even)) for at in range(0, even, size)]
        self._batches += [range(even, even + 1)] if spare else []
        if rows.is_whole:
            starts = ((b.start * world + rank * len(b), len(b)) for b in self._batches)
            self._batches = [range(start, start + length) for start, length in starts]
        self._is_padded = rank >= spare > 0
        if self._is_padded:
            self._batches[-1] = range(1)
        self._step = 0
        kind = FoldLoader if rows.is_whole else DataLoader
        loader = kind(dataset, batch_sampler=self._batches, **options)  # type: ignore[arg-type]
        super().__init__(loader, accelerator, accelerator.process_index == first)

    def _steps(self) -> Iterator[tuple[Values, bool]]:
        check = agreement.begin_over(self._spec)
        for self._step, batch in enumerate(self.base_dataloader):  # noqa: B020
            if is_last := self._step == len(self) - 1:
                check.finish()
            yield batch, is_last

    def _batch(self) -> tuple[range, range]:
        return self._batches[self._step], range(self._is_padded and self.end_of_dataloader)


def _first_process(rank: int, size: int, data: object) -> int:
    """Return the first process that has this rank, in a world that the user chose. Collective."""
    pooled = from_all((rank, size, data))
    ranks = [theirs[0] for theirs in pooled]
    if set(ranks) != set(range(size)) or any(theirs[1:] != (size, data) for theirs in pooled):
        raise ValueError(
            f"To evaluate, the processes must hold all {size} folds of one dataset, but they hold "
            f"folds {ranks}, or of different data. Give each the whole source, and leave out "
            "partition()'s rank= and world_size=, or pass the data-parallel group as "
            "process_group=."
        )
    return ranks.index(rank)


def source_order(loader: GatheredLoader) -> Index:
    """Return what sorts the samples of the noted steps, as gathered, by row. Collective."""
    steps = loader.noted or []
    rows: Index = np.fromiter((index for step in steps for index in step), np.int64)
    if fold_of(loader.dataset) is not None:
        rows = source_rows(loader.dataset, rows)
    numbers = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    numbers, rows = (torch.cat(loader.pooled(torch.tensor(own))).numpy() for own in (numbers, rows))
    return np.argsort(rows[np.argsort(numbers, kind="stable")], kind="stable")


def reordered(gathered: Values, order: Index) -> Values:
    """Put the gathered steps in that order, where they form one array."""
    return recursively_apply(
        lambda held: held[order],
        gathered,
        test_type=lambda held: isinstance(held, np.ndarray) and held.shape[:1] == order.shape,
    )
