"""Fetch other machines' rows ahead of the batches that need them, in bounded windows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from partition._order.cursors import Pass, Run
from partition._order.shuffles import Index
from partition._serve.batcher import Batcher
from partition._store.block import Block

_WINDOW_ROWS, _WINDOW_BATCHES = 1 << 16, 512
_AHEAD = 2  # windows


def fetched_ahead(current: Pass, batcher: Batcher, rows: int, is_sent: bool) -> Iterator[Run]:
    """Yield a pass's runs with their rows. They are read ahead on this thread, by count.

    Args:
        rows: About how many a run should have.
        is_sent: Whether the runs go to workers.
    """
    remote = batcher.remote
    runs = current.runs(rows)
    is_sampled = current.steps is None
    if is_sampled:
        runs = _joined(_reported(runs, current, batcher), rows)
    nbytes = max(placement.window_bytes for placement in remote)
    planned = _windows(runs, max(1, min(_WINDOW_ROWS, int(nbytes / batcher.row_bytes))))
    first = list(islice(planned, _AHEAD + 1))
    for placement in remote if is_sampled else ():  # while the network is still free
        placement.await_samplers()
    windows = deque(_Window(window, batcher).runs(is_sent) for window in first)
    while windows:
        yield from windows.popleft()
        windows.extend(_Window(window, batcher).runs(is_sent) for window in islice(planned, 1))


def _reported(runs: Iterator[Run], current: Pass, batcher: Batcher) -> Iterator[Run]:
    """Tell the other ranks at which step this one's sampler fails."""
    step = 0
    for run in runs:
        if run.error is not None and batcher.refusal(run):
            for placement in batcher.remote:
                placement.report(step, run.error)
        yield run
        step += 1
    for placement in batcher.remote if current.error is not None else ():
        placement.report(step, current.error)


def _joined(singles: Iterator[Run], rows: int) -> Iterator[Run]:
    """Join a sampler's batches into runs of about that many rows."""
    waiting: list[Index] = []
    count = 0
    for run in singles:
        if waiting and (run.error is not None or count + len(run.indices) > rows):
            yield _run_of(waiting)
            waiting, count = [], 0
        if run.error is None:
            waiting.append(run.indices)
            count += len(run.indices)
        else:
            yield run
    if waiting:
        yield _run_of(waiting)


def _run_of(batches: list[Index]) -> Run:
    edges = accumulate(map(len, batches), initial=0)
    return Run(np.concatenate(batches), [slice(*pair) for pair in pairwise(edges)])


def _windows(runs: Iterator[Run], most: int) -> Iterator[list[Run]]:
    """Each is as large as all before it, up to `most` rows, so that the first batches come soon."""
    window: list[Run] = []
    rows = batches = earlier = 0
    for run in runs:
        window.append(run)
        rows += len(run.indices)
        batches += len(run.cuts)
        if rows >= min(earlier, most - len(run.indices) // 2) or batches >= _WINDOW_BATCHES:
            yield window
            earlier += rows
            window, rows, batches = [], 0, 0
    if window:
        yield window


class _Window:
    """Some runs, whose rows are on their way."""

    def __init__(self, runs: list[Run], batcher: Batcher) -> None:
        placements: list[Any] = batcher.parts.placements
        self._runs = runs
        self._counts: list[dict[int, int]] = []  # of each run, by dataset
        wanted: dict[int, list[Index]] = {}
        for run in runs:
            self._counts.append({})
            for number, _, own in batcher.parts.locate(run.indices):
                if len(own) and placements[number] in batcher.remote:
                    self._counts[-1][number] = len(own)
                    wanted.setdefault(number, []).append(own)
        self._arrivals: dict[int, Callable[[], Block]] = {
            number: placements[number].prepare(np.concatenate(own))
            for number, own in wanted.items()
        }

    def runs(self, is_sent: bool) -> Iterator[Run]:
        blocks = {number: arrival() for number, arrival in self._arrivals.items()}
        done = dict.fromkeys(blocks, 0)
        for run, counts in zip(self._runs, self._counts, strict=True):
            fetched = {}
            for number, count in counts.items():
                part = blocks[number].take(slice(done[number], done[number] + count))
                fetched[number] = part.pack() if is_sent else part
                done[number] += count
            yield run._replace(fetched=fetched)
