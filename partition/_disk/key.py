"""Which cache entry holds a dataset's samples: its name, and the evidence recorded inside it.

Both hold digests, times and the places of Python modules, and so no URL and no credential.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from partition._disk.entry_file import Record
from partition._disk.fingerprint import Facts, Walk
from partition._disk.graph import Opaque
from partition._disk.modules import Watch, digest_now
from partition._disk.settings import settings_of
from partition._sources.files import FilesSource, catalog_of
from partition._sources.frames import FrameSource
from partition._sources.objects import Deferred, HuggingFace, is_plain
from partition._sources.source import Fields, Source, columns_of
from partition._sources.tables import reader_of
from partition._sources.tabular import TableSource
from partition._system.generators import generators_kept
from partition._system.stamps import LocalFile

DATASET = "the Dataset"
_PROBED_ROWS = 8
_CHEAP_BYTES, _CHEAP_FACTOR = 1 << 30, 16

AllGather = Callable[[Any], list[Any]]
WalkMaker = Callable[..., Walk]


def digest_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def differing(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


class DatasetState:
    """Tells apart sources that `cache_key=` stands for, by their attributes.

    Where some attribute cannot be looked into, as an open database cannot, a few rows count too.
    """

    def __init__(
        self,
        data: object,
        length: int,
        read_row: Callable[[int], object] | None,
        walk_of: WalkMaker,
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
        walks: Collection[Walk],
        files: Collection[LocalFile],
        dataset: DatasetState | None,
    ) -> None:
        self._watch = watch
        self._dataset = dataset
        self._modules = {} if watch is None else watch.digests()
        self.settings = {} if watch is None else settings_of(walks, watch)
        self._state = None if dataset is None else dataset.digest
        may_reach_any_module = any(walk.may_reach_any_module for walk in walks)
        self._unrelated = set() if may_reach_any_module else set(sys.modules)
        self._files = sorted(files, key=lambda file: os.path.abspath(file.path))
        self._contents: dict[LocalFile, str | None] = {}
        self.wants_contents = False  # once a ctime alone has cost an entry
        self._is_pooled = False

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self._files]

    def digest(self) -> str:
        rows = self._dataset and self._dataset.repeatable_rows
        return digest_of([self._modules, self.settings, self._state, rows])

    def pool(self, all_gather: AllGather) -> None:
        """Let what any of the ranks holds count on all of them, since each loads for the others."""
        distinct = set(all_gather(digest_of([self._modules, self._state])))
        if len(distinct) > 1:
            self._modules = {"the ranks": digest_of(sorted(distinct))}
            self._state = None
            self._is_pooled = True
        distinct = set(all_gather(digest_of(self.settings)))
        if len(distinct) > 1:
            self.settings = {"a setting of some rank": digest_of(sorted(distinct))}

    def record(self, nbytes: int) -> Record:
        """Return what to keep with `nbytes` of samples that have just been loaded."""
        # A rank that took a little from huge files reads them whole only once that has been needed.
        is_cheap = sum(f.size for f in self._files) <= max(_CHEAP_BYTES, _CHEAP_FACTOR * nbytes)
        has_contents = is_cheap or self.wants_contents
        dataset, states = self._dataset, [self._state]
        rows = dataset and dataset.repeatable_rows
        if dataset is not None and not self._is_pooled:
            states.append(dataset.digest_now())  # loading may have opened or counted something
        later = sys.modules.keys() - self._unrelated - self._modules.keys()
        return {
            "modules": self._modules,
            "settings": self.settings,
            "imported": {} if self._watch is None else self._watch.own_among(later),
            "files": [[f.changed, self.content(f) if has_contents else None] for f in self._files],
            "dataset": states,
            "rows": rows,
        }

    def changes(self, recorded: Record) -> set[str]:
        """Return what differs from a record. The costly checks run only if the others pass."""
        changed = differing(recorded["modules"], self._modules)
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
        pairs = zip(self._files, recorded, strict=False)
        return len(recorded) == len(self._files) and all(self.holds(f, *was) for f, was in pairs)

    def holds(self, file: LocalFile, changed: int, content: str | None) -> bool:
        """Say whether a file that has kept its size and mtime has also kept its content."""
        if changed == file.changed:
            return True
        self.wants_contents = True
        return content is not None and content == self.content(file)

    def content(self, file: LocalFile) -> str | None:
        if file not in self._contents:
            self._contents[file] = file.content()
        return self._contents[file]


class Unwatched(NamedTuple):
    """Stands for a source whose rows may come from anywhere, such as a map-style Dataset."""

    data: Any


@dataclass(frozen=True)
class Recipe:
    """What the samples are made from."""

    source: Source
    identity: object  # of the source
    fields: Fields | None
    load: Callable[[Any], Any] | None
    cache_key: object
    held: list[object]  # which of the samples this rank holds
    read_row: Callable[[int], object] | None  # for a source that only its rows can tell apart

    @property
    def code(self) -> object:
        return self.load if self.cache_key is None else ("cache_key", self.cache_key)


class Key(NamedTuple):
    name: str
    evidence: Evidence
    imported: set[str]  # the submodules that were imported only to look at `load`


def identity_of(source: Source) -> object:
    """Return a value whose digest changes whenever the source's rows do."""
    data = source.data
    if isinstance(source, TableSource):
        return Facts(reader_of(data).cache_identity())
    if isinstance(source, FilesSource):
        return catalog_of(data).cache_identity()
    if isinstance(source, FrameSource):
        return source.fields, [column.array for column in columns_in(source).values()]
    if isinstance(source, HuggingFace):
        return data._fingerprint, data.format["format_kwargs"]  # which holds any transform
    return data if is_plain(data) or isinstance(source, Deferred) else Unwatched(data)


def columns_in(source: FrameSource) -> dict[Hashable, pd.Series[Any]]:
    columns = dict(source.data.items())
    return {name: columns[name] for name in columns_of(source.fields)}


def named_files(source: Source) -> list[tuple[int, int]]:
    """Return the size and time of each local file that a row is the path of."""
    rows = source.data if type(source.data) in (list, tuple) else ()
    paths = (row for row in rows if isinstance(row, str | os.PathLike))
    found = map(os.stat, takewhile(os.path.isfile, paths))
    return [(status.st_size, status.st_mtime_ns) for status in found]


def key_of(recipe: Recipe, all_gather: AllGather, walk_of: WalkMaker = Walk) -> Key:
    """Return a name that changes with the recipe. Ranks that load for each other all call this.

    Entries outlive releases, so what goes into the name must never change.
    """
    watch = Watch()
    source_walk, code_walk = walk_of(watch), walk_of(watch)
    has_key = recipe.cache_key is not None
    content: str | int
    dataset = None
    try:
        content = _content(recipe.identity, source_walk)
    except Opaque as reason:
        if not has_key:
            raise unknown("source", reason) from None
        content = len(recipe.source)
        data = recipe.identity.data if isinstance(recipe.identity, Unwatched) else recipe.identity
        dataset = DatasetState(data, content, recipe.read_row, walk_of)
    try:
        code = code_walk.whole_digest(recipe.code)
        files = code_walk.files if dataset else code_walk.files | source_walk.files
        evidence = Evidence(None if has_key else watch, [source_walk, code_walk], files, dataset)
    except Opaque as reason:
        raise unknown("cache_key" if has_key else "load", reason) from None
    evidence.pool(all_gather)
    fields = Walk(Watch()).digest(recipe.fields)
    name = digest_of([content, fields, sorted({*all_gather(code)}), recipe.held])
    return Key(name, evidence, code_walk.imported)


def _content(identity: object, walk: Walk) -> str:
    if isinstance(identity, Unwatched):
        raise Opaque(f"a {type(identity.data).__name__}, whose rows may come from anywhere")
    return walk.whole_digest(identity)


def unknown(argument: str, reason: object) -> ValueError:
    return ValueError(
        f"cache= cannot tell when {argument} changes, because it depends on {reason}. Pass "
        "cache_key='v1', and change that text whenever the samples would change."
    )
