"""The cursor over a user's own sampler, which resumes by running that sampler again.

For that it notes, as a pass starts, whatever the order may follow from: the sampler's state and
counters, its generators, and those of the global generators that it draws from.
"""

from __future__ import annotations

import base64
import contextlib
import io
import random
import warnings
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch

from partition._order.checks import whole_number
from partition._order.shuffles import Index
from partition._order.state import VERSION, read_state
from partition._order.world import World
from partition.integrations import _lightning

_GLOBAL = {"torch": torch.default_generator, "numpy": np.random, "random": random}
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def _parts(sampler: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a sampler and those that it wraps."""
    yield path, sampler
    for name, held in list(getattr(sampler, "__dict__", {}).items()) if path.count(".") < 4 else ():
        if "sampler" in type(held).__name__.lower() or isinstance(held, torch.utils.data.Sampler):
            yield from _parts(held, f"{path}.{name}")


def _get(holder: Any) -> Any:
    if isinstance(holder, torch.Generator):
        return base64.b64encode(zlib.compress(holder.get_state().numpy().tobytes(), 1)).decode()
    if isinstance(holder, np.random.Generator):
        return _plain(holder.bit_generator.state)
    return _plain(
        holder.getstate() if hasattr(holder, "getstate") else holder.get_state(legacy=False)
    )


def _set(holder: Any, state: Any) -> None:
    if isinstance(holder, torch.Generator):
        data = bytearray(zlib.decompress(base64.b64decode(state)))
        holder.set_state(torch.frombuffer(data, dtype=torch.uint8))
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    elif hasattr(holder, "setstate"):
        holder.setstate((state[0], tuple(state[1]), state[2]))
    else:
        holder.set_state(state)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(held) for key, held in value.items()}
    if isinstance(value, tuple):
        return [list(member) if isinstance(member, tuple) else member for member in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _globals() -> dict[str, Any]:
    return {name: _get(holder) for name, holder in _GLOBAL.items()}


def _own_state(sampler: Any) -> dict[str, Any]:
    found = {}
    for path, part in _parts(sampler):
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            torch.save(part.state_dict(), stream := io.BytesIO())
            found[f"{path}()"] = base64.b64encode(stream.getvalue()).decode()
        for name, held in getattr(part, "__dict__", {}).items():
            if isinstance(held, _GENERATORS) and held is not torch.default_generator:
                found[f"{path}.{name}"] = _get(held)
            elif type(held) is int:
                found[f"{path}.{name}"] = held  # type: ignore[assignment]
    return found


def _restore(sampler: Any, saved: Mapping[str, Any]) -> None:
    for path, part in _parts(sampler):
        if f"{path}()" in saved:
            part.load_state_dict(
                torch.load(io.BytesIO(base64.b64decode(saved[f"{path}()"])), weights_only=True)
            )
        for owner, _, name in (key.rpartition(".") for key in saved if not key.endswith("()")):
            state = saved[f"{owner}.{name}"]
            if owner == path and type(state) is int:
                setattr(part, name, state)
            elif owner == path:
                if not isinstance(getattr(part, name, None), _GENERATORS):  # made on first use
                    setattr(part, name, _generator_for(state))
                _set(getattr(part, name), state)


def _generator_for(state: Any) -> Any:
    if not isinstance(state, dict):
        return torch.Generator() if isinstance(state, str) else random.Random()
    if "gauss" in state:
        return np.random.RandomState()
    return np.random.Generator(getattr(np.random, state["bit_generator"])())


class SamplerPass(Iterator[Index]):
    """One run through a sampler's batches, each checked. An error waits for its turn."""

    def __init__(self, cursor: SamplerCursor, saved: Mapping[str, Any] | None = None) -> None:
        self._cursor, self._saved = cursor, saved
        self.own = _own_state(cursor.sampler)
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
            for name, state in self._saved["drawn"][len(self.drawn)].items():
                _set(_GLOBAL[name], state)
        before = _globals()
        yield
        changed = {
            name: before[name] for name, state in _globals().items() if state != before[name]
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
        self._first = _own_state(sampler)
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
            if isinstance(batch, np.ndarray | torch.Tensor):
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
        _restore(self.sampler, saved["own"])
        before = _globals()
        try:
            again = SamplerPass(self, saved)
            again.is_watched, is_endless = True, not isinstance(self.sampler, Sized)
            for _ in islice(again, saved["batches"] if goes_on or is_endless else None):
                pass
            if saved["is_over"] and again.read == saved["batches"]:
                next(again, None)  # what a sampler does as it ends
        finally:
            for name, state in before.items():
                _set(_GLOBAL[name], state)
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
                raise ValueError(
                    f"{differs}. Build it as before, with the same seed and batch size."
                )
            warnings.warn(f"{differs}: it draws from a global generator as it goes.", stacklevel=2)
        return again

    def _seeds(self) -> dict[str, int]:
        own = (
            (f"{path}.{name}", held)
            for path, part in _parts(self.sampler)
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
        own, now = current.own if current else _own_state(self.sampler), _own_state(self.sampler)
        # Only what moves: the rest, such as a rank, is each process's own.
        own = {k: v for k, v in own.items() if self._first.get(k) != v or now.get(k) != v}
        own = {k: v for k, v in own.items() if not (k.endswith(".epoch") and self._with_epochs())}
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
