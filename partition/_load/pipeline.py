"""Pipeline: on one rank, from some of a source's rows, through `load`, to blocks of samples."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, count
from typing import cast

import numpy as np

from partition._comm.collective import Collective
from partition._load import reading
from partition._load.apply import Apply, Chunk, Loaded
from partition._load.budget import Budget, Limits
from partition._load.processes import in_processes
from partition._load.progress import Progress
from partition._load.recording import Recording
from partition._load.threads import Result, Stopped, in_order
from partition._memo.observations import Reads
from partition._order.sharding import digest
from partition._sources.frames import FrameSource
from partition._sources.kinds import is_scanned
from partition._sources.source import Blocks, IndexedSource, ScannedSource, Source
from partition._sources.tabular import TableSource
from partition._store.block import Block
from partition._store.encoding import Encoder
from partition._store.forms import Sample
from partition._store.list_array import ListPath, note_paths, passing_lists
from partition._store.spans import Index
from partition._store.writer import BlockSpool, Parcel
from partition._system.generators import generators_kept
from partition._system.limits import share_of_cores
from partition._system.segment import Segment

Parcels = Generator[Parcel, None, None]
Results = Generator[Loaded, None, None]


@dataclass(frozen=True)
class Pipeline:
    source: Source
    apply: Apply
    ranks: Collective
    limits: Limits
    folder: str | None = None  # for scratch files, if the samples need not fit in memory
    threads: int = 1
    workers: int = 0
    progress: bool | None = False
    recording: Recording | None = None  # of what the user's functions read, for a cache entry
    lists: list[ListPath] = field(default_factory=list)  # where samples have their file's lists

    @cached_property
    def load(self) -> Callable[[Sample], Sample] | None:
        load = self.apply.load
        if load is None:
            return None
        if isinstance(self.source, TableSource) and (paths := self.source.list_paths()):
            load = passing_lists(
                load, paths, self.lists, batched=self.apply.batched, flatten=self.apply.flatten
            )
        if self.recording is None:
            return load
        return self.recording.of(load, yields=self.apply.flatten and not self.apply.batched)

    @cached_property
    def users_fetch(self) -> Callable[[int], Sample] | None:
        """What gives a row, if that runs code of the user's, as a Dataset does."""
        if getattr(self.source, "is_thread_safe", True):
            return None
        fetch = cast(IndexedSource, self.source).__getitem__
        return fetch if self.recording is None else self.recording.of(fetch)

    def list_paths(self) -> list[ListPath]:
        """Return where samples have their file's lists. A load fills this list as it goes."""
        if self.apply.load is None and isinstance(self.source, TableSource):
            self.lists[:] = self.source.list_paths()
        return self.lists

    def scratch(self) -> Segment:
        return Segment.create(self.folder, self.limits.tag)

    def samples(self, rows: Index) -> Parcels:
        """Yield a sample for each of `rows`. Each row is loaded once, in the source's order."""
        order = reading.SourceOrder(self.source, rows)
        with closing(self.run(order.rows)) as results:
            yield from order.restore(loaded.block for loaded in results)

    def run(self, rows: Index, blocks: Iterable[Block] | None = None, run: int = 0) -> Results:
        """Yield what becomes of these rows, in turn. No result crosses a multiple of `run`.

        `blocks` has the rows as the source gives them, if they have been read already.
        """
        apply = self.apply
        pace = reading.Pace(
            len(rows), run, self.threads, self.workers, apply.batched, apply.flatten
        )
        done = 0
        with ExitStack() as stack:
            bar = stack.enter_context(closing(self._bar(len(rows))))
            results = self._stages(rows, blocks, run, pace, bar, stack) if len(rows) else ()
            for loaded in results:
                self.ranks.check()
                if self.recording is not None:
                    self.recording.require_named()
                pace.note(loaded)
                done += loaded.done
                bar.reach(done)
                yield loaded
        if done != len(rows):
            raise RuntimeError(f"Rank {apply.rank} loaded {done} of {len(rows)} rows.")

    def _stages(
        self,
        rows: Index,
        blocks: Iterable[Block] | None,
        run: int,
        pace: reading.Pace,
        bar: Progress,
        stack: ExitStack,
    ) -> Iterator[Loaded]:
        source, apply = self.source, replace(self.apply, load=self.load)
        if self.folder is None:
            apply = replace(apply, limits=self.limits)
        if apply.batched and isinstance(source, TableSource | FrameSource):
            chunks = reading.of_frames(source, rows, pace)
        elif is_scanned(source):
            if blocks is None:
                blocks = stack.enter_context(closing(self._scan(source, rows)))
            if apply.load is None and not apply.flatten and not run:
                return (Loaded(0, len(block), block, []) for block in blocks)
            chunks = reading.of_blocks(rows, blocks, pace, packs=self.workers > 0)
        else:
            indexed = cast(IndexedSource, source)
            stack.enter_context(indexed.fetching(rows))
            apply = replace(apply, fetch=self.users_fetch or indexed.__getitem__)
            if not indexed.is_thread_safe and (self.threads > 1 or apply.batched):
                guarded = reading.Guarded(apply.fetch, may_relax=apply.load is None)
                apply = replace(apply, fetch=guarded)
            chunks = reading.by_index(rows, pace)
        stack.enter_context(closing(chunks))
        return stack.enter_context(closing(self._execute(apply, chunks, rows, bar)))

    def _scan(self, source: ScannedSource, rows: Index) -> Blocks:
        if reading.is_in_order(source, rows):
            return source.scan(rows)
        return self.in_order(self.unloaded().samples(rows), len(rows))

    def unloaded(self) -> Pipeline:
        """Return the pipeline whose samples are the rows as the source gives them."""
        return replace(self, apply=Apply(None, self.apply.rank))

    def in_order(self, parcels: Parcels, length: int) -> Blocks:
        """Yield `length` rows by their positions, once all have come."""
        budgeted = self.budgeted(parcels, length)
        with closing(parcels), self.spooled(budgeted, length) as spool:
            yield from spool.blocks()

    @contextmanager
    def spooled(self, parcels: Parcels, length: int) -> Iterator[BlockSpool]:
        with closing(BlockSpool(self.scratch(), length)) as spool:
            with closing(parcels):
                for parcel in parcels:
                    spool.append(*parcel)
            yield spool

    def _execute(
        self, apply: Apply, chunks: Iterator[Chunk], rows: Index, bar: Progress
    ) -> Results:
        check = self.ranks.check
        if self.workers or self.threads > 1:
            work = partial(_run_whole, apply)
            if self.workers:
                salt = f"{apply.rank} {digest(rows[:1024])}".encode()
                made = self.in_workers(work, chunks, min(self.workers, len(rows)), salt)
            else:
                made = in_order(work, chunks, min(self.threads, len(rows)), check)
            with closing(made):
                yield from chain.from_iterable(made)
            return
        encoder = Encoder()
        begun = count()

        def tick() -> None:
            check()
            bar.reach(next(begun))

        for chunk in chunks:
            yield from apply.run(chunk, encoder, tick if bar.is_shown else check)

    def in_workers(
        self, work: Callable[[Chunk], Result], chunks: Iterator[Chunk], count: int, salt: bytes
    ) -> Generator[Result, None, None]:
        """Yield the results, and keep what the workers have found out about `load`."""
        recording = self.recording

        def work_and_findings(chunk: Chunk) -> tuple[Result, list[ListPath], Reads | None]:
            result, reads = (
                (work(chunk), None) if recording is None else recording.apart(work, chunk)
            )
            return result, self.lists, reads

        sent = in_processes(work_and_findings, chunks, count, salt, self.ranks.check)
        with closing(sent):
            for result, lists, reads in sent:
                note_paths(self.lists, lists)
                if recording is not None and reads is not None:
                    recording.reads.update(reads)
                yield result

    def budget(self, length: int, rows: Index | None = None) -> Budget | None:
        """Return what watches `length` samples. Without their `rows`, no mean size is sure."""
        if self.folder is not None:
            return None
        return Budget(length, self.limits, None if rows is None else partial(self._sizes, rows))

    def budgeted(
        self, parcels: Iterable[Parcel], length: int, rows: Index | None = None
    ) -> Parcels:
        budget = self.budget(length, rows)
        for block, positions in parcels:
            if budget is not None and len(block):
                budget.check(block.sizes())
            yield block, positions

    def _sizes(self, rows: Index, count: int) -> Index:
        some = np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False)
        with generators_kept():
            parcels = replace(self, progress=False).samples(some)
            return np.concatenate([block.sizes() for block, _ in parcels])

    def _bar(self, rows: int) -> Progress:
        is_alone = (self.load or self.users_fetch) and self.threads == 1 and not self.workers
        cores = share_of_cores(self.limits.ranks) if is_alone and self.progress is not False else 0
        return Progress(rows, self.progress, cores)


def _run_whole(apply: Apply, chunk: Chunk, stopped: Stopped | None = None) -> list[Loaded]:
    encoder = Encoder(len(chunk.rows), 2 * reading.THREAD_BYTES)
    return list(apply.run(chunk, encoder, (stopped or Stopped()).check))
