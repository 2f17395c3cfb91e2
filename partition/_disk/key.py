"""The name of the cache entry that holds a dataset's samples."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import pandas as pd

from partition._disk.evidence import AllGather, DatasetState, Evidence, WalkMaker, digest_of
from partition._disk.fingerprint import Identity, Opaque, Walk
from partition._disk.modules import Watch
from partition._sources.files import FilesSource, catalog_of
from partition._sources.frames import FrameSource
from partition._sources.objects import Deferred, HuggingFace, is_plain
from partition._sources.source import Fields, Source, columns_of
from partition._sources.tables import reader_of
from partition._sources.tabular import TableSource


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
    held: list[Any]  # which of the samples this rank holds
    read_row: Callable[[int], Any] | None  # for a source that only its rows can tell apart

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
        return Identity(reader_of(data).cache_identity())
    if isinstance(source, FilesSource):
        return catalog_of(data).cache_identity()
    if isinstance(source, FrameSource):
        return source.fields, [column.array for column in columns_in(source).values()]
    if isinstance(source, HuggingFace):
        return data._fingerprint, data.format["format_kwargs"]  # which holds any transform
    return data if is_plain(data) or isinstance(source, Deferred) else Unwatched(data)


def columns_in(source: FrameSource) -> dict[Any, pd.Series[Any]]:
    places = {label: place for place, label in enumerate(source.data.columns)}
    return {name: source.data.iloc[:, places[name]] for name in columns_of(source.fields)}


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
    except Opaque as reason:
        raise unknown("cache_key" if has_key else "load", reason) from None
    evidence = Evidence(
        None if has_key else watch,
        source_walk.may_reach_any_module or code_walk.may_reach_any_module,
        code_walk.files if dataset else code_walk.files | source_walk.files,
        dataset,
    )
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
