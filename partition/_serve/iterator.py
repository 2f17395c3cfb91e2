"""One pass of a FoldLoader, from the cursor's indices to batches in the caller's hands.

    Cursor -> indices -> prefetch -> run -> pin -> batch

A batch that cannot be made travels on as a Failure, so its error comes at its turn and ends
nothing. Random numbers are drawn when a stock loader would draw them, since dropout's come after.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader

from partition._frameworks import agreement, usage
from partition._order.cursors import Batching, Cursor, Pass
from partition._order.sampler_cursor import SamplerCursor
from partition._order.sampler_state import own_generators
from partition._serve.batcher import Batcher, Failure
from partition._serve.pinning import can_pin, pinned, pinned_ahead
from partition._serve.prefetch import with_rows
from partition._serve.workers import Workers

_END = object()


class Begun(NamedTuple):
    current: Pass
    guard: Callable[[], None]  # raises once the dataset holds other rows
    check: agreement.Check


class LoaderIterator(Iterator[Any]):
    """What `iter(loader)` returns. It does not keep the loader, which may keep it.

    Args:
        begin: Is given the opened pass at the first `next`, and may begin another, since
            frameworks call `iter` before `set_epoch`.
        has_workers: Whether workers are worth starting.
    """

    def __init__(
        self,
        loader: DataLoader[object],
        batcher: Batcher,
        cursor: Cursor,
        batching: Batching,
        begin: Callable[[Pass | None], Begun],
        has_workers: bool,
    ) -> None:
        self._batcher = batcher
        self._cursor = cursor
        self._length = partial(cursor.steps, batching)
        self._begin = begin
        self._depth = loader.num_workers * (loader.prefetch_factor or 0)  # stock's read-ahead
        self._is_ordered = not loader.num_workers or getattr(loader, "in_order", True)
        self._turns: Iterator[None] | None = None
        self._outcomes: Iterator[object] = iter(())
        self._pool: Workers | None = None
        # An order of ours can wait for the first `next`, which lets go of the last pass's first.
        self._opened = None if loader.num_workers or cursor.is_own_order else cursor.open(batching)
        if isinstance(loader._iterator, LoaderIterator):
            self._pool = loader._iterator._hand_over()
        else:
            generator = _draw_seed(loader, cursor)
            self._pool = Workers(loader, batcher, generator) if has_workers else None
        self._pins = loader.pin_memory and self._pool is None and can_pin()
        if loader.num_workers:
            self._opened = cursor.open(batching)
            if self._opened is not None:
                self._start(self._opened)

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        next(self._turns or self._first_turn())
        outcome = next(self._outcomes, _END)
        current = self._current
        if current is not self._cursor.current:
            self._cursor.return_to(current)
        if outcome is _END:
            self._end()
            raise StopIteration
        current.received += 1
        if type(outcome) is Failure:
            current.failed.append(current.received - 1)
            outcome.reraise()
        if current.received == self._steps:
            self._note_order()
        return outcome

    def _first_turn(self) -> Iterator[None]:
        self._turns = iter(())  # a pass that cannot begin is over
        begun = self._begin(self._opened)
        self._current = begun.current
        self._check = begun.check
        if begun.current is not self._opened or not self._depth:
            self._start(begun.current)
        self._opened = None
        self._steps = begun.current.expected_steps()
        self._turns = _turns(begun, self._steps, self._depth)
        return self._turns

    def _start(self, current: Pass) -> None:
        """Put the stages together."""
        batcher, workers = self._batcher, self._pool
        current.is_ordered = self._is_ordered
        current.keep_up(current.received + self._depth)
        rows = batcher.rows_at_once() if workers is None else workers.rows_at_once
        if batcher.remote:
            fetch = partial(with_rows, batcher=batcher, is_sent=workers is not None)
            runs = current.fetched_runs(rows, fetch)
        else:
            runs = current.runs(rows)
        if workers is not None:
            self._outcomes = workers.start(runs)
        elif self._pins and self._depth:
            outcomes = chain.from_iterable(map(batcher.outcomes, runs))
            self._outcomes = pinned_ahead(outcomes, min(2, self._depth))
        else:
            caught = repeat((Exception, KeyboardInterrupt))
            outcomes = chain.from_iterable(map(batcher.outcomes, runs, caught))
            self._outcomes = map(pinned, outcomes) if self._pins else outcomes

    def _end(self) -> None:
        self._turns = self._outcomes = iter(())
        self._current.end()
        self._check.finish()
        if self._current.received != self._steps:
            self._note_order()

    def _note_order(self) -> None:
        current = self._current
        first = current.delivered(usage.FIRST) if current.is_ordered else None
        usage.note_pass(self._batcher.dataset, first)

    def _hand_over(self) -> Workers | None:
        """Give persistent workers to a newer pass."""
        workers, self._pool = self._pool, None
        if workers is not None and (self._turns is None or self._outcomes is workers):
            self._turns, self._outcomes = (_taken_over() for _ in range(1)), iter(())
        return workers


def _draw_seed(loader: DataLoader[object], cursor: Cursor) -> torch.Generator:
    """Draw what a stock loader's new iterator draws. Return the generator as it was before."""
    source = loader.generator or torch.default_generator
    seed = torch.empty((), dtype=torch.int64, device=source.device)
    before = torch.Generator(source.device).set_state(source.get_state())

    def draw() -> None:
        before.set_state(source.get_state())
        seed.random_(generator=source)

    is_the_samplers = False
    if isinstance(cursor, SamplerCursor):
        is_the_samplers = source in own_generators(cursor.sampler).values()
        actions: list[Callable[[], object]] = [draw] if is_the_samplers else []
        if loader.num_workers:  # to no purpose, as a stock loader does
            actions.insert(0, partial(iter, cursor.sampler))
        cursor.before_pass(actions, is_usual=not loader.persistent_workers)
    if not (is_the_samplers or cursor.resumes_inside):  # where the saved run drew nothing
        draw()
    return before


def _turns(begun: Begun, steps: int | None, depth: int) -> Iterator[None]:
    """Do what is due before each batch. An error here is not one batch's, and ends the pass."""
    current, guard, check = begun
    last = (steps or 0) - 1
    try:
        while current.steps is not None and current.received < last:  # the common case, in short
            guard()
            check.poll()
            yield
        while True:
            current.keep_up(current.received + 1 + depth)
            if current.received != steps:
                guard()
            (check.finish if current.received == last else check.poll)()
            yield
    finally:
        current.is_left = True


def _taken_over() -> NoReturn:
    raise RuntimeError("A newer pass has taken over this loader's persistent workers.")
