"""How much memory and how many cores the machine, the container and the job leave us."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil

from partition._system.segment import MEMORY_PREFIX

PROC = Path("/proc")

# The files of a limit and of its usage, and the prefix of the counts that include children.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class MemoryLimit(NamedTuple):
    """Bytes that can still be had under one limit."""

    available: int
    name: str
    is_shared: bool = True  # among the ranks on this machine
    in_memory_files: int | None = None  # the bytes under this limit that such files take
    total: int = 0  # the limit itself


def _control_groups(controller: str) -> list[Path]:
    """Return the folders of this process's cgroups, v1 and v2, and of all their parents."""
    try:
        return _known_folders(PROC, (PROC / "self/cgroup").read_text(), controller)
    except OSError:
        return []


@lru_cache(maxsize=4)
def _known_folders(proc: Path, membership: str, controller: str) -> list[Path]:
    mounts = [line.split() for line in (proc / "self/mountinfo").read_text().splitlines()]
    return list(_folders(membership, [m for m in mounts if "cgroup" in m[-3]], controller))


def _folders(membership: str, mounts: list[list[str]], controller: str) -> Iterator[Path]:
    for _, controllers, path in (line.split(":", 2) for line in membership.splitlines()):
        for mount in mounts:
            root, folder, kind, options = mount[3], Path(mount[4]), mount[-3], mount[-1]
            is_v1 = kind == "cgroup" and controller in {*controllers.split(",")} & {
                *options.split(",")
            }
            if is_v1 or (kind == "cgroup2" and not controllers):
                # A container sees its own group as the top of the mount.
                steps = (
                    Path(path).relative_to(root).parts if Path(path).is_relative_to(root) else ()
                )
                yield from (folder.joinpath(*steps[:n]) for n in range(len(steps), -1, -1))


def rooms() -> list[MemoryLimit]:
    """Return what is left of the machine's RAM and of each cgroup limit above this process."""
    memory = psutil.virtual_memory()
    in_files = getattr(memory, "shared", None)
    found = [MemoryLimit(memory.available, "this machine's RAM", True, in_files, memory.total)]
    for folder in _control_groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if not os.access(f"{folder}/{limit_file}", os.R_OK):  # quicker than failing to open
                continue
            with contextlib.suppress(OSError, ValueError):  # "max"
                limit = int((folder / limit_file).read_text())
                if limit >= memory.total:
                    continue
                counts = _memory_counts(folder)
                used = int((folder / usage_file).read_text()) - _reclaimable(counts, prefix)
                # SLURM gives each task a group of its own, inside the job's.
                is_shared = not folder.name.startswith("task_")
                left, in_files = max(0, limit - used), counts.get(f"{prefix}shmem")
                found.append(MemoryLimit(left, f"the cgroup {folder}", is_shared, in_files, limit))
    return found


def _memory_counts(folder: Path) -> dict[str, int]:
    counts = {}
    with contextlib.suppress(OSError):
        lines = map(str.split, (folder / "memory.stat").read_text().splitlines())
        counts = {name: int(value) for name, value in lines}
        # Version 1 does not say how much of the kernel's memory is slab that can be reclaimed.
        # Where there is much, it is the inodes and names of the files that were read.
        counts["total_slab_reclaimable"] = int((folder / "memory.kmem.usage_in_bytes").read_text())
    return counts


def _reclaimable(counts: dict[str, int], prefix: str) -> int:
    """Return the bytes that the kernel would reclaim before it kills anything."""
    names = ("active_file", "inactive_file", "slab_reclaimable")
    return sum(counts.get(prefix + name, 0) for name in names)


def held_by_others(tag: str, ranks: int) -> int:
    """Return the bytes that other processes hold in segments with this tag.

    Ranks in other containers cannot be looked into, so any memory file may then be theirs.
    """
    name, sizes, own = f"/memfd:{MEMORY_PREFIX}{tag} (deleted)", {}, set()
    programs = {}
    for folder in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # another user's, or gone
            programs[folder.name] = os.readlink(folder / "exe")
            for link in (folder / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link) == name:
                        status = link.stat()
                        sizes[status.st_ino] = status.st_blocks * 512
                        if folder.name == str(os.getpid()):
                            own.add(status.st_ino)
    held, ours = sum(sizes.values()), programs.get(str(os.getpid()))
    if ours and list(programs.values()).count(ours) < ranks:
        bounds = [room.in_memory_files for room in rooms() if room.is_shared]
        held = max(held, min((bound for bound in bounds if bound is not None), default=0))
    return held - sum(sizes[inode] for inode in own)


def share_of_cores(ranks: int) -> int:
    """Return this rank's share of the cores, when `ranks` ranks run on the machine."""
    own = everyone = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = everyone = len(os.sched_getaffinity(0))
        # A launcher that pins each rank to its own cores has divided them already.
        with contextlib.suppress(OSError):
            everyone = max(own, len(os.sched_getaffinity(os.getppid())))
    for folder in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    everyone = min(everyone, math.ceil(quota / period))
    return max(1, min(own, everyone // ranks))
