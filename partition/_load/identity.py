"""A source as the cache's keys see it."""

from __future__ import annotations

import os
from itertools import takewhile
from typing import Any

from partition._disk.evidence import Unwatched
from partition._disk.fingerprint import Opaque
from partition._disk.released import released_fingerprint
from partition._sources.files import FilesSource, catalog_of
from partition._sources.frames import FrameSource
from partition._sources.objects import Deferred, HuggingFace, is_plain
from partition._sources.source import columns_of
from partition._sources.tables import reader_of
from partition._sources.tabular import TableSource


class Identified:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def sample(self, row: int) -> Any:
        return self._source[row]

    def read(self, rows: Any) -> Any:
        if hasattr(self._source, "scan"):
            return self._source.scan(rows)
        return [_Rows(self._source, rows.tolist())]

    def identity(self) -> Any:
        source, data = self._source, self._source.data
        if isinstance(source, TableSource):
            return reader_of(data).identity()
        if isinstance(source, FilesSource):
            return catalog_of(data).cache_identity()
        if isinstance(source, FrameSource):
            held = ((name, data[name]) for name in columns_of(source.fields))
            return [(str(n), str(s.dtype), released_fingerprint(s.to_numpy())) for n, s in held]
        if isinstance(source, HuggingFace):
            return data._fingerprint
        if not is_plain(data):
            raise Opaque(f"a {type(data).__name__}, whose rows may come from anywhere")
        return released_fingerprint(data)

    def cache_identity(self) -> Any:
        source, data = self._source, self._source.data
        if isinstance(source, TableSource):
            return reader_of(data)
        if isinstance(source, FilesSource):
            return self.identity()
        if isinstance(source, FrameSource):
            return source.fields, [data[name].array for name in columns_of(source.fields)]
        if isinstance(source, HuggingFace):
            return self.identity(), data.format["format_kwargs"]  # which holds any transform
        return data if is_plain(data) or isinstance(source, Deferred) else Unwatched(data)


class _Rows:
    def __init__(self, source: Any, rows: list[int]) -> None:
        self._source, self._rows = source, rows

    def __len__(self) -> int:
        return len(self._rows)

    def sample(self, place: int) -> Any:
        return self._source[self._rows[place]]


def named_files(source: Any) -> list[Any]:
    """Return the size and time of each local file that a row is the path of."""
    rows = source.data if type(source.data) in (list, tuple) else ()
    paths = (row for row in rows if isinstance(row, str | os.PathLike))
    found = map(os.stat, takewhile(os.path.isfile, paths))
    return [(status.st_size, status.st_mtime_ns) for status in found]
