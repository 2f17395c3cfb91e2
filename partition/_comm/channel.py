"""A gloo connection among a group's ranks, apart from the one that trains."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import threading
from datetime import timedelta

import torch.distributed as dist

from partition._comm.mesh import Mesh, groups_of
from partition._comm.rendezvous import Rendezvous, UnreachableError, prefixed
from partition._comm.wire import Bytes
from partition._order.world import SUBGROUP, World, group_is_up

# What a subgroup or a mesh has if it was given no timeout: under NCCL, and under the others.
_DEFAULT_TIMEOUTS = (timedelta(minutes=10), timedelta(minutes=30))

_channels: dict[dist.ProcessGroup, Channel] = {}
# A gloo group that is still alive when the interpreter shuts down can abort the process.
atexit.register(_channels.clear)


class Channel:
    """Moves host bytes whatever the training group's backend, and never queues behind it.

    `new_group` would need every rank of the job to call it, also those outside a subgroup, so
    this builds its gloo groups directly on the training group's store.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.pid = os.getpid()
        # Siblings from split_group() have one name and one store prefix in torch 2.7 to 2.9.
        members = repr(sorted(dist.get_process_group_ranks(group))).encode()
        self._shared_store = dist.distributed_c10d._get_process_group_store(group)
        name = hashlib.sha256(members).hexdigest()[:16]
        self.store = prefixed(self._shared_store, f"partition/{name}")
        self._group = group
        self._default_group = dist.distributed_c10d._get_default_group()
        self._lock = threading.Lock()
        self._mesh: Mesh | None = None
        self._is_abandoned = False

    def open(self) -> Mesh:
        """Return the connection, or raise within the timeout. Collective the first time."""
        with self._lock:
            if self._is_abandoned:
                raise RuntimeError("The connection was given up after an earlier failure.")
            if (mesh := self._mesh) is None:
                rendezvous = Rendezvous(self.store, self.rank, self.size, self.timeout())
                groups = rendezvous.connect(groups_of(self.rank, self.size))
                mesh = self._mesh = Mesh(self.rank, self.size, groups)
            return mesh

    def timeout(self) -> timedelta:
        """Return the timeout of `init_process_group`, unless a subgroup was given its own."""
        own = _timeout_of(self._group)
        if own is not None and own not in _DEFAULT_TIMEOUTS:
            return own
        # Where the backend does not say, init_process_group gave the store the same.
        stores: timedelta = self._shared_store.timeout  # type: ignore[attr-defined]
        return _timeout_of(self._default_group) or stores or max(_DEFAULT_TIMEOUTS)

    def all_to_all(self, data: Bytes, sent: list[int], expected: list[int]) -> Bytes:
        # Trainers shorten the timeout once they are under way.
        return self.open().all_to_all(data, sent, expected, self.timeout())

    def abandon(self) -> None:
        """Hang up a connection in an unknown state, so that no rank uses it or waits on it."""
        self._mesh = None
        self._is_abandoned = True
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


def _timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            backend = group._get_backend(device)
            backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
            return backend.options._timeout
    return None


def channel_for(world: World, purpose: str) -> Channel:
    """Return the connection among the ranks that `world` is one of."""
    if not group_is_up():
        raise RuntimeError(
            f"{purpose} needs the {world.size} ranks to talk, but there is no process group. "
            "Call torch.distributed.init_process_group() first (in Lightning, use setup())."
        )
    if world.source == SUBGROUP and world.group is None:
        raise RuntimeError(f"{purpose} needs the fold's process group, which pickling has lost.")
    group = world.group or dist.distributed_c10d._get_default_group()
    for old in [old for old in _channels if old not in dist.distributed_c10d._world.pg_map]:
        del _channels[old]
    channel = _channels[group] = _channels.get(group) or Channel(group)
    if (channel.rank, channel.size) != (world.rank, world.size):
        raise ValueError(
            f"{purpose} needs the fold's ranks to be a process group, but the fold is rank "
            f"{world.rank} of {world.size} and this process is {channel.rank} of "
            f"{channel.size}. Pass the data-parallel group to partition() as process_group=."
        )
    if channel.pid != os.getpid():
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
