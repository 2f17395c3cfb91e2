"""The cursor over a user's own sampler, which resumes by running that sampler again."""

from __future__ import annotations

import contextlib
import warnings
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch

from partition._order.checks import whole_number
from partition._order.sampler_state import (
    as_json,
    global_states,
    own_state,
    parts_of,
    restore,
    set_globals,
)
from partition._order.shuffles import Index
from partition._order.state import VERSION, read_state
from partition._order.world import World
from partition.integrations import _lightning


class SamplerPass(Iterator[Index]):
    """One run through a sampler's batches, each checked. An error waits for its turn."""

    def __init__(self, cursor: SamplerCursor, saved: Mapping[str, Any] | None = None) -> None:
        self._cursor, self._saved = cursor, saved
        self.own = own_state(cursor.sampler)
        self.drawn: list[dict[str, Any]] = []  # global states, before iter() and the first next()
        self.error: Exception | None = None
        self.read = self.received = 0
        self.is_over = self.draws_late = self.is_watched = False
        self.is_ordered, self.digests = True, [0]
        self.epoch = cursor.epoch
        with self._noting():
            self._batches = iter(cursor.sampler)
        self.epoch_left = cursor.epoch  # a sampler may move its epoch on by itself

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        if self._saved is not None and len(self.drawn) < len(self._saved["drawn"]):
            set_globals(self._saved["drawn"][len(self.drawn)])
        before = global_states()
        yield
        changed = {
            name: before[name] for name, state in global_states().items() if state != before[name]
        }
        if len(self.drawn) < 2:
            self.drawn.append(changed)
        else:
            self.draws_late |= bool(changed)

    def __next__(self) -> Index:
        if self.error is not None:
            raise StopIteration
        if not self.read and self._cursor.epoch != self.epoch_left:
            self.epoch = self._cursor.epoch  # frameworks may call iter() before set_epoch()
        try:
            if self.read < (3 if self.is_watched else 1):
                with self._noting():
                    batch = next(self._batches, _END)
            else:
                batch = next(self._batches, _END)
            indices = None if batch is _END else self._cursor.checked(batch)
        except Exception as error:
            self.error, indices = error, None
        if indices is None or not self.read:
            self.epoch_left = self._cursor.epoch
        if indices is None:
            raise StopIteration
        self.read += 1
        if self.read <= 16:  # enough to know the order again
            self.digests.append(
                zlib.crc32(indices.astype("<i8", copy=False).data, self.digests[-1])
            )
        return indices


_END = object()


class SamplerCursor:
    def __init__(
        self, sampler: Any, is_batched: bool, length: int, world: World, source: str | None
    ):
        self.sampler, self.world, self._length, self._is_batched = (
            sampler,
            world,
            length,
            is_batched,
        )
        self._identity = {"row count": length, "source": source, "sampler": "the user's own"}
        self._epoch, self._offset, self._is_set = 0, 0, False
        self._first = own_state(sampler)
        self.resume: Mapping[str, Any] | None = None
        self.current: SamplerPass | None = None

    @property
    def epoch(self) -> int:
        """Frameworks call the sampler's own set_epoch, so that knows best."""
        epochs = (getattr(part, "epoch", None) for part in self._with_epochs())
        return next((epoch for epoch in epochs if type(epoch) is int), self._epoch)

    @property
    def resumes_inside(self) -> bool:
        return (
            self.resume is not None
            and self.resume["pass"]["batches"] > 0
            and self.resume["pass"]["epoch"] == self.epoch
        )

    def _with_epochs(self) -> list[Any]:
        inner = getattr(self.sampler, "sampler", None)
        return [
            part for part in (self.sampler, inner) if callable(getattr(part, "set_epoch", None))
        ]

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._is_set, self.current = whole_number("epoch", epoch), True, None
        for part in self._with_epochs():
            part.set_epoch(epoch)

    def checked(self, batch: Any) -> Index:
        batch = batch if self._is_batched else [batch]
        try:
            if type(batch) is not list and isinstance(batch, np.ndarray | torch.Tensor):
                batch = batch.tolist()
            indices = np.frombuffer(array("q", batch), np.int64)
        except (TypeError, OverflowError):
            indices = np.empty(0, np.int64)
        if not len(indices):
            raise TypeError(
                f"A sampler must yield integers, and a batch at least one, not {batch!r:.80}."
            )
        if indices.view(np.uint64).max() >= self._length:
            outside = indices[(indices < -self._length) | (indices >= self._length)]
            if len(outside):
                raise IndexError(
                    f"The sampler gave index {outside[0]}, which is out of range for "
                    f"{self._length} "
                    "samples. Make the sampler for the dataset that the loader has."
                )
            indices %= self._length
        return indices

    def begin(self) -> SamplerPass:
        if _lightning.is_fabric_counting() and self._with_epochs():
            self._offset = (
                self._offset if self.resume is None else self.resume["epoch"] - self.epoch
            )
            self.set_epoch(self.epoch + self._offset)
        elif self.current is not None and self.current.is_over and not self._is_set:
            self._epoch += 1
        resume, self.resume, epoch = self.resume, None, self.epoch
        self.current = None
        if resume is not None and epoch >= resume["pass"]["epoch"]:
            self.current = self._replayed(resume["pass"], epoch == resume["pass"]["epoch"])
            self._move_to(epoch)
        if self.current is None or (resume is not None and epoch != resume["pass"]["epoch"]):
            self.current = SamplerPass(self)
        self._is_set = False
        return self.current

    def _move_to(self, epoch: int) -> None:
        current = self.current
        if epoch != self.epoch:
            self.set_epoch(epoch)
        self.current = current
        if current is not None:
            current.epoch_left = epoch

    def _replayed(self, saved: Mapping[str, Any], goes_on: bool) -> SamplerPass | None:
        """Run the saved pass again, as far as it came or, for a later epoch, to its end."""
        is_ours = saved["rank"] == self.world.rank
        if not goes_on and not saved["own"]:
            return None
        if not is_ours and any(
            seed != self._seeds().get(name) for name, seed in saved["seeds"].items()
        ):
            raise ValueError(
                f"The state was saved by rank {saved['rank']}, whose sampler has another seed than "
                f"that of rank {self.world.rank}. Save a state on each rank, or seed all alike."
            )
        self._move_to(saved["epoch"])
        restore(self.sampler, saved["own"])
        before = global_states()
        try:
            again = SamplerPass(self, saved)
            again.is_watched, is_endless = True, not isinstance(self.sampler, Sized)
            for _ in islice(again, saved["batches"] if goes_on or is_endless else None):
                pass
            if saved["is_over"] and again.read == saved["batches"]:
                next(again, None)  # what a sampler does as it ends
        finally:
            set_globals(before)
        again.received, again.is_watched = again.read, False
        if (
            is_ours
            and goes_on
            and again.error is None
            and again.digests[: saved["batches"] + 1][-1] != saved["digest"]
        ):
            differs = (
                "The sampler does not repeat the batches that it gave before the state was saved"
            )
            if not again.draws_late:
                raise ValueError(f"{differs}. Build it as before, or give it a state_dict.")
            warnings.warn(f"{differs}: it draws from a global generator as it goes.", stacklevel=2)
        return again

    def _seeds(self) -> dict[str, int]:
        own = (
            (f"{path}.{name}", held)
            for path, part in parts_of(self.sampler)
            for name, held in getattr(part, "__dict__", {}).items()
        )
        generators = [("torch", torch.default_generator), *own]
        return {
            name: held.initial_seed()
            for name, held in generators
            if isinstance(held, torch.Generator)
        }

    def state_dict(self, pending: int = 0) -> dict[str, Any]:
        """Return where the caller is, as if the last `pending` batches had not been received."""
        if self.resume is not None:
            return dict(self.resume)
        # A framework that has set the sampler's epoch has left the pass.
        current = self.current if self.current and self.current.epoch_left == self.epoch else None
        epoch = current.epoch if current else self.epoch
        own, now = current.own if current else own_state(self.sampler), own_state(self.sampler)
        # Only what moves: the rest, such as a rank, is each process's own.
        own = {k: v for k, v in own.items() if self._first.get(k) != v or now.get(k) != v}
        own = {k: v for k, v in own.items() if not (k.endswith(".epoch") and self._with_epochs())}
        own = as_json(own, self._first)
        count, drawn = (current.received, current.drawn) if current else (0, [])
        is_over = current is not None and (current.is_over or count == _length(self.sampler))
        if pending and current is not None:
            count, is_over = (count - pending) % (_length(self.sampler) or count + 1), False
        if current is not None and not (is_over or current.is_ordered):
            raise RuntimeError("With in_order=False a state can be saved only between epochs.")
        used = {*own, *(name for states in drawn for name in states)}
        saved = {"epoch": epoch, "batches": count, "is_over": is_over, "own": own, "drawn": drawn}
        saved |= {"rank": self.world.rank, "world_size": self.world.size}
        saved["seeds"] = {name: seed for name, seed in self._seeds().items() if name in used}
        saved["digest"] = current.digests[: count + 1][-1] if current else 0
        return {"version": VERSION, "epoch": epoch + is_over, "pass": saved, "data": self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with read_state(state, self._identity):
            saved = state["pass"]
            if saved["world_size"] != self.world.size and not saved["is_over"] and saved["batches"]:
                raise ValueError(
                    f"The state was saved inside an epoch on {saved['world_size']} ranks, and "
                    "there "
                    f"are now {self.world.size}. Your own sampler resumes only on as many; change "
                    "their number between epochs, or use weights= or max_tokens=, which resume "
                    "on any."
                )
            self.set_epoch(state["epoch"])
        self.resume = state if saved["world_size"] == self.world.size else None


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except TypeError:
        return None
