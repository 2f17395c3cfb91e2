"""Which cache entry holds a dataset's samples."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from partition._disk.entry import Entry
from partition._disk.evidence import DatasetState, Evidence, Unwatched, digest_of
from partition._disk.fingerprint import Opaque, Walk
from partition._disk.modules import Watch
from partition._disk.released import released_fingerprint


def entry_for(
    folder: str | os.PathLike[str],
    source: Any,
    fields: dict[Any, Any] | None,
    load: Callable[[Any], Any] | None,
    cache_key: Any,
    rows: Any,
    threads: int,
    all_gather: Callable[[Any], list[Any]] = lambda value: [value],
) -> Entry:
    """Return an entry whose name changes with the source, the columns, `load` and the `rows` held.

    Ranks that load for each other all call this, with their `all_gather`. Entries outlive
    releases, so what goes into the name must never change.
    """
    if sys.platform == "win32":
        raise RuntimeError(
            "cache= does not work on Windows, where a file in use cannot be given its name and an "
            "entry's owner is not checked. Leave cache= out, or run under WSL."
        )
    watch, has_key = Watch(), cache_key is not None
    source_walk, load_walk = Walk(watch), Walk(watch)
    content, dataset = _content(source, source_walk, has_key)
    subject = ("cache_key", cache_key) if has_key else load
    released_code = partial(released_fingerprint, subject, load_walk.imported)
    try:
        code = load_walk.digest(subject)
        if load_walk.gaps:
            _require_accepted(released_code, load_walk)
    except Opaque as reason:
        raise _unknown("cache_key" if has_key else "load", reason) from None
    evidence = Evidence(
        None if has_key else watch,
        source_walk.may_reach_any_module or load_walk.may_reach_any_module,
        load_walk.files if dataset else load_walk.files | source_walk.files,
        dataset,
    )
    evidence.pool(all_gather)
    name = digest_of([content, Walk(Watch()).digest(fields), sorted({*all_gather(code)}), rows])

    def released_name() -> str | None:
        try:
            content = source.identity()
        except Opaque:
            content = len(source)
        columns = None if fields is None else list(fields.items())
        try:
            return digest_of([content, columns, released_code(), rows])
        except Opaque:
            return None

    return Entry(folder, name, evidence, released_name, threads)


def _content(source: Any, walk: Walk, has_key: bool) -> tuple[Any, DatasetState | None]:
    """Return what names the source, and its state if only its length can name it."""
    identity = None
    try:
        if type(identity := source.cache_identity()) is Unwatched:
            identity = identity.data
            raise Opaque(f"a {type(identity).__name__}, whose rows may come from anywhere")
        content = walk.digest(identity)
        if walk.gaps and has_key:
            raise Opaque(walk.gaps[0])
        if walk.gaps:
            _require_accepted(source.identity, walk)
    except Opaque as reason:
        if not has_key:
            raise _unknown("source", reason) from None
        return len(source), DatasetState(source, identity)
    return content, None


def _require_accepted(released_digest: Callable[[], Any], walk: Walk) -> None:
    """Raise Opaque unless the gaps lie where the first release did not look: its programs run."""
    try:
        released_digest()
    except Opaque:
        raise Opaque(walk.gaps[0]) from None


def _unknown(argument: str, reason: Opaque) -> ValueError:
    return ValueError(
        f"cache= cannot tell when {argument} changes, because it depends on {reason}. Pass "
        "cache_key='v1', and change that text whenever the samples would change."
    )
