"""Evidence: what an entry records of the code and the source, beyond the facts in its name.

It holds digests, times and the places of Python modules, and so no URL and no credential.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np

from partition._disk.entry_file import Record
from partition._disk.fingerprint import Opaque, Walk
from partition._disk.modules import Watch, digest_now
from partition._system.generators import generators_kept
from partition._system.stamps import LocalFile

DATASET = "the Dataset"
_PROBED_ROWS = 8
_CHEAP_BYTES, _CHEAP_FACTOR = 1 << 30, 16

AllGather = Callable[[Any], list[Any]]
WalkMaker = Callable[..., Walk]


def digest_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


class DatasetState:
    """Tells apart sources that `cache_key=` stands for, by their attributes.

    Where some attribute cannot be looked into, as an open database cannot, a few rows count too.
    """

    def __init__(
        self, data: object, length: int, read_row: Callable[[int], Any] | None, walk_of: WalkMaker
    ) -> None:
        self._data = data
        self._length = length
        self._read_row = read_row
        self._walk_of = walk_of
        self.digest, self._has_gaps = self._state(data)

    def digest_now(self) -> str:
        return self._state(self._data)[0]

    @cached_property
    def rows(self) -> str:
        return self._read_rows()

    @cached_property
    def repeatable_rows(self) -> str | None:
        """A digest of the rows, if they are needed and a second reading gives the same."""
        return self.rows if self._has_gaps and self.rows == self._read_rows() else None

    def _read_rows(self) -> str:
        if self._read_row is None:
            return digest_of([])
        spread = np.linspace(0, self._length - 1, min(self._length, _PROBED_ROWS))
        numbers = np.unique(spread.astype(np.int64)).tolist()
        with generators_kept(seed=0):
            try:
                # One at a time, since a source may refill one buffer.
                return digest_of([self._state(self._read_row(row))[0] for row in numbers])
            except Exception as error:  # a load that meets this row will report it
                return type(error).__name__

    def _state(self, value: object) -> tuple[str, bool]:
        walk = self._walk_of(Watch(), follows_names=False)
        try:
            digest = walk.digest(value)
        except Opaque:
            return "", True
        return digest, bool(walk.gaps)


class Evidence:
    """What holds now. `watch` is None where `cache_key=` stands for the code."""

    def __init__(
        self,
        watch: Watch | None,
        may_reach_any_module: bool,
        files: Collection[LocalFile],
        dataset: DatasetState | None,
    ) -> None:
        self._watch = watch
        self._dataset = dataset
        self._modules = {} if watch is None else watch.digests()
        self._state = None if dataset is None else dataset.digest
        self._unrelated = set() if may_reach_any_module else set(sys.modules)
        self._files = sorted(files, key=lambda file: os.path.abspath(file.path))
        self._contents: dict[LocalFile, str | None] = {}
        self._wants_contents = False
        self._is_pooled = False

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self._files]

    def digest(self) -> str:
        rows = self._dataset and self._dataset.repeatable_rows
        return digest_of([self._modules, self._state, rows])

    def pool(self, all_gather: AllGather) -> None:
        """Let what any of the ranks holds count on all of them, since each loads for the others."""
        distinct = set(all_gather(digest_of([self._modules, self._state])))
        if len(distinct) > 1:
            self._modules = {"the ranks": digest_of(sorted(distinct))}
            self._state = None
            self._is_pooled = True

    def record(self, nbytes: int) -> Record:
        """Return what to keep with `nbytes` of samples that have just been loaded."""
        # A rank that took a little from huge files reads them whole only once that has been needed.
        is_cheap = sum(f.size for f in self._files) <= max(_CHEAP_BYTES, _CHEAP_FACTOR * nbytes)
        has_contents = is_cheap or self._wants_contents
        dataset, states = self._dataset, [self._state]
        rows = dataset and dataset.repeatable_rows
        if dataset is not None and not self._is_pooled:
            states.append(dataset.digest_now())  # loading may have opened or counted something
        later = sys.modules.keys() - self._unrelated - self._modules.keys()
        return {
            "modules": self._modules,
            "imported": {} if self._watch is None else self._watch.own_among(later),
            "files": [[f.changed, self._content(f) if has_contents else None] for f in self._files],
            "dataset": states,
            "rows": rows,
        }

    def changes(self, recorded: Record) -> set[str]:
        """Return what differs from a record. The costly checks run only if the others pass."""
        then, now = recorded["modules"], self._modules
        changed = {name for name in then.keys() | now.keys() if then.get(name) != now.get(name)}
        for name, (path, digest) in recorded["imported"].items():
            if digest_now(name, path) != digest:
                changed.add(name)
        if self._state not in recorded["dataset"]:
            changed.add(DATASET)
        if not changed and not self._has_files(recorded["files"]):
            changed.add("the files")
        dataset = self._dataset
        if not changed and dataset and recorded["rows"] and recorded["rows"] != dataset.rows:
            changed.add(DATASET)
        return changed

    def _has_files(self, recorded: list[list[Any]]) -> bool:
        if len(recorded) != len(self._files):
            return False
        for file, (changed, content) in zip(self._files, recorded, strict=True):
            if changed != file.changed and (content is None or content != self._content(file)):
                self._wants_contents = True
                return False
        return True

    def _content(self, file: LocalFile) -> str | None:
        if file not in self._contents:
            self._contents[file] = file.content()
        return self._contents[file]
