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
from typing import NamedTuple, TypeVar

import numpy as np

from partition._comm import wire
from partition._comm.channel import Channel, channel_for
from partition._comm.wire import Bytes
from partition._order import standstill
from partition._order.content import SAME_SOURCE
from partition._order.world import World
from partition._store.forms import dumps

Value = TypeVar("Value")

_BUSY, _READY, _DONE, _FAILED = range(4)
_HEARTBEAT = 0.25  # seconds
# Values that are short on every rank travel with the status, which saves a second trip.
_SHORT_BYTES = 480
_ALL_SHORT_BYTES = 32 << 10
_KINDS = (MemoryError, FileNotFoundError, PermissionError, ValueError, TypeError, RuntimeError)


class _Request(NamedTuple):
    status: int
    data: Bytes
    sizes: list[int]  # of each rank's part


class _Round(NamedTuple):
    """What each rank has said to this one."""

    statuses: list[int]
    tasks: list[int]
    sizes: list[int]
    short: Bytes | None  # their parts in turn, if no rank has a long one


class Collective:
    def __init__(self, channel: Channel | None, purpose: str) -> None:
        self.rank = channel.rank if channel else 0
        self.size = channel.size if channel else 1
        self.channel = channel
        self._purpose = purpose
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[list[Bytes]] = queue.SimpleQueue()
        self._failure: Exception | None = None

    def check(self) -> None:
        """Raise if another rank has failed. Long local work calls this now and then."""
        if self._failure is not None:
            raise self._failure

    def all_to_all(self, values: Sequence[Value]) -> list[Value]:
        """Send each rank its value, and return what they sent here."""
        if self.size == 1:
            return list(values)
        parts = [[] if r == self.rank else wire.encode(value) for r, value in enumerate(values)]
        data = wire.join(piece for part in parts for piece in part)
        arrived = self._ask(_Request(_READY, data, [sum(map(len, part)) for part in parts]))
        return [wire.decode(part) if len(part) else values[self.rank] for part in arrived]

    def all_gather(self, value: Value) -> list[Value]:
        """Return every rank's value."""
        if self.size == 1:
            return [value]
        return [pickle.loads(part.data) for part in self._ask(self._to_all(_READY, value))]

    def require_equal(self, facts: Mapping[str, object]) -> None:
        """Raise on every rank unless all have the same facts, and say who differs."""
        pooled = self.all_gather(dict(facts))
        for name in facts:
            values = [theirs.get(name) for theirs in pooled]
            usual = max(values, key=values.count)
            odd = [f"rank {r} has {value!r}" for r, value in enumerate(values) if value != usual]
            if odd:
                self._ask(self._to_all(_DONE, None))
                advice = "Give every rank the same data and arguments."
                self._failure = ValueError(
                    f"{self._purpose} needs the ranks to agree on the {name}, but "
                    f"{', '.join(odd[:8])} where rank {values.index(usual)} has {usual!r}. "
                    + (SAME_SOURCE if name.startswith("source") else advice)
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

    def _to_all(self, status: int, value: object) -> _Request:
        data = np.frombuffer(dumps(value), np.uint8)
        return _Request(status, np.tile(data, self.size), [len(data)] * self.size)

    def _ask(self, request: _Request) -> list[Bytes]:
        self.check()
        self._requests.put(request)
        reply = self._reply()
        self.check()
        return reply

    def _reply(self) -> list[Bytes]:
        assert self.channel is not None
        absence = None
        while True:
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=2 * standstill.TICK)
            before, absence = absence, standstill.absence(self.channel.members)
            if absence is not None and absence == before:
                self.channel.abandon()
                self._failure = RuntimeError(f"{self._purpose} is collective, but {absence}.")
                return []

    def _serve(self, channel: Channel) -> None:
        try:
            self._failure = self._rounds(channel)
        except Exception as error:
            channel.abandon()
            self._failure = channel.explain(self._purpose, error)
        if self._failure is not None:
            self._replies.put([])

    def _rounds(self, channel: Channel) -> Exception | None:
        """Take part until all are done, or return why that will not be."""
        idle = _Request(_BUSY, np.empty(0, np.uint8), [0] * self.size)
        request = idle
        while True:
            # A failure can follow a request that is still waiting, and then replaces it.
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(request is idle, _HEARTBEAT)
            heard = _announce(channel, zlib.crc32(self._purpose.encode()), request)
            if _FAILED in heard.statuses:
                return _first_failure(
                    channel, heard, request if request.status == _FAILED else idle
                )
            if len(set(heard.tasks)) > 1 or {_READY, _DONE} <= set(heard.statuses):
                calls = list(zip(heard.tasks, heard.statuses, strict=True))
                other = next(rank for rank, call in enumerate(calls) if call != calls[self.rank])
                return RuntimeError(
                    f"{self._purpose} is collective, but rank {other} made another call than "
                    f"rank {self.rank}. Make the same calls, in the same order, on every rank."
                )
            if _BUSY not in heard.statuses:
                self._replies.put(_deliver(channel, heard, request))
                if request.status == _DONE:
                    return None
                request = idle

    def _report(self, error: BaseException) -> None:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        message = str(error)
        if not message.startswith(f"Rank {self.rank} "):
            message = f"Rank {self.rank} failed in {self._purpose}: {type(error).__name__}: {error}"
        self._requests.put(self._to_all(_FAILED, (kind, message)))


def _announce(channel: Channel, task: int, request: _Request) -> _Round:
    room = min(_SHORT_BYTES, _ALL_SHORT_BYTES // channel.size)
    longest = max(request.sizes)
    words = np.array([(request.status, task, size, longest) for size in request.sizes], "<i8")
    header = words[0].nbytes
    lines = np.zeros((channel.size, header + room), np.uint8)
    lines[:, :header] = words.view(np.uint8)
    if longest <= room:
        lines[:, header:][np.arange(room) < words[:, 2:3]] = request.data
    each = [header + room] * channel.size
    lines = channel.all_to_all(lines.ravel(), each, each).reshape(lines.shape)
    words = lines[:, :header].copy().view("<i8")
    statuses, tasks, sizes, longests = words.T.tolist()
    if max(longests) > room:
        return _Round(statuses, tasks, sizes, None)
    return _Round(statuses, tasks, sizes, lines[:, header:][np.arange(room) < words[:, 2:3]])


def _deliver(channel: Channel, heard: _Round, request: _Request) -> list[Bytes]:
    data = heard.short
    if data is None:
        data = channel.all_to_all(request.data, request.sizes, heard.sizes)
    return wire.split(data, heard.sizes)


def _first_failure(channel: Channel, heard: _Round, own: _Request) -> Exception:
    """Return this rank's own error, or else that of the first rank which has one."""
    sizes = [n * (status == _FAILED) for n, status in zip(heard.sizes, heard.statuses, strict=True)]
    told = wire.split(channel.all_to_all(own.data, own.sizes, sizes), sizes)
    rank = channel.rank if own.status == _FAILED else heard.statuses.index(_FAILED)
    kind, message = pickle.loads(told[rank].data)
    failure: Exception = kind(message)
    return failure


def alone() -> Collective:
    return Collective(None, "")


def together(world: World, purpose: str) -> contextlib.AbstractContextManager[Collective]:
    """Run a task with the world's other ranks. All leave it normally, or all raise."""
    if world.size == 1:
        return contextlib.nullcontext(alone())
    channel = channel_for(world, purpose)
    return Collective(channel, purpose).running(channel)
