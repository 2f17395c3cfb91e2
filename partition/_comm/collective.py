"""Collective: ranks in a common task, where one's failure is everyone's error and never a hang.

While a task lasts, a thread on each rank joins rounds in which all say whether they are busy,
ready to swap bytes, done, or have failed. A busy rank keeps answering, so however long it takes,
no round waits long enough to time out; a dead one stops answering, and gloo reports it.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from partition._comm import wire
from partition._comm.channel import Bytes, Channel, channel_for
from partition._order.world import World
from partition._store.forms import dumps

_BUSY, _READY, _DONE, _FAILED = range(4)
_HEARTBEAT = 0.25
_SHORT_BYTES, _ALL_SHORT_BYTES = 480, 32 << 10
_KINDS = (MemoryError, FileNotFoundError, PermissionError, ValueError, TypeError, RuntimeError)


class _Request(NamedTuple):
    status: int
    data: Bytes
    counts: list[int]


class Collective:
    def __init__(self, channel: Channel | None, purpose: str) -> None:
        self.rank, self.size = (channel.rank, channel.size) if channel else (0, 1)
        self._channel, self._purpose = channel, purpose
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[Bytes, list[int]] | None] = queue.SimpleQueue()
        self._failure: Exception | None = None

    def check(self) -> None:
        """Raise if another rank has failed. Long local work calls this now and then."""
        if self._failure is not None:
            raise self._failure

    def all_to_all(self, values: Sequence[Any]) -> list[Any]:
        """Send each rank its value, and return what they sent here."""
        if self._channel is None:
            return list(values)
        parts = [[] if r == self.rank else wire.pieces(v) for r, v in enumerate(values)]
        data = np.concatenate([piece for part in parts for piece in part])
        data, counts = self._ask(_Request(_READY, data, [sum(map(len, part)) for part in parts]))
        arrived = np.split(data, np.cumsum(counts)[:-1])
        received = [wire.unpacked(part) if len(part) else None for part in arrived]
        received[self.rank] = values[self.rank]
        return received

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        if self._channel is None:
            return [value]
        return _values(*self._ask(self._to_all(_READY, value)))

    def require_equal(self, facts: Mapping[str, Any]) -> None:
        """Raise on every rank unless all have the same facts, and say who differs."""
        pooled = self.all_gather(dict(facts))
        for name in facts:
            values = [theirs.get(name) for theirs in pooled]
            usual = max(values, key=values.count)
            odd = [f"rank {r} has {value!r}" for r, value in enumerate(values) if value != usual]
            if odd:
                self._ask(self._to_all(_DONE, None))
                self._failure = ValueError(
                    f"{self._purpose} needs the ranks to agree on the {name}, but "
                    f"{', '.join(odd[:8])} where rank {values.index(usual)} has {usual!r}. "
                    "Give every rank the same data and arguments."
                )
                self.check()

    @contextlib.contextmanager
    def running(self, channel: Channel) -> Iterator[Collective]:
        server = threading.Thread(
            target=self._serve, args=[channel], name="partition-collective", daemon=True
        )
        server.start()
        try:
            yield self
            self._ask(self._to_all(_DONE, None))
            server.join()
        except BaseException as error:
            if error is self._failure:
                raise
            self._report(error)
            server.join(None if isinstance(error, Exception) else 1)  # Ctrl-C does not wait
            if server.is_alive():
                channel.abandon()
            if self._failure is None or not isinstance(error, Exception):
                raise
            raise self._failure from error

    def _to_all(self, status: int, value: Any) -> _Request:
        data = np.frombuffer(dumps(value), np.uint8)
        return _Request(status, np.tile(data, self.size), [len(data)] * self.size)

    def _ask(self, request: _Request) -> tuple[Bytes, list[int]]:
        self.check()
        self._requests.put(request)
        reply = self._replies.get()
        self.check()
        assert reply is not None
        return reply

    def _serve(self, channel: Channel) -> None:
        try:
            self._failure = self._rounds(channel)
        except Exception as error:
            channel.abandon()
            self._failure = channel.explain(self._purpose, error)
        if self._failure is not None:
            self._replies.put(None)

    def _rounds(self, channel: Channel) -> Exception | None:
        idle = _Request(_BUSY, np.empty(0, np.uint8), [0] * self.size)
        task, request = zlib.crc32(self._purpose.encode()), idle

        # Values that are short on every rank travel with the status, which saves a second trip.
        room = min(_SHORT_BYTES, _ALL_SHORT_BYTES // self.size)
        places = np.arange(room)

        def tell(request: _Request) -> tuple[Any, Bytes]:
            longest, lines = max(request.counts), np.zeros((self.size, 32 + room), np.uint8)
            words = [(request.status, task, count, longest) for count in request.counts]
            lines[:, :32] = np.array(words, "<i8").view(np.uint8)
            if longest <= room:
                lines[:, 32:][places < np.array(request.counts)[:, None]] = request.data
            heard = channel.all_to_all(lines.ravel(), *[[32 + room] * self.size] * 2)
            heard = heard.reshape(lines.shape)
            return heard[:, :32].copy().view("<i8").T.tolist(), heard[:, 32:]

        while True:
            # A failure can follow a request that is still waiting, and then replaces it.
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(request is idle, _HEARTBEAT)
            (statuses, tasks, counts, longest), short = tell(request)
            if _FAILED in statuses:
                ours = request if request.status == _FAILED else idle
                counts = [n * (s == _FAILED) for n, s in zip(counts, statuses, strict=True)]
                told = _values(channel.all_to_all(ours.data, ours.counts, counts), counts)
                kind, message = told[self.rank] or next(filter(None, told))
                return kind(message)  # type: ignore[no-any-return]
            if len(set(tasks)) > 1 or {_READY, _DONE} <= set(statuses):
                calls = list(zip(tasks, statuses, strict=True))
                other = next(rank for rank, call in enumerate(calls) if call != calls[self.rank])
                return RuntimeError(
                    f"{self._purpose} is collective, but rank {other} made another call than "
                    f"rank {self.rank}. Make the same calls, in the same order, on every rank."
                )
            if _BUSY not in statuses:
                if max(longest) <= room:
                    data = short[places < np.array(counts)[:, None]]
                else:
                    data = channel.all_to_all(request.data, request.counts, counts)
                self._replies.put((data, counts))
                if request.status == _DONE:
                    return None
                request = idle

    def _report(self, error: BaseException) -> None:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        message = str(error)
        if not message.startswith(f"Rank {self.rank} "):
            message = f"Rank {self.rank} failed in {self._purpose}: {type(error).__name__}: {error}"
        self._requests.put(self._to_all(_FAILED, (kind, message)))


def _values(data: Bytes, counts: list[int]) -> list[Any]:
    parts = np.split(data, np.cumsum(counts)[:-1])
    return [pickle.loads(part.data) if len(part) else None for part in parts]


def alone() -> Collective:
    return Collective(None, "")


def together(world: World, purpose: str) -> contextlib.AbstractContextManager[Collective]:
    """Run a task with the world's other ranks. All leave it normally, or all raise."""
    if world.size == 1:
        return contextlib.nullcontext(alone())
    channel = channel_for(world, purpose)
    return Collective(channel, purpose).running(channel)
