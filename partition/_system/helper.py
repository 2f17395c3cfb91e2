"""A helper process that costs little memory, and ends with this one unless it is released.

A fork starts at once and shares the imported libraries, but it keeps all that its parent later
frees. So only a small process forks, and a large one starts a new interpreter.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import NoReturn

from partition._system.pages import trim_heap

Main = Callable[[list[int], threading.Event], None]

# Beyond its imports, a process of this size holds about what a new interpreter's would take.
_MOST_FORKED = 512 << 20
_POLL = 0.2  # seconds
_MOST_FILES = 1 << 16
_PROGRAM = """
import sys
sys.path[:] = {path!r}
from partition._system.helper import run
from {module} import {name} as main
run(main, {descriptors}, {lifeline}, {parent})
"""


class Helper:
    """Runs `main(descriptors, released)` in a new process."""

    def __init__(self, main: Main, descriptors: list[int]) -> None:
        parent = os.getpid()
        lifeline, self._lifeline = os.pipe()
        trim_heap()  # or a fork would keep what is already free
        if _private_bytes() > _MOST_FORKED:
            program = _PROGRAM.format(
                path=list(map(str, sys.path)),
                module=main.__module__,
                name=main.__name__,
                descriptors=descriptors,
                lifeline=lifeline,
                parent=parent,
            )
            command = [sys.executable, "-c", program]
            self._program = subprocess.Popen(command, pass_fds=[lifeline, *descriptors])
            self._pid = self._program.pid
        else:
            self._pid = os.fork()
            if not self._pid:
                run(main, descriptors, lifeline, parent, is_fork=True)
        os.close(lifeline)

    def release(self) -> None:
        """Set its `released`, and leave it to `main` when to end."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, b"x")

    def end(self) -> None:
        """End one that has not been released."""
        with contextlib.suppress(ChildProcessError):  # the user's code may have reaped it
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
        self.wait()

    def wait(self) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def run(
    main: Main, descriptors: list[int], lifeline: int, parent: int, is_fork: bool = False
) -> NoReturn:
    try:
        import resource

        # A rank may answer these by finishing its step, and for that it needs its helper.
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            signal.signal(signal.Signals[name], signal.SIG_IGN)
        threading.excepthook = lambda failure: _fail()  # or it would live on, and not answer
        if is_fork:
            _let_go(kept={1, 2, lifeline, *descriptors})
        released = threading.Event()
        threading.Thread(target=_watch, args=[parent, lifeline, released], daemon=True).start()
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _MOST_FILES)), most))
        main(descriptors, released)
    except BaseException:
        _fail()
    os._exit(0)


def _fail() -> NoReturn:
    try:
        os.write(2, traceback.format_exc().encode())  # sys.stderr may hold the parent's text
    finally:
        os._exit(1)


def _watch(parent: int, lifeline: int, released: threading.Event) -> None:
    # The parent's other forks may keep the lifeline open after it has died.
    while not wait([lifeline], _POLL) and os.getppid() == parent:
        pass
    if not (wait([lifeline], 0) and os.read(lifeline, 1)):
        os._exit(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    for output in (1, 2):  # a launcher may read these to their end before it sees the parent's exit
        os.dup2(nothing, output)
    released.set()


def _private_bytes() -> float:
    with contextlib.suppress(OSError):
        if found := re.search(r"Pss_Anon: *(\d+) kB", Path("/proc/self/smaps_rollup").read_text()):
            return int(found[1]) << 10
    return float("inf")


def _let_go(kept: set[int]) -> None:
    """Let go of the parent's sockets, files, devices and shared memory."""
    gc.freeze()  # nothing that is inherited is ever used or finalised here
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {nothing, *kept}:
        os.dup2(nothing, descriptor)
    unmap = ctypes.CDLL(None).munmap
    shared = rb"^(\w+)-(\w+) ...s .*(?:\(deleted\)$| /dev/)"
    for start, stop in re.findall(shared, Path("/proc/self/maps").read_bytes(), re.MULTILINE):
        unmap(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(stop, 16) - int(start, 16)))
