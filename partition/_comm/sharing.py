"""One copy of all the samples for the ranks of a machine."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
from functools import reduce
from pathlib import Path

from partition._comm.collective import Collective
from partition._store.schema import Schema, merged
from partition._store.segment import OPEN_FLAGS, Segment
from partition._store.store import HEADER, Store
from partition._store.writer import Writer


def neighbours(ranks: Collective) -> list[int]:
    """Return the ranks that can map this one's memory, itself included."""
    machine = [socket.gethostname(), os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK"))]
    with contextlib.suppress(OSError):  # containers can share a name, and not their processes
        machine += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(os.getuid())]
        machine += [os.readlink("/proc/self/ns/pid")]
    return [rank for rank, theirs in enumerate(ranks.all_gather(machine)) if theirs == machine]


def open_segment(stack: contextlib.ExitStack, tag: str) -> tuple[Segment, str]:
    """Return a new segment, and a path by which neighbours can open it until `stack` ends."""
    if os.path.isdir("/proc/self/fd"):
        segment = Segment.create(tag=tag)
        return segment, f"/proc/{os.readlink('/proc/self')}/fd/{segment.fileno()}"
    descriptor, path = tempfile.mkstemp(prefix="partition-")
    stack.callback(os.unlink, path)
    return Segment(descriptor, os.path.dirname(path)), path


def attach(ranks: Collective, leader: int, offered: tuple[Segment, str] | None) -> Segment:
    """Return the segment that the machine's leader offers."""
    about = offered and (offered[1], offered[0].folder, offered[0].identity())
    path, folder, identity = ranks.all_gather(about)[leader]
    segment = offered[0] if offered else Segment(os.open(path, os.O_RDWR | OPEN_FLAGS), folder)
    if segment.identity() != identity:
        raise RuntimeError(f"{path} is not the file that rank {leader} shares. Drop shared=True.")
    ranks.all_gather(None)  # the path may go now
    return segment


def merge(ranks: Collective, mates: list[int], part: Writer, target: Segment) -> Store:
    """Lay the neighbours' parts end to end in `target`, freeing each as it is copied."""
    schemas: list[Schema] = ranks.all_gather(part.schema)
    whole: Schema = reduce(merged, (schemas[rank] for rank in mates), {})
    earlier: Schema = reduce(merged, (schemas[rank] for rank in mates if rank < ranks.rank), {})
    part.copy_to(target, HEADER, whole, earlier)
    ranks.all_gather(None)  # every part is in place
    return Store(target, HEADER, whole)
