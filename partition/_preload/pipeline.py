"""Pipeline: on one rank, from some of a source's rows, through `load`, to a Writer."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from partition._comm.collective import Collective
from partition._order.shuffles import Index, inverse
from partition._order.world import local_rank
from partition._preload.budget import Budget, Limits
from partition._preload.threads import in_order
from partition._sources.source import Blocks, Source, Unread
from partition._store.block import Block
from partition._store.encoding import BLOCK_BYTES, encode
from partition._store.segment import Segment
from partition._store.writer import Writer

Job = tuple[int, Any, Callable[[Any], Any] | None]  # a row, its item, and what fetches the item


@dataclass(frozen=True)
class Pipeline:
    source: Source
    load: Callable[[Any], Any] | None
    ranks: Collective
    rank: int
    limits: Limits
    folder: str | None = None  # for scratch files, if the samples need not fit in memory
    threads: int = 1
    progress: bool | None = False

    def writer(self, length: int) -> Writer:
        return Writer(Segment.create(self.folder, self.limits.tag), length)

    def run(self, rows: Index, blocks: Iterable[Block] | None = None) -> Writer:
        """Return a sample for each of `rows`. A repeated row is loaded once.

        `blocks` has the rows as the source gives them, if they have been read already.
        """
        by_row = self.source.is_sequential and self.load is None
        turns = _Turns(rows, len(self.source), by_row) if blocks is None else _Turns(rows)
        with ExitStack() as stack, ExitStack() as on_failure:
            writer = on_failure.enter_context(self.writer(len(rows)))
            if blocks is None:
                blocks = stack.enter_context(closing(self._read(turns.rows)))
            bar, budget, done = (
                stack.enter_context(self._bar(len(turns.rows))),
                self._budget(turns),
                0,
            )
            for block in stack.enter_context(closing(self._loaded(blocks, turns.rows, bar))):
                self.ranks.check()
                placed, positions = turns.place(block, done)
                done += len(block)
                bar.update(max(0, done - bar.n))
                if budget is not None:
                    budget.check(placed.sizes())
                writer.append(placed, positions)
            if len(writer) != len(rows):
                raise RuntimeError(f"Rank {self.rank} loaded {len(writer)} of {len(rows)} rows.")
            on_failure.pop_all()
        return writer

    def _read(self, rows: Index) -> Blocks:
        """Yield rows in any order, which those of a file must first be held for."""
        if not self.source.is_sequential or (rows[1:] > rows[:-1]).all():
            yield from self.source.read(rows)
            return
        room, step = self.limits.spare() if self.folder is None else None, len(rows)
        while len(rows):
            turns, done = _Turns(rows[:step], len(self.source), True), 0
            with (
                self.writer(len(turns.rows)) as held,
                closing(self.source.read(turns.rows)) as read,
            ):
                for block in read:
                    self.ranks.check()
                    held.append(*turns.place(block, done))
                    done += len(block)
                    if room is not None and held.nbytes > room and step > 1:
                        step = max(1, done // 2)  # the file is read once for each part that fits
                        break
                else:
                    yield from held.blocks()
                    rows = rows[step:]

    def _loaded(self, blocks: Iterable[Block], rows: Index, bar: tqdm[Any]) -> Blocks:
        blocks = iter(blocks)
        if (first := next(blocks, None)) is None:
            return
        if self.load is None and not isinstance(first, Unread):
            yield first
            del first
            yield from blocks
            return
        jobs, stop = _jobs(first, blocks, rows), []  # type: ignore[var-annotated]
        del first
        if self.threads == 1:
            yield from encode(self._samples(jobs, bar, stop))
            return
        size, done = 1, 0

        def work(chunk: list[Job]) -> list[Block]:
            return list(encode(self._samples(chunk, None, stop)))

        # A chunk is large enough to hide the cost of handing it over, and bounds the memory.
        chunks = iter(lambda: list(islice(jobs, size)), [])
        with closing(in_order(work, chunks, self.threads, self.ranks.check)) as results:
            try:
                for block in (block for made in results for block in made):
                    done += len(block)
                    fitting = int(BLOCK_BYTES / (block.sizes().mean() + 1))
                    size = max(
                        1, min(256, size + 1, fitting, (len(rows) - done) // (4 * self.threads))
                    )
                    yield block
            finally:
                stop.append(True)

    def _samples(
        self, jobs: Iterable[Job], bar: tqdm[Any] | None, stop: list[bool]
    ) -> Iterator[Any]:
        load, check, bar = self.load, self.ranks.check, None if bar is None or bar.disable else bar
        for row, item, fetch in jobs:
            if stop:
                return
            check()
            try:
                item = item if fetch is None else fetch(row)
                yield item if load is None else load(item)
            except Exception as error:
                stop.append(True)
                kind = MemoryError if isinstance(error, MemoryError) else RuntimeError
                cause = f"{type(error).__name__}: {error}".rstrip(": .")
                raise kind(
                    f"Rank {self.rank} could not load row {row}{_hint(item)}: {cause}."
                ) from error
            if bar is not None:
                bar.update()

    def _budget(self, turns: _Turns) -> Budget | None:
        if self.folder is not None or not self.limits.applies:
            return None
        rows = turns.rows
        is_in_file_order = (np.diff(rows[:4096]) > 0).sum() > 0.9 * len(rows[:4096])
        return Budget(
            turns.length, self.limits, partial(self._sizes, rows) if is_in_file_order else None
        )

    def _sizes(self, rows: Index, count: int) -> Index:
        some = np.sort(np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False))
        quiet = replace(self, limits=replace(self.limits, applies=False), progress=False)
        with quiet.run(some) as writer:
            return np.concatenate([block.sizes() for block in writer.blocks()])

    def _bar(self, count: int) -> tqdm[Any]:
        is_shown = self.progress
        if is_shown is None:
            is_shown = sys.stderr is not None and sys.stderr.isatty()
        options = {"desc": "Preloading", "unit": " rows", "delay": 0 if self.progress else 2}
        return tqdm(total=count, disable=not (is_shown and local_rank() == 0), **options)  # type: ignore[call-overload, no-any-return]


class _Turns:
    """The order in which distinct `rows` are read, and the positions that each then fills."""

    def __init__(self, rows: Index, total: int | None = None, by_row: bool = False) -> None:
        self.rows, self.length = rows, len(rows)
        self._positions: Index | None = None
        self._turns: Index | None = None
        if total is None or (rows[1:] > rows[:-1]).all():
            return
        seen = np.zeros(total, bool)
        seen[rows] = True
        if np.count_nonzero(seen) < len(rows):
            turns: Index
            self.rows, firsts, turns = np.unique(rows, return_index=True, return_inverse=True)
            if not by_row:
                order = np.argsort(firsts)
                self.rows, turns = self.rows[order], inverse(order)[turns]
            self._positions = np.argsort(turns, kind="stable")
            self._turns = turns[self._positions]
        elif by_row:
            self._positions = np.argsort(rows)
            self.rows = rows[self._positions]

    def place(self, block: Block, first: int) -> tuple[Block, Index | None]:
        """Return the samples and positions for a block whose first row has this turn."""
        if self._positions is None:
            return block, None
        if self._turns is None:
            return block, self._positions[first : first + len(block)]
        span = slice(*np.searchsorted(self._turns, (first, first + len(block))))
        return block.take(self._turns[span] - first), self._positions[span]


def _jobs(block: Block | None, later: Iterator[Block], rows: Index) -> Iterator[Job]:
    done = 0
    while block is not None:
        for first in range(0, len(block), 1024):
            part = block.take(slice(first, first + 1024))
            numbers = rows[done + first : done + first + len(part)].tolist()
            if isinstance(part, Unread):
                yield from ((row, None, part.fetch) for row in numbers)
            else:
                yield from zip(numbers, part.samples(), [None] * len(part), strict=True)
        done += len(block)
        block = next(later, None)


def _hint(item: Any) -> str:
    """Return the text in a row that is likeliest to be its path."""
    fields = item if isinstance(item, Mapping) else {"": item}
    texts = {k: os.fspath(v) for k, v in fields.items() if isinstance(v, str | os.PathLike)}
    if not texts:
        return ""
    key = max(
        texts, key=lambda key: bool(os.path.splitext(texts[key])[1]) and " " not in texts[key]
    )
    return f" ({key}{'=' if key != '' else ''}{texts[key][:200]!r})"
