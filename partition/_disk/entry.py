"""Entry: the files of one key in a cache folder, of which at most one is of use today.

A file that is stale or damaged may still be mapped on another machine, so it stays, and its
successor takes the next number.
"""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from partition._disk import drafts, entry_file
from partition._disk.entry_file import VERSION, Damaged, EntryFile, Found, open_segment
from partition._disk.evidence import DATASET, Evidence
from partition._disk.modules import SCRIPT
from partition._legacy.format1 import migrate
from partition._store.schema import Schema
from partition._store.store import HEADER, Store
from partition._system.segment import Segment, writing_to

_RELEASED = re.compile(r"[0-9a-f]{32}\.fold")


class Receipt(NamedTuple):
    """What another process on the machine needs to map the file that a commit ended with."""

    name: str
    identity: tuple[int, int]
    schema: Schema


class Entry:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        key: str,
        evidence: Evidence,
        released_key: Callable[[], str | None],
        threads: int = 1,
    ) -> None:
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self._key, self._evidence, self._released_key = key, evidence, released_key
        self._threads = threads
        self._kept: tuple[int, Store] | None = None  # the file in use, by its number
        # Why each file that has been looked at is of no use: a fault, or what has changed since.
        self._refused: dict[Path, Exception | set[str]] = {}
        if os.path.lexists(self.folder) and not os.path.isdir(self.folder):
            raise ValueError(f"cache={self.folder} is a file. Pass a folder.")
        with writing_to(self.folder):
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
        drafts.sweep(self.folder)

    def open(self) -> Found | None:
        """Return the samples and the note stored with them, or None if they must be built."""
        found = self._newest()
        if found is None and not self._is_stale:
            found = self._from_release()
        if found is None:
            self._explain()
        return found

    def draft(self, on_failure: contextlib.ExitStack) -> tuple[Segment, str]:
        """Return a new file to fill, and its path."""
        return drafts.create(self.folder, self._key, on_failure)

    def commit(self, store: Store, draft: str, note: Any) -> Store:
        """Make an entry of a draft, unless another process has made it meanwhile.

        Return the samples as they lie in the entry. `store` must not be read any more.
        """
        entry_file.seal(store, note, self._key, self._evidence.record(store.nbytes), self._threads)
        first = 0
        if (
            self._kept is not None
        ):  # the caller had an entry, and loaded since another rank had none
            number, earlier = self._kept
            if entry_file.is_same(store, earlier) and self._path(number).exists():
                os.unlink(draft)
                return earlier
            first = number + 1
        for number in count(first):
            if (path := self._path(number)) in self._refused:
                continue
            if drafts.publish(draft, path):
                return self._keep(number, self._reopened(path, store))
            drafts.wait_until(partial(drafts.is_filled, path), 10)
            if (found := self._examine(path)) and found.note == note:
                os.unlink(draft)
                return self._keep(number, found.store)
        raise AssertionError

    @property
    def receipt(self) -> Receipt | None:
        if self._kept is None:
            return None
        number, store = self._kept
        return Receipt(self._path(number).name, store.segment.identity(), store.schema)

    def follow(self, receipt: Receipt) -> Store:
        """Return the samples that a process on this machine has committed."""
        segment = open_segment(path := Path(self.folder, receipt.name))
        if segment.identity() != receipt.identity:
            raise RuntimeError(
                f"{path} is not the file that this machine's first rank committed. Give the ranks "
                "of a machine the same cache= folder, and do not clear it while they start."
            )
        return Store(segment, HEADER, receipt.schema)

    def _keep(self, number: int, store: Store) -> Store:
        self._kept = number, store
        return store

    def _reopened(self, path: Path, store: Store) -> Store:
        """Map a draft under its new name. NFS keeps an unlinked name around while it is open."""
        segment = open_segment(path)
        if os.fstat(segment.fileno()).st_uid != os.fstat(store.segment.fileno()).st_uid:
            raise PermissionError(f"Another user replaced {path}. Pass your own cache= folder.")
        return Store(segment, HEADER, store.schema)

    def _path(self, number: int) -> Path:
        return Path(self.folder, f"{self._key}-{number}.{VERSION}.fold")

    @property
    def _is_stale(self) -> bool:
        return any(isinstance(why, set) for why in self._refused.values())

    def _newest(self) -> Found | None:
        pattern = re.compile(rf"{self._key}-(\d+)\.{VERSION}\.fold")
        matches = filter(None, map(pattern.fullmatch, os.listdir(self.folder)))
        for number in sorted((int(match[1]) for match in matches), reverse=True):
            if (path := self._path(number)) not in self._refused and (found := self._examine(path)):
                self._keep(number, found.store)
                return found
        return None

    def _examine(self, path: Path) -> Found | None:
        try:
            file = EntryFile(path, self._key)
            if changed := self._evidence.changes(file.evidence()):
                self._refused[path] = changed
                return None
            return file.samples(self._threads)
        except (Damaged, PermissionError) as fault:
            self._refused[path] = fault.with_traceback(None)
        except FileNotFoundError:
            pass
        return None

    def _explain(self) -> None:
        """Raise if an entry may not be read, and warn of a rebuild that the user cannot expect."""
        reasons = list(self._refused.values())
        for path, fault in self._refused.items():
            if isinstance(fault, PermissionError):
                raise PermissionError(*fault.args)
            if isinstance(fault, Damaged):
                _warn(f"The cache entry {path} {fault}, so it is rebuilt. It can be deleted.")
        if {SCRIPT} in reasons:
            _warn(
                "The script that defines load has been edited, so the samples are loaded again, "
                f"into a further entry in {self.folder}. To keep an entry across such edits, move "
                "load to a module of its own, or pass cache_key=."
            )
        if reasons.count({DATASET}) > 1:
            _warn(
                f"This cache_key= has {len(reasons)} entries in {self.folder} for Datasets of this "
                "length, and none with this one's attributes, so it gets a further entry. If they "
                "are all the same data, pass range(len(dataset)) and load=dataset.__getitem__."
            )

    def _from_release(self) -> Found | None:
        """Migrate the entry in format 1, which has no evidence, unless it is known to be stale."""
        names = os.listdir(self.folder)
        key = self._released_key() if any(map(_RELEASED.fullmatch, names)) else None
        if key is None or not (path := Path(self.folder, f"{key}.fold")).exists():
            return None
        # The old file stays, since a job of the old release may have it mapped. This empty one
        # says what it was taken to hold, and so keeps it from being taken for anything else.
        mark = Path(self.folder, f"{key}.{self._key[:16]}{self._evidence.digest()[:16]}.trusted")
        marks = [name for name in names if name.startswith(key) and name.endswith(".trusted")]
        if marks and mark.name not in marks:
            return None
        try:
            file = EntryFile(path, key, version=1)
            content, layout, note = file.records(self._threads)
        except Damaged as fault:
            self._refused[path] = fault.with_traceback(None)
            return None
        if not os.access(self.folder, os.W_OK):
            _warn(
                f"The cache entry {path} is in an old format, and its folder is read-only. It is "
                "converted in memory at each start, and edits to the modules that load uses may "
                "go unseen. Make the folder writable for one run."
            )
            return Found(migrate(content, layout), note)
        with contextlib.ExitStack() as cleanup:
            with writing_to(self.folder):
                descriptor = os.open(mark, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            cleanup.callback(os.close, descriptor)
            # Ranks take turns, or each would write a whole copy only to drop it.
            patience = 60 + file.size / 1e6
            drafts.wait_until(lambda: drafts.try_lock(descriptor) is not False, patience)
            # What was an empty file at the first look may have been a name on its way.
            self._refused = {p: why for p, why in self._refused.items() if type(why) is not Damaged}
            if (found := self._newest()) or self._is_stale:
                return found
            segment, draft = self.draft(cleanup)
            return Found(self.commit(migrate(content, layout, segment), draft, note), note)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=8)
