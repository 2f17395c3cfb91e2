"""Make gloo groups on the training group's store, or raise within its timeout.

The store outlives the ranks when torchrun restarts them, and still holds their dead addresses.
No count of restarts is the same on all machines, so each connection gets a new random name:

    the others   draw a ticket, a number that the store has never given out, and await its answer
    rank 0       answers the newest tickets with the name, until all have signed in under it
"""

from __future__ import annotations

import json
import os
import queue
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from partition._comm.network import GLOO_VARIABLE, Endpoint, endpoint
from partition._comm.wire import Bytes

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# Whether gloo's transport takes a message that is shorter than the room which was made for it.
MAY_FALL_SHORT = sys.platform == "linux" and "GLOO_DEVICE_TRANSPORT" not in os.environ

_SLOWEST_POLL = 0.2
_GRACE = 0.5  # lets the thread reach its own deadline, and not be left behind in a call
_ADVICE = f"Set {GLOO_VARIABLE} on every machine to the interface that connects them."


class Work(Protocol):
    def wait(self, timeout: timedelta = ...) -> bool: ...
    def _source_rank(self) -> int: ...


class Gloo(Protocol):
    """What we use of torch's ProcessGroupGloo."""

    def alltoall_base(
        self, received: torch.Tensor, data: torch.Tensor, expected: list[int], sent: list[int], /
    ) -> Work: ...
    def send(self, tensors: list[torch.Tensor], rank: int, tag: int, /) -> Work: ...
    def recv(self, tensors: list[torch.Tensor], rank: int, tag: int, /) -> Work: ...
    def recv_anysource(self, tensors: list[torch.Tensor], tag: int, /) -> Work: ...
    def _set_default_timeout(self, timeout: timedelta, /) -> None: ...


class UnreachableError(RuntimeError):
    """All ranks came, and the network keeps them apart."""


class Rendezvous:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout.total_seconds()
        self._overdue: Exception = TimeoutError("no answer from rank 0, or from the group's store")

    def connect(self, groups: Sequence[range]) -> list[Gloo]:
        """Return a gloo group for each of these sets of ranks. Collective."""
        # A call to a store whose host is frozen never returns, whatever the store's timeout.
        outcomes: queue.SimpleQueue[list[Gloo] | Exception] = queue.SimpleQueue()

        def attempt() -> None:
            try:
                outcomes.put(self._connect(groups))
            except Exception as error:
                outcomes.put(error)

        thread = threading.Thread(target=attempt, name="partition-rendezvous", daemon=True)
        thread.start()
        try:
            outcome = outcomes.get(timeout=self._timeout.total_seconds() + _GRACE)
        except queue.Empty:
            raise self._overdue from None
        thread.join()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _connect(self, groups: Sequence[range]) -> list[Gloo]:
        own = endpoint()
        name = self._follow(own) if self._rank else self._lead(own)
        is_spread, fault = json.loads(self._read(f"{name}/verdict"))
        if fault:
            raise UnreachableError(f"{fault}. {_ADVICE}")
        failed = f"rank {self._rank} found the others, but could not reach them"
        self._overdue = UnreachableError(f"{failed} in time. {_ADVICE} Check the firewall too.")
        # Ranks on one machine have no reason to listen on an outward interface.
        address = own.address if is_spread else None
        try:
            return [self._gloo(name, members, address) for members in groups]
        except RuntimeError as error:
            raise UnreachableError(f"{failed} ({str(error)[:300]}). {_ADVICE}") from error

    def _lead(self, own: Endpoint) -> str:
        name = secrets.token_hex(16)
        endpoints = [own]
        answered = 0
        for _ in self._polls():
            newest = self._store.add("tickets", 0)
            for ticket in range(max(answered, newest - self._size + 1), newest):
                self._store.set(f"answer/{ticket + 1}", name)
            answered = newest
            while self._store.check([key := f"{name}/{len(endpoints)}"]):
                endpoints.append(Endpoint(*json.loads(self._store.get(key))))
            if len(endpoints) == self._size:
                break
            self._overdue = TimeoutError(f"rank {len(endpoints)} did not come")
        self._store.set(f"{name}/verdict", json.dumps(_verdict(endpoints)))
        return name

    def _follow(self, own: Endpoint) -> str:
        name = self._read(f"answer/{self._store.add('tickets', 1)}")
        self._store.set(f"{name}/{self._rank}", json.dumps(own))
        self._overdue = TimeoutError("rank 0 came, and its error names the one that did not")
        return name

    def _read(self, key: str) -> str:
        # A blocking get() would hold the store's lock against the training group.
        for _ in self._polls():
            if self._store.check([key]):
                break
        return self._store.get(key).decode()

    def _polls(self) -> Iterator[None]:
        start = time.monotonic()
        while (now := time.monotonic()) < self._deadline:
            yield
            time.sleep(min(_SLOWEST_POLL, 0.001 + (now - start) / 8))
        raise self._overdue

    def _gloo(self, name: str, members: range, address: str | None) -> Gloo:
        kind: Any = dist.ProcessGroupGloo  # whose stubs lack its options
        options: Any = self._timeout
        if address is not None:
            options = kind._Options()
            options._devices = [kind.create_device(hostname=address)]
            options._timeout = self._timeout
        store = prefixed(self._store, f"{name}/{members}")
        gloo: Gloo = kind(store, members.index(self._rank), len(members), options)
        # gloo may put off connecting a pair until its first message.
        ones = [1] * len(members)
        swap(gloo, np.array(ones, np.uint8), ones, ones)
        return gloo


def swap(group: Gloo, data: Bytes, sent: list[int], expected: list[int]) -> Bytes:
    received = np.empty(sum(expected), np.uint8)
    if not data.flags.writeable:
        data = data.copy()  # or torch would warn
    group.alltoall_base(torch.from_numpy(received), torch.from_numpy(data), expected, sent).wait()
    return received


def prefixed(store: Store, prefix: str) -> Store:
    return dist.distributed_c10d.PrefixStore(prefix, store)


def _verdict(endpoints: list[Endpoint]) -> tuple[bool, str | None]:
    """Return whether the ranks are on several machines, and why they cannot connect, if so."""
    is_spread = len({one.network for one in endpoints}) > 1
    for rank, one in enumerate(endpoints):
        if fault := one.fault or (is_spread and one.fault_if_spread):
            return is_spread, f"rank {rank} {fault}"
    return is_spread, None
