"""Pipeline: on one rank, from some of a source's rows, through `load`, to a Writer."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch

from partition._comm.collective import Collective
from partition._load import reading
from partition._load.budget import Budget, Limits
from partition._load.fetching import Guarded
from partition._load.loading import Chunk, Loaded, Loader
from partition._load.processes import in_processes
from partition._load.progress import Progress
from partition._load.threads import Stopped, in_order
from partition._order.sharding import digest
from partition._order.shuffles import Index
from partition._sources.source import Source, Unread
from partition._store.block import Block
from partition._store.encoding import Encoder
from partition._store.writer import Home, Writer
from partition._system.limits import share_of_cores
from partition._system.segment import Segment

BATCH_ROWS = 1000  # where the blocks of a batched load must be the same on any number of ranks
# The sizes of chunks. Storing one takes the GIL several times, for which threads then wait.
_WORKER_BYTES, _THREAD_BYTES, _BATCH_BYTES = 1 << 20, 3 << 20, 16 << 20


@dataclass(frozen=True)
class Pipeline:
    source: Source
    loader: Loader
    ranks: Collective
    limits: Limits
    folder: str | None = None  # for scratch files, if the samples need not fit in memory
    threads: int = 1
    workers: int = 0
    progress: bool | None = False

    def writer(self, length: int, home: Home | None = None) -> Writer:
        return Writer(Segment.create(self.folder, self.limits.tag), length, home)

    def read(self, rows: Index) -> Generator[Block, None, None]:
        """Yield these rows in packed blocks, as the source has them."""
        plain = replace(self, loader=Loader(self.loader.fetch, None, self.loader.rank))
        with (
            closing(plain.bar(len(rows))) as bar,
            closing(plain.loaded(rows, bar, 0, None)) as results,
        ):
            yield from (loaded.block.pack() for loaded in results)

    def run(
        self, rows: Index, blocks: Iterable[Block] | None = None, home: Home | None = None
    ) -> Writer:
        """Return a sample for each of `rows`. A repeated row is loaded once.

        `blocks` has the rows as the source gives them, if they have been read already.
        """
        source, loader = self.source, self.loader
        by_row = source.is_sequential and (loader.load is None or loader.batched)
        parts: Iterable[reading.Turns] = [reading.Turns(rows)]
        if blocks is None and by_row:
            parts = reading.by_row(rows, len(source))
        elif blocks is None:
            parts = [reading.as_given(rows, len(source))]
        is_sorted = (
            by_row or (np.diff(rows[:4096]) > 0).mean(dtype=float) > 0.9 if len(rows) > 1 else False
        )
        budget = self.budget(len(rows), partial(self._sizes, rows) if is_sorted else None)
        with ExitStack() as on_failure, closing(self.bar(len(rows))) as bar:
            writer = on_failure.enter_context(self.writer(len(rows), home))
            for turns in parts:
                done = 0
                with closing(self.loaded(turns.rows, bar, len(writer), blocks)) as results:
                    for loaded in results:
                        block, positions = turns.place(loaded.block, done)
                        done += loaded.rows
                        if budget is not None:
                            budget.check(block.sizes())
                        writer.append(block, positions)
            if len(writer) != len(rows):
                raise RuntimeError(f"Rank {loader.rank} loaded {len(writer)} of {len(rows)} rows.")
            bar.reach(len(rows))
            on_failure.pop_all()
        return writer

    def loaded(
        self, rows: Index, bar: Progress, before: int, blocks: Iterable[Block] | None, run: int = 0
    ) -> Generator[Loaded, None, None]:
        """Yield what becomes of these rows, in turn. No chunk crosses a multiple of `run`."""
        pace, done = _Pace(self, len(rows), run), before
        with closing(self._chunks(rows, blocks, pace)) as chunks:
            first = next(chunks, None)
            if first is None:
                return
            is_stored = self.loader.load is None and isinstance(first.items, Block)
            every = chain([first], chunks)
            del first
            if is_stored and not self.loader.flatten:
                results: Any = (Loaded(c.first, len(c.rows), c.items, []) for c in every)
            else:
                results = self._execute(every, rows, bar, before)
            with closing(results):
                for loaded in results:
                    self.ranks.check()
                    pace.note(loaded)
                    bar.reach(done := done + loaded.rows)
                    yield loaded

    def _chunks(self, rows: Index, blocks: Any, pace: _Pace) -> Generator[Chunk, None, None]:
        source, done = self.source, 0
        with ExitStack() as stack:
            if blocks is None and self.loader.batched and source.is_table:
                for frame in stack.enter_context(closing(source.frames(rows, pace.next_size))):
                    yield Chunk(done, rows[done : done + len(frame)], frame)
                    done += len(frame)
                return
            if blocks is None and self.loader.batched:
                source.expect(rows)
                blocks = [Unread(source.fetch, rows)]
            elif blocks is None:
                room = self.limits.spare() if self.folder is None else np.inf
                read = reading.in_turn(source, rows, self.writer, room, self.ranks.check)
                blocks = stack.enter_context(closing(read))
            for block in blocks:
                start = done
                while done < start + len(block):
                    size = pace.next_size(start + len(block) - done, not isinstance(block, Unread))
                    part = (
                        block
                        if size == len(block)
                        else block.take(slice(done - start, done - start + size))
                    )
                    items = (
                        None if isinstance(part, Unread) else part.pack() if self.workers else part
                    )
                    yield Chunk(done, rows[done : done + size], items)
                    done += size

    def _execute(
        self, chunks: Iterator[Chunk], rows: Index, bar: Progress, before: int
    ) -> Iterator[Loaded]:
        loader, check = self.loader, self.ranks.check
        if not self.source.is_safe and (self.threads > 1 or loader.batched):
            loader = replace(loader, fetch=Guarded(loader.fetch, may_relax=loader.load is None))
        if self.workers:
            salt = f"{loader.rank} {digest(rows[:1024])}".encode()
            made = in_processes(
                partial(_run_whole, loader), chunks, min(self.workers, len(rows)), salt
            )
        elif self.threads > 1:
            made = in_order(
                partial(_run_whole, loader), chunks, min(self.threads, len(rows)), check
            )
        else:
            encoder, begun = Encoder(), count(before)

            def tick() -> None:
                check()
                bar.reach(next(begun))

            for chunk in chunks:
                yield from loader.run(chunk, encoder, tick if bar.is_shown else check)
            return
        with closing(made):
            yield from chain.from_iterable(made)

    def budget(self, rows: int, sample: Any, is_uneven: bool = False) -> Budget | None:
        if self.folder is not None or not self.limits.applies:
            return None
        return Budget(rows, self.limits, sample, is_uneven)

    def _sizes(self, rows: Index, count: int) -> Index:
        some = np.sort(np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False))
        quiet = replace(self, limits=replace(self.limits, applies=False), progress=False)
        with _same_random_numbers(), quiet.run(some) as writer:
            return np.concatenate([block.sizes() for block in writer.blocks()])

    def bar(self, rows: int) -> Progress:
        has_work = self.loader.load is not None or not self.source.is_safe
        is_alone = (
            has_work and self.threads == 1 and not self.workers and self.progress is not False
        )
        return Progress(rows, self.progress, share_of_cores(self.limits.ranks) if is_alone else 0)


def _run_whole(loader: Loader, chunk: Chunk, stopped: Stopped | None = None) -> list[Loaded]:
    return list(
        loader.run(chunk, Encoder(len(chunk.rows), 2 * _THREAD_BYTES), (stopped or Stopped()).check)
    )


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    yield
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


class _Pace:
    """The sizes of chunks: large enough to hide their overhead, and small enough to bound memory.

    They follow the bytes seen so far and never the clock, so that a seeded run repeats.
    """

    def __init__(self, pipeline: Pipeline, rows: int, run: int) -> None:
        loader, helpers = pipeline.loader, max(pipeline.threads, pipeline.workers)
        self._left, self._run, self._given, self._helpers = rows, run, 0, helpers
        self._is_direct = loader.load is None and not loader.flatten
        self._room = _WORKER_BYTES
        if pipeline.threads > 1:
            self._room = max(_WORKER_BYTES, _THREAD_BYTES * 4 // max(4, pipeline.threads))
        if loader.batched and loader.flatten:
            self._size, self._most, self._helpers = BATCH_ROWS, 0, 1
        elif loader.batched:
            self._size, self._most, self._room = 256, 1 << 16, _BATCH_BYTES
        else:
            self._size, self._most = (1, 256) if helpers > 1 or pipeline.workers else (2048, 0)

    def next_size(self, available: int = 1 << 62, is_block: bool = False) -> int:
        size = available if is_block and self._is_direct else self._size
        if self._helpers > 1 and size == self._size:
            size = min(size, max(1, self._left // (2 * self._helpers)))
        size = min(
            size, available, self._left, self._run - self._given % self._run if self._run else size
        )
        self._left, self._given = self._left - size, self._given + size
        return size

    def note(self, loaded: Loaded) -> None:
        if self._most and loaded.rows:
            fitting = self._room * loaded.rows // (int(loaded.block.sizes().sum()) + 1)
            self._size = max(1, min(self._most, 4 * loaded.rows + self._size // 2, fitting))
