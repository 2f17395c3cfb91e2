"""RowClient: a rank's end of the pipe to its machine's row server.

One thread does all the talking, so a Ctrl-C in the caller never leaves half a message behind. No
request is collective: ranks may read as much as they like, whenever they like.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing.util
import os
import pickle
import secrets
import socket
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial
from multiprocessing import reduction
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from partition._comm import row_server, wire
from partition._comm.channel import Channel
from partition._comm.collective import Collective
from partition._comm.ending import Program
from partition._comm.lending import sealed
from partition._comm.network import namespace
from partition._comm.rendezvous import prefixed
from partition._store.store import Store
from partition._system.helper import Helper
from partition._system.segment import Segment

Result = TypeVar("Result")

_GRACE = 1.0  # seconds by which a server's own timeout comes first, since it can name the peer

# By a name that all their ranks share. They serve later datasets too, also in a later group.
_clients: dict[str, RowClient] = {}


class RowRequest(NamedTuple):
    method: str  # of a LentStore
    arguments: tuple[object, ...]
    nbytes: int = 0  # a reply that is no larger comes sooner


def client_for(ranks: Collective, machines: Iterable[tuple[int, ...]]) -> RowClient:
    """Return this rank's client, and start the servers unless they run. Collective."""
    assert ranks.channel is not None
    machine_of = {rank: machine[0] for machine in machines for rank in machine}
    places = ranks.all_gather((machine_of[ranks.rank], namespace()))
    first_at: dict[tuple[int, str], int] = {}
    hosts = [first_at.setdefault(place, rank) for rank, place in enumerate(places)]
    setting = os.getpid(), ranks.rank, hosts, ranks.channel.timeout()
    fitting = {
        name for name, each in _clients.items() if each.setting == setting and not each.fault
    }
    pooled = ranks.all_gather((fitting, secrets.token_hex(16)))
    name = min(set.intersection(*(theirs for theirs, _ in pooled)), default=pooled[0][1])
    if name not in _clients:
        pipe, *servers_ends = _pipes(ranks, hosts)
        client = RowClient(pipe, *setting)
        try:
            client.connect(ranks, ranks.channel, servers_ends)
        except BaseException:
            client.abort()
            raise
        _clients[name] = client
    return _clients[name]


def _pipes(ranks: Collective, hosts: list[int]) -> list[Connection]:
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


class RowClient:
    """`hosts` has, for each rank, the one that has started its server."""

    def __init__(
        self, pipe: Connection, pid: int, rank: int, hosts: list[int], timeout: timedelta
    ) -> None:
        self.setting = pid, rank, hosts, timeout
        self.pid = pid
        self.fault = ""  # why the pipe is of no more use
        self._pipe = pipe
        self._rank = rank
        self._hosts = hosts
        self._servers = {host: number for number, host in enumerate(sorted(set(hosts)))}
        self._timeout = timeout
        self._patience = timeout.total_seconds() + _GRACE
        self._datasets = 0
        self._has_left = False
        self._inbox = row_server.Inbox(Segment.create(tag="inbox"))
        self._server: Helper | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="partition-rows", daemon=True)
        self._thread.start()

    def connect(self, ranks: Collective, channel: Channel, servers_ends: list[Connection]) -> None:
        """Have each host start its server, and the servers meet. Collective."""
        if servers_ends:
            self._server = Helper(row_server.main, [end.fileno() for end in servers_ends])
            for end in servers_ends:
                end.close()
            try:
                self._pipe.recv()
            except EOFError:
                raise RuntimeError("The server of this machine's rows did not start.") from None
        ranks.all_gather(None)  # a new interpreter may take longer than the timeout
        try:
            if servers_ends:
                self.submit(partial(self._relay, channel))(self._patience)
        except Exception as error:
            raise channel.explain('shared="job"', error) from error
        ranks.all_gather(None)
        with self._socket() as own:  # so that a read gives up by itself
            patience = struct.pack("ll", math.ceil(self._patience), 0)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
        self._send_segment(self._inbox.segment)
        # Unlike atexit, this also runs in a process that multiprocessing has started.
        multiprocessing.util.Finalize(None, self._leave, [Program()], exitpriority=10)

    def _relay(self, channel: Channel) -> None:
        """Make the server's calls to the group's store, until it has met the others."""
        store = prefixed(channel.store, "servers")
        self._pipe.send((self._servers[self._rank], len(self._servers), self._timeout))
        while call := self._pipe.recv():
            if isinstance(call, Exception):
                raise call
            method, arguments = call
            self._pipe.send(getattr(store, method)(*arguments))

    def submit(self, job: Callable[[], Result]) -> Callable[..., Result]:
        """Have the thread run a job, and return the function that waits for its result.

        A Future would not do: a Ctrl-C can leave it locked, and a finaliser cannot submit one.
        """
        outcome: list[Result | Exception] = []
        bell: SimpleQueue[None] = SimpleQueue()

        def run() -> None:
            try:
                outcome.append(job())
            except Exception as error:
                outcome.append(error)
            bell.put(None)

        def result(timeout: float | None = None) -> Result:
            if self._has_left:
                raise RuntimeError('This rank has left the job, and its shared="job" rows with it.')
            with contextlib.suppress(Empty):
                bell.get(not outcome, timeout)
            found = outcome[0] if outcome else TimeoutError("no answer from the group's store")
            if isinstance(found, Exception):
                raise found
            return found

        self._jobs.put(run)
        return result

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # or its rows would be kept

    def _leave(self, program: Program) -> None:
        """At exit, leave the server to the ranks that still need it."""
        self._hang_up()
        self._thread.join()
        if self._server is None:
            return
        self._server.release()
        # srun and containers end a machine's processes with its last rank. But the others may
        # be waiting elsewhere for a rank that has failed, and must see it go.
        if program.has_returned():
            self._server.wait()

    def abort(self) -> None:
        self._hang_up()
        if self._server is not None:
            self._server.end()

    def _hang_up(self) -> None:
        self._has_left = True
        self.fault = "it has left"
        self._jobs.put(None)
        # Closing would not do: forked workers hold the pipe too.
        with contextlib.suppress(OSError), self._socket() as own:
            own.shutdown(socket.SHUT_RDWR)

    def _socket(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self._pipe.fileno()))

    def lend(self, ranks: Collective, store: Store, owner: object) -> int:
        """Lend a store until every rank's `owner` is gone, and return its number. Collective."""
        number = max(ranks.all_gather(self._datasets))
        self._datasets = number + 1
        if self._rank in self._servers:
            message = number, ranks.size, sealed(store.schema), store.room and sealed(store.room)
            self.submit(partial(self._call, message, store.segment))()
        weakref.finalize(owner, self._drop, number).atexit = False
        ranks.all_gather(None)  # every server has it
        return number

    def ask(
        self, number: int, requests: Mapping[int, RowRequest], *, copy: bool = True
    ) -> list[Any]:
        """Return the results from these ranks' machines. Call it in a job given to `submit`.

        Without `copy`, their arrays are valid until the next call.
        """
        results = []
        for rank, place in zip(requests, self._places(number, requests), strict=True):
            if isinstance(place, str):
                raise self._lost(rank, place)
            reply = self._inbox.view(*place)
            result, fault = wire.decode(reply.copy() if copy else reply)
            if fault is not None:
                raise RuntimeError(f"Rank {self._hosts[rank]} could not send its rows: {fault}")
            results.append(result)
        if copy:
            self._inbox.trim()
        return results

    def _drop(self, number: int) -> None:
        """Tell every server that is still there that this rank is done with a store."""
        requests = dict.fromkeys(self._servers, RowRequest("drop", (self._rank,)))
        self.submit(partial(self._places, number, requests))

    def _places(self, number: int, requests: Mapping[int, RowRequest]) -> list[row_server.Place]:
        message = {
            self._servers[self._hosts[rank]]: (pickle.dumps((number, method, arguments), 5), nbytes)
            for rank, (method, arguments, nbytes) in requests.items()
        }
        places = self._call(message) if message else {}
        return [places[server] for server in message]

    def _call(self, message: object, segment: Segment | None = None) -> dict[int, row_server.Place]:
        if not self.fault:
            try:
                self._pipe.send_bytes(pickle.dumps(message))
                if segment is not None:
                    self._send_segment(segment)
                return dict(pickle.loads(self._pipe.recv_bytes()))
            except BlockingIOError:
                self.fault = "its row server does not answer"
            except (EOFError, OSError):
                self.fault = "its row server is gone"
        raise self._lost(self._rank, self.fault)

    def _send_segment(self, segment: Segment) -> None:
        reduction.send_handle(self._pipe, segment.fileno(), 0)
        os.set_blocking(self._pipe.fileno(), True)  # socket.setdefaulttimeout() has just undone it

    def _lost(self, rank: int, cause: str) -> RuntimeError:
        return RuntimeError(
            f"Rank {self._rank} lost contact with rank {self._hosts[rank]}, whose machine holds "
            'rows of a shared="job" dataset: it was killed, is frozen, or has exited. If one rank '
            f"goes on alone, keep the others in a gloo barrier. ({cause[:200]})"
        )
