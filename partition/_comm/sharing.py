"""One copy of all the samples for the ranks of a machine."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import warnings
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import psutil

from partition._comm.collective import Collective
from partition._comm.network import kernel
from partition._store.schema import Schema, merged
from partition._store.store import Store
from partition._store.writer import BlockSpool
from partition._system.segment import MEMORY_PREFIX, OPEN_FLAGS, Segment

# The ways to a segment, best first. A memory file has no size limit, but its only path is in
# /proc, which is closed to other user namespaces and means something else in other PID namespaces.
_PROC, _SHM, _TEMPORARY = "/proc/self/fd", "/dev/shm", ""
_WAYS = (_PROC, _SHM, _TEMPORARY)


class _Offer(NamedTuple):
    path: str
    folder: str | None
    identity: tuple[int, int]


def neighbours(ranks: Collective, folder: str | None = None) -> list[int]:
    """Return the ranks that can map each other's segments, this one included. Collective.

    All of them get the same list. With a `folder`, it is about segments in that folder.
    """
    if ranks.size == 1:
        return [0]
    if sys.platform == "win32":
        raise RuntimeError(
            "shared= cannot work on Windows, which does not remove a file that is open. Use "
            "exchange=1.0 on the loader for the same order of rows, or run under WSL."
        )
    node = os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK"))
    machines = ranks.all_gather((kernel(), socket.gethostname(), node))
    here = [rank for rank, theirs in enumerate(machines) if theirs == machines[ranks.rank]]
    best = [[rank] for rank in here]
    # Only trying tells: namespaces, mounts, users and security modules all have a say.
    for way in _WAYS if folder is None else [folder]:
        with contextlib.ExitStack() as stack:
            probe = _create(stack, way, "probe")
            if probe:
                stack.callback(probe[0].close)
            offers = ranks.all_gather(_offer(probe))
            reached = ranks.all_gather({rank for rank in here if _is_open_to_us(offers[rank])})
        best = min(best, cliques(here, reached), key=len)
        if all(ranks.all_gather(len(best) == 1)):
            break
    return next(clique for clique in best if ranks.rank in clique)


def machines(ranks: Collective, folder: str | None) -> list[tuple[int, ...]]:
    """Return every group of neighbours. Collective."""
    return sorted(set(ranks.all_gather(tuple(neighbours(ranks, folder)))))


def cliques(members: list[int], reached: Sequence[set[int]]) -> list[list[int]]:
    """Divide ranks into groups in which each reaches every other.

    >>> cliques([0, 1, 2], [{0, 1, 2}, {1}, {0, 2}])
    [[0, 2], [1]]
    """
    found: list[list[int]] = []
    for rank in members:
        for clique in found:
            if all(rank in reached[other] and other in reached[rank] for other in clique):
                clique.append(rank)
                break
        else:
            found.append([rank])
    return found


def warn_of_copies(ranks: Collective, mates: Sequence[int]) -> None:
    """Say so if this machine will hold more than one whole copy. Collective."""
    ours = kernel()
    leaders = sorted({lead for its, lead in ranks.all_gather((ours, mates[0])) if its == ours})
    if len(leaders) > 1 and ranks.rank == leaders[0]:
        warnings.warn(
            f"shared=True keeps {len(leaders)} whole copies on this machine, since ranks "
            f"{', '.join(map(str, leaders))} were started as different nodes or cannot open each "
            "other's memory. Start a machine's ranks as one node with one hostname, and let their "
            "containers share /dev/shm, TMPDIR or the cache= folder.",
            stacklevel=2,
        )


def shared_segment(
    ranks: Collective, leader: int, tag: str, given: tuple[Segment, str] | None
) -> Segment:
    """Return the segment that the machine's leader was `given`, or else a new one. Collective."""
    segment = None
    for way in _WAYS:
        with contextlib.ExitStack() as stack:  # the path must stay until all have tried it
            offered = None
            if ranks.rank == leader and segment is None:
                offered = given or _create(stack, way, tag)
            offer = ranks.all_gather(_offer(offered))[leader]
            opened = offered[0] if offered else segment or (offer and _open(offer))
            failed = set(ranks.all_gather(None if opened else leader))
        segment = None if leader in failed else opened
        if segment and failed == {None}:
            return segment
    raise RuntimeError(
        "The ranks of a machine cannot open the memory or the cache= folder that they should "
        "share. Mount it in every container of the machine, or drop shared=True."
    )


def _create(stack: contextlib.ExitStack, way: str, tag: str) -> tuple[Segment, str] | None:
    """Return a new segment and its path, or None where this way does not exist."""
    with contextlib.suppress(OSError):
        if way == _PROC:
            if os.path.isdir(_PROC):
                process, segment = os.readlink("/proc/self"), Segment.create(tag=tag)
                return segment, f"/proc/{process}/fd/{segment.fileno()}"
        # A container's own /dev/shm often has 64 MB, where a machine's has half of its RAM.
        elif way != _SHM or shutil.disk_usage(way).total >= psutil.virtual_memory().total // 4:
            folder = way or tempfile.gettempdir()
            descriptor, path = tempfile.mkstemp(prefix=MEMORY_PREFIX, dir=folder)
            stack.callback(os.unlink, path)
            return Segment(descriptor, folder), path
    return None


def _offer(offered: tuple[Segment, str] | None) -> _Offer | None:
    return offered and _Offer(offered[1], offered[0].folder, offered[0].identity())


def _open(offer: _Offer) -> Segment | None:
    with contextlib.suppress(OSError):
        status = os.stat(offer.path)  # here the path may lead to a stranger's file or device
        if (status.st_dev, status.st_ino) == offer.identity:
            return Segment(os.open(offer.path, os.O_RDWR | OPEN_FLAGS), offer.folder)
    return None


def _is_open_to_us(offer: _Offer | None) -> bool:
    if segment := offer and _open(offer):
        segment.close()
    return segment is not None


def merge(ranks: Collective, mates: Sequence[int], part: BlockSpool, target: Segment) -> Store:
    """Lay the neighbours' parts end to end in `target`, freeing each as it is copied."""
    schemas: list[Schema] = ranks.all_gather(part.schema)
    whole: Schema = reduce(merged, (schemas[rank] for rank in mates), {})
    earlier: Schema = reduce(merged, (schemas[rank] for rank in mates if rank < ranks.rank), {})
    part.copy_to(target, whole, earlier)
    ranks.all_gather(None)  # every part is in place
    return Store(target, whole)
