"""RowClient: a rank's end of the pipe to its machine's row server.

One thread does all the talking, so a Ctrl-C in the caller never leaves half a message behind. No
request is collective: ranks may read as much as they like, whenever they like.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing.util
import os
import pickle
import secrets
import socket
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from multiprocessing import reduction
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from partition._comm import row_server, wire
from partition._comm.channel import Channel
from partition._comm.collective import Collective
from partition._comm.lending import sealed
from partition._comm.network import namespace
from partition._comm.rendezvous import prefixed
from partition._store.store import Store
from partition._system.helper import start_helper
from partition._system.segment import Segment

Result = TypeVar("Result")
Request = tuple[Any, ...]  # the name of a LentStore's method, and its arguments

_GRACE = 1.0  # seconds by which a server's own timeout comes first, since it can name the peer

_clients: weakref.WeakKeyDictionary[Channel, dict[tuple[int, ...], RowClient]]
_clients = weakref.WeakKeyDictionary()


def client_for(ranks: Collective, machines: Iterable[tuple[int, ...]]) -> RowClient:
    """Return this rank's client, and start the servers unless they run. Collective."""
    assert ranks.channel is not None
    machine_of = {rank: machine[0] for machine in machines for rank in machine}
    places = ranks.all_gather((machine_of[ranks.rank], namespace()))
    first_at: dict[tuple[int, str], int] = {}
    hosts = tuple(first_at.setdefault(place, rank) for rank, place in enumerate(places))
    known = _clients.setdefault(ranks.channel, {})
    if not all(ranks.all_gather(hosts in known and known[hosts].is_connected)):
        known[hosts] = _connect(ranks, ranks.channel, hosts)
    return known[hosts]


def _connect(ranks: Collective, channel: Channel, hosts: tuple[int, ...]) -> RowClient:
    timeout = channel.timeout()
    with contextlib.ExitStack() as on_failure:
        pipe, *servers_ends = _pipes(ranks, hosts)
        link = _Link(pipe, timeout.total_seconds() + _GRACE)
        on_failure.callback(link.abort)
        if servers_ends:
            link.start_server(servers_ends)
        ranks.all_gather(None)  # a new interpreter may take longer than the timeout
        client = RowClient(link, ranks.rank, hosts)
        if servers_ends:
            count = len(client.hosts)
            settings = client.server, count, timeout, min(row_server.LINGER, link.patience)
            relay = partial(link.relay, settings, prefixed(channel.store, "servers"))
            try:
                link.submit(relay).result(link.patience)
            except Exception as error:
                raise channel.explain('shared="job"', error) from error
        ranks.all_gather(None)
        link.submit(link.send_inbox).result()
        on_failure.pop_all()
    return client


def _pipes(ranks: Collective, hosts: tuple[int, ...]) -> list[Connection]:
    """Return this rank's end of its pipe, and on a host the server's ends of all. Collective."""
    token = secrets.token_hex(16)
    host = hosts[ranks.rank]
    with contextlib.ExitStack() as stack:
        address = f"\0partition-{secrets.token_hex(16)}"  # Linux needs no file, and no shared mount
        if ranks.rank == host:
            if sys.platform != "linux":
                address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "s")
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen(len(hosts))
        pooled = ranks.all_gather((address, token))
        with socket.socket(socket.AF_UNIX) as own:
            own.connect(pooled[host][0])
            own.sendall(token.encode())
            own.setblocking(True)  # whatever socket.setdefaulttimeout() says
            pipes = [Connection(own.detach())]
        ranks.all_gather(None)
        if ranks.rank == host:
            callers = _accept_all(stack, listener, len(token))
            mates = [rank for rank, theirs in enumerate(hosts) if theirs == host]
            pipes += [Connection(callers[pooled[rank][1].encode()].detach()) for rank in mates]
    return pipes


def _accept_all(
    stack: contextlib.ExitStack, listener: socket.socket, size: int
) -> dict[bytes, socket.socket]:
    """Return who has called, by the token that each sent. Any user of the machine may call."""
    callers = {}
    listener.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            caller = stack.enter_context(listener.accept()[0])
            caller.setblocking(True)
            with contextlib.suppress(OSError):
                callers[caller.recv(size, socket.MSG_DONTWAIT)] = caller
    return callers


class Pending(Generic[Result]):
    """A Future that a Ctrl-C cannot leave locked."""

    def __init__(self, job: Callable[[], Result]) -> None:
        self._job: Callable[[], Result] | None = job
        self._results: list[Result] = []
        self._errors: list[BaseException] = []
        self._bell: SimpleQueue[None] = SimpleQueue()

    def run(self) -> None:
        assert self._job is not None
        try:
            self._results.append(self._job())
        except Exception as error:
            self._errors.append(error)
        self._job = None
        self._bell.put(None)

    def result(self, timeout: float | None = None) -> Result:
        if self._job is not None:
            try:
                self._bell.get(timeout=timeout)
            except Empty:
                raise TimeoutError("no answer from the group's store") from None
        if self._errors:
            raise self._errors[0]
        return self._results[0]


class _Link:
    """The pipe, and the thread that has it to itself. It outlives its client, to say goodbye."""

    def __init__(self, pipe: Connection, patience: float) -> None:
        self.patience = patience
        self.fault: str | None = None
        self.inbox = row_server.Inbox(Segment.create(tag="inbox"))
        self._pipe = pipe
        self._end_server: Callable[[], None] | None = None
        self._jobs: SimpleQueue[weakref.ref[Pending[Any]] | Pending[Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="partition-rows", daemon=True)
        self._thread.start()
        # Unlike atexit, this also runs in a process that multiprocessing has started.
        multiprocessing.util.Finalize(None, _at_exit, [weakref.ref(self)], exitpriority=10)

    def submit(self, job: Callable[[], Result]) -> Pending[Result]:
        """Queue a job, which is skipped if nobody is left to want its result."""
        pending = Pending(job)
        self._jobs.put(weakref.ref(pending))
        if not self._thread.is_alive():
            raise RuntimeError('This rank has left the job, and its shared="job" rows with it.')
        return pending

    def post(self, job: Callable[[], object]) -> None:
        """Queue a job for its effect. A finaliser may call this."""
        self._jobs.put(Pending(job))

    def _work(self) -> None:
        while entry := self._jobs.get():
            if pending := entry if isinstance(entry, Pending) else entry():
                pending.run()
            del entry, pending
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(None)
            while self._end_server and self._pipe.poll(self.patience):
                self._pipe.recv()  # the server is still needed
        self.abort()
        self._pipe.close()

    def leave(self) -> None:
        self._jobs.put(None)

    def finish(self) -> None:
        """Leave, and on a host stay for as long as its server is needed."""
        self.leave()
        self._thread.join()

    def abort(self) -> None:
        self.leave()
        end_server, self._end_server = self._end_server, None
        if end_server is not None:
            end_server()

    def start_server(self, pipes: list[Connection]) -> None:
        self._end_server = start_helper(row_server.main, [pipe.fileno() for pipe in pipes])
        for pipe in pipes:
            pipe.close()
        try:
            self._pipe.recv()
        except EOFError:
            raise RuntimeError(
                "The process that lends this machine's rows did not start."
            ) from None

    def relay(self, settings: tuple[object, ...], store: object) -> None:
        """Make the server's calls to the store, until it has met the others."""
        self._pipe.send(settings)
        while call := self._pipe.recv():
            if isinstance(call, Exception):
                raise call
            self._pipe.send(getattr(store, call[0])(*call[1]))

    def send_inbox(self) -> None:
        self._send_segment(self.inbox.segment)

    def _send_segment(self, segment: Segment) -> None:
        reduction.send_handle(self._pipe, segment.fileno(), 0)
        os.set_blocking(
            self._pipe.fileno(), True
        )  # which socket.setdefaulttimeout() has just undone

    def call(self, message: object, segment: Segment | None = None) -> Any:
        """Return the server's answer, or raise ConnectionError."""
        if self.fault is None:
            try:
                self._pipe.send(message)
                if segment is not None:
                    self._send_segment(segment)
                if self._pipe.poll(self.patience):
                    return self._pipe.recv()
                self.fault = "its row server does not answer"
            except (EOFError, OSError):
                self.fault = "its row server is gone"
        raise ConnectionError(self.fault)


def _at_exit(reference: weakref.ref[_Link]) -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    if (link := reference()) is None:
        return
    if has_failed:  # the others are waiting for this rank elsewhere, and must see it go
        link.abort()
    else:
        link.finish()


class RowClient:
    def __init__(self, link: _Link, rank: int, hosts: tuple[int, ...]) -> None:
        self.rank = rank
        self.pid = os.getpid()
        # Each server's host, and each rank's server.
        self.hosts, self.servers = np.unique(hosts, return_inverse=True)
        self.server = self.server_of(rank)
        self.submit = link.submit
        self._link = link
        self._numbers = itertools.count()
        weakref.finalize(self, link.leave).atexit = False

    def server_of(self, rank: int) -> int:
        return int(self.servers[rank])

    @property
    def is_connected(self) -> bool:
        return self._link.fault is None

    @property
    def failures_heard(self) -> int:
        return int(self._link.inbox.failures[0])

    def lend(self, ranks: Collective, store: Store, owner: object) -> int:
        """Return the number under which a store is lent, until every rank's `owner` is gone.

        Collective.
        """
        number = max(ranks.all_gather(next(self._numbers)))
        self._numbers = itertools.count(number + 1)
        if self.rank == self.hosts[self.server]:
            room = store.room and sealed(store.room)
            message = number, ranks.size, store.segment.folder, sealed(store.schema), room
            self.submit(partial(self._link.call, message, store.segment)).result()
        drop = partial(self.tell_all, number, "drop", self.rank)
        weakref.finalize(owner, self._link.post, drop).atexit = False
        ranks.all_gather(None)  # every server has it
        return number

    def ask(self, number: int, requests: Mapping[int, Request], *, copy: bool = True) -> list[Any]:
        """Return each server's result, in turn. Call it from a job given to `submit`.

        Without `copy`, their arrays are valid until the next call.
        """
        results = []
        for server, reply in zip(requests, self._replies(number, requests), strict=True):
            if isinstance(reply, str):
                raise self._lost(server, reply)
            result, fault = wire.decode(reply.copy() if copy else reply)
            if fault is not None:
                raise RuntimeError(f"Rank {self.hosts[server]} could not send its rows: {fault}")
            results.append(result)
        if copy:
            self._link.inbox.trim()
        return results

    def tell_all(self, number: int, *request: object) -> None:
        """Make one request of every server that is still there. Call it as `ask`."""
        with contextlib.suppress(RuntimeError):
            self._replies(number, dict.fromkeys(range(len(self.hosts)), request))

    def _replies(self, number: int, requests: Mapping[int, Request]) -> list[wire.Bytes | str]:
        link = self._link
        message = {to: pickle.dumps((number, own[0], own[1:]), 5) for to, own in requests.items()}
        try:
            places = link.call(message) if message else {}
        except ConnectionError as error:
            raise self._lost(self.server, str(error)) from None
        found = (places[server] for server in requests)
        return [place if isinstance(place, str) else link.inbox.view(*place) for place in found]

    def _lost(self, server: int, cause: str) -> RuntimeError:
        return RuntimeError(
            f"Rank {self.rank} lost contact with rank {self.hosts[server]}, whose machine holds "
            'rows of a shared="job" dataset: it was killed, is frozen, or has exited. If one rank '
            f"goes on alone, keep the others in a gloo barrier. ({cause[:200]})"
        )
