"""Batcher: the batches of some indices, in one gather where possible, else from single samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch._utils import ExceptionWrapper
from torch.utils.data import Dataset, default_collate, get_worker_info

from partition._order.cursors import Run
from partition._serve.dataset import transform_of
from partition._serve.parts import Parts
from partition._store.batches import batches
from partition._store.block import Block
from partition._store.collate import Place, collate, collates_as_usual
from partition._store.schema import interleave

_MOST_AT_ONCE = 2048
_AT_ONCE_BYTES = 576 << 10  # what stays in the processor's cache


class Failure:
    """Travels in the place of a batch that could not be made, so that the pass can go on."""

    def __init__(self, error: BaseException) -> None:
        self._errors: list[Any] = [error]
        if (worker := get_worker_info()) is not None:
            where = f"in DataLoader worker process {worker.id}"
            caught = type(error), error, error.__traceback__
            self._errors = [ExceptionWrapper(caught, where)]  # type: ignore[no-untyped-call]

    def reraise(self) -> None:
        """Raise it so that no frame keeps it, or its traceback would keep the workers alive."""
        if not isinstance(self._errors[0], ExceptionWrapper):
            raise self._errors.pop()
        try:
            self._errors.pop().reraise()
        except Exception as error:
            error.__traceback__ = None
            raise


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
        self.dataset = dataset
        self.parts = Parts(dataset)
        self._pad = pad
        self._is_pad_checked = not isinstance(pad, Mapping)
        self.is_padded = pad is not None
        self._is_batched, self._batch_transform = is_batched, batch_transform
        is_default = collate_fn is default_collate
        self._collate = partial(collate, place=Place(pad)) if is_default else collate_fn
        is_plain = self.parts.is_stored and all(
            leaf.transform is None for leaf in self.parts.datasets
        )
        self.is_gathered = is_plain and is_default and is_batched and collates_as_usual()
        self.is_pure = self.is_gathered and batch_transform is None  # so it draws no random number
        self.placements = [placement for placement in self.parts.placements if placement]
        self.remote: list[Any] = [each for each in self.placements if each.is_remote]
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
        return list(self.outcomes(run))

    def outcomes(
        self, run: Run, caught: tuple[type[BaseException], ...] = (Exception,)
    ) -> Iterator[Any]:
        """Yield each batch of a run, or its Failure."""
        together = None
        if len(run.cuts) > 1:
            with suppress(Exception):  # each batch alone will show whose fault it is
                together = self._batches(run)
        for cut in run.cuts:
            try:
                yield next(together or self._batches(self._one_of(run, cut)))
            except caught as error:
                together = None
                yield Failure(error)

    def refusal(self, run: Run) -> Exception | None:
        """Return a run's error, unless the dataset or `collate_fn` may make sense of its keys."""
        is_sure = self.is_gathered or (self.parts.is_stored and type(run.error) is IndexError)
        return run.error if is_sure else None

    def _one_of(self, run: Run, cut: slice) -> Run:
        if len(run.cuts) == 1:
            return run
        fetched = {}
        for number, which, _ in self.parts.locate(run.indices) if run.fetched else ():
            if number in run.fetched:
                places = np.arange(len(run.indices))[which]
                is_inside = (cut.start <= places) & (places < cut.stop)
                fetched[number] = run.fetched[number].take(np.flatnonzero(is_inside))
        indices = run.indices[cut]
        return Run(indices, [slice(0, len(indices))], fetched)

    def _batches(self, run: Run) -> Iterator[Any]:
        if run.error is not None and (error := self.refusal(run)):
            raise error
        made: Iterator[Any]
        if len(run.cuts) == 1 and self._local and (gather := self._local.store.gather):
            made = iter([gather(self.parts.in_dataset(run.indices))])
        elif self.is_gathered:
            made = batches(self._gather(run), run.cuts, self._pad)
        else:
            is_stored = self.parts.is_stored and run.keys is None
            parts = self._stored(run) if is_stored else self._own(run)
            made = (self._collate(part if self._is_batched else part[0]) for part in parts)
        if not self._is_pad_checked:
            made = map(self._with_padded_fields, made)
        # Not map(), which would take a StopIteration of the user's for the end of the run.
        return made if self._batch_transform is None else (self._batch_transform(b) for b in made)

    def _with_padded_fields(self, batch: Any) -> Any:
        """Raise if `pad=` names a field that the first batch lacks."""
        if not self._is_pad_checked:
            if isinstance(batch, list):
                fields = list(range(len(batch)))
            else:
                names = getattr(batch, "_fields", getattr(batch, "__dataclass_fields__", ()))
                fields = list(batch if isinstance(batch, Mapping) else names)
            for name in (name for name in self._pad if name not in fields):
                raise ValueError(
                    f"pad= names the field {name!r}, but a sample has {fields or 'none'}."
                )
            self._is_pad_checked = True
        return batch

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
        blocks, transforms = self._blocks(run), list(map(transform_of, self.parts.datasets))
        if isinstance(blocks[0][1], slice):
            samples, transform = blocks[0][2].hand_out(), transforms[blocks[0][0]]
            for cut in run.cuts:
                own = islice(samples, cut.stop - cut.start)
                yield list(own) if transform is None else [transform(sample) for sample in own]
            return
        pairs: list[Any] = [None] * len(run.indices)
        for number, which, block in blocks:
            for place, sample in zip(which.tolist(), block.samples(), strict=True):
                pairs[place] = transforms[number], sample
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
                indices = run.indices[cut].tolist() if run.keys is None else run.keys
                has_many = self._is_batched and getattr(dataset, "__getitems__", None)
                samples = (
                    dataset.__getitems__(indices) if has_many else [dataset[i] for i in indices]
                )
            yield samples
