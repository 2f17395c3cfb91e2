"""A gloo connection among a group's ranks, apart from the one that trains."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections import Counter
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from partition._order.world import SUBGROUP, World, group_is_up

Bytes = NDArray[np.uint8]

_channels: dict[Any, Channel] = {}
_opened: Counter[str] = Counter()
# A gloo group that is still alive when the interpreter shuts down can abort the process.
atexit.register(_channels.clear)


class Channel:
    """Moves host bytes whatever the training group's backend, and never queues behind it.

    `new_group` would need every rank of the job to call it, also those outside a subgroup, so
    this builds the gloo group directly on the training group's store.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._gloo = group, None
        self.owner = os.getpid()

    def connect(self) -> Any:
        """Return a new gloo group of these ranks. Collective."""
        name = self._group.group_name
        _opened[name] += 1  # a store can outlive its group, and its old addresses with it
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.distributed_c10d._get_process_group_store(self._group)
        store = torch._C._distributed_c10d.PrefixStore(
            f"partition/{attempt}/{_opened[name]}", store
        )
        return dist.ProcessGroupGloo(store, self.rank, self.size, self.timeout())

    def timeout(self) -> timedelta:
        for device in self._group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):
                return timedelta() + self._group._get_backend(device).options._timeout  # type: ignore[no-any-return]
        return dist.default_pg_timeout

    def all_to_all(self, data: Bytes, sent: list[int], expected: list[int]) -> Bytes:
        if self._gloo is None:
            self._gloo = self.connect()
        assert self._gloo is not None
        received = np.empty(sum(expected), np.uint8)
        data = data if data.flags.writeable else data.copy()
        self._gloo.alltoall_base(
            torch.from_numpy(received), torch.from_numpy(data), expected, sent
        ).wait()
        return received

    def abandon(self) -> None:
        """Make sure that a connection in an unknown state is not used again."""
        _channels.pop(self._group, None)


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
    channel = _channels.setdefault(group, Channel(group))
    if (channel.rank, channel.size) != (world.rank, world.size):
        raise ValueError(
            f"{purpose} needs the fold's ranks to be a process group, but the fold is rank "
            f"{world.rank} of {world.size} and this process is {channel.rank} of "
            f"{channel.size}. Pass the data-parallel group to partition() as process_group=."
        )
    if channel.owner != os.getpid():
        raise RuntimeError(f"{purpose} is collective, so a DataLoader worker cannot do it.")
    return channel
