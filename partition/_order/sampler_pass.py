"""One run through a user's own sampler, which is asked for each batch when DataLoader would ask."""

from __future__ import annotations

import contextlib
import warnings
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from partition._order import sampler_state
from partition._order.checks import integers
from partition._order.cursors import CUT_SHORT, Fetch, Pass, Run
from partition._order.forecast import upcoming
from partition._order.shuffles import Index
from partition._order.state import Json

_END = object()
_NONE = np.empty(0, np.int64)
_MANY_MISSES = 64


class SamplerPass(Pass):
    """If the sampler raises, the error waits for its turn.

    Args:
        length: The dataset's.
        drawn: That of a pass which this one is to repeat.
    """

    def __init__(
        self, sampler: Any, is_batched: bool, length: int, epoch: int, drawn: Sequence[Json] = ()
    ) -> None:
        super().__init__(epoch)
        self._sampler = sampler
        self._keeper = sampler_state.epoch_keeper(sampler)
        self._is_batched = is_batched
        self._length = length
        self._to_repeat = drawn
        self.own = sampler_state.own_state(sampler)
        self.drawn: list[Json] = []  # global states, before iter() and the first next()
        self.digests = array("L", [0])  # of the first so many batches
        self.read = 0
        self.is_read = self.is_over = False
        self.error: Exception | None = None
        self._waiting: deque[Run] = deque()
        self._indices = array("q")
        self._sizes = array("q")
        self._most_kept = 2 * length + (1 << 20)  # a sampler may never end
        with self._noting_draws():
            self._batches = iter(sampler)
        states = sampler_state.generator_states(sampler)
        self._unused = {key for key, state in states.items() if state == self.own.get(key)}
        self.epoch_left = getattr(self._keeper, "epoch", epoch)  # it may move that on by itself

    @property
    def is_finished(self) -> bool:
        return self.is_over or self.received == self.expected_steps()

    def expected_steps(self) -> int | None:
        try:
            return len(self._sampler)
        except TypeError:
            return None

    @contextlib.contextmanager
    def _noting_draws(self) -> Iterator[None]:
        if len(self.drawn) < len(self._to_repeat):
            sampler_state.set_globals(self._to_repeat[len(self.drawn)])
        before = sampler_state.global_states()
        yield
        self.drawn.append(sampler_state.drawn_from(before))

    def keep_up(self, batches: int) -> None:
        keeper = self._keeper
        epoch = None if keeper is None else keeper.epoch
        if batches and not (self.read or self.is_read):
            self._read_first()
        while self.read < batches and not self.is_read:
            self._read()
        if keeper is not None and keeper.epoch is not epoch:
            self.epoch_left = keeper.epoch

    def _read_first(self) -> None:
        # The loader may have drawn its workers' seed from one of the sampler's generators.
        states = sampler_state.generator_states(self._sampler)
        self.own |= {key: state for key, state in states.items() if key in self._unused}
        with self._noting_draws():
            self._read()

    def _read(self) -> None:
        try:
            batch = next(self._batches, _END)
        except Exception as error:
            self.error, batch = error, _END
        if batch is _END:
            self.is_read = True
            return
        run = _checked(batch if self._is_batched else [batch], self._length)
        indices = run.indices
        if run.keys is not None and not self._is_batched:  # a key may be a list of indices
            indices = _checked(batch, self._length).indices
        self._waiting.append(run)
        self.read += 1
        data = indices.tobytes()
        self.digests.append(zlib.crc32(data, self.digests[-1]))
        if len(self._indices) < self._most_kept or self.read <= 1024:
            self._indices.frombytes(data)
            self._sizes.append(len(indices))

    def runs(self, rows: int) -> Iterator[Run]:
        while self._waiting or not self.is_read:
            if self._waiting:
                yield self._waiting.popleft()
            else:
                self.keep_up(self.read + 1)

    def fetched_runs(self, rows: int, fetch: Fetch) -> Iterator[Run]:
        """Fetch by a forecast. A batch that turns out otherwise is fetched when it is known."""
        ahead: Iterator[Run] = iter(())
        misses = 0  # since a forecast last held
        certain = 0  # the batches that were known as the newest was made
        for run in self.runs(rows):
            guess = next(ahead, None)
            if run.error is not None:
                yield run
                continue
            if guess is None or guess.indices.tobytes() != run.indices.tobytes():
                misses += 1
                known = [run, *self._waiting]
                # A forecast that keeps failing would fetch rows for nothing.
                forecast = self._forecast(known[-1]) if misses.bit_count() == 1 else ()
                ahead = fetch(chain(known, forecast))
                guess, certain = next(ahead), self.read
                if misses == _MANY_MISSES:
                    warnings.warn(_UNFORESEEN, stacklevel=1)
            elif self.read - len(self._waiting) > certain:
                misses = 0
            yield guess

    def _forecast(self, newest: Run) -> Iterator[Run]:
        steps = self.expected_steps()
        batches = upcoming(self._batches, newest.indices.tolist(), self.read)
        left = islice(batches, None if steps is None else max(0, steps - self.read))
        return (_checked(batch, self._length) for batch in left)

    def pass_over(self, batches: int | None) -> None:
        """Count that many more batches as received, or all, without handing them out."""
        for _ in islice(self.runs(1), batches):
            self.failed.append(self.received)
            self.received += 1

    def end(self) -> None:
        if self.received < self.read or not self.is_read:
            raise RuntimeError(CUT_SHORT)
        if self.error is not None:
            raise self.error
        self.is_over = True

    def _first(self, steps: int) -> tuple[Index, Index]:
        if steps > len(self._sizes):
            raise RuntimeError(
                "The pass has gone over the dataset several times, and the loader no longer knows "
                "its rows. Use a sampler that visits each row once."
            )
        sizes = np.array(self._sizes[:steps], np.int64)
        return np.array(self._indices[: sizes.sum()], np.int64), sizes


_UNFORESEEN = (
    "The loader cannot foresee this sampler's indices, so batches wait for their rows to come from "
    "other machines. If you can, make all of a pass's indices or batches first, as a list."
)


def _checked(batch: Any, length: int) -> Run:
    """Return a sampler's batch as indices, or else as the keys that a dataset may yet know."""
    try:
        if type(batch) is not list:
            batch = batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else list(batch)
        indices = integers(batch)
    except (TypeError, OverflowError):
        indices = _NONE
    if not len(indices):
        problem = f"A sampler must yield integers, and a batch at least one, not {batch!r:.80}."
        return Run(indices, _one_cut(0), keys=batch, error=TypeError(problem))
    # These take a fraction of the time of `min` and `max`.
    high = indices.item(indices.argmax())
    low = 0 if indices.dtype.kind == "u" else indices.item(indices.argmin())
    if low < -length or high >= length:
        problem = (
            f"The sampler gave index {high if high >= length else low}, which is out of range for "
            f"{length} samples. Make the sampler for the dataset that the loader has."
        )
        return Run(_NONE, _one_cut(0), keys=batch, error=IndexError(problem))
    indices = indices % length if low < 0 else indices.view(np.int64)
    return Run(indices, _one_cut(len(indices)))


@lru_cache(maxsize=64)
def _one_cut(size: int) -> tuple[slice]:
    return (slice(0, size),)
