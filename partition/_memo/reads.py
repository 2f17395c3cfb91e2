"""What a call reads: files, folders, links and environment variables, or something unnamed.

Python's audit events tell of opens, listings, sockets and child processes. The few functions that
raise none are wrapped, from the first recording on, and outside a recording only pass the call on.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import socket
import ssl
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from partition._disk.bytecode import reads_in
from partition._disk.modules import is_installed
from partition._memo.native import Meter
from partition._memo.observations import (
    FILE,
    FOLDER,
    LINK,
    VARIABLE,
    Backlog,
    Reads,
    observe,
    stamp_of,
    status_of,
)
from partition._memo.programs import inputs_of
from partition._system.stamps import seconds_to_settle

_T = TypeVar("_T")
NETWORK, PROGRAM, EVAL = "the network", "another program", "eval"
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
# What these modules read, and whatever they call, is no part of a sample.
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")
_BYSTANDERS = frozenset({*_IMPORTERS, "inspect", "logging", "tempfile", "traceback", "warnings"})
_NAMES = (str, bytes, os.PathLike)
_NO_EXCUSE = contextlib.nullcontext()


class _ThreadCalls:
    """One thread's calls of a recorder, which follow each other."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.outer: _ThreadCalls | None = None
        self.is_running = False
        self.backlog = recorder.backlog
        self.meter = Meter(recorder.inodes, recorder.is_long)


_current: ContextVar[_ThreadCalls | None] = ContextVar("partition.reads", default=None)


class Recorder:
    """Runs the calls of one function, on any threads, and notes what they read.

    >>> recorder = Recorder()
    >>> recorder.call(os.path.exists, "no such file"), recorder.take().observed
    (False, {'file': {'no such file': b''}})
    """

    def __init__(
        self,
        inodes: set[int] | None = None,
        prepare: Callable[[], object] = int,
        *,
        is_long: bool = False,
    ) -> None:
        """Functions that hand open files to each other share their `inodes`.

        `prepare` runs before each call. If it `is_long`, many calls' reads are taken at once.
        """
        _install()
        self.inodes = set() if inodes is None else inodes
        self.backlog = Backlog(self.inodes)
        self.reads = Reads()
        self.is_long = is_long
        self.is_closed = False  # a thread that a call has started may outlive all of them
        self._local = threading.local()
        self._prepare = prepare

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        call: _ThreadCalls | None = getattr(self._local, "call", None)
        if call is None or call.is_running:
            call = self._local.call = _ThreadCalls(self)
        meter, outer = call.meter, _current.get()
        self._prepare()
        if meter.idle_calls and outer is None:
            meter.idle_calls -= 1
        else:
            self.backlog.settle(self.reads)
            meter.begin()
        call.outer = outer
        call.is_running = True
        opens = meter.opens
        token = _current.set(call)
        try:
            return function(*arguments)
        finally:
            _current.reset(token)
            call.is_running = False
            if meter.is_measuring or meter.opens == opens:
                self.reads.unnamed = meter.end() or self.reads.unnamed
                self.reads.unexplained += meter.unexplained

    def take(self) -> Reads:
        """Return what has been read since the last time. No call may be running."""
        self.backlog.settle(self.reads)
        reads, self.reads = self.reads, Reads()
        return reads

    def close(self) -> None:
        self.is_closed = True
        self.backlog.folders.clear()


def _calls() -> list[_ThreadCalls]:
    """Return the recordings that are going on."""
    calls, call = [], _current.get()
    while call is not None and call not in calls:
        calls.append(call)
        call = call.outer
    return [call for call in calls if not call.recorder.is_closed]


def is_recording() -> bool:
    return _current.get() is not None


@contextlib.contextmanager
def _excused() -> Iterator[None]:
    meters = [call.meter for call in _calls()]
    for meter in meters:
        meter.excuses += 1
    try:
        yield
    finally:
        for meter in meters:
            meter.excuses -= 1
            meter.opens += 1


def reading(path: object) -> contextlib.AbstractContextManager[None]:
    """Tell the recordings that the compiled code called inside reads this file."""
    _audit("open", (os.fspath(path) if isinstance(path, os.PathLike) else path, "r", 0))
    call = _current.get()
    return _excused() if call is not None and call.meter.is_measuring else _NO_EXCUSE


def _frames() -> Iterator[FrameType]:
    """Yield the frames between this module's, which note a read and which began the call."""
    frame: FrameType | None = sys._getframe()
    own = globals()
    while frame is not None and frame.f_globals is own:
        frame = frame.f_back
    while frame is not None and frame.f_globals is not own:
        yield frame
        frame = frame.f_back


def _is_bystander() -> bool:
    return any(frame.f_globals.get("__name__") in _BYSTANDERS for frame in _frames())


def _note(kind: str, subject: object, is_opened: bool = False) -> None:
    if not isinstance(subject, _NAMES):  # a descriptor
        return
    name, calls = os.fsdecode(subject), _calls()
    if "\0" in name:  # nothing has such a name
        return
    lacking = [c.recorder for c in calls if name not in c.recorder.reads.observed.get(kind, ())]
    if not (lacking or any(call.meter.is_measuring for call in calls)):
        for call in calls:
            call.meter.opens += is_opened
        return
    is_system = name.startswith(_SYSTEM) and not name.startswith("/dev/shm/")
    if lacking and (is_system or _is_bystander()):
        lacking = []
    token = _current.set(None)
    try:
        if kind == FILE:
            is_input = bool(lacking) and not lacking[0].reads.is_own(name)
            status = _settled_status(name) if is_input else status_of(name)
            value = stamp_of(status)
            for call in calls:
                call.meter.note(status, is_opened)
            if status and is_input and is_opened and calls[0].meter.idle_calls:
                calls[0].recorder.backlog.admit_folder_of(name, status)
        elif lacking:
            value = observe(kind, name)
    finally:
        _current.reset(token)
    for recorder in lacking:
        recorder.reads.observed.setdefault(kind, {}).setdefault(name, value)


def _settled_status(path: str) -> os.stat_result | None:
    """Wait, before a new file is read, until a write to it would show in its stamp."""
    status = status_of(path)
    is_file = status is not None and stat.S_ISREG(status.st_mode)
    if status and is_file and (seconds := seconds_to_settle(status.st_ctime_ns)):
        time.sleep(seconds)
        return status_of(path)
    return status


def _excuse_the_rest(*_: object) -> None:
    for call in _calls():
        call.meter.opens += 1
        call.meter.stop_following()


def _note_written(subject: object) -> None:
    for call in _calls() if isinstance(subject, _NAMES) else ():
        call.recorder.reads.written.add(os.fsdecode(subject))  # type: ignore[arg-type]
    _excuse_the_rest()  # it may be read back, and is not there yet to be known


def _on_open(path: object, mode: object, flags: int) -> None:
    if flags & _WRITES:
        _note_written(path)
    else:
        _note(FILE, path, is_opened=True)


def _on_mkdir(path: str, *_: object) -> None:
    if status_of(path) is None:
        _note_written(path)


def _on_database(location: str) -> None:
    name = os.fsdecode(location)
    path = unquote(urlsplit(name).path) if name.startswith("file:") else name
    _note(FILE, path, is_opened=True)
    # Changes wait in this file while a writer is connected. A reader makes an empty one.
    log = status_of(f"{path}-wal")
    if log is not None and log.st_size:
        _note(FILE, f"{path}-wal", is_opened=True)


def _excuse_this_step(*_: object) -> None:
    for call in _calls():
        call.meter.opens += 1


def _on_unnamed(means: str, *_: object) -> None:
    for call in () if _is_bystander() else _calls():
        call.recorder.reads.unnamed = means


def _on_program(command: Sequence[object], folder: object = None) -> None:
    if _is_bystander():
        return
    inputs = inputs_of([command] if isinstance(command, _NAMES) else command, folder)
    for path in inputs.paths:
        _note(FILE, path)
    if not inputs.are_all:
        _on_unnamed(PROGRAM)
    _excuse_the_rest()  # what it prints is read from a pipe


def _on_eval(code: object) -> None:
    """Text that is only a value, such as a row's "[1, 2]", depends on nothing."""
    frame = next(_frames(), None)
    if frame is None or not isinstance(code, CodeType) or code.co_filename != "<string>":
        return
    scope = frame.f_globals
    named = [scope[read.name] for read in reads_in(code) if read.is_global and read.name in scope]
    modules = [vars(each) if isinstance(each, ModuleType) else scope for each in named]
    if not all(map(is_installed, modules)):
        _on_unnamed(EVAL)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": lambda path: _note(FOLDER, "." if path is None else path),
    "os.scandir": lambda path: _note(FOLDER, "." if path is None else path),
    "os.remove": lambda path, *_: _note_written(path),
    "os.rename": lambda old, new, *_: _note_written(new),
    "os.mkdir": _on_mkdir,
    "sqlite3.connect": _on_database,
    "import": _excuse_this_step,
    "ctypes.dlopen": _excuse_this_step,
    "exec": _on_eval,
    "socket.connect": functools.partial(_on_unnamed, NETWORK),
    "socket.sendto": functools.partial(_on_unnamed, NETWORK),
    "subprocess.Popen": lambda _, command, folder, *rest: _on_program(command, folder),
    "os.posix_spawn": lambda _, command, *rest: _on_program(command),
    "os.system": lambda line: _on_program(["sh", "-c", line]),
    "os.fork": functools.partial(_on_unnamed, PROGRAM),
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (call := _current.get()) is None:
        return
    # This runs for each file of a long load, so the usual case takes as few steps as it can.
    if event == "open" and not call.meter.is_measuring:
        path, _, flags = arguments
        is_usual = type(path) is str and not flags & _WRITES and path[-3:] != ".py"
        if is_usual and path.rpartition("/")[0] in call.backlog.folders:
            call.backlog.paths.append(path)
            call.meter.opens += 1
            return
    _EVENTS[event](*arguments)


def _sending(original: Callable[..., _T]) -> Callable[..., _T]:
    """A connection may have been open before. A pair of sockets only wakes an event loop."""

    def send(connection: socket.socket, *arguments: object, **options: object) -> _T:
        if _current.get() is not None:
            with contextlib.suppress(OSError):
                if connection.getpeername():
                    _on_unnamed(NETWORK)
        return original(connection, *arguments, **options)

    return send


def _noting(kind: str, place: int, original: Callable[..., _T]) -> Callable[..., _T]:
    def noting(*arguments: object, **options: object) -> _T:
        is_recorded = _current.get() is not None and options.get("dir_fd") is None
        if is_recorded and len(arguments) > place:
            _note(kind, arguments[place])
        return original(*arguments, **options)

    return noting


def _starting(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def start(thread: Any) -> None:
        if (call := _current.get()) is not None:
            run = thread.run

            def run_recorded() -> None:
                _current.set(call)
                run()

            thread.run = run_recorded
        original(thread)

    return start


def _submitting(original: Callable[..., _T]) -> Callable[..., _T]:
    def submit(pool: Any, task: Any, /, *arguments: Any, **options: Any) -> _T:
        if (call := _current.get()) is None:
            return original(pool, task, *arguments, **options)
        bound = functools.partial(task, *arguments, **options)
        token = _current.set(None)  # the pool's threads go on to other work
        try:
            return original(pool, call.recorder.call, bound)
        finally:
            _current.reset(token)
            _excuse_this_step()

    return submit


_WRAPPED: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *((os, name, functools.partial(_noting, FILE, 0)) for name in ("stat", "lstat", "access")),
    (os, "readlink", functools.partial(_noting, LINK, 0)),
    (type(os.environ), "__getitem__", functools.partial(_noting, VARIABLE, 1)),
    # Python 3.10's pathlib holds on to the original os.stat.
    *[(Path, "stat", functools.partial(_noting, FILE, 0))] * (sys.version_info < (3, 11)),
    (linecache, "getlines", functools.partial(_noting, FILE, 0)),  # which may have read it before
    *((socket.socket, name, _sending) for name in ("send", "sendall")),
    (ssl.SSLSocket, "send", _sending),
    (threading.Thread, "start", _starting),
    (ThreadPoolExecutor, "submit", _submitting),
]
_wrappers: set[object] = set()


def _install() -> None:
    if not _wrappers:
        sys.addaudithook(_audit)
    for owner, name, wrap in _WRAPPED:
        original = getattr(owner, name)
        if original not in _wrappers:
            wrapper = functools.wraps(original)(wrap(original))
            if owner is os:
                wrapper.__module__ = "os"  # where pickle looks for it
                for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                    able.update([wrapper] * (original in able))
            _wrappers.add(wrapper)
            setattr(owner, name, wrapper)
