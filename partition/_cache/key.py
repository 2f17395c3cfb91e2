"""Which cache entry holds a dataset's samples."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

from partition._cache.entry import Entry
from partition._cache.fingerprint import Opaque, fingerprint


def entry_for(
    folder: str | os.PathLike[str],
    source: Any,
    fields: dict[Any, Any] | None,
    load: Callable[[Any], Any] | None,
    cache_key: Any,
    rows: Any,
    threads: int,
) -> Entry:
    """Return an entry whose name changes with the source, the columns, `load` and the `rows` held.

    Entries outlive releases, so what goes into the name must never change.
    """
    try:
        content = source.identity()
    except Opaque as reason:
        if cache_key is None:
            raise _unknown("source", reason) from None
        content = len(source)
    try:
        code = fingerprint(load if cache_key is None else ("cache_key", cache_key))
    except Opaque as reason:
        raise _unknown("load" if cache_key is None else "cache_key", reason) from None
    columns = None if fields is None else list(fields.items())
    parts = json.dumps([content, columns, code, rows], default=str)
    return Entry(folder, hashlib.sha256(parts.encode()).hexdigest()[:32], threads)


def _unknown(argument: str, reason: Opaque) -> ValueError:
    return ValueError(
        f"cache= cannot tell when {argument} changes, because it depends on {reason}. Pass "
        "cache_key='v1', and change that text whenever the samples would change."
    )
