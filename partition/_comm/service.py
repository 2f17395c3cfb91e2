"""RowService: each rank answers the others' requests for rows, over a gloo group of its own.

No request is collective, so ranks may read as much as they like, whenever they like, and beside
any other call. In return a rank keeps a dataset's rows until all have dropped it, and lingers at
exit until all are done.
"""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import pickle
import queue
import sys
import threading
import time
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from partition._comm.channel import Channel

_REQUEST, _REPLY = 0, 2  # tags; the next one carries a message's further parts
_PROBE = 4
_FIRST = 2048  # bytes
_FOREVER = timedelta(days=3650)
_LINGER = 60.0  # seconds without a request, after which a rank that has finished leaves
_services: weakref.WeakKeyDictionary[Channel, RowService] = weakref.WeakKeyDictionary()


def service_for(channel: Channel) -> RowService:
    """Return the service of a channel's ranks. Collective."""
    if channel not in _services:
        try:
            _services[channel] = RowService(channel)
        except Exception as error:
            raise channel.explain('shared="job"', error) from error
    return _services[channel]


class RowService:
    def __init__(self, channel: Channel) -> None:
        self.rank, self.pid = channel.rank, os.getpid()
        self.peers = [rank for rank in range(channel.size) if rank != channel.rank]
        self.pool = ThreadPoolExecutor(4, "partition-fetch")
        # glibc keeps for each thread the most that it ever held, so one makes all large blocks.
        self.joiner = ThreadPoolExecutor(1, "partition-join")
        self._gloo, self._timeout = channel.connect(), channel.timeout()
        self._locks = {peer: threading.Lock() for peer in self.peers}
        self._served: dict[int, Any] = {}
        self._dropped: dict[int, set[int]] = defaultdict(set)
        self._drops: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._left: set[int] = set()
        self._probes: list[Any] = []
        self.count, self._last_request = 0, time.monotonic()
        self._threads = [
            threading.Thread(target=target, name="partition-service", daemon=True)
            for target in (self._serve, self._announce)
        ]
        for thread in self._threads:
            thread.start()
        # Unlike atexit, this also runs in a process that multiprocessing has started.
        multiprocessing.util.Finalize(None, self._leave, exitpriority=10)

    def offer(self, number: int, served: Any, owner: object) -> None:
        """Let peers call the methods of `served`, until every rank's `owner` is gone."""
        self._served[number], self.count = served, number + 1
        weakref.finalize(owner, self._drops.put, number).atexit = False

    def call(self, peer: int, number: int | None, method: str, *arguments: Any) -> Any:
        try:
            with self._locks[peer]:
                self._send(peer, _REQUEST, (number, method, arguments))
                result, fault = self._receive(peer, _REPLY)[1]
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} lost contact with rank {peer}, which holds rows of a "
                'shared="job" '
                "dataset: it was killed, is frozen, or has exited. If one rank goes on alone, "
                f"keep the others in dist.barrier(). ({str(error)[:200]})"
            ) from None
        if fault is not None:
            raise RuntimeError(f"Rank {peer} could not send its rows: {fault}")
        return result

    def tell_all(self, number: int | None, method: str, *arguments: Any) -> None:
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):  # who is gone need not know
                self.call(peer, number, method, *arguments)

    def _send(self, peer: int, tag: int, value: Any) -> None:
        text, buffers = pickle.dumps(value, 5), []
        head = np.zeros(_FIRST, np.uint8)
        if len(about := pickle.dumps((text, list(map(len, buffers))))) <= _FIRST - 8:
            head[8 : 8 + len(about)] = np.frombuffer(about, np.uint8)
        else:
            buffers.insert(0, np.frombuffer(about, np.uint8))
        head[:8].view("<i8")[0] = len(about)
        parts = [part if part.flags.writeable else part.copy() for part in buffers]
        works = [self._gloo.send([torch.from_numpy(head)], peer, tag)]
        for work in works + [self._gloo.send([torch.from_numpy(p)], peer, tag + 1) for p in parts]:
            work.wait(self._timeout)

    def _receive(self, peer: int | None, tag: int) -> tuple[int, Any]:
        data = np.empty(_FIRST, np.uint8)
        if peer is None:
            work = self._gloo.recv_anysource([torch.from_numpy(data)], tag)
            work.wait(_FOREVER)
            peer = int(work._source_rank())
        else:
            self._gloo.recv([torch.from_numpy(data)], peer, tag).wait(self._timeout)
        size = int(data[:8].view("<i8")[0])
        about = data[8:] if size <= _FIRST - 8 else self._further(peer, tag, [size])[0]
        text, sizes = pickle.loads(about.data)
        return peer, pickle.loads(text, buffers=self._further(peer, tag, sizes))

    def _further(self, peer: int, tag: int, sizes: list[int]) -> list[Any]:
        parts = [np.empty(size, np.uint8) for size in sizes]
        for work in [self._gloo.recv([torch.from_numpy(part)], peer, tag + 1) for part in parts]:
            work.wait(self._timeout)
        return parts

    def _serve(self) -> None:
        faults = 0  # a peer that dies in the middle of a call costs one
        while len(self._left) < len(self.peers) and faults <= len(self.peers):
            try:
                peer, request = self._receive(None, _REQUEST)
                self._send(peer, _REPLY, self._answer(peer, *request))
            except RuntimeError:
                faults += 1

    def _answer(self, peer: int, number: int | None, method: str, arguments: Any) -> Any:
        if method == "leave":
            self._left.add(peer)
        elif method == "drop":
            self._drop(arguments[0], peer)
        elif number is not None:
            self._last_request = time.monotonic()
            try:
                return getattr(self._served[number], method)(*arguments), None
            except Exception as error:
                return None, f"{type(error).__name__}: {error}"
        return None, None

    def _drop(self, number: int, rank: int) -> None:
        self._dropped[number].add(rank)
        if len(self._dropped[number]) > len(self.peers):
            self._served.pop(number, None)

    def _announce(self) -> None:
        while (number := self._drops.get()) is not None:
            self._drop(number, self.rank)
            self.tell_all(None, "drop", number)

    def _leave(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            return  # the others are waiting for this rank elsewhere, and must see it go
        self._drops.put(None)
        self._threads[1].join()
        self.pool.shutdown(cancel_futures=True)
        self.joiner.shutdown(cancel_futures=True)
        self.tell_all(None, "leave")
        self._last_request, dead = time.monotonic(), set[int]()
        patience = min(_LINGER, self._timeout.total_seconds())
        while self._threads[0].is_alive() and time.monotonic() - self._last_request < patience:
            self._threads[0].join(0.5)
            for peer in set(self.peers) - self._left - dead:
                try:
                    # Nobody takes this: a peer whose server is done could not answer a call.
                    self._probes.append(
                        self._gloo.send([torch.from_numpy(np.zeros(1))], peer, _PROBE)
                    )
                except RuntimeError:
                    dead.add(peer)
            if dead and len(dead | self._left) == len(self.peers):
                return
