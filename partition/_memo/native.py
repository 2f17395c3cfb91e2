"""Notice reads that compiled code makes by itself, of which Python hears nothing.

Linux counts the bytes that each thread reads. Those that it reads while none of the files that we
know of is open come from somewhere else.
"""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import threading
from types import FrameType
from typing import Any

# Their compiled code reads only the user's data, or maps it, which the kernel does not count.
_READERS = ("h5py", "netCDF4", "pyarrow.parquet", "pyarrow.feather", "tokenizers", "sentencepiece")
_MAPPERS = ("safetensors", "lmdb")
_MAPPING_CALLS = ("load_file", "load_model", "get_tensor", "get_slice", "begin")
_FEW_BYTES = 128  # as when the C library counts the processors
_MANY_BYTES = 8 << 20
_FOOTER_BYTES = 1024
_FIRST_CALLS, _MOST_EVENTS = 4, 20_000
_WARY_CALLS, _IDLE_CALLS = 64, 1023


class Meter:
    """One thread's reads, over the calls of one function.

    A library that starts up reads about the machine, once. So it takes several calls to accuse.
    A file that Python opens excuses its whole call. So a few calls are followed step by step, and
    as long as every call opens one, most are not measured at all.
    """

    def __init__(self, inodes: set[int], may_idle: bool) -> None:
        self.idle_calls = 0  # that need no `begin`, nor an `end` if they open a file
        self.is_measuring = False
        self.unexplained = 0  # bytes, in the last call
        self.opens = 0  # each excuses what is read around it
        self.excuses = 0  # while there is one, whatever is read is known
        self._inodes = inodes  # of the files that are known
        self._descriptor: int | None = None  # of one that was open at the last look
        self._own = 0  # bytes read from the counter itself
        self._calls = 0
        self._strikes = 0  # calls that read something unknown
        self._streak = 0
        self._looked: dict[int, int] = {}  # by inode, the bytes that a look at a file allows for
        self._counter: io.FileIO | None = None
        self._thread = 0  # whose counter that is
        self._may_idle = may_idle  # until a call opens no file
        self._next_followed = _WARY_CALLS

    def __del__(self) -> None:
        if self._counter is not None:
            self._counter.close()
            self._counter = None

    def _bytes_read(self) -> int:
        if self._counter is None:
            return 0
        text = os.pread(self._counter.fileno(), 32, 0)
        count = int(text.split(None, 2)[1]) - self._own
        self._own += len(text)
        return count

    def note(self, status: os.stat_result | None, is_opened: bool) -> None:
        """Compiled code may go on to read a file that Python has looked at, as Arrow's does."""
        if status is None or not (stat.S_ISREG(status.st_mode) or stat.S_ISCHR(status.st_mode)):
            return
        self._inodes.add(status.st_ino)
        if is_opened:
            self.opens += 1
            self._looked[status.st_ino] = 0
        else:
            self._looked.setdefault(status.st_ino, 2 * status.st_size + _FOOTER_BYTES)

    def begin(self) -> None:
        if self._thread != threading.get_native_id():  # as after a fork
            self._thread, self._own = threading.get_native_id(), 0
            self.__del__()
            with contextlib.suppress(OSError):
                self._counter = io.FileIO("/proc/thread-self/io")
        self.is_measuring = True
        self._calls += 1
        self._looked.clear()
        self.unexplained = 0
        self._culprit = "compiled code"
        self._is_certain = False
        self._count = self._bytes_read()
        self._opens = self._opens_before = self.opens
        self._was_open = False
        is_chosen = self._calls <= _FIRST_CALLS or self._calls >= self._next_followed
        if self._calls >= self._next_followed:
            self._next_followed *= 8
        self._events = _MOST_EVENTS if is_chosen and sys.getprofile() is None else 0
        self._is_following = bool(self._events)
        if self._is_following:
            sys.setprofile(self._step)

    def end(self) -> str | None:
        """Return what has read something unknown, if that is beyond doubt."""
        was_measuring, self.is_measuring = self.is_measuring, False
        self._may_idle &= was_measuring and self.opens != self._opens_before
        self.idle_calls = _IDLE_CALLS if self._may_idle and self._calls >= _WARY_CALLS else 0
        self._calls += self.idle_calls
        if not was_measuring:
            self.unexplained = 0
            return None
        if self._is_following:
            sys.setprofile(None)
        if self.opens == self._opens:
            self._account()
        allowed = sum(self._looked.values())
        if allowed and self.unexplained <= allowed:
            self._streak = 0
            return None
        is_strike = self.unexplained >= _FEW_BYTES and self._calls > 1
        self._strikes += is_strike
        self._streak = self._streak + 1 if is_strike else 0
        is_habit = self._streak >= 2 or self._strikes >= 4
        return self._culprit if is_habit or self._is_certain else None

    def stop_following(self) -> None:
        self._events = 0

    def _account(self) -> int:
        """Return how many bytes have been read since the last look that no known file explains."""
        count = self._bytes_read()
        read, self._count = count - self._count, count
        is_explained = self.excuses or self._was_open or self.opens != self._opens
        if not read or is_explained or self._has_known_file_open():
            return 0
        self.unexplained += read
        self._is_certain |= read >= _MANY_BYTES
        return read

    def _step(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._events <= 0:
            sys.setprofile(None)
            return
        self._events -= 1
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if event.startswith("c_"):
            owner = type(getattr(callee, "__self__", None))
            module = owner.__module__ if callee.__module__ is None else str(callee.__module__)
            module = {"safe_open": "safetensors", "Environment": "lmdb"}.get(owner.__name__, module)
            name = callee.__name__
        if module.startswith(_MAPPERS) and name in _MAPPING_CALLS:
            self._culprit, self._is_certain = module.partition(".")[0], True
        if self._account() and not self._is_certain:
            self._is_certain = module.startswith(_READERS)
            if self._is_certain or event in ("c_return", "return"):
                self._culprit = module.partition(".")[0] if self._is_certain else f"{name}()"
        if self._was_open or self.opens != self._opens:
            self._was_open, self._opens = self._has_known_file_open(), self.opens

    def _has_known_file_open(self) -> bool:
        if self._descriptor is not None and self._is_known(self._descriptor):
            return True
        if self._counter is None or not self._inodes:
            return False
        # A folder that is listed by its descriptor is not taken for one that the call listed.
        folder = os.open("/proc/self/fd", os.O_RDONLY)
        try:
            descriptors = map(int, os.listdir(folder))
            self._descriptor = next(filter(self._is_known, descriptors), None)
        finally:
            os.close(folder)
        return self._descriptor is not None

    def _is_known(self, descriptor: int) -> bool:
        try:
            return os.fstat(descriptor).st_ino in self._inodes
        except OSError:
            return False
