"""Fetch other machines' rows ahead of the batches that need them, in bounded windows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from partition._serve.batcher import Batcher, Run

_WINDOW_BYTES, _WINDOW_ROWS, _WINDOW_RUNS = 3 << 20, 1 << 14, 64
_AHEAD = 2  # windows


def fetched_ahead(
    runs: Iterator[Run], batcher: Batcher, begun: Callable[[], None]
) -> Iterator[Run]:
    """Yield the runs with their rows. They are read ahead on this thread, by count and not by time.

    `begun` is called once the first windows have been read, while the network is still free.
    """
    planned = _windows(runs, max(1, min(_WINDOW_ROWS, int(_WINDOW_BYTES / batcher.row_bytes))))
    first = list(islice(planned, _AHEAD + 1))
    begun()
    windows = deque(_Window(window, batcher).runs() for window in first)
    while windows:
        yield from windows.popleft()
        windows.extend(_Window(window, batcher).runs() for window in islice(planned, 1))


def _windows(runs: Iterator[Run], most: int) -> Iterator[list[Run]]:
    """Each is as large as all before it, up to `most` rows, so that the first batches come soon."""
    window, rows, earlier = list[Run](), 0, 0
    for run in runs:
        window.append(run)
        rows += len(run.indices)
        if rows >= min(earlier, most - len(run.indices) // 2) or len(window) == _WINDOW_RUNS:
            yield window
            window, rows, earlier = [], 0, earlier + rows
    if window:
        yield window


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
