"""The process that lends a machine's rows to the others, and borrows theirs for its ranks.

    rank --pipe--> server --gloo--> the other machines' servers
         <-memory-

It has a GIL of its own, so it answers whatever its ranks are doing, and it never waits for one.
Only servers connect across machines, so a rank needs one socket in a job of any size.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import struct
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial, partialmethod
from multiprocessing import reduction
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from partition._comm import wire
from partition._comm.lending import LentStore
from partition._comm.rendezvous import MAY_FALL_SHORT, Gloo, Rendezvous, Work
from partition._comm.wire import Bytes
from partition._store.store import Store
from partition._system.segment import Segment

Question = tuple[bytes, int]  # a pickled request, and about how large its reply will be
Place = tuple[int, int] | str  # of a reply in an inbox, or why there is none

_LINGER = 60.0  # seconds without a request, after which a server whose host has left goes too
_KEPT_BYTES = 64 << 20

# A message goes in one piece if it fits the room that its receiver has made, and else in two.
_HEAD = struct.Struct("=qqq40x")  # its size, its tag, and the room for its reply
_LEAST_ROOM = 1024
_REQUEST_ROOM = 1 << 20 if MAY_FALL_SHORT else _LEAST_ROOM
_FINISHED, _REQUEST, _FIRST_TAG = range(3)
_TAGS_EACH = 3  # for a rank: the rest of its request, and both pieces of the reply
_FOREVER = timedelta(days=3650)


def main(descriptors: list[int], released: threading.Event) -> None:
    """Serve the ranks at the other ends of these pipes. The first is the host, our parent."""
    pipes: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    host = pipes[0]
    if sys.platform == "linux":
        # Once woken, gloo's thread would push aside the holder of a lock and then spin on it.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(EOFError, ConnectionError):  # the host is gone
        host.send(None)
        number, count, timeout = host.recv()
        store = _HostsStore(host)
        try:
            (gloo,) = Rendezvous(store, number, count, timeout).connect([range(count)])
        except Exception as error:
            host.send(error)
            return
        host.send(None)
        _Server(gloo, number, count, timeout).run(pipes, released)


class _HostsStore(dist.distributed_c10d.Store):
    """The process group's store, whatever its kind: the host makes each call."""

    def __init__(self, host: Connection) -> None:
        super().__init__()
        self._host = host

    def _call(self, method: str, *arguments: object) -> Any:
        self._host.send((method, arguments))
        return self._host.recv()

    set = partialmethod(_call, "set")
    get = partialmethod(_call, "get")
    add = partialmethod(_call, "add")
    check = partialmethod(_call, "check")
    wait = partialmethod(_call, "wait")


class Inbox:
    """The memory in which one rank reads its replies."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._memory = np.empty(0, np.uint8)

    def view(self, start: int, stop: int) -> Bytes:
        if stop > len(self._memory):
            descriptor = self.segment.fileno()
            if os.fstat(descriptor).st_size < stop:
                os.ftruncate(descriptor, 2 * stop)
            self._memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        return self._memory[start:stop]

    def trim(self) -> None:
        """Give back what a reply that was larger than any window has taken."""
        if len(self._memory) > _KEPT_BYTES:
            self.segment.release(_KEPT_BYTES, len(self._memory))


class _Server:
    def __init__(self, gloo: Gloo, number: int, count: int, timeout: timedelta) -> None:
        self._gloo = gloo
        self._number = number
        self._peers = [peer for peer in range(count) if peer != number]
        self._timeout = timeout
        self._lent: dict[int, LentStore] = {}
        self._replies_under_way: SimpleQueue[list[Work]] = SimpleQueue()
        self._last_request = time.monotonic()

    def run(self, pipes: list[Connection], released: threading.Event) -> None:
        """Return when the host has left, and the others have too or have gone quiet."""
        _start(self._lend)
        _start(self._retire_replies)
        tags = range(_FIRST_TAG, _FIRST_TAG + _TAGS_EACH * len(pipes), _TAGS_EACH)
        attendants = [_start(self._attend, *pair) for pair in zip(pipes, tags, strict=True)]
        released.wait()
        self._last_request = time.monotonic()
        linger = min(_LINGER, self._timeout.total_seconds())
        waiter = _start(self._await_the_job, attendants)
        while waiter.is_alive() and (left := self._last_request + linger - time.monotonic()) > 0:
            waiter.join(left)

    def _await_the_job(self, attendants: list[threading.Thread]) -> None:
        for attendant in attendants:
            attendant.join()
        works = []
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # a server that is gone has finished too
                works.append(self._gloo.recv(_tensors(np.zeros(1, np.uint8)), peer, _FINISHED))
                works.append(self._gloo.send(_tensors(np.zeros(1, np.uint8)), peer, _FINISHED))
        for work in works:
            with contextlib.suppress(RuntimeError):
                work.wait(_FOREVER)

    def _attend(self, pipe: Connection, tag: int) -> None:
        """Act for one of this machine's ranks, until it leaves or dies."""
        with pipe, contextlib.suppress(EOFError, OSError):  # perhaps in the middle of a message
            inbox = Inbox(_segment(pipe))
            while True:
                message = pickle.loads(pipe.recv_bytes())
                self._last_request = time.monotonic()
                if isinstance(message, dict):
                    pipe.send_bytes(pickle.dumps(self._borrow(message, inbox, tag)))
                else:
                    number, world_size, schema, room = message
                    self._lent[number] = LentStore(Store(_segment(pipe), schema, room), world_size)
                    pipe.send({})

    def _borrow(self, questions: dict[int, Question], inbox: Inbox, tag: int) -> dict[int, Place]:
        """Ask each of these servers."""
        places: dict[int, Place] = {}
        works: dict[int, list[Work]] = {}
        firsts: dict[int, Bytes] = {}
        end = 0

        def attempt(peer: int, step: Callable[[int], list[Work]]) -> None:
            """Let the peer's last step end, and start the next."""
            try:
                for work in works.pop(peer, []):
                    work.wait(self._timeout)
                works[peer] = step(peer)
            except RuntimeError as error:
                places[peer] = str(error)

        def place(peer: int, size: int) -> Bytes:
            nonlocal end
            start = end + -end % wire.LINE
            end = start + size
            places[peer] = start + _HEAD.size, end
            return inbox.view(start, end)

        def ask(peer: int) -> list[Work]:
            request, expected = questions[peer]
            room = _LEAST_ROOM + expected
            firsts[peer] = place(peer, room)
            awaited = self._gloo.recv(_tensors(firsts[peer]), peer, tag + 1)
            message = _message([request], tag, room)
            return [awaited, *self._send(peer, message, _REQUEST_ROOM, _REQUEST)]

        def receive(peer: int) -> list[Work]:
            return self._receive_rest(peer, firsts[peer], partial(place, peer))[1]

        for peer in questions:
            if peer == self._number:
                reply = _message(self._answer(questions[peer][0]), tag)
                place(peer, len(reply))[:] = reply
            else:
                attempt(peer, ask)
        for peer in list(works):
            attempt(peer, receive)
        for peer in list(works):
            attempt(peer, lambda _: [])
        return places

    def _lend(self) -> None:
        first = np.frombuffer(mmap.mmap(-1, _REQUEST_ROOM), np.uint8)  # mostly never touched
        tensors = _tensors(first)
        faults = 0  # a peer that dies in the middle of a request costs one
        while faults <= len(self._peers):
            try:
                arrival = self._gloo.recv_anysource(tensors, _REQUEST)
                arrival.wait(_FOREVER)
                self._reply(arrival._source_rank(), first)
            except RuntimeError:
                faults += 1

    def _reply(self, peer: int, first: Bytes) -> None:
        _, tag, room = _HEAD.unpack_from(first.data)
        request, works = self._receive_rest(peer, first, lambda size: np.empty(size, np.uint8))
        for work in works:
            work.wait(self._timeout)
        self._last_request = time.monotonic()
        reply = _message(self._answer(request[_HEAD.size :].data), tag + 2)
        # Waiting here could deadlock: the asker may be waiting for another server first.
        self._replies_under_way.put(self._send(peer, reply, room, tag + 1))

    def _retire_replies(self) -> None:
        while True:
            with contextlib.suppress(RuntimeError):
                all(work.wait(self._timeout) for work in self._replies_under_way.get())

    def _answer(self, request: bytes | memoryview) -> list[wire.Piece]:
        """Return the result and None, or None and what went wrong."""
        try:
            number, method, arguments = pickle.loads(request)
            lent = self._lent[number]
            result = getattr(lent, method)(*arguments)
            if lent.is_dropped:
                self._lent.pop(number, None)
            return wire.encode((result, None))
        except Exception as error:
            return wire.encode((None, f"{type(error).__name__}: {error}"))

    def _send(self, peer: int, message: Bytes, room: int, first_tag: int) -> list[Work]:
        first = message[:room] if MAY_FALL_SHORT else np.resize(message, room)
        works = [self._gloo.send(_tensors(first), peer, first_tag)]
        if len(message) > room:
            _, tag, _ = _HEAD.unpack_from(message.data)
            works.append(self._gloo.send(_tensors(message[room:]), peer, tag))
        return works

    def _receive_rest(
        self, peer: int, first: Bytes, allocate: Callable[[int], Bytes]
    ) -> tuple[Bytes, list[Work]]:
        """Return the message that begins with `first`, and what must end before it is whole."""
        size, tag, _ = _HEAD.unpack_from(first.data)
        if size <= len(first):
            return first, []
        whole = allocate(size)
        whole[: len(first)] = first
        return whole, [self._gloo.recv(_tensors(whole[len(first) :]), peer, tag)]


def _message(pieces: list[wire.Piece], tag: int, room: int = 0) -> Bytes:
    size = _HEAD.size + sum(map(len, pieces))
    return wire.join([_HEAD.pack(size, tag, room), *pieces])


def _segment(pipe: Connection) -> Segment:
    descriptor = reduction.recv_handle(pipe)
    os.set_blocking(pipe.fileno(), True)  # socket.setdefaulttimeout() has just undone it
    return Segment(descriptor, None)


def _tensors(data: Bytes) -> list[torch.Tensor]:
    return [torch.from_numpy(data)]


def _start(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
