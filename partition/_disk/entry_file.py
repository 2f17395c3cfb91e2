"""EntryFile: a store in a file that is whole and ours, or is not used.

docs/contributing.md describes the format.
"""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import shlex
import stat
import struct
from pathlib import Path
from typing import Any, NamedTuple

from partition._store.schema import from_plain, to_plain
from partition._store.store import HEADER, Store
from partition._system.checksum import checksum
from partition._system.segment import OPEN_FLAGS, Segment, writing_to

VERSION = 3
_MAGIC = b"partitn\n"
_HEAD = struct.Struct("<8sqqq32sq32s")

Note = dict[str, Any]  # what a load knows of its samples: their number, fold and errors
Record = dict[str, Any]  # the evidence, as JSON holds it


class _Head(NamedTuple):
    magic: bytes
    version: int
    offset: int  # of the description
    length: int
    checksum: bytes
    # The label ends the file. With its own hash, a stale entry is known without reading it all.
    label_length: int
    label_hash: bytes


class Damaged(Exception):
    """What is wrong with a file, as the rest of a sentence."""


class Found(NamedTuple):
    store: Store
    note: Note


class EntryFile:
    """Opens a file, or raises FileNotFoundError, PermissionError or Damaged."""

    def __init__(self, path: Path, key: str, version: int = VERSION) -> None:
        _require_ours(path, path.stat())
        self.segment = open_segment(path)
        self._key = key
        status = os.fstat(self.segment.fileno())
        _require_ours(path, status)  # it may have been replaced in between
        self.size = status.st_size
        if self.size < HEADER:
            raise Damaged("is truncated")
        header = os.pread(self.segment.fileno(), HEADER, 0)
        self._head = head = _Head._make(_HEAD.unpack_from(header))
        if head.magic != _MAGIC or any(header[_HEAD.size :]):
            raise Damaged("is damaged")
        if head.version != version:
            raise Damaged(f"has format version {head.version}, and not {version}")
        if min(head[2:4]) < 0 or head.offset + head.length + head.label_length != self.size:
            raise Damaged("is truncated or damaged")

    def record(self) -> Record:
        start = self._head.offset + self._head.length
        label = os.pread(self.segment.fileno(), max(0, self.size - start), start)
        if hashlib.sha256(label).digest() != self._head.label_hash:
            raise Damaged("is damaged")
        record: Record = self.parsed(label)["evidence"]
        return record

    def samples(self, threads: int) -> Found:
        try:
            about = pickle.loads(self.verified(threads)[1])
        except (ImportError, AttributeError) as error:
            raise Damaged(f"holds a class that is gone ({error})") from None
        return Found(Store(self.segment, from_plain(about["schema"])), about["note"])

    def verified(self, threads: int) -> tuple[memoryview, memoryview]:
        """Return the file up to its label, and the description in it."""
        memory = self.segment.map(self._head.offset + self._head.length)
        if checksum(memory[HEADER:], threads) != self._head.checksum:
            raise Damaged("is damaged")
        return memory, memory[self._head.offset :]

    def parsed(self, text: bytes) -> dict[str, Any]:
        about: dict[str, Any] = json.loads(text)
        if about["key"] != self._key:
            raise Damaged("holds other data than its name says")
        return about


def open_segment(path: Path) -> Segment:
    return Segment(os.open(path, os.O_RDONLY | OPEN_FLAGS), str(path.parent))


def seal(store: Store, note: Note, key: str, record: Record, threads: int) -> None:
    """Make a whole entry of the file that `store` lies in."""
    segment, offset = store.segment, store.end
    about = pickle.dumps({"schema": to_plain(store.schema), "note": note}, 4)
    label = json.dumps({"key": key, "evidence": record}).encode()
    segment.write(offset, about + label)
    body = checksum(segment.map(offset + len(about))[HEADER:], threads)
    hashed = hashlib.sha256(label).digest()
    segment.write(0, _HEAD.pack(_MAGIC, VERSION, offset, len(about), body, len(label), hashed))
    with writing_to(segment.folder):
        os.fsync(segment.fileno())  # network file systems report a full disk only now


def is_same(one: Store, other: Store) -> bool:
    """Say whether two sealed stores have the same samples and note."""
    heads = (_HEAD.unpack(os.pread(each.segment.fileno(), _HEAD.size, 0)) for each in (one, other))
    return len({_Head._make(head).checksum for head in heads}) == 1


def _require_ours(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError(
            f"The cache entry {path} belongs to another user ({status.st_uid}, and this process "
            f"runs as {os.geteuid()}), and entries can hold pickles, which run code. Pass your own "
            "cache= folder. In a container, give every start the same user (runAsUser)."
        )
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(
            f"The cache entry {path} is yours but can be changed by another user, and entries can "
            "hold pickles, which run code. If you trust the group, as after Kubernetes has applied "
            f"fsGroup, run `chmod -R go-w {shlex.quote(str(path.parent))}` before the job. "
            "Otherwise remove the entry, or pass your own cache= folder."
        )
