"""A gloo connection among a group's ranks, apart from the one that trains."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import threading
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from partition._comm.rendezvous import Rendezvous, UnreachableError
from partition._order.world import SUBGROUP, World, group_is_up

Bytes = NDArray[np.uint8]

_channels: dict[Any, Channel] = {}
# A gloo group that is still alive when the interpreter shuts down can abort the process.
atexit.register(_channels.clear)


class Channel:
    """Moves host bytes whatever the training group's backend, and never queues behind it.

    `new_group` would need every rank of the job to call it, also those outside a subgroup, so
    this builds the gloo group directly on the training group's store.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._lock, self._is_abandoned = group, threading.Lock(), False
        self._store: Any = dist.distributed_c10d._get_process_group_store(group)
        self._gloo: Any = None
        self.owner = os.getpid()
        # Siblings from split_group() have one name and one store prefix in torch 2.7 to 2.9.
        members = repr(sorted(dist.get_process_group_ranks(group))).encode()
        self._prefix = f"partition/{hashlib.sha256(members).hexdigest()[:16]}"

    def open(self) -> Any:
        """Return the gloo group that `all_to_all` uses. Collective the first time."""
        with self._lock:
            if self._is_abandoned:
                raise RuntimeError("The connection was given up after an earlier failure.")
            gloo = self._gloo = self._gloo or self._meet()
            return gloo

    def connect(self) -> Any:
        """Return a new gloo group of these ranks, or raise within the timeout. Collective."""
        self.open()  # another thread may be at it, and all ranks must connect in the same order
        with self._lock:
            return self._meet()

    def _meet(self) -> Any:
        store = dist.PrefixStore(self._prefix, self._store)  # type: ignore[attr-defined]
        return Rendezvous(store, self.rank, self.size, self.timeout()).connect()

    def timeout(self) -> timedelta:
        """Return the training group's timeout."""
        for device in self._group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):
                backend = self._group._get_backend(device)
                backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
                return timedelta() + backend.options._timeout  # type: ignore[no-any-return]
        # This backend does not say, but init_process_group gave its store the same.
        return self._store.timeout or dist.default_pg_timeout

    def all_to_all(self, data: Bytes, sent: list[int], expected: list[int]) -> Bytes:
        gloo, received = self.open(), np.empty(sum(expected), np.uint8)
        data = data if data.flags.writeable else data.copy()
        gloo._set_default_timeout(self.timeout())  # trainers shorten it once they are under way
        gloo.alltoall_base(
            torch.from_numpy(received), torch.from_numpy(data), expected, sent
        ).wait()
        return received

    def abandon(self) -> None:
        """Hang up a connection in an unknown state, so that no rank uses it or waits on it."""
        self._gloo, self._is_abandoned = None, True
        if _channels.get(self._group) is self:
            del _channels[self._group]

    def explain(self, purpose: str, error: Exception) -> RuntimeError:
        """Return what to tell the user about an error of this connection."""
        if isinstance(error, UnreachableError):
            return RuntimeError(f"{purpose} could not connect the ranks: {error}")
        return RuntimeError(
            f"{purpose} lost contact between rank {self.rank} and another: one was killed or is "
            "frozen, or did not make the same call within the group's timeout of "
            f"{self.timeout().total_seconds():g} s. If it was still loading, pass a longer "
            "timeout= to init_process_group, or load with cooperative=True, under which the "
            f"ranks wait for each other. ({str(error)[:300]})"
        )


def channel_for(world: World, purpose: str) -> Channel:
    """Return the connection among the ranks that `world` is one of."""
    if not group_is_up():
        raise RuntimeError(
            f"{purpose} needs the {world.size} ranks to talk, but there is no process group. "
            "Call torch.distributed.init_process_group() first (in Lightning, use setup())."
        )
    if world.source == SUBGROUP and world.group is None:
        raise RuntimeError(f"{purpose} needs the fold's process group, which pickling has lost.")
    group = world.group or dist.group.WORLD
    for old in [old for old in _channels if old not in dist.distributed_c10d._world.pg_map]:
        del _channels[old]
    channel = _channels[group] = _channels.get(group) or Channel(group)
    if (channel.rank, channel.size) != (world.rank, world.size):
        raise ValueError(
            f"{purpose} needs the fold's ranks to be a process group, but the fold is rank "
            f"{world.rank} of {world.size} and this process is {channel.rank} of "
            f"{channel.size}. Pass the data-parallel group to partition() as process_group=."
        )
    if channel.owner != os.getpid():
        raise RuntimeError(f"{purpose} is collective, so a DataLoader worker cannot do it.")
    return channel


def require_connection(world: World, purpose: str) -> None:
    """Connect now, so that a network that will not do fails before any training is lost.

    It is collective until the ranks are connected, and free from then on. Without a process group
    it does nothing, since one may yet come before the ranks have to talk.
    """
    if world.size == 1 or not group_is_up():
        return
    channel = channel_for(world, purpose)
    try:
        channel.open()
    except Exception as error:
        raise channel.explain(purpose, error) from error
