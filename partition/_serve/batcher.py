"""Batcher: the batches of some indices, in one gather where possible, else from single samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

from torch.utils.data import Dataset, default_collate

from partition._order.schedule import Order
from partition._order.shuffles import Index
from partition._serve.parts import Parts
from partition._store.batches import batches
from partition._store.block import Block
from partition._store.collate import Place, collate
from partition._store.schema import interleave

_MOST_AT_ONCE = 2048
_AT_ONCE_BYTES = 576 << 10  # what stays in the processor's cache


class Run(NamedTuple):
    """The indices of a few batches, and each batch's part of them."""

    indices: Index
    cuts: Sequence[slice]
    fetched: Mapping[int, Block] = {}  # by dataset, the rows that came from other machines


@lru_cache(maxsize=8)
def _cuts(count: int, size: int) -> list[slice]:
    return [slice(at, at + size) for at in range(0, count, size)]


def single(indices: Index) -> Run:
    return Run(indices, (slice(0, len(indices)),))


def runs(order: Order, size: int, rows: int) -> Iterator[Run]:
    """Cut an order into runs of whole batches, of about `rows` in all."""
    indices, edges = order.indices, order.edges
    if edges is None:
        step = size * max(1, rows // size)
        for at in range(0, len(indices), step):
            yield Run(part := indices[at : at + step], _cuts(len(part), size))
        return
    step = max(1, rows * (len(edges) - 1) // max(1, len(indices)))
    for at in range(0, len(edges) - 1, step):
        own = edges[at : at + step + 1]
        yield Run(
            indices[own[0] : own[-1]], [slice(*pair) for pair in pairwise((own - own[0]).tolist())]
        )


class Batcher(Dataset[Any]):
    """Makes what a stock loader's fetcher would. To a worker it is a dataset indexed by Runs."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        is_batched: bool,
        pad: Any,
        batch_transform: Callable[[Any], Any] | None,
    ) -> None:
        self.dataset, self.parts, self._pad = dataset, Parts(dataset), pad
        self.is_padded = pad is not None
        self._is_batched, self._batch_transform = is_batched, batch_transform
        is_default = collate_fn is default_collate
        self._collate = partial(collate, place=Place(pad)) if is_default else collate_fn
        is_plain = self.parts.is_stored and all(
            leaf.transform is None for leaf in self.parts.datasets
        )
        self.is_gathered = is_plain and is_default and is_batched
        self.is_pure = self.is_gathered and batch_transform is None  # so it draws no random number
        self.placements = [placement for placement in self.parts.placements if placement]
        if self.is_gathered and any(each.store.holds_only_none for each in self.placements):
            raise TypeError("Every sample is None, which makes no batch. Does load lack a return?")
        is_local = self.is_gathered and self.parts.is_chain and not self.placements[0].is_remote
        self._local = self.placements[0] if is_local else None
        self.row_bytes = max([1.0, *(placement.row_bytes for placement in self.placements)])

    def rows_in(self, nbytes: int) -> int:
        """Return how many rows to take together, for about `nbytes`."""
        return min(_MOST_AT_ONCE, int(nbytes / self.row_bytes)) if self.parts.is_stored else 1

    def rows_at_once(self) -> int:
        """Return how many rows to take together, if their batches are made as they are used."""
        if self.is_gathered and self.is_padded and len(self.placements) == 1:
            store, is_here = self.placements[0].store, not self.placements[0].is_remote
            if is_here and store.array_bytes:  # these are copied a batch at a time
                copied = (store.nbytes - store.array_bytes) / store.nbytes
                return self.rows_in(int(_AT_ONCE_BYTES / copied))
        return self.rows_in(_AT_ONCE_BYTES)

    def __getitem__(self, run: Run) -> list[Any]:
        return list(self.batches(run))

    def batches(self, run: Run) -> Iterator[Any]:
        if not run.cuts:
            return iter(())
        made: Iterator[Any]
        if len(run.cuts) == 1 and self._local and (gather := self._local.store.gather):
            made = iter([gather(self.parts.in_dataset(run.indices))])
        elif self.is_gathered:
            made = batches(self._gather(run), run.cuts, self._pad)
        else:
            parts = self._stored(run) if self.parts.is_stored else self._own(run)
            made = (self._collate(part if self._is_batched else part[0]) for part in parts)
        # Not map(), which would take a StopIteration of the user's for the end of the run.
        return made if self._batch_transform is None else (self._batch_transform(b) for b in made)

    def _blocks(self, run: Run) -> list[tuple[int, Any, Block]]:
        placements: Any = self.parts.placements
        return [
            (
                number,
                which,
                run.fetched[number] if number in run.fetched else placements[number].take(own),
            )
            for number, which, own in self.parts.locate(run.indices)
        ]

    def _gather(self, run: Run) -> Block:
        blocks = self._blocks(run)
        if isinstance(blocks[0][1], slice):
            return blocks[0][2]
        return interleave([block.pack() for *_, block in blocks], [which for _, which, _ in blocks])

    def _stored(self, run: Run) -> Iterator[list[Any]]:
        """Gather once, and hand out rows. Each transform runs when its batch is asked for."""
        blocks, datasets = self._blocks(run), self.parts.datasets
        if isinstance(blocks[0][1], slice):
            samples, transform = blocks[0][2].hand_out(), datasets[blocks[0][0]].transform
            for cut in run.cuts:
                own = islice(samples, cut.stop - cut.start)
                yield list(own) if transform is None else [transform(sample) for sample in own]
            return
        pairs: list[Any] = [None] * len(run.indices)
        for number, which, block in blocks:
            for place, sample in zip(which.tolist(), block.samples(), strict=True):
                pairs[place] = datasets[number].transform, sample
        for cut in run.cuts:
            yield [
                sample if transform is None else transform(sample)
                for transform, sample in pairs[cut]
            ]

    def _own(self, run: Run) -> Iterator[Any]:
        dataset, placements = self.dataset, list[Any](self.parts.placements)
        for cut in run.cuts:
            with ExitStack() as stack:
                for number, _, own in self.parts.locate(run.indices) if run.fetched else ():
                    if number in run.fetched:
                        stack.enter_context(placements[number].at_hand(own, run.fetched[number]))
                indices = run.indices[cut].tolist()
                has_many = self._is_batched and getattr(dataset, "__getitems__", None)
                samples = (
                    dataset.__getitems__(indices) if has_many else [dataset[i] for i in indices]
                )
            yield samples
