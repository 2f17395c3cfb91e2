"""What a call has read: files, folders, links and environment variables, or something unnamed.

Python's audit events tell of opens, listings, sockets and child processes. The few functions that
raise none are wrapped, from the first recording on, and outside a recording only pass the call on.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from partition._memo.native import Meter
from partition._system.stamps import seconds_to_settle

_T = TypeVar("_T")
FILE, FOLDER, LINK, VARIABLE = "file", "folder", "link", "environment variable"
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
# What these modules read, and whatever they call, is no part of a sample.
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")
_BYSTANDERS = frozenset({*_IMPORTERS, "inspect", "logging", "tempfile", "traceback", "warnings"})
_NETWORK = ("socket.connect", "socket.sendto", "http.client.send")
_PROCESSES = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork")
_NAMES = (str, bytes, os.PathLike)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _of_file(status: os.stat_result | None) -> Any:
    if status is None:
        return None
    if not stat.S_ISREG(status.st_mode):
        return "no regular file"
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def observe(kind: str, name: str) -> Any:
    """Return what changes with a file, folder, link or variable. It is None for a missing one."""
    if kind == FILE:
        return _of_file(_status(name))
    try:
        if kind == FOLDER:
            text = "/".join(sorted(os.listdir(name)))
        else:
            text = os.readlink(name) if kind == LINK else os.environ[name]
    except (OSError, ValueError, KeyError):
        return None
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]  # a variable may hold a secret


@dataclass
class Reads:
    """What was observed of each thing before it was first read. Relative paths stay relative."""

    observed: dict[tuple[str, str], Any] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)  # the calls' own files and folders
    unnamed: str | None = None  # through what something else was read
    unexplained: int = 0  # bytes that no known file accounts for, which need not mean anything

    @property
    def files(self) -> list[str]:
        """The regular files that were there."""
        found = self.to_plain().get(FILE, {})
        return [name for name, stamp in found.items() if isinstance(stamp, list)]

    def update(self, other: Reads) -> None:
        for key, value in other.observed.items():
            self.observed.setdefault(key, value)
        self.written |= other.written
        self.unnamed = self.unnamed or other.unnamed

    def to_plain(self) -> dict[str, dict[str, Any]]:
        """Return the observations as JSON can hold them, in an order that threads do not change."""
        plain: dict[str, dict[str, Any]] = {}
        for kind, name in sorted(self.observed):
            if kind == VARIABLE or not self.is_own(name):
                plain.setdefault(kind, {})[name] = self.observed[kind, name]
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, dict[str, Any]]) -> Reads:
        return cls({(kind, name): was for kind in plain for name, was in plain[kind].items()})

    def change(self) -> str | None:
        """Return the first thing that is no longer as it was, or None."""
        with unrecorded():
            for kind, found in self.to_plain().items():
                for name, was in found.items():
                    if observe(kind, name) != was:
                        return f"the {kind} {name}"
        return None

    def is_own(self, path: str) -> bool:
        while self.written and path:
            if path in self.written:
                return True
            path = path.rpartition("/")[0]
        return False


class _Call(NamedTuple):
    recorder: Recorder
    reads: Reads
    meter: Meter
    outer: _Call | None


_current: ContextVar[_Call | None] = ContextVar("partition.reads", default=None)


class Recorder:
    """Runs the calls of one function, on any threads, and notes what they read.

    >>> reads = Reads()
    >>> Recorder().call(reads, os.path.exists, "no such file"), reads.to_plain()
    (False, {'file': {'no such file': None}})
    """

    def __init__(self, inodes: set[int] | None = None) -> None:
        """Functions that hand open files to each other share their `inodes`."""
        _install()
        self.inodes = set() if inodes is None else inodes
        self.running: list[None] = []  # a count that threads can share
        self._local = threading.local()

    def call(self, reads: Reads, function: Callable[..., _T], *arguments: Any) -> _T:
        outer = _current.get()
        meter: Meter | None = vars(self._local).pop("meter", None)  # a nested call needs its own
        if meter is None or meter.thread != threading.get_native_id():  # and so does a fork
            with unrecorded():
                meter = Meter(self.inodes)
        token = _current.set(_Call(self, reads, meter, outer))
        self.running.append(None)
        meter.begin()
        try:
            return function(*arguments)
        finally:
            culprit = meter.end()
            self.running.pop()
            _current.reset(token)
            self._local.meter = meter
            reads.unnamed = reads.unnamed or culprit
            reads.unexplained += meter.unexplained


def _calls() -> list[_Call]:
    """Return the recordings that are going on. A thread may outlive the call that started it."""
    calls, call = [], _current.get()
    while call is not None:
        if call.recorder.running:
            calls.append(call)
        call = call.outer
    return calls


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


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hide what is read inside from the recordings that are going on."""
    with _excused():
        token = _current.set(None)
        try:
            yield
        finally:
            _current.reset(token)


def reading(path: object) -> contextlib.AbstractContextManager[None]:
    """Tell the recordings that the compiled code called inside reads this file."""
    _note(FILE, path, is_opened=True)
    return _excused()


def _is_bystander() -> bool:
    """Look at the frames between this module's, which note a read and which began the call."""
    frame: FrameType | None = sys._getframe(2)
    own = globals()
    while frame is not None and frame.f_globals is own:
        frame = frame.f_back
    while frame is not None and frame.f_globals is not own:
        if frame.f_globals.get("__name__") in _BYSTANDERS:
            return True
        frame = frame.f_back
    return False


def _note(kind: str, subject: object, is_opened: bool = False) -> None:
    if not isinstance(subject, _NAMES):  # a descriptor
        return
    name, calls = os.fsdecode(subject), _calls()
    lacking = [call.reads for call in calls if (kind, name) not in call.reads.observed]
    is_system = name.startswith(_SYSTEM) and not name.startswith("/dev/shm/")
    if lacking and (is_system or _is_bystander()):
        lacking = []
    token = _current.set(None)
    try:
        if kind == FILE:
            waits = bool(lacking) and not lacking[0].is_own(name)
            status = _settled_status(name) if waits else _status(name)
            value = _of_file(status)
            for call in calls:
                call.meter.note(status, is_opened)
        else:
            value = observe(kind, name) if lacking else None
    finally:
        _current.reset(token)
    for reads in lacking:
        reads.observed.setdefault((kind, name), value)


def _settled_status(path: str) -> os.stat_result | None:
    """Wait, before a new file is read, until a write to it would show in its stamp."""
    status = _status(path)
    if (
        status
        and stat.S_ISREG(status.st_mode)
        and (seconds := seconds_to_settle(status.st_ctime_ns))
    ):
        time.sleep(seconds)
        return _status(path)
    return status


def _note_written(subject: object) -> None:
    for call in _calls():
        if isinstance(subject, _NAMES):
            call.reads.written.add(os.fsdecode(subject))
        call.meter.opens += 1
        call.meter.stop_following()  # it may be read back, and is not there yet to be known


def _on_open(path: object, mode: object, flags: int) -> None:
    if flags & _WRITES:
        _note_written(path)
    else:
        _note(FILE, path, is_opened=True)


def _on_mkdir(path: str, *_: object) -> None:
    with unrecorded():
        is_new = not os.path.exists(path)
    if is_new:
        _note_written(path)


def _on_database(location: str) -> None:
    name = os.fsdecode(location)
    path = unquote(urlsplit(name).path) if name.startswith("file:") else name
    _note(FILE, path, is_opened=True)
    # Changes wait in this file while a writer is connected. A reader makes an empty one.
    with unrecorded():
        log = _status(f"{path}-wal")
    if log is not None and log.st_size:
        _note(FILE, f"{path}-wal", is_opened=True)


def _on_import(*_: object) -> None:
    for call in _calls():
        call.meter.opens += 1


def _on_unnamed(means: str, *_: object) -> None:
    for call in () if _is_bystander() else _calls():
        call.reads.unnamed = call.reads.unnamed or means


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": lambda path: _note(FOLDER, "." if path is None else path),
    "os.scandir": lambda path: _note(FOLDER, "." if path is None else path),
    "os.remove": lambda path, *_: _note_written(path),
    "os.rename": lambda old, new, *_: _note_written(new),
    "os.mkdir": _on_mkdir,
    "sqlite3.connect": _on_database,
    "import": _on_import,
    "ctypes.dlopen": _on_import,
    **dict.fromkeys(_NETWORK, functools.partial(_on_unnamed, "the network")),
    **dict.fromkeys(_PROCESSES, functools.partial(_on_unnamed, "a process")),
}


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if event in _EVENTS and _current.get() is not None:
        _EVENTS[event](*arguments)


def _noting(kind: str, place: int, original: Callable[..., _T]) -> Callable[..., _T]:
    def noting(*arguments: Any, **options: Any) -> _T:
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
        with unrecorded():  # the pool's threads go on to other work
            return original(pool, call.recorder.call, call.reads, bound)

    return submit


_WRAPPED: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *((os, name, functools.partial(_noting, FILE, 0)) for name in ("stat", "lstat", "access")),
    (os, "readlink", functools.partial(_noting, LINK, 0)),
    (type(os.environ), "__getitem__", functools.partial(_noting, VARIABLE, 1)),
    # Python 3.10's pathlib holds on to the original os.stat.
    *[(Path, "stat", functools.partial(_noting, FILE, 0))] * (sys.version_info < (3, 11)),
    (linecache, "getlines", functools.partial(_noting, FILE, 0)),  # which may have read it before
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
