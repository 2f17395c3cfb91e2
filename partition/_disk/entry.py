"""Entry: the files of one key in a cache folder, of which at most one is of use today.

A file that is stale or damaged may still be mapped on another machine, so it stays, and its
successor takes the next number.
"""

from __future__ import annotations

import contextlib
import os
import re
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple, Protocol

from partition._disk import drafts, entry_file
from partition._disk.entry_file import (
    VERSION,
    Damaged,
    EntryFile,
    Found,
    Note,
    Record,
    open_segment,
)
from partition._store.schema import Schema
from partition._store.store import Store
from partition._system.segment import Segment, writing_to


class Witness(Protocol):
    """Says what an entry is to record, and whether a record still holds."""

    def record(self, nbytes: int) -> Record: ...

    def changes(self, recorded: Record) -> set[str]: ...


class Receipt(NamedTuple):
    """What another process on the machine needs to map the file that a commit ended with."""

    name: str
    identity: tuple[int, int]
    schema: Schema


class Kept(NamedTuple):
    """The file in use."""

    number: int
    store: Store
    record: Record


def prepare_folder(folder: str) -> None:
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise ValueError(f"cache={folder} is a file. Pass a folder.")
    with writing_to(folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    drafts.sweep(folder)


class Entry:
    def __init__(
        self, folder: str, key: str, witness: Witness, threads: int, version: int = VERSION
    ) -> None:
        self.folder = folder
        self.key = key
        self.threads = threads
        self.kept: Kept | None = None
        self.stale: dict[Path, set[str]] = {}  # with what has changed since
        self.faulty: dict[Path, Exception] = {}
        self._witness = witness
        self._version = version

    def path(self, number: int) -> Path:
        return Path(self.folder, f"{self.key}-{number}.{self._version}.fold")

    def open(self) -> Found | None:
        """Return the newest samples whose record still holds, and the note stored with them."""
        pattern = re.compile(rf"{self.key}-(\d+)\.{self._version}\.fold")
        matches = filter(None, map(pattern.fullmatch, os.listdir(self.folder)))
        for number in sorted((int(match[1]) for match in matches), reverse=True):
            if not self._is_refused(number) and (found := self._examine(number)):
                return found
        return None

    def draft(self, on_failure: contextlib.ExitStack) -> tuple[Segment, str]:
        """Return a new file to fill, and its path."""
        return drafts.create(self.folder, self.key, on_failure)

    def commit(self, store: Store, draft: str, note: Note) -> Store:
        """Make an entry of a draft, unless another process has made it meanwhile.

        Return the samples as they lie in the entry. `store` must not be read any more.
        """
        record = self._witness.record(store.nbytes)
        entry_file.seal(store, note, self.key, record, self.threads)
        earlier = self.kept  # the caller had an entry, and loaded since another rank had none
        if earlier is not None and self._is_as_good(earlier, store):
            os.unlink(draft)
            return earlier.store
        for number in count(0 if earlier is None else earlier.number + 1):
            if self._is_refused(number):
                continue
            path = self.path(number)
            if drafts.publish(draft, path):
                self.kept = Kept(number, _reopened(path, store), record)
                return self.kept.store
            drafts.wait_until(partial(drafts.is_filled, path), 10)
            if (found := self._examine(number)) and found.note == note:
                os.unlink(draft)
                return found.store
        raise AssertionError

    @property
    def receipt(self) -> Receipt | None:
        if self.kept is None:
            return None
        number, store, _ = self.kept
        return Receipt(self.path(number).name, store.segment.identity(), store.schema)

    def follow(self, receipt: Receipt) -> Store:
        """Return the samples that a process on this machine has committed."""
        path = Path(self.folder, receipt.name)
        segment = open_segment(path)
        if segment.identity() != receipt.identity:
            raise RuntimeError(
                f"{path} is not the file that this machine's first rank committed. Give the ranks "
                "of a machine the same cache= folder, and do not clear it while they start."
            )
        return Store(segment, receipt.schema)

    def _is_refused(self, number: int) -> bool:
        return self.path(number) in self.stale or self.path(number) in self.faulty

    def _is_as_good(self, kept: Kept, store: Store) -> bool:
        is_same = entry_file.is_same(store, kept.store) and self.path(kept.number).exists()
        return is_same and not self._witness.changes(kept.record)

    def _examine(self, number: int) -> Found | None:
        path = self.path(number)
        try:
            file = EntryFile(path, self.key, self._version)
            record = file.record()
            if changed := self._witness.changes(record):
                self.stale[path] = changed
                return None
            found = file.samples(self.threads)
        except (Damaged, PermissionError) as fault:
            self.faulty[path] = fault.with_traceback(None)
            return None
        except FileNotFoundError:
            return None
        self.kept = Kept(number, found.store, record)
        return found


def _reopened(path: Path, store: Store) -> Store:
    """Map a draft under its new name. NFS keeps an unlinked name around while it is open."""
    segment = open_segment(path)
    if os.fstat(segment.fileno()).st_uid != os.fstat(store.segment.fileno()).st_uid:
        raise PermissionError(f"Another user replaced {path}. Pass your own cache= folder.")
    return Store(segment, store.schema)
