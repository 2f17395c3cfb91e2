"""Fetch other machines' rows ahead of the batches that need them, in bounded windows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from partition._serve.batcher import Batcher, Run

_WINDOW_BYTES, _WINDOW_ROWS, _WINDOW_RUNS = 3 << 20, 1 << 14, 64
_AHEAD = 2  # windows


def fetched_ahead(
    runs: Iterator[Run], batcher: Batcher, begun: Callable[[], None]
) -> Iterator[Run]:
    """Yield the runs with their rows. They are read ahead on this thread, by count and not by time.

    `begun` is called when the first windows are on their way.
    """
    most, size = max(1, min(_WINDOW_ROWS, int(_WINDOW_BYTES / batcher.row_bytes))), 1
    windows: deque[Iterator[Run]] = deque()
    is_first = True
    while True:
        while len(windows) <= _AHEAD and (window := _next_window(runs, min(size, most))):
            windows.append(_Window(window, batcher).runs())
            size = 4 * sum(len(run.indices) for run in window)  # the first is small, to start soon
        if is_first:
            begun()
        if not windows:
            return
        is_first = False
        yield from windows.popleft()


def _next_window(runs: Iterator[Run], rows: int) -> list[Run]:
    window: list[Run] = []
    while rows > 0 and len(window) < _WINDOW_RUNS and (run := next(runs, None)) is not None:
        window.append(run)
        rows -= len(run.indices)
    return window


class _Window:
    def __init__(self, runs: list[Run], batcher: Batcher) -> None:
        placements: list[Any] = batcher.parts.placements
        self._runs, self._wanted, indices = runs, [], dict[int, list[Any]]()
        for run in runs:
            found = batcher.parts.locate(run.indices)
            remote = [(n, own) for n, _, own in found if placements[n] and placements[n].is_remote]
            self._wanted.append([(number, len(own)) for number, own in remote])
            for number, own in remote:
                indices.setdefault(number, []).append(own)
        self._arrivals = {
            n: placements[n].prepare(np.concatenate(own)) for n, own in indices.items()
        }

    def runs(self) -> Iterator[Run]:
        done = dict.fromkeys(self._arrivals, 0)
        for run, wanted in zip(self._runs, self._wanted, strict=True):
            fetched = {}
            for number, count in wanted:
                own = slice(done[number], done[number] + count)
                fetched[number] = self._arrivals[number]().take(own).pack()
                done[number] += count
            yield run._replace(fetched=fetched)
