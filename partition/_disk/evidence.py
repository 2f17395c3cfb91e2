"""Evidence: what an entry records about its making, beyond the facts in its name.

It holds digests, times and the places of Python modules, and so no URL and no credential.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import random
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from partition._disk.fingerprint import Opaque, Walk
from partition._disk.modules import Watch, digest_now
from partition._system.stamps import LocalFile

DATASET = "the Dataset"
_PROBED_ROWS = 8
_CHEAP_BYTES, _CHEAP_FACTOR = 1 << 30, 16


class Unwatched(NamedTuple):
    """The identity of a source whose rows may come from anywhere, such as a map-style Dataset."""

    data: Any


def digest_of(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


class DatasetState:
    """Tells apart sources that `cache_key=` stands for, by their attributes.

    Where some attribute cannot be looked into, as an open database cannot, a few rows count too.
    """

    def __init__(self, source: Any, data: Any) -> None:
        self._source, self._data = source, data
        self.digest, has_gaps = _state(data)
        self._is_partial = has_gaps or data is None

    def digest_now(self) -> str:
        return _state(self._data)[0]

    @cached_property
    def rows(self) -> str:
        return self._read_rows()

    def repeatable_rows(self) -> str | None:
        """Return a digest of the rows, if they are needed and a second reading gives the same."""
        return self.rows if self._is_partial and self.rows == self._read_rows() else None

    def _read_rows(self) -> str:
        length = len(self._source)
        numbers = np.unique(np.linspace(0, length - 1, min(length, _PROBED_ROWS)).astype(np.int64))
        with _seeded():
            blocks = self._source.read(numbers)
            try:
                # One at a time, since a source may refill one buffer.
                return digest_of([_state(b.sample(n))[0] for b in blocks for n in range(len(b))])
            except Exception as error:  # a load that meets this row will report it
                return type(error).__name__


def _state(value: Any) -> tuple[str, bool]:
    walk = Walk(Watch(), follows_names=False)
    try:
        digest = walk.digest(value)
    except Opaque:
        return "", True
    return digest, bool(walk.gaps)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Make random augmentations repeat, and leave the caller's generators as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class Evidence:
    """What holds now. `watch` is None where `cache_key=` stands for the code."""

    def __init__(
        self,
        watch: Watch | None,
        may_reach_any_module: bool,
        files: Collection[LocalFile],
        dataset: DatasetState | None,
    ) -> None:
        self._watch, self._dataset = watch, dataset
        self._modules = {} if watch is None else watch.digests()
        self._state = None if dataset is None else dataset.digest
        self._unrelated = set() if may_reach_any_module else set(sys.modules)
        self._files = sorted(files, key=lambda file: os.path.abspath(file.path))
        self._contents: dict[LocalFile, str | None] = {}
        self._wants_contents = self._is_pooled = False

    def digest(self) -> str:
        rows = self._dataset and self._dataset.repeatable_rows()
        return digest_of([self._modules, self._state, rows])

    def pool(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """Let what any of the ranks holds count on all of them, since each loads for the others."""
        if len(distinct := set(all_gather(digest_of([self._modules, self._state])))) > 1:
            self._modules, self._state = {"the ranks": digest_of(sorted(distinct))}, None
            self._is_pooled = True

    def record(self, nbytes: int) -> dict[str, Any]:
        """Return what to keep with `nbytes` of samples that have just been loaded."""
        # A rank that took a little from huge files reads them whole only once that has been needed.
        is_cheap = sum(f.size for f in self._files) <= max(_CHEAP_BYTES, _CHEAP_FACTOR * nbytes)
        has_contents = is_cheap or self._wants_contents
        dataset, states = self._dataset, [self._state]
        rows = dataset and dataset.repeatable_rows()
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

    def changes(self, recorded: dict[str, Any]) -> set[str]:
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
