"""A gloo connection among a group's ranks, apart from the one that trains.

A gloo group takes a socket for each member. So many ranks stand in a grid, and bytes take two hops:

    0  1  2         From 1 to 8: along 1's row to the column of 8, which is to 2,
    3  4  5         and down that column. The last row takes the ranks that are left over,
    6  7  8  9      here 9, which also belongs to the column of 0.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import math
import os
import threading
from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import torch.distributed as dist

from partition._comm.rendezvous import (
    MAY_FALL_SHORT,
    Gloo,
    Rendezvous,
    UnreachableError,
    prefixed,
    swap,
)
from partition._comm.wire import Bytes, split
from partition._order.world import SUBGROUP, World, group_is_up

MOST_DIRECT = 256  # ranks that all connect to each other
# What a subgroup or a mesh has if it was given no timeout: under NCCL, and under the others.
_DEFAULT_TIMEOUTS = (timedelta(minutes=10), timedelta(minutes=30))

_channels: dict[dist.ProcessGroup, Channel] = {}
# A gloo group that is still alive when the interpreter shuts down can abort the process.
atexit.register(_channels.clear)


def groups_of(rank: int, size: int) -> list[range]:
    """Return the members of each gloo group that a rank needs: all, or its row and its column.

    >>> groups_of(70, 1024)
    [range(64, 96), range(6, 1024, 32)]
    """
    if size <= MOST_DIRECT:
        return [range(size)]
    width = math.isqrt(size)
    row = next(row for row in _rows(size) if rank in row)
    return [row, range(rank % width, size, width)]


def _rows(size: int) -> list[range]:
    width = math.isqrt(size)
    starts = range(0, size - width + 1, width)
    return list(map(range, starts, [*starts[1:], size]))


class _Grid:
    def __init__(self, rank: int, size: int, groups: Sequence[Gloo]) -> None:
        self._size = size
        self._groups = groups
        self._members = groups_of(rank, size)

    def all_to_all(
        self, data: Bytes, sent: list[int], expected: list[int], timeout: timedelta
    ) -> Bytes:
        """Send each rank so many of the bytes in turn, and return theirs in turn."""
        for group in self._groups:
            group._set_default_timeout(timeout)
        if len(self._groups) == 1:
            return swap(self._groups[0], data, sent, expected)
        return self._down_column(self._along_row(split(data, sent)), expected)

    def _along_row(self, parts: list[Bytes]) -> list[list[Bytes]]:
        """Return what this row has for each rank of this column."""
        group = self._groups[0]
        row, column = self._members
        bundles = [parts[place :: column.step] for place in range(column.step)]
        sizes = np.zeros((len(row), len(bundles[0])), "<i8")
        for own, bundle in zip(sizes, bundles, strict=False):
            own[: len(bundle)] = list(map(len, bundle))
        each = [sizes[0].nbytes] * len(row)
        heard = swap(group, sizes.ravel().view(np.uint8), each, each).view("<i8")
        data = np.concatenate([part for bundle in bundles for part in bundle])
        data = swap(group, data, sizes.sum(1).tolist(), heard.reshape(sizes.shape).sum(1).tolist())
        arrived = split(data, heard.tolist())
        return [arrived[place :: sizes.shape[1]] for place in range(len(column))]

    def _down_column(self, bundles: list[list[Bytes]], expected: list[int]) -> Bytes:
        data = np.concatenate([part for bundle in bundles for part in bundle])
        sent = [sum(map(len, bundle)) for bundle in bundles]
        by_row = [sum(expected[row.start : row.stop]) for row in _rows(self._size)]
        left_over = [0] * (len(bundles) - len(by_row))
        return swap(self._groups[1], data, sent, by_row + left_over)


class Channel:
    """Moves host bytes whatever the training group's backend, and never queues behind it.

    `new_group` would need every rank of the job to call it, also those outside a subgroup, so
    this builds its gloo groups directly on the training group's store.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.members = dist.get_process_group_ranks(group)  # by their ranks in the job
        self.pid = os.getpid()
        # Whether a rank may send another fewer bytes than that expects.
        self.may_fall_short = MAY_FALL_SHORT and self.size <= MOST_DIRECT
        # Siblings from split_group() have one name and one store prefix in torch 2.7 to 2.9.
        members = repr(sorted(self.members)).encode()
        self._shared_store = dist.distributed_c10d._get_process_group_store(group)
        name = hashlib.sha256(members).hexdigest()[:16]
        self.store = prefixed(self._shared_store, f"partition/{name}")
        self._group = group
        self._default_group = dist.distributed_c10d._get_default_group()
        self._lock = threading.Lock()
        self._grid: _Grid | None = None
        self._is_abandoned = False

    def open(self) -> _Grid:
        """Return the connection, or raise within the timeout. Collective the first time."""
        with self._lock:
            if self._is_abandoned:
                raise RuntimeError("The connection was given up after an earlier failure.")
            if (grid := self._grid) is None:
                rendezvous = Rendezvous(self.store, self.rank, self.size, self.timeout())
                groups = rendezvous.connect(groups_of(self.rank, self.size))
                grid = self._grid = _Grid(self.rank, self.size, groups)
            return grid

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
        self._grid = None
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
