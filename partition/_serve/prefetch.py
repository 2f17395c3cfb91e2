"""Fetch other machines' rows ahead of the batches that need them, in bounded windows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from partition._load.job_placement import JobPlacement
from partition._order.cursors import Run
from partition._serve.batcher import Batcher

_WINDOW_ROWS = 1 << 16
_WINDOW_BATCHES = 512
_GROWTH = 6  # a window may be this many times all before it


def with_rows(runs: Iterator[Run], batcher: Batcher, is_sent: bool) -> Iterator[Run]:
    """Yield each run with its rows. They are read ahead on this thread, by count.

    Args:
        is_sent: Whether the runs go to workers.
    """
    nbytes = max(placement.window_bytes for placement in batcher.remote)
    planned = _windows(runs, max(1, min(_WINDOW_ROWS, int(nbytes / batcher.row_bytes))))
    windows = deque(_fetched(window, batcher, is_sent) for window in islice(planned, 2))
    while windows:
        yield from windows.popleft()
        windows.extend(_fetched(window, batcher, is_sent) for window in islice(planned, 1))


def _windows(runs: Iterator[Run], most: int) -> Iterator[list[Run]]:
    """They start small and grow to `most` rows, so that the first batches come soon."""
    window: list[Run] = []
    rows = batches = earlier = 0
    for run in runs:
        window.append(run)
        rows += len(run.indices)
        batches += len(run.cuts)
        enough = min(_GROWTH * earlier, most - len(run.indices) // 2)
        if rows >= enough or batches >= _WINDOW_BATCHES:
            yield window
            earlier += rows
            window, rows, batches = [], 0, 0
    if window:
        yield window


def _fetched(runs: list[Run], batcher: Batcher, is_sent: bool) -> Iterator[Run]:
    """Ask now for the rows of a window, and return what yields its runs with them."""
    located = [batcher.parts.locate(run.indices) for run in runs]
    arrivals = {}
    for number, placement in batcher.parts.placements.items():
        wanted = [own for parts in located for n, _, own in parts if n == number and len(own)]
        if wanted and isinstance(placement, JobPlacement) and placement.is_remote:
            arrivals[number] = placement.prepare(np.concatenate(wanted))

    def arrived() -> Iterator[Run]:
        blocks = {number: arrival() for number, arrival in arrivals.items()}
        done = dict.fromkeys(blocks, 0)
        for run, parts in zip(runs, located, strict=True):
            fetched = {}
            for number, _, own in parts:
                if number in blocks and len(own):
                    block = blocks[number].take(slice(done[number], done[number] + len(own)))
                    fetched[number] = block.pack() if is_sent else block
                    done[number] += len(own)
            yield run._replace(fetched=fetched)

    return arrived()
