"""One pass of a FoldLoader: from the cursor's indices to batches in the caller's hands.

Random numbers are drawn when a stock loader would draw them, since dropout's masks come after.
"""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import psutil
import torch

from partition._order.cursor import Cursor
from partition._order.sampler_cursor import SamplerCursor, SamplerPass
from partition._serve.batcher import Batcher, Run, runs, single
from partition._serve.pinning import can_pin, pinned_ahead
from partition._serve.windows import fetched_ahead
from partition._serve.workers import WORTH_SHARING, Workers
from partition._system.pages import trim_heap

_WORTH_A_WORKER = 1 << 20  # gathering less takes less time than receiving it from a worker would


class Delivery:
    def __init__(self) -> None:
        self._workers: Workers | None = None  # if they persist
        self._has_seeded = False
        self._newest: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Delivery, ()

    def start(self, loader: Any, cursor: Cursor | SamplerCursor) -> Iterator[Any]:
        is_new = not (self._has_seeded and loader.persistent_workers)
        self._has_seeded, current = True, None
        if isinstance(cursor, SamplerCursor) and cursor.resume is None:
            if not loader.num_workers:
                current = cursor.begin()
            elif is_new:
                iter(cursor.sampler)  # as a stock loader with workers does, to no purpose
        source = loader.generator or torch.default_generator
        generator = torch.Generator(source.device).set_state(source.get_state())
        if is_new and not cursor.resumes_inside:  # where the run that was saved drew nothing
            torch.empty((), dtype=torch.int64, device=source.device).random_(generator=source)
        if isinstance(cursor, Cursor):
            return self._own_order(loader, cursor, generator)
        batches = self._users_order(loader, cursor, current, generator)
        if loader.num_workers and cursor.resume is None:
            next(batches)  # a stock loader's workers start to read the sampler now
            return batches
        return islice(batches, 1, None)

    def _own_order(self, loader: Any, cursor: Cursor, generator: Any) -> Iterator[Any]:
        # This runs at the first next(), since frameworks may call iter() before set_epoch().
        if loader.batch_size is None and loader.batch_sampler is not None:
            yield from self._uncounted(loader, generator)
            return
        current, holder, size = cursor.begin(), cursor.holder, loader.batch_size or 1
        if holder.length > 1 << 18:
            trim_heap()  # the whole order was needed for a moment
        order = current.order
        if loader.drop_last:
            kept = order.indices[: len(order.indices) - len(order.indices) % size]
            order = current.order = order._replace(
                indices=kept, longest=order.longest - order.longest % size
            )
        current.is_counted, current.is_ordered = True, _is_ordered(loader)
        steps = -(-len(order.indices) // size) if order.edges is None else len(order.edges) - 1
        batcher = _batcher(loader)
        workers = self._workers_for(loader, batcher, len(order.indices) / max(1, steps), generator)
        # Where random numbers may be drawn, each batch must go to the worker that stock's would.
        rows = batcher.rows_at_once()
        if workers is not None:
            # Padding and wider types make a batch several times as large as its stored rows.
            room = WORTH_SHARING // (8 if batcher.is_padded else 2)
            rows = batcher.rows_in(room) if workers.batcher.is_pure else 1
        parts = runs(order, size, rows)
        remote = _remote(batcher)
        batches = self._batches(
            loader,
            batcher,
            workers,
            fetched_ahead(parts, batcher, lambda: None) if remote else parts,
            True,
        )
        token = self._newest = object()
        unit, generation, expect = (
            size if order.edges is None else 1,
            current.generation,
            holder.expect,
        )
        current.unit = unit
        is_persistent = workers is not None and loader.persistent_workers
        for step in range(steps):
            expect(generation)
            if is_persistent and self._newest is not token:
                raise RuntimeError("A newer pass has taken over this loader's persistent workers.")
            for placement in remote:
                placement.check(step)
            batch = next(batches)
            current.received += unit
            yield batch
            del batch  # so that the next can have its memory
        next(batches, None)  # lets workers end
        current.received += current.left

    def _uncounted(self, loader: Any, generator: Any) -> Iterator[Any]:
        """Serve a fold through a batch sampler around its FoldSampler."""
        batcher = _batcher(loader)
        workers = self._workers_for(loader, batcher, math.inf, generator)
        generations = [(placement, placement.generation) for placement in batcher.placements]
        parts = (single(np.array(batch, np.int64)) for batch in loader.batch_sampler)
        for step, batch in enumerate(self._batches(loader, batcher, workers, parts, False)):
            generations = generations if step else [(p, p.generation) for p, _ in generations]
            for placement, generation in generations:
                placement.expect(generation)
            yield batch

    def _users_order(
        self, loader: Any, cursor: SamplerCursor, current: SamplerPass | None, generator: Any
    ) -> Generator[Any, None, None]:
        """Yield None once the pass has started, and then its batches."""
        current = current or cursor.begin()
        current.is_ordered, batcher = _is_ordered(loader), _batcher(loader)
        workers = self._workers_for(loader, batcher, loader.batch_size or 64, generator)
        parts: Iterator[Run] = map(single, current)
        if remote := _remote(batcher):
            current.is_watched = True
            parts = fetched_ahead(
                _reporting(parts, current, remote), batcher, lambda: _begun(current, remote)
            )
        elif loader.num_workers and workers is None:
            parts = _read_ahead(parts, loader.num_workers * loader.prefetch_factor)
        if loader.num_workers and workers is None:
            parts = chain(list(islice(parts, 1)), parts)
        batches = self._batches(loader, batcher, workers, parts, bool(remote or loader.num_workers))
        token = self._newest = object()
        is_persistent, first = workers is not None and loader.persistent_workers, current.received
        yield None
        for batch in batches:
            for placement in remote:
                placement.check(current.received - first)
            current.received += 1
            yield batch
            del batch
            if is_persistent and self._newest is not token:
                raise RuntimeError("A newer pass has taken over this loader's persistent workers.")
        if current.error is not None:
            raise current.error
        for placement in remote:
            placement.check(math.inf)
        current.is_over = True

    def _workers_for(
        self, loader: Any, batcher: Batcher, size: float, generator: Any
    ) -> Workers | None:
        if self._workers is None and loader.num_workers and _needs_workers(loader, batcher, size):
            workers = Workers(loader, batcher, generator)
            self._workers = workers if loader.persistent_workers else None
            return workers
        return self._workers

    def _batches(
        self,
        loader: Any,
        batcher: Batcher,
        workers: Workers | None,
        parts: Iterator[Run],
        may_look_ahead: bool,
    ) -> Iterator[Any]:
        if workers is not None:
            batches = workers.batches(parts)
        else:
            batches = chain.from_iterable(map(batcher.batches, parts))
            if loader.pin_memory and can_pin():
                batches = pinned_ahead(batches, 2 if may_look_ahead and batcher.is_pure else 0)
        is_checked = isinstance(loader.pad, Mapping) and loader.batch_transform is None
        return _with_fields(batches, loader.pad) if is_checked else batches


def _batcher(loader: Any) -> Batcher:
    is_batched = loader.batch_sampler is not None
    return Batcher(
        loader.dataset, loader.collate_fn, is_batched, loader.pad, loader.batch_transform
    )


def _is_ordered(loader: Any) -> bool:
    return not loader.num_workers or getattr(loader, "in_order", True)


def _remote(batcher: Batcher) -> list[Any]:
    remote: list[Any] = [placement for placement in batcher.placements if placement.is_remote]
    for placement in remote:
        placement.begin_pass()
    return remote


def _needs_workers(loader: Any, batcher: Batcher, size: float) -> bool:
    """Whether workers could do more than slow the batches down."""
    if not batcher.is_pure or loader.worker_init_fn is not None:
        return True
    on_disk = sum(p.store.nbytes for p in batcher.placements if p.store.segment.folder)
    return (
        batcher.row_bytes * size >= _WORTH_A_WORKER
        or on_disk > psutil.virtual_memory().available / 16
        or any(placement.needs_decoding for placement in batcher.placements)
    )


def _read_ahead(parts: Iterator[Run], count: int) -> Iterator[Run]:
    """Read a sampler when a stock loader's workers would have it read."""
    waiting = deque(islice(parts, count))
    yield Run(np.empty(0, np.int64), ())
    while waiting:
        waiting.extend(islice(parts, 1))
        yield waiting.popleft()


def _reporting(parts: Iterator[Run], current: SamplerPass, remote: list[Any]) -> Iterator[Run]:
    first = current.read
    yield from parts
    for placement in remote if current.error is not None else ():
        placement.report(current.read - first, current.error)


def _begun(current: SamplerPass, remote: list[Any]) -> None:
    if current.draws_late:
        warnings.warn(
            'This sampler draws from a global generator as it goes. With shared="job" it is read '
            "ahead, so it and the model get other numbers than under DataLoader. Give it a "
            "generator of its own.",
            stacklevel=2,
        )
    for placement in remote:
        placement.await_samplers()


def _with_fields(batches: Iterator[Any], pad: Mapping[Any, Any]) -> Iterator[Any]:
    for batch in islice(batches, 1):
        fields = batch if isinstance(batch, Mapping) else getattr(batch, "_fields", None)
        fields = fields or (
            range(len(batch))
            if isinstance(batch, list)
            else getattr(batch, "__dataclass_fields__", ())
        )
        for name in (name for name in pad if name not in fields):
            raise ValueError(
                f"pad= names the field {name!r}, but a sample has {list(fields) or 'none'}."
            )
        yield batch
    yield from batches
