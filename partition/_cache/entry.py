"""Cache entries: a store in a file that is whole and ours, or is not used.

docs/memory.md describes the format.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pickle
import socket
import stat
import struct
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from partition._store.format1 import migrate
from partition._store.schema import from_plain, to_plain
from partition._store.segment import OPEN_FLAGS, Segment, writing_to
from partition._store.store import HEADER, Store

VERSION = 2
_MAGIC = b"partitn\n"
_HEAD = struct.Struct("<8sqqq32s")  # magic, version, offset and size of the description, checksum
_ROW, _ROWS = 1021, 64  # words; a tile stays in the processor's cache for its second sum
_TILE = 8 * _ROW * _ROWS


class Found(NamedTuple):
    store: Store
    note: Any


class Entry:
    """The file in `folder` for one key, which need not exist yet."""

    def __init__(self, folder: str | os.PathLike[str], key: str, threads: int = 1) -> None:
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.path = Path(self.folder, f"{key}.{VERSION}.fold")
        self._key, self._threads = key, threads
        if os.path.lexists(self.folder) and not os.path.isdir(self.folder):
            raise ValueError(f"cache={self.folder} is a file. Pass a folder.")
        with writing_to(self.folder):
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
        _sweep(Path(self.folder))

    def open(self) -> Found | None:
        """Return the samples and the note stored with them, or None if they must be built."""
        if os.path.lexists(self.path):
            segment, about = self._read(self.path, VERSION)
            return about and Found(
                Store(segment, HEADER, from_plain(about["schema"])), about["note"]
            )
        # The old file stays, since a job of the old release may have it mapped.
        old, about = self._read(Path(self.folder, f"{self._key}.fold"), 1)
        if about is None:
            return None
        content, note = old.map(about["layout"][3])[about["layout"][1] :], about["note"]
        if not os.access(self.folder, os.W_OK):
            return Found(migrate(content, about["layout"]), note)
        with contextlib.ExitStack() as cleanup:
            segment, path = self.draft(cleanup)
            self.commit(migrate(content, about["layout"], segment), path, note)
        return self.open()

    def _read(self, path: Path, version: int) -> tuple[Any, Any]:
        try:
            _require_ours(path, path.stat())
            segment = Segment(os.open(path, os.O_RDONLY | OPEN_FLAGS), self.folder)
        except FileNotFoundError:
            return None, None
        status = os.fstat(segment.fileno())
        _require_ours(path, status)  # it may have been replaced in between
        try:
            return segment, self._verified(segment, status.st_size, version)
        except (ValueError, ImportError, AttributeError) as error:
            fault = (
                error if isinstance(error, ValueError) else f"holds a class that is gone ({error})"
            )
            warnings.warn(f"The cache entry {path} {fault}, so it is rebuilt.", stacklevel=2)
            return None, None

    def _verified(self, segment: Segment, size: int, expected_version: int) -> Any:
        if size < HEADER:
            raise ValueError("is truncated")
        memory = segment.map(size)
        magic, version, offset, length, expected = _HEAD.unpack_from(memory)
        if magic != _MAGIC or any(memory[_HEAD.size : HEADER]):
            raise ValueError("is damaged")
        if version != expected_version:
            raise ValueError(f"has format version {version}, and not {expected_version}")
        if offset + length != size:
            raise ValueError("is truncated or damaged")
        if _checksum(memory[HEADER:], self._threads) != expected:
            raise ValueError("is damaged")
        about = (json.loads if version == 1 else pickle.loads)(bytes(memory[offset:]))
        if about["key"] != self._key:
            raise ValueError("holds other data than its name says")
        return about

    def draft(self, on_failure: contextlib.ExitStack) -> tuple[Segment, str]:
        """Return a new file to fill, and its path. Whoever finds it unlocked removes it."""
        with writing_to(self.folder):
            descriptor, path = tempfile.mkstemp(".draft", f"{self._key}.{_machine()}-", self.folder)
        _lock(descriptor)
        segment = Segment(descriptor, self.folder)
        on_failure.callback(Path(path).unlink, missing_ok=True)
        on_failure.callback(segment.close)
        return segment, path

    def commit(self, store: Store, draft: str, note: Any) -> Store:
        """Seal a draft and give it the entry's name, in one step that others cannot see half of."""
        segment, offset = store.segment, store.end
        text = pickle.dumps({"key": self._key, "schema": to_plain(store.schema), "note": note}, 4)
        segment.write(offset, text)
        checksum = _checksum(segment.map(offset + len(text))[HEADER:], self._threads)
        segment.write(0, _HEAD.pack(_MAGIC, VERSION, offset, len(text), checksum))
        with writing_to(self.folder):
            os.fsync(segment.fileno())  # network file systems report a full disk only now
            os.replace(draft, self.path)
        return store


def _require_ours(path: Path, status: os.stat_result) -> None:
    if sys.platform == "win32":
        return
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(
            f"The cache entry {path} belongs to another user or can be changed by one, and "
            "entries can hold pickles, which run code. Remove it, or pass your own cache= folder."
        )


def _checksum(memory: memoryview, threads: int) -> bytes:
    """Hash the row and column sums of tiles of words, which is as fast as reading them."""
    count = len(memory) // _TILE
    tiles = np.frombuffer(memory, "<u8", count * _ROW * _ROWS).reshape(count, _ROWS, _ROW)

    def of_run(first: int) -> bytes:
        digest = hashlib.sha256()
        for tile in tiles[first : first + 32]:
            digest.update(tile.sum(axis=0).data)
            digest.update(tile.sum(axis=1).data)
        return digest.digest()

    pool = ThreadPoolExecutor(threads)
    try:
        runs = list(pool.map(of_run, range(0, count, 32)))
    finally:
        pool.shutdown(cancel_futures=True)
    return hashlib.sha256(b"".join([*runs, memory[count * _TILE :]])).digest()


def _machine() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


def _lock(descriptor: int) -> bool:
    """Take a lock that ends with its process, and say whether that worked."""
    if sys.platform == "win32":
        return True  # there, an open file cannot be removed anyway
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _sweep(folder: Path) -> None:
    """Remove the drafts of processes that were killed."""
    for path in folder.glob("[0-9a-f]" * 32 + ".*.draft"):
        with contextlib.suppress(OSError):
            status = path.stat()
            # A new draft is empty until its owner has locked it. Some file systems keep locks to
            # one machine, so another machine's draft must also have been idle for a day.
            patience = 86400 if f".{_machine()}-" not in path.name else 0 if status.st_size else 60
            if not patience or time.time() - status.st_mtime > patience:
                with open(path, "r+b") as file:
                    is_abandoned = _lock(file.fileno())
                if is_abandoned:
                    path.unlink()
