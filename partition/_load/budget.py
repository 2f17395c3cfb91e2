"""Budget: refuse a load that will not fit, early and with the figures."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from partition._order.shuffles import Index
from partition._system import limits
from partition._system.sizes import readable

_INDEX = 8  # bytes for each row of a fold
_STRIDE = 32 << 20  # bytes between two looks at the system
_GROWTH = 1.1  # of the mean size, after which the forecast is judged again before that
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

    def shortage(self, held: int, need: float, ahead: float = 0) -> tuple[int, str] | None:
        """Return how many ranks share the limit that `need` bytes each would pass, and that limit.

        This rank has taken `held` of them already. Until its next look, each may take `ahead` more.
        """
        if self.max_memory is not None and need > self.max_memory:
            return 1, f"max_memory allows {readable(self.max_memory)}"
        for limit in limits.rooms() if need + ahead > 1 << 20 else ():
            ranks = self.ranks if limit.is_shared else 1
            available = limit.available + held
            own = max(need, held + ranks * ahead)
            if own <= available < need * ranks:
                available += limits.held_by_others(self.tag, self.ranks)
            if max(own, need * ranks) > available:
                return ranks, f"{readable(available)} is available in {limit.name}"
        return None

    def check_rows(self, rows: int, total: int) -> None:
        """Raise if the indices of a fold alone would not fit, before any is made."""
        need = max(rows * self.row_peak, 4 * total + _INDEX * rows)
        # Neighbours may hold theirs already, so only half of it is sure to be missing.
        is_over = self.max_memory is not None and need > self.max_memory
        if short := self.shortage(0, need if is_over else need / 2):
            raise MemoryError(
                f"The data will not fit: this rank needs about {readable(need)} only to keep track "
                f"of its {rows:,} samples, but {short[1]}. Make fewer, larger samples, such as "
                "blocks of tokens in the rows of a matrix."
            )

    def check_size(self, size: int, count: int) -> None:
        """Raise unless so many samples of this size fit."""
        need = count * max(size + _INDEX, self.row_peak)
        if short := self.shortage(0, need):
            raise _refusal(f"for its {count:,} samples", need, *short)

    def check_held(self, held: int, before: int) -> None:
        """Raise if samples that nothing can forecast have filled the memory since `before`."""
        is_over = self.max_memory is not None and held > self.max_memory
        is_due = is_over or held // _STRIDE > before // _STRIDE
        if is_due and (short := self.shortage(held, held, 2 * _STRIDE)):
            raise _refusal("before one of its rows is even finished", held, *short)


def _refusal(basis: str, size: float, ranks: int, limit: str) -> MemoryError:
    together = f", or {readable(size * ranks)} for the {ranks} ranks on this machine"
    return MemoryError(
        f"The data will not fit: {basis}, this rank needs about {readable(size)}"
        f"{together if ranks > 1 else ''}, but {limit}. {_WAYS_OUT}"
    )


class Budget:
    """Watches one rank write `count` samples.

    They come in the order of a source, which may be sorted by size. So before a refusal,
    `sample(n)` is asked once for the sizes of n random ones. Without it, no mean is sure.
    """

    def __init__(self, count: int, limits: Limits, sample: Callable[[int], Index] | None) -> None:
        self._count = count
        self._limits = limits
        self._sample = sample
        self._sampled: Index | None = None
        self._done = self._held = 0
        self._smallest = math.inf
        self._first_forecast = min(count, max(_FEWEST, min(_ENOUGH, count // 2)))
        self._next_bytes: float = min(_STRIDE, limits.max_memory or _STRIDE)
        self._next_mean = 0.0

    def check(self, sizes: Index) -> None:
        """Count more samples, and raise MemoryError if all will not fit. Most calls are quick."""
        self._smallest = min(self._smallest, int(sizes.min()) + _INDEX)
        self._done += len(sizes)
        least = self._limits.row_peak * len(sizes)
        self._held += max(least, int(sizes.sum()) + _INDEX * len(sizes))
        mean = self._held / self._done
        if self._done >= self._first_forecast and mean > self._next_mean:
            self._next_mean = _GROWTH * mean
        elif self._held < self._next_bytes:
            return
        self._next_bytes = min(self._held + _STRIDE, self._limits.max_memory or math.inf)
        self._judge()

    def _judge(self) -> None:
        done, held = self._done, self._held
        left = max(0, self._count - done)
        likely = least = held + left * held / done
        sample = self._sample if left else None
        if done < self._first_forecast:
            least, sample = held, None
        elif sample is None:
            least = held + left * self._smallest / 4
        short = self._shortage(least, likely)
        if short and sample is not None:
            likely, sure = self._by_sample(sample)
            short = self._shortage(max(held, min(least, sure)), likely)
        if short:
            basis = f"judging by {done:,} of its {max(done, self._count):,} samples"
            raise _refusal(basis, max(held, likely), *short)

    def _shortage(self, least: float, likely: float) -> tuple[int, str] | None:
        held = self._held
        return self._limits.shortage(held, least, min(_STRIDE, held, max(0, likely - held)))

    def _by_sample(self, sample: Callable[[int], Index]) -> tuple[float, float]:
        """Return the likely size of all samples, and one that they are all but sure to reach."""
        if self._sampled is None:
            count = np.clip(2 * _STRIDE * self._done // self._held, 8, _ENOUGH // 2)
            self._sampled = np.maximum(sample(int(count)) + _INDEX, self._limits.row_peak)
        sizes = self._sampled
        low = max(sizes.min(), sizes.mean() - 3 * sizes.std() / math.sqrt(len(sizes)))
        return self._count * float(sizes.mean()), self._count * float(low)
