"""End a worker when the process that started it is gone, however that went."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.process import BaseProcess

_POLL = 0.5  # seconds


def end_with_parent() -> None:
    """Have this worker die with its parent, under any start method. Call it first thing."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    # The signal needs no GIL, but waits for any process that the parent has forked since.
    _kill_at_close(parent.sentinel)
    arguments = parent, os.getppid()
    threading.Thread(target=_watch, args=arguments, name="partition-orphan", daemon=True).start()


def _kill_at_close(pipe: int) -> None:
    """Have Linux kill this process when the last writer closes a pipe that carries nothing."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def _watch(parent: BaseProcess, forked_by: int) -> None:
    while parent.is_alive() and os.getppid() == forked_by and _exists(parent.pid):
        parent.join(_POLL)
    os._exit(1)  # an orderly exit would wait for a reader of what is still queued


def _exists(pid: int | None) -> bool:
    if pid is None or sys.platform == "win32":  # where a signal 0 is Ctrl-C
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
