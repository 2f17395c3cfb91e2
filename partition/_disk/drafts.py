"""Drafts: files that are being filled, and how they get a name without taking another file's.

On a network file system, a process on another machine gets SIGBUS once a file that it has mapped
loses its last name. So no name that holds any bytes is ever replaced.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from partition._system.segment import OPEN_FLAGS, Segment, writing_to

_DAY = 86400


def create(folder: str, key: str, on_failure: contextlib.ExitStack) -> tuple[Segment, str]:
    """Return a new file to fill, and its path. Whoever finds it unlocked removes it."""
    with writing_to(folder):
        descriptor, path = tempfile.mkstemp(".draft", f"{key}.{_lock_domain(folder)}-", folder)
    try_lock(descriptor)
    segment = Segment(descriptor, folder)
    on_failure.callback(Path(path).unlink, missing_ok=True)
    on_failure.callback(segment.close)
    return segment, path


def publish(draft: str, path: Path) -> bool:
    """Move a draft to `path` in one step, unless that name is taken. Say whether it was free."""
    with writing_to(str(path.parent)):
        try:
            os.link(draft, path)
        except FileExistsError:
            return False
        except OSError:  # no hard links here; an empty file holds the name, and nobody maps one
            try:
                path.touch(0o600, exist_ok=False)
            except FileExistsError:
                return False
            try:
                os.replace(draft, path)
            except OSError:
                path.unlink()
                raise
        else:
            os.unlink(draft)
    return True


def is_filled(path: Path) -> bool:
    """Say whether a name that was taken is past the moment in which an empty file holds it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | OPEN_FLAGS)  # NFS asks its server at an open
    except OSError:
        return True
    try:
        return os.fstat(descriptor).st_size > 0
    finally:
        os.close(descriptor)


def wait_until(is_done: Callable[[], bool], seconds: float) -> None:
    """Wait for another process, but not for one that is frozen or gone."""
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.02)


def try_lock(descriptor: int) -> bool | None:
    """Take a lock that ends with its process. Return False if it is held, None if none can be."""
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _lock_domain(folder: str) -> str:
    """Return a name for the processes that surely see each other's locks: one kernel, one mount.

    A restarted pod has a new hostname, and pods on different machines can have the same.
    """
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        machine = socket.gethostname()
    return hashlib.sha256(f"{machine} {os.stat(folder).st_dev}".encode()).hexdigest()[:8]


def sweep(folder: str) -> None:
    """Remove the drafts of processes that were killed."""
    ours = f".{_lock_domain(folder)}-"
    for path in Path(folder).glob("[0-9a-f]" * 32 + ".*.draft"):
        with contextlib.suppress(OSError):
            status = path.stat()
            # A new draft is empty until its owner has locked it, and a shared one until the load
            # ends. Some file systems keep locks to one machine, so another's must also be idle.
            written, empty = (0, 60) if ours in path.name else (_DAY, 30 * _DAY)
            patience = written if status.st_size else empty
            if not patience or time.time() - status.st_mtime > patience:
                with open(path, "r+b") as file:
                    is_abandoned = try_lock(file.fileno())
                if is_abandoned:
                    path.unlink()
