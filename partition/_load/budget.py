"""Budget: refuse a load that will not fit, early and with the figures."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from partition._order.shuffles import Index
from partition._system import limits
from partition._system.sizes import readable

_INDEX = 8  # bytes for each row of a fold
_STRIDE = 32 << 20
_FEWEST, _ENOUGH = 32, 200  # samples for a forecast
_WAYS_OUT = (
    "Use more machines; or store compressed bytes and decode them in transform=; or pass cache=DIR "
    "to keep the samples in files."
)


@dataclass(frozen=True)
class Limits:
    """`ranks` load on this machine. A late one finds what the others hold by their `tag`."""

    ranks: int
    max_memory: int | None
    tag: str
    row_peak: int  # the bytes that a row takes for a moment however small it is, in indices

    def check_rows(self, rows: int, total: int) -> None:
        """Raise if the indices of a fold alone would not fit, before any is made."""
        need = max(rows * self.row_peak, 4 * total + _INDEX * rows)
        rooms = (
            [room.available // (self.ranks if room.is_shared else 1) for room in limits.rooms()]
            if need > _STRIDE
            else []
        )
        if self.max_memory is not None and need > self.max_memory:
            has = f"max_memory allows {readable(self.max_memory)}"
        elif rooms and need > 2 * min(rooms):  # neighbours may hold theirs already
            has = f"{readable(min(rooms))} is available to it"
        else:
            return
        raise MemoryError(
            f"The data will not fit: this rank needs about {readable(need)} only to keep track of "
            f"its {rows:,} samples, but {has}. Make fewer, larger samples, such as blocks of "
            "tokens in the rows of a matrix."
        )

    def check_held(self, nbytes: int, before: int) -> None:
        """Raise if samples that nothing can forecast have filled the memory since `before`."""
        if self.max_memory is not None and nbytes > self.max_memory:
            has = f"max_memory allows {readable(self.max_memory)}"
        elif nbytes // _STRIDE == before // _STRIDE:
            return
        else:
            limit = min(limits.rooms())
            if limit.available > 2 * _STRIDE * (self.ranks if limit.is_shared else 1):
                return
            has = f"only {readable(limit.available)} is left in {limit.name}"
        raise MemoryError(
            f"The data will not fit: a row is not finished at {readable(nbytes)} of samples, and "
            f"{has}. {_WAYS_OUT}"
        )


class Budget:
    """Watches one rank write `count` samples.

    Where samples come in the order of a file, which may be sorted by size, `sample(n)` gives
    the sizes of n random ones. It is called once at most, before a refusal.
    """

    def __init__(self, count: int, limits: Limits, sample: Callable[[int], Any] | None) -> None:
        self._is_uneven, self._row_peak = sample is None, limits.row_peak  # if so, no mean is sure
        self._count, self._ranks, self._tag = count, limits.ranks, limits.tag
        self._max_memory = max_memory = limits.max_memory
        self._sample, self._done, self._held = sample, 0, 0
        self._later: deque[tuple[float, ...]] = deque()  # the moments of each recent block
        self._sampled: tuple[float, float] | None = None
        self._ample, self._ample_until = 0.0, 0
        self._next_count = min(count, max(_FEWEST, min(_ENOUGH, count // 2)))
        self._first_forecast = self._next_count
        self._next_bytes = min(_STRIDE, max_memory or _STRIDE)

    def check(self, sizes: Index) -> None:
        """Count more samples, and raise MemoryError if all will not fit. Most calls are quick."""
        self._later.append(self._moments(sizes))
        done = self._done = self._done + len(sizes)
        held = self._held = self._held + int(self._later[-1][1])
        if done < self._next_count and held < self._next_bytes:
            return
        if done >= self._next_count:
            self._next_count = min(self._count, 2 * done) + (done == self._count)
        self._next_bytes = min(held + _STRIDE, self._max_memory or held + _STRIDE)
        # The later half only: a few giants at the start prove nothing.
        kept = sum(moments[0] for moments in self._later)
        while kept > done / 2 and len(self._later) > 1:
            kept -= self._later.popleft()[0]
        mean, sure = _means(self._later)
        sure = min(moments[3] for moments in self._later) / 4 if self._is_uneven else sure
        left = max(0, self._count - done)
        likely = held + left * mean
        least = held + left * sure * (done >= self._first_forecast)
        refusal = self._verdict(done, held, likely, least)
        if refusal and self._sample and least > held:
            count = int(np.clip(2 * _STRIDE / (mean + 1), 8, _ENOUGH // 2))
            self._sampled, self._sample = _means([self._moments(self._sample(count))]), None
            refusal = self._verdict(done, held, likely, least)
        if refusal:
            raise refusal

    def _moments(self, sizes: Index) -> tuple[float, ...]:
        count, least = len(sizes), self._row_peak - _INDEX
        if (smallest := int(sizes.min())) < least:
            sizes, smallest = np.maximum(sizes, least), least
        total = int(sizes.sum())
        exact: Any = np.int64 if total < 1 << 31 else np.float64
        squares = float(np.einsum("i,i", sizes, sizes, dtype=exact))
        squares += _INDEX * (2 * total + _INDEX * count)
        return count, total + _INDEX * count, squares, smallest + _INDEX

    def _verdict(self, done: int, held: int, likely: float, least: float) -> MemoryError | None:
        """Judge a final size that is `likely`, and all but sure to be at `least`."""
        if self._sampled is not None:
            likely = max(held, self._count * self._sampled[0])
            least = max(held, min(least, self._count * self._sampled[1]))
        if self._max_memory is not None and least > self._max_memory:
            return self._refusal(done, likely, 1, f"max_memory allows {readable(self._max_memory)}")
        # A look at the system is slow, and one that found ample room holds for half a stride.
        if least <= 1 << 20 or (held < self._ample_until and likely <= self._ample):
            return None
        rooms = limits.rooms()
        self._ample = min(room.available for room in rooms) / (4 * self._ranks)
        self._ample_until = held + _STRIDE // 2
        for room in rooms:
            ranks, available = self._ranks if room.is_shared else 1, room.available + held
            # Until the next check, every rank may write another stride.
            own = max(least, held + ranks * min(_STRIDE, held, likely - held))
            if own <= available < least * ranks:
                available += limits.held_by_others(self._tag, self._ranks)
            if max(own, least * ranks) > available:
                has = f"{readable(available)} is available in {room.name}"
                return self._refusal(done, likely, ranks, has)
        return None

    def _refusal(self, done: int, size: float, ranks: int, has: str) -> MemoryError:
        together = f", or {readable(size * ranks)} for the {ranks} ranks on this machine"
        return MemoryError(
            f"The data will not fit: judging by {done:,} of its {max(done, self._count):,} "
            "samples, this "
            f"rank needs about {readable(size)}{together if ranks > 1 else ''}, but {has}. "
            f"{_WAYS_OUT}"
        )


def _means(blocks: Any) -> tuple[float, float]:
    """Return a sample's mean size, and one that the true mean is all but sure to reach."""
    counts, sums, squares, smallest = np.transpose(blocks)
    count, mean = counts.sum(), sums.sum() / counts.sum()
    error = math.sqrt(max(0, squares.sum() / count - mean**2) / count)
    return mean, max(smallest.min(), mean - 3 * error)
