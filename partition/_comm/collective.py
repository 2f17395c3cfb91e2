"""Collective: ranks in a common task, where one's failure is everyone's error and never a hang.

While a task lasts, a thread on each rank joins rounds in which all say whether they are busy,
ready to swap bytes, done, or have failed. A busy rank keeps answering, so however long it takes,
no round waits long enough to time out; a dead one stops answering, and gloo reports it.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, starmap
from typing import NamedTuple, TypeVar

from partition._comm import wire
from partition._comm.channel import Channel, channel_for
from partition._comm.wire import Bytes
from partition._order.content import SAME_SOURCE
from partition._order.world import World
from partition._peers import standstill
from partition._store.forms import dumps

Value = TypeVar("Value")

_BUSY, _READY, _DONE, _FAILED = range(4)
_HEARTBEAT = 0.25  # seconds
# Values travel with the status if they fit its room on every rank, which saves a second trip.
_HEAD = struct.Struct("<4q")
_USUAL_ROOM = 512
_ALL_USUAL_ROOM = 32 << 10
_ALL_ROOM = 64 << 20
_KINDS = (MemoryError, FileNotFoundError, PermissionError, ValueError, TypeError, RuntimeError)


class _Announcement(NamedTuple):
    """What each rank's part of a request begins with."""

    status: int
    task: int
    size: int
    longest: int  # of the sender's parts


class _Outgoing(NamedTuple):
    data: Bytes
    heads: list[_Announcement]


class Collective:
    def __init__(self, channel: Channel | None, purpose: str) -> None:
        self.rank = channel.rank if channel else 0
        self.size = channel.size if channel else 1
        self.channel = channel
        self._purpose = purpose
        self._requests: queue.SimpleQueue[_Outgoing] = queue.SimpleQueue()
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
        arrived = self._ask(self._request(_READY, parts))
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

    def _to_all(self, status: int, value: object) -> _Outgoing:
        return self._request(status, [[dumps(value)]] * self.size)

    def _request(self, status: int, parts: list[list[wire.Piece]]) -> _Outgoing:
        task = zlib.crc32(self._purpose.encode())
        sizes = [_HEAD.size + sum(map(len, part)) for part in parts]
        longest = max(sizes)
        heads = [_Announcement(status, task, size, longest) for size in sizes]
        lines = ((_HEAD.pack(*head), *part) for head, part in zip(heads, parts, strict=True))
        return _Outgoing(wire.join(chain.from_iterable(lines)), heads)

    def _ask(self, request: _Outgoing) -> list[Bytes]:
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
        request = idle = self._request(_BUSY, [[]] * self.size)
        room = usual = _HEAD.size + min(_USUAL_ROOM, _ALL_USUAL_ROOM // self.size)
        while True:
            # A failure can follow a request that is still waiting, and then replaces it.
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(request is idle, _HEARTBEAT)
            heads, lines = _announce(channel, request, room)
            own = heads[self.rank].status
            statuses = {head.status for head in heads}
            if _FAILED in statuses:
                return _first_failure(channel, heads, request)
            if len({head.task for head in heads}) > 1 or {_READY, _DONE} <= statuses:
                calls = [(head.task, head.status) for head in heads]
                other = next(rank for rank, call in enumerate(calls) if call != calls[self.rank])
                return RuntimeError(
                    f"{self._purpose} is collective, but rank {other} made another call than "
                    f"rank {self.rank}. Make the same calls, in the same order, on every rank."
                )
            if _BUSY in statuses:
                room = usual  # or a large request would be sent in vain again
                continue
            longest = max(head.longest for head in heads)
            if longest > room:
                lines = _deliver(channel, heads, request)
            self._replies.put([line[_HEAD.size :] for line in lines])
            if own == _DONE:
                return None
            request, lines = idle, []
            if channel.may_fall_short:  # the next request is likely to be like this one
                room = max(usual, min(longest * 5 // 4, _ALL_ROOM // self.size))
                room += -room % _HEAD.size

    def _report(self, error: BaseException) -> None:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        message = str(error)
        if not message.startswith(f"Rank {self.rank} "):
            message = f"Rank {self.rank} failed in {self._purpose}: {type(error).__name__}: {error}"
        self._requests.put(self._to_all(_FAILED, (kind, message)))


def _announce(
    channel: Channel, request: _Outgoing, room: int
) -> tuple[list[_Announcement], list[Bytes]]:
    """Swap heads, and return them with the parts. Those are whole if all ranks' fit the room."""
    data = request.data
    sent = [head.size for head in request.heads]
    if max(sent) > room:
        data = wire.join(starmap(_HEAD.pack, request.heads))
        sent = [_HEAD.size] * channel.size
    if not channel.may_fall_short:
        data = wire.join(bytes(part).ljust(room) for part in wire.split(data, sent))
        sent = [room] * channel.size
    expected = [room] * channel.size
    expected[channel.rank] = sent[channel.rank]
    lines = wire.split(channel.all_to_all(data, sent, expected), expected)
    heads = [_Announcement(*_HEAD.unpack_from(line.data)) for line in lines]
    return heads, [line[: head.size] for head, line in zip(heads, lines, strict=True)]


def _deliver(channel: Channel, heads: list[_Announcement], request: _Outgoing) -> list[Bytes]:
    sent = [head.size for head in request.heads]
    expected = [head.size for head in heads]
    return wire.split(channel.all_to_all(request.data, sent, expected), expected)


def _first_failure(channel: Channel, heads: list[_Announcement], request: _Outgoing) -> Exception:
    """Return this rank's own error, or else that of the first rank which has one."""
    statuses = [head.status for head in heads]
    rank = channel.rank if statuses[channel.rank] == _FAILED else statuses.index(_FAILED)
    told = _deliver(channel, heads, request)[rank][_HEAD.size :]
    kind, message = pickle.loads(told.data)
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
