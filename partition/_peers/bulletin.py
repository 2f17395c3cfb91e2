"""Notes that the ranks of a job leave for each other, and that nobody waits for.

They go through the process group's store, which may end with rank 0's part in the group. So the
ranks of a machine also keep a file in memory, the *board*, for their last notes: whichever exits
later reads what the others wrote.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import multiprocessing
import os
import secrets
import socket
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any, TypeAlias

import torch.distributed as dist

from partition._order.world import group_is_up
from partition._system.pages import memory_file

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

Note: TypeAlias = Any  # of JSON values
_CONNECTING = 3  # seconds
_LAST = -1000  # among multiprocessing's finalizers


class Bulletin:
    """This process's access to the notes of one default process group, also once that has ended."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._process = os.getpid()
        self._group = weakref.ref(dist.distributed_c10d._get_default_group())
        self._finalizers: list[Finalize] = []
        self._name = ""  # of the job. Without one there is no store
        self._address: tuple[str, int] | None = None
        self._lasting: Store | None = None
        self._board: int | None = None
        with contextlib.suppress(Exception):  # a store may be anyone's, and the group must start
            if dist.get_backend() != "mpi":  # which has none
                self._connect(dist.distributed_c10d._get_default_store())

    def _connect(self, store: Store) -> None:
        start = store.add(f"partition/starts/{self.rank}", 1)  # torchrun's outlives a restart
        self._name = store.compare_set(f"partition/job/{start}", "", secrets.token_hex(8)).decode()
        store = _innermost(store)
        if isinstance(store, dist.TCPStore):  # type: ignore[attr-defined]
            self._address = store.host, store.port
            # Any other store would stay open in the way of the next init_process_group.
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
                self._lasting = store
        if (offered := memory_file(f"ranks-{self._name}")) is not None:
            self._open_board(store, offered)

    def _open_board(self, store: Store, offered: int) -> None:
        """The machine's first rank offers its file, and the others open that through /proc."""
        weakref.finalize(self, os.close, offered).atexit = False
        machine = f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
        own = f"/proc/{self._process}/fd/{offered}"
        path = store.compare_set(self._key("board", machine), "", own).decode()
        if self._name in os.readlink(path):
            self._board = os.open(path, os.O_RDWR | os.O_APPEND)
            weakref.finalize(self, os.close, self._board).atexit = False
            self._write("here", None)

    @property
    def is_up(self) -> bool:
        return group_is_up() and self._group() is dist.group.WORLD

    def swap(
        self, topic: str, note: Note, members: Sequence[int], *, are_in_step: bool = False
    ) -> list[Note]:
        """Post a note unless it is None, and return those of some other members.

        Args:
            members: Ranks of the job, among them this one.
            are_in_step: Says that rank 0, and so the store, is known to be there.
        """
        notes = {}
        with contextlib.suppress(OSError, RuntimeError):  # rank 0 has left, and its store with it
            if (store := self._store(are_in_step)) is not None:
                notes = self._swap(store, topic, note, members)
        return self._of_others(notes | self._read(topic), members)

    def swap_last(self, topic: str, note: Note, members: Sequence[int]) -> list[Note]:
        """Do the same for a note that is to outlive this process."""
        self._write(topic, note)
        # A store that closes during a call makes torch print a C++ stack.
        if self._lasting is None and self._of_others(self._read("here"), members):
            return self._of_others(self._read(topic), members)
        return self.swap(topic, note, members)

    def _of_others(self, notes: dict[int, Note], members: Sequence[int]) -> list[Note]:
        return [note for rank, note in notes.items() if rank != self.rank and rank in members]

    def _swap(
        self, store: Store, topic: str, note: Note, members: Sequence[int]
    ) -> dict[int, Note]:
        if note is not None:
            store.set(self._key(topic, self.rank), json.dumps(note))
        place = members.index(self.rank)
        neighbours = {members[place - 1], members[(place + 1) % len(members)]} - {self.rank}
        # Unlike get, compare_set does not wait for a key.
        posted = {rank: store.compare_set(self._key(topic, rank), "", "") for rank in neighbours}
        return {rank: json.loads(text) for rank, text in sorted(posted.items()) if text}

    def _key(self, topic: str, whose: object) -> str:
        return f"partition/{self._name}/{topic}/{whose}"

    def _store(self, is_there: bool) -> Store | None:
        if self._lasting is not None or not self._name:
            return self._lasting
        if self._address is not None and not is_there:  # or torch would print a C++ stack
            socket.create_connection(self._address, _CONNECTING).close()
        if self.is_up:
            return _innermost(dist.distributed_c10d._get_default_store())
        if self._address is None:
            return None
        patience = timedelta(seconds=_CONNECTING)
        return dist.TCPStore(*self._address, timeout=patience)  # type: ignore[attr-defined]

    def _write(self, topic: str, note: Note) -> None:
        if self._board is not None:
            os.write(self._board, json.dumps([topic, self.rank, note]).encode() + b"\n")

    def _read(self, topic: str) -> dict[int, Note]:
        if self._board is None:
            return {}
        *lines, _ = os.pread(self._board, os.fstat(self._board).st_size, 0).split(b"\n")
        start = f"[{json.dumps(topic)},".encode()
        return dict(json.loads(line)[1:] for line in lines if line.startswith(start))

    def at_exit(self, check: Callable[[], None]) -> None:
        """Have this called as the process ends well. If it raises, the process has failed."""
        # Unlike atexit, this also runs in a process that multiprocessing has started.
        self._finalizers.append(Finalize(None, partial(_exit, check), exitpriority=_LAST))

    def close(self) -> None:
        for finalizer in self._finalizers:
            finalizer.cancel()


_latest: Bulletin | None = None


def current() -> Bulletin | None:
    """Return that of this process's latest group of several ranks."""
    global _latest
    if _latest is not None and _latest._process != os.getpid():
        if _latest.is_up or not group_is_up():  # a forked worker has no part in it
            return None
        _latest = None
    if group_is_up() and not (_latest is not None and _latest.is_up):
        if _latest is not None:
            _latest.close()
        _latest = Bulletin() if dist.get_world_size() > 1 else None
    return _latest


def _innermost(store: Store) -> Store:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _exit(check: Callable[[], None]) -> None:
    leaving = sys.exc_info()[1]
    if hasattr(sys, "last_value") or (leaving is not None and getattr(leaving, "code", True)):
        return  # its own error says more
    try:
        check()
    except RuntimeError as error:
        print(f"RuntimeError: {error}", file=sys.stderr, flush=True)
        _fail()


def _fail() -> None:
    """Change the exit code, as no exception can any more."""
    if multiprocessing.parent_process() is None and sys.platform != "win32":
        libc = ctypes.CDLL(None)  # which calls _exit(1) once Python has closed its files
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
        return
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
