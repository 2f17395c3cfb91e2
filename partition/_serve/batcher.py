"""Batcher: the batches of some indices, in one gather where possible, else from single samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import compress, islice
from typing import Any

import numpy as np
from torch._utils import ExceptionWrapper
from torch.utils.data import Dataset, default_collate, get_worker_info

from partition._load.job_placement import LEAST_WINDOW, JobPlacement
from partition._order.cursors import Run
from partition._serve.dataset import transform_of
from partition._serve.parts import Part, Parts
from partition._store.batches import Gatherer, gathered
from partition._store.block import Block
from partition._store.collate import Place, collate, collates_as_usual, has_own_collate
from partition._store.schema import interleave

_MOST_AT_ONCE = 2048
_AT_ONCE_BYTES = 1152 << 10  # what stays in the processor's cache
Caught = tuple[type[BaseException], ...]


class Failure:
    """Travels in the place of a batch that could not be made, so that the pass can go on."""

    def __init__(self, error: BaseException) -> None:
        self._errors: list[Any] = [error]
        if (worker := get_worker_info()) is not None:
            where = f"in DataLoader worker process {worker.id}"
            caught = type(error), error, error.__traceback__
            self._errors = [ExceptionWrapper(caught, where)]

    def reraise(self) -> None:
        """Raise it so that no frame keeps it, or its traceback would keep the workers alive."""
        if not isinstance(self._errors[0], ExceptionWrapper):
            raise self._errors.pop()
        try:
            self._errors.pop().reraise()
        except Exception as error:
            raise error.with_traceback(None) from None


class Batcher(Dataset[Any]):
    """Makes what a stock loader's fetcher would. To a worker it is a dataset indexed by Runs."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], object],
        is_batched: bool,
        pad: Any,
        batch_transform: Callable[[Any], object] | None,
    ) -> None:
        self.dataset = dataset
        self.parts = Parts(dataset)
        self._pad = pad
        self._is_pad_checked = not isinstance(pad, Mapping)
        self.is_padded = pad is not None
        self._is_batched = is_batched
        self._batch_transform = batch_transform
        is_default = collate_fn is default_collate
        self._collate = partial(collate, place=Place(pad)) if is_default else collate_fn
        is_plain = self.parts.is_stored and all(
            leaf.transform is None for leaf in self.parts.datasets
        )
        self.is_gathered = is_plain and is_default and is_batched and collates_as_usual()
        self.is_pure = self.is_gathered and batch_transform is None  # so it draws no random number
        self.placements = list(self.parts.placements.values())
        self.remote = [p for p in self.placements if isinstance(p, JobPlacement) and p.is_remote]
        if self.is_gathered and any(each.store.holds_only_none for each in self.placements):
            raise TypeError("Every sample is None, which makes no batch. Does load lack a return?")
        is_local = self.is_gathered and len(self.placements) == 1 and not self.remote
        self._local = self.placements[0] if is_local else None
        self._is_untouched = batch_transform is None and self._is_pad_checked
        self.row_bytes = max([1.0, *(placement.row_bytes for placement in self.placements)])

    def rows_in(self, nbytes: int) -> int:
        """Return how many rows to take together, for about `nbytes`."""
        return min(_MOST_AT_ONCE, int(nbytes / self.row_bytes)) if self.parts.is_stored else 1

    def rows_at_once(self) -> int:
        """Return how many rows to take together, if their batches are made as they are used."""
        if self.is_padded and self._local and (store := self._local.store).array_bytes:
            copied = 1 - store.array_bytes / store.nbytes  # the arrays go a batch at a time
            return self.rows_in(int(_AT_ONCE_BYTES / copied))
        if self.is_padded and self.remote:  # a window has been gathered by then
            return self.rows_in(LEAST_WINDOW)
        if self._local and self._gatherer():  # which makes no Python object for a row
            # Longer runs are faster, but two are in RAM at a time, which shows in a small store.
            rows = min(max(len(self._local.store) // 32, _MOST_AT_ONCE), 2 * _MOST_AT_ONCE)
            return min(rows, int(_AT_ONCE_BYTES / self.row_bytes))
        return self.rows_in(_AT_ONCE_BYTES)

    def _gatherer(self) -> Gatherer | None:
        gatherer = self._local.store.gatherer if self._local else None
        if gatherer and gatherer.classes and any(map(has_own_collate, gatherer.classes)):
            return None
        return gatherer

    def __getitem__(self, run: Run) -> list[object]:
        return list(self.outcomes(run))

    def outcomes(self, run: Run, caught: Caught = (Exception,)) -> Iterable[object]:
        """Give each batch of a run, or its Failure."""
        if len(run.cuts) > 1:
            return self._in_turn(run, caught)
        try:
            return (self._one_batch(run),)
        except caught as error:
            return (Failure(error),)

    def _in_turn(self, run: Run, caught: Caught) -> Iterator[object]:
        left = iter(run.cuts)
        try:
            together = self._batches(run)
        except Exception:  # each batch alone will show whose fault it is
            together = iter(())
        try:
            yield from compress(together, left)  # which counts them, and holds none
        except caught as error:
            next(left)
            yield Failure(error)
        for cut in left:
            yield from self.outcomes(self._one_of(run, cut), caught)

    def _one_of(self, run: Run, cut: slice) -> Run:
        fetched = {}
        for number, which, _ in self.parts.locate(run.indices) if run.fetched else ():
            if number in run.fetched:
                places = np.arange(len(run.indices))[which]
                is_inside = (cut.start <= places) & (places < cut.stop)
                fetched[number] = run.fetched[number].take(np.flatnonzero(is_inside))
        indices = run.indices[cut]
        return Run(indices, [slice(0, len(indices))], fetched)

    def _one_batch(self, run: Run) -> object:
        gatherer = self._gatherer()
        if gatherer and self._is_untouched and run.error is None:
            return gatherer.one(self.parts.lookup(run.indices))
        return next(self._batches(run))

    def _batches(self, run: Run) -> Iterator[object]:
        # Otherwise the dataset or `collate_fn` may make sense of a sampler's keys.
        is_sure = self.is_gathered or (self.parts.is_stored and type(run.error) is IndexError)
        if run.error is not None and is_sure:
            raise run.error
        made: Iterator[object]
        is_even = run.is_even or len(run.cuts) == 1
        if is_even and (gatherer := self._gatherer()):
            made = gatherer.several(self.parts.lookup(run.indices).reshape(len(run.cuts), -1))
        elif self.is_gathered:
            made = gathered(self._gather(run), run.cuts, Place(self._pad))
        else:
            is_stored = self.parts.is_stored and run.keys is None
            parts = self._stored(run) if is_stored else self._own(run)
            made = (self._collate(part if self._is_batched else part[0]) for part in parts)
        if not self._is_pad_checked:
            made = map(self._with_padded_fields, made)
        return made if self._batch_transform is None else _each(self._batch_transform, made)

    def _with_padded_fields(self, batch: object) -> object:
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

    def _blocks(self, run: Run) -> Iterator[tuple[Part, Block]]:
        for part in self.parts.locate(run.indices):
            block = run.fetched.get(part.number)
            if block is None:
                block = self.parts.placements[part.number].take(part.indices)
            yield part, block

    def _gather(self, run: Run) -> Block:
        parts, blocks = zip(*self._blocks(run), strict=True)
        if len(blocks) == 1:
            whole: Block = blocks[0]
            return whole
        return interleave([block.pack() for block in blocks], [part.which for part in parts])

    def _stored(self, run: Run) -> Iterator[list[Any]]:
        """Gather once, and hand out rows. Each transform runs when its batch is asked for."""
        numbers, streams = np.empty(len(run.indices), int), {}
        for part, block in self._blocks(run):
            samples, transform = block.hand_out(), transform_of(self.parts.datasets[part.number])
            streams[part.number] = samples if transform is None else _each(transform, samples)
            numbers[part.which] = part.number
        for cut in run.cuts:
            if len(streams) == 1:
                yield list(islice(streams[numbers[0]], cut.stop - cut.start))
            else:
                yield [next(streams[number]) for number in numbers[cut].tolist()]

    def _own(self, run: Run) -> Iterator[list[Any]]:
        """Have the dataset's own code make the samples, with other machines' rows at hand."""
        dataset = self.dataset
        for cut in run.cuts:
            with ExitStack() as stack:
                for number, _, own in self.parts.locate(run.indices) if run.fetched else ():
                    placement = self.parts.placements.get(number)
                    if isinstance(placement, JobPlacement) and number in run.fetched:
                        stack.enter_context(placement.at_hand(own, run.fetched[number]))
                keys = run.indices[cut].tolist() if run.keys is None else run.keys
                has_many = self._is_batched and getattr(dataset, "__getitems__", None)
                samples = dataset.__getitems__(keys) if has_many else [dataset[k] for k in keys]
            yield samples


def _each(function: Callable[[Any], object], values: Iterator[object]) -> Iterator[object]:
    """Not `map`, which would take a StopIteration of the user's for the end."""
    return (function(value) for value in values)
