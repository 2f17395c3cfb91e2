"""Start a helper process that costs little memory, and that ends with this one.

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
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from partition._system.pages import trim_heap

Main = Callable[[list[int]], None]

# Beyond its imports, a process of this size holds about what a new interpreter's would take.
_MOST_FORKED = 512 << 20
_POLL = 0.2  # seconds
_MOST_FILES = 1 << 16
_PROGRAM = """
import sys
sys.path[:] = {path!r}
from partition._system.helper import run
from {module} import {name} as main
run(main, {descriptors}, {parent})
"""


def start_helper(main: Main, descriptors: list[int]) -> Callable[[], None]:
    """Run `main(descriptors)` in a new process, and return the function that ends it."""
    parent = os.getpid()
    trim_heap()  # or a fork would keep what is already free
    if _private_bytes() > _MOST_FORKED:
        program = _PROGRAM.format(
            path=list(map(str, sys.path)),
            module=main.__module__,
            name=main.__name__,
            descriptors=descriptors,
            parent=parent,
        )
        command = [sys.executable, "-c", program]
        return partial(_end_program, subprocess.Popen(command, pass_fds=descriptors))
    if child := os.fork():
        return partial(_end_fork, child)
    run(partial(_after_fork, main), descriptors, parent)


def run(main: Main, descriptors: list[int], parent: int) -> NoReturn:
    try:
        import resource

        # A rank may answer these by finishing its step, and for that it needs its helper.
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            signal.signal(signal.Signals[name], signal.SIG_IGN)
        threading.excepthook = lambda failure: _fail()  # or it would live on, and not answer
        threading.Thread(target=_watch, args=[parent], daemon=True).start()
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _MOST_FILES)), most))
        main(descriptors)
    except BaseException:
        _fail()
    os._exit(0)


def _fail() -> NoReturn:
    try:
        os.write(2, traceback.format_exc().encode())  # sys.stderr may hold the parent's text
    finally:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL)
    os._exit(1)


def _private_bytes() -> float:
    with contextlib.suppress(OSError):
        if found := re.search(r"Pss_Anon: *(\d+) kB", Path("/proc/self/smaps_rollup").read_text()):
            return int(found[1]) << 10
    return float("inf")


def _after_fork(main: Main, descriptors: list[int]) -> None:
    """Let go of the parent's sockets, files, devices and shared memory, and run `main`."""
    gc.freeze()  # nothing that is inherited is ever used or finalised here
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, nothing, *descriptors}:
        os.dup2(nothing, descriptor)
    unmap = ctypes.CDLL(None).munmap
    shared = rb"^(\w+)-(\w+) ...s .*(?:\(deleted\)$| /dev/)"
    for start, stop in re.findall(shared, Path("/proc/self/maps").read_bytes(), re.MULTILINE):
        unmap(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(stop, 16) - int(start, 16)))
    main(descriptors)


def _end_program(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _end_fork(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # the user's code may have reaped it
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
