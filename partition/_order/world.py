"""Find out which rank this process is, and how many ranks share its machine."""

from __future__ import annotations

import multiprocessing
import os
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
import torch.distributed as dist

from partition._order.checks import whole_number
from partition._order.launchers import launched_here, launched_rank

ARGUMENTS = "the arguments"
SUBGROUP = "process_group="
DEFAULT_GROUP = "the process group"
NO_LAUNCHER = "no launcher"


@dataclass(frozen=True)
class World:
    """A rank in a world, and the source that said so."""

    rank: int
    size: int
    source: str
    group: Any = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise ValueError(
                f"Rank {self.rank} is outside a world of size {self.size} (from "
                f"{self.source}). Ranks run from 0 to world_size - 1."
            )

    @property
    def is_chosen(self) -> bool:
        """Whether the user named it, so that it need not be the whole job."""
        return self.source in (ARGUMENTS, SUBGROUP)

    def __reduce__(self) -> tuple[object, ...]:
        # A process group cannot leave its process, and workers have no use for it.
        return World, (self.rank, self.size, self.source)

    def __deepcopy__(self, memo: dict[int, object]) -> World:
        return self


def group_is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


def calls_made(group: dist.ProcessGroup | None) -> int:
    """Return how many calls a group has made, or 0 if it has ended or does not count them."""
    try:
        return int((group or dist.group.WORLD)._get_sequence_number_for_group())  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return 0


def find_world(rank: object = None, world_size: object = None, group: Any = None) -> World:
    """Return the rank and world size from the first source that answers."""
    if isinstance(group, int):  # what new_group() gives the ranks that it leaves out
        raise ValueError("This rank is not a member of process_group=. Pass the group it is in.")
    if (rank is None) != (world_size is None):
        raise ValueError(
            f"Got rank={rank} and world_size={world_size}. Pass both, or neither to have "
            "them discovered."
        )
    if rank is not None:
        size = whole_number("world_size", world_size, least=1)
        return World(whole_number("rank", rank), size, ARGUMENTS, group)
    if group is not None:
        return World(dist.get_rank(group), dist.get_world_size(group), SUBGROUP, group)
    if group_is_up():
        return World(dist.get_rank(), dist.get_world_size(), DEFAULT_GROUP)
    return World(*launched_rank() or (0, 1, NO_LAUNCHER))


def job_world() -> World:
    """Return this process's place in the whole job, or 0 of 1 where that is unclear."""
    try:
        return find_world()
    except ValueError:
        return World(0, 1, NO_LAUNCHER)


def local_size() -> int:
    """Return how many ranks run on this machine, as far as is known without asking them."""
    world = job_world().size
    if here := launched_here(world):
        return here
    if world == 1:
        return 1
    if os.environ.get("MASTER_ADDR", "").startswith(("127.", "localhost", "::1")):
        return world
    if (parent := multiprocessing.parent_process()) is not None:
        return min(world, _spawned_by(parent.pid))
    return min(world, max(1, torch.cuda.device_count()))


def local_rank() -> int:
    """Return this rank's number on its machine, if the launcher fills one machine after another."""
    return job_world().rank % local_size()


def _spawned_by(pid: int | None) -> int:
    try:
        commands = [" ".join(child.cmdline()) for child in psutil.Process(pid).children()]
    except psutil.Error:
        return 1
    return max(1, sum("resource_tracker" not in command for command in commands))
