"""The progress bar of a load, and its one word about idle cores."""

from __future__ import annotations

import sys
import time

from tqdm import tqdm

from partition._order.world import local_rank

_LONG = 10.0  # seconds


class Progress:
    def __init__(self, count: int, is_shown: bool | None, idle_cores: int) -> None:
        """`idle_cores` is how many the load could use, if it has been given only one."""
        delay = 0 if is_shown else 2
        if is_shown is None:
            is_shown = sys.stderr is not None and sys.stderr.isatty()
        self._bar = None
        if is_shown and local_rank() == 0:
            self._bar = tqdm(total=count, desc="Preloading", unit=" rows", delay=delay)
        self.is_shown = self._bar is not None
        self._cores, self._start = idle_cores, (time.monotonic(), time.process_time())

    def reach(self, done: int) -> None:
        if self._bar is None:
            return
        self._bar.update(max(0, done - self._bar.n))
        if self._cores > 1 and (spent := time.monotonic() - self._start[0]) > _LONG:
            busy = (time.process_time() - self._start[1]) / spent
            option = f"threads={4 * self._cores}" if busy < 0.5 else f"num_workers={self._cores}"
            if busy < 0.7 * self._cores:  # else `load` has threads of its own
                advice = f"Only {busy:.1f} of {self._cores} cores are busy. Try {option}."
                self._bar.write(advice, sys.stderr)
            self._cores = 0

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
