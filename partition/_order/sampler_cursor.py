"""The cursor over a user's own sampler, which resumes by running that sampler again."""

from __future__ import annotations

import contextlib
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch

from partition._order import sampler_state
from partition._order.checks import whole_number
from partition._order.cursors import CUT_SHORT, Batching, Cursor, Pass, RowMap, Run
from partition._order.read_ahead import ReadAhead
from partition._order.shuffles import Index
from partition._order.state import VERSION, Json, read_state
from partition._system.generators import GeneratorStates, generators_kept

_DIGESTED = 16  # batches: enough to know an order again
_MOST_HIDDEN = 64  # batches that are read ahead at a time
_END = object()


class SamplerPass(Pass):
    """One run through a sampler. If that raises, the error waits for its turn."""

    def __init__(self, cursor: SamplerCursor, saved: Mapping[str, Any] | None = None) -> None:
        super().__init__(cursor.epoch)
        self._sampler = cursor.sampler
        self._keeper = _keeper_of(cursor.sampler)
        self._is_batched = cursor.is_batched
        self._length = len(cursor.dataset)
        self._to_replay = [] if saved is None else saved["drawn"]
        self.own = sampler_state.own_state(cursor.sampler)
        self.drawn: list[Json] = []  # global states, before iter() and the first next()
        self.digests = [0]
        self.read = 0
        self.is_read = self.is_over = False
        self.ahead: ReadAhead | None = None
        self.earlier: ReadAhead | None = cursor.last.ahead if cursor.last else None
        self._waiting: deque[Run] = deque()
        self._indices = array("q")
        self._sizes = array("q")
        with self._noting_draws():
            self._batches = iter(cursor.sampler)
        self.epoch_left = cursor.epoch  # a sampler may move its epoch on by itself

    @property
    def is_finished(self) -> bool:
        return self.is_over or self.received == _length(self._sampler)

    def expected_steps(self) -> int | None:
        return _length(self._sampler)

    @contextlib.contextmanager
    def _noting_draws(self) -> Iterator[None]:
        if len(self.drawn) < len(self._to_replay):
            sampler_state.set_globals(self._to_replay[len(self.drawn)])
        before = sampler_state.global_states()
        yield
        self.drawn.append(sampler_state.drawn_from(before))

    def _read_first(self) -> None:
        with self._noting_draws():
            self._read()
        if self.earlier is not None:
            self.earlier.require_nothing_lost()
        self.earlier = None

    def _read(self) -> bool:
        """Take a batch from the sampler, and return whether it had one."""
        try:
            batch = next(self._batches, _END)
        except Exception as error:
            self.error, batch = error, _END
        if batch is _END:
            self.is_read = True
            return False
        run = _checked(batch if self._is_batched else [batch], self._length)
        indices = run.indices
        if run.keys is not None and not self._is_batched:  # a key may be a list of indices
            indices = _checked(batch, self._length).indices
        self._waiting.append(run)
        self.read += 1
        if self.read <= _DIGESTED:
            data = indices.astype("<i8", copy=False).data
            self.digests.append(zlib.crc32(data, self.digests[-1]))
        # A sampler may never end.
        if len(self._indices) < 2 * self._length + (1 << 20) or self.read <= 1024:
            self._indices.frombytes(indices.tobytes())
            self._sizes.append(len(indices))
        return True

    def _read_more(self) -> None:
        if len(self.drawn) < 2:
            self._read_first()
        elif not self.is_hidden:
            self._read()
        else:
            self.ahead = self.ahead or ReadAhead(self._sampler, self.read)
            before = self.read
            if error := self.ahead.read(self._read, min(self.read, _MOST_HIDDEN)):
                for _ in range(self.read - before):
                    self._waiting.pop()
                self.read, self.error, self.is_read = before, error, True

    def keep_up(self, batches: int) -> None:
        epoch = getattr(self._keeper, "epoch", None)
        while self.read < batches and not self.is_read:
            self._read_more()
        if self.ahead is not None:
            self.ahead.reveal(batches)
        if getattr(self._keeper, "epoch", None) is not epoch:
            self.epoch_left = self._keeper.epoch

    def runs(self, rows: int) -> Iterator[Run]:
        while self._waiting or not self.is_read:
            if self._waiting:
                yield self._waiting.popleft()
            else:
                self._read_more()

    def pass_over(self, batches: int | None) -> None:
        """Count that many more batches as received, or all, without handing them out."""
        first = self.received
        while self.received - first != batches and next(self.runs(1), None) is not None:
            self.failed.append(self.received)
            self.received += 1

    def end(self) -> None:
        if self.received < self.read or not self.is_read:
            raise RuntimeError(CUT_SHORT)
        self.keep_up(self.read + 1)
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


def _checked(batch: Any, length: int) -> Run:
    """Return a sampler's batch as indices, or else as the keys that a dataset may yet know."""
    try:
        if type(batch) is not list:
            batch = batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else list(batch)
        indices = np.frombuffer(array("q", batch), np.int64)
    except (TypeError, OverflowError):
        indices = np.empty(0, np.int64)
    cuts = (slice(0, len(indices)),)
    if not len(indices):
        problem = f"A sampler must yield integers, and a batch at least one, not {batch!r:.80}."
        return Run(indices, cuts, keys=batch, error=TypeError(problem))
    if np.maximum.reduce(indices.view(np.uint64)) >= length:
        for index in indices[(indices < -length) | (indices >= length)]:
            problem = (
                f"The sampler gave index {index}, which is out of range for {length} samples. "
                "Make the sampler for the dataset that the loader has."
            )
            return Run(indices[:0], cuts, keys=batch, error=IndexError(problem))
        indices %= length
    return Run(indices, cuts)


def _with_epochs(sampler: object) -> list[Any]:
    parts = sampler, getattr(sampler, "sampler", None)
    return [part for part in parts if callable(getattr(part, "set_epoch", None))]


def _keeper_of(sampler: object) -> Any:
    """Return the part of a sampler that keeps its epoch, or None."""
    parts = _with_epochs(sampler)
    return next((part for part in parts if type(getattr(part, "epoch", None)) is int), None)


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except TypeError:
        return None


class SamplerCursor(Cursor, stored_as="SamplerCursor"):
    current: SamplerPass | None = None
    last: SamplerPass | None = None
    resume: Mapping[str, Any] | None = None
    counted_epoch = 0  # for a sampler that has none

    def __init__(self, sampler: Any, is_batched: bool, dataset: Sized, rows: RowMap) -> None:
        self.sampler = sampler
        self.is_batched = is_batched
        self.dataset = dataset
        self.rows = rows
        self.first = sampler_state.own_state(sampler)

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """Frameworks call the sampler's own set_epoch, so that knows best."""
        return getattr(_keeper_of(self.sampler), "epoch", self.counted_epoch)

    @property
    def resumes_inside(self) -> bool:
        if self.resume is None:
            return False
        saved = self.resume["pass"]
        return bool(saved["batches"] and saved["epoch"] == self.epoch)

    def steps(self, batching: Batching) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        self.counted_epoch = whole_number("epoch", epoch)
        self.current = None
        for part in _with_epochs(self.sampler):
            part.set_epoch(epoch)

    def open(self, batching: Batching) -> SamplerPass | None:
        return self._start() if self.resume is None else None

    def begin(self, batching: Batching, opened: Pass | None = None) -> SamplerPass:
        if self.resume is not None or not isinstance(opened, SamplerPass):
            return self._start()
        # Frameworks may call iter() before set_epoch().
        is_drawn = opened.read and _keeper_of(self.sampler) is not None
        if opened.epoch_left != self.epoch and not is_drawn:
            opened.epoch = opened.epoch_left = self.epoch
        self.current = self.last = opened
        return opened

    def _start(self) -> SamplerPass:
        resume, self.resume = self.resume, None
        if self.counts_from_zero and _with_epochs(self.sampler):
            if resume is not None:
                self.offset = resume["epoch"] - self.epoch
            self.set_epoch(self.epoch + self.offset)
        elif self.current is not None and self.current.is_over:
            self.counted_epoch += 1
        epoch, started = self.epoch, None
        if resume is not None and epoch == resume["pass"]["epoch"]:
            started = self._replay(resume["pass"], goes_on=True)
        elif resume is not None and epoch > resume["pass"]["epoch"] and resume["pass"]["own"]:
            self._replay(resume["pass"], goes_on=False)
        self._move_to(epoch)
        started = started or SamplerPass(self)
        started.epoch_left = self.epoch
        self.current = self.last = started
        return started

    def _move_to(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.set_epoch(epoch)

    def _replay(self, saved: Mapping[str, Any], goes_on: bool) -> SamplerPass:
        """Run the saved pass again, as far as it came or, for a later epoch, to its end."""
        is_ours, seeds = saved["rank"] == self.world.rank, sampler_state.seeds(self.sampler)
        if not is_ours and any(seed != seeds.get(name) for name, seed in saved["seeds"].items()):
            raise ValueError(
                f"The state was saved by rank {saved['rank']}, whose sampler has another seed than "
                f"that of rank {self.world.rank}. Save a state on each rank, or seed all alike."
            )
        self._move_to(saved["epoch"])
        sampler_state.restore(self.sampler, saved["own"])
        count = saved["batches"] if goes_on or not isinstance(self.sampler, Sized) else None
        with generators_kept():
            again = SamplerPass(self, saved)
            again.keep_up(1 if count != 0 else 0)
            started = GeneratorStates.now()
            again.pass_over(count)
            draws_late = GeneratorStates.now() != started
            if saved["is_over"]:
                again.keep_up(again.received + 1)  # what a sampler does as it ends
        if not goes_on or again.error is not None or (draws_late and saved["is_over"]):
            return again
        repeats = again.digests[: saved["batches"] + 1][-1] == saved["digest"]
        if draws_late and not (repeats and is_ours and saved["batches"] <= _DIGESTED):
            raise ValueError(
                "The sampler draws from a global generator as it goes, so it cannot repeat the "
                "batches that it gave before the state was saved. Give it a generator of its own, "
                "or resume between epochs."
            )
        if is_ours and not repeats:
            raise ValueError(
                "The sampler does not repeat the batches that it gave before the state was saved. "
                "Build it as before, or give it a state_dict."
            )
        return again

    def skip(self, batches: int) -> None:
        self._start().pass_over(batches)
        self.load_state_dict(self.state_dict())

    def identity(self) -> Json:
        rows = {"row count": len(self.dataset), "source": self.rows.source}
        return rows | {"sampler": "the user's own"}

    def state_dict(self, pending: int = 0) -> Json:
        if self.resume is not None:
            return dict(self.resume)
        now = sampler_state.own_state(self.sampler)
        saved: Json = {"epoch": self.epoch, "batches": 0, "is_over": False}
        saved |= {"own": now, "drawn": [], "digest": 0}
        current = self.current
        # A framework that has set the sampler's epoch has left the pass.
        if current is not None and current.epoch_left == self.epoch:
            count, is_over = current.received, current.is_finished
            if pending:
                count, is_over = (count - pending) % (_length(self.sampler) or count + 1), False
            if not is_over:
                current.require_countable()
            saved = {"epoch": current.epoch, "batches": count, "is_over": is_over}
            saved |= {"own": current.own, "drawn": current.drawn}
            saved["digest"] = current.digests[: count + 1][-1]
        has_epochs = bool(_with_epochs(self.sampler))
        saved["own"] = sampler_state.what_moves(self.first, saved["own"], now, has_epochs)
        used = {*saved["own"], *(name for states in saved["drawn"] for name in states)}
        seeds = sampler_state.seeds(self.sampler)
        saved["seeds"] = {name: seed for name, seed in seeds.items() if name in used}
        saved |= {"rank": self.world.rank, "world_size": self.world.size}
        epoch = saved["epoch"] + saved["is_over"]
        return {"version": VERSION, "epoch": epoch, "pass": saved, "data": self.identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with read_state(state, self.identity()):
            saved = state["pass"]
            is_same_world = saved["world_size"] == self.world.size
            if not is_same_world and not saved["is_over"] and saved["batches"]:
                raise ValueError(
                    f"The state was saved inside an epoch on {saved['world_size']} ranks, and "
                    f"there are now {self.world.size}. Your own sampler resumes only on as many; "
                    "change their number between epochs, or use weights= or max_tokens=, which "
                    "resume on any."
                )
            self.set_epoch(state["epoch"])
        self.resume = state if is_same_world else None

    def _upgrade(self, state: Any) -> None:
        vars(self).update(state)  # for its loader to read
