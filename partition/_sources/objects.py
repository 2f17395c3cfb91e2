"""Sources that are reached by number: sequences, arrays and map-style Datasets."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from partition._disk.evidence import Unwatched
from partition._disk.fingerprint import Opaque
from partition._disk.released import released_fingerprint
from partition._order.content import content_digest
from partition._order.shuffles import Index
from partition._sources.sampling import sampled_digest
from partition._sources.source import Blocks, Fields, Source, Unread, columns_of, select
from partition._store.encoding import stacked
from partition._store.packed_list import PackedList

# Older versions of torch index only the signed ones.
_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Indexed(Source):
    def __init__(self, data: Any, fields: Fields | None) -> None:
        self._data: Any = np.asarray(data) if type(data) is np.memmap else data
        self._fields = fields
        self.data, self.fields = self._data, fields
        is_array = isinstance(data, np.ndarray | torch.Tensor)
        self._is_plain = is_array or type(data) in (list, tuple, range)
        self.is_safe = self._is_plain or type(data) is PackedList

    def __len__(self) -> int:
        return len(self._data)

    def fetch(self, row: int) -> Any:
        return select(self._data[row], self._fields)

    def read(self, rows: Index) -> Blocks:
        for first in range(0, len(rows), 4096):
            yield Unread(self.fetch, rows[first : first + 4096])

    def named_files(self) -> list[Any]:
        rows = self._data if type(self._data) in (list, tuple) else ()
        paths = (row for row in rows if isinstance(row, str | os.PathLike))
        found = map(os.stat, takewhile(os.path.isfile, paths))
        return [(status.st_size, status.st_mtime_ns) for status in found]

    def sampled_identity(self) -> str | None:
        return sampled_digest(len(self), self._data.__getitem__) if self._is_plain else None

    def rows_digest(self) -> str | None:
        return content_digest(self._data)

    def identity(self) -> Any:
        if not self._is_plain:
            raise Opaque(f"a {type(self._data).__name__}, whose rows may come from anywhere")
        return released_fingerprint(self._data)

    def cache_identity(self) -> Any:
        return self._data if self._is_plain else Unwatched(self._data)


class Array(Indexed):
    """An array or tensor of numbers, whose rows are stored as they are."""

    def read(self, rows: Index) -> Blocks:
        step = max(1, (2 << 20) // max(self._data[:1].nbytes, 16))
        for first in range(0, len(rows), step):
            some: Any = rows[first : first + step].astype(np.int64)
            if isinstance(self._data, torch.Tensor) and self._data.dtype in _UNSIGNED:
                signed = self._data.view(_UNSIGNED[self._data.dtype])
                yield stacked(signed[some].view(self._data.dtype))
            else:
                yield stacked(self._data[some])


class HuggingFace(Indexed):
    """A `datasets.Dataset`, which decodes every column of a row unless told otherwise."""

    def __init__(self, data: Any, fields: Fields | None) -> None:
        # A transform may need any of the columns, and may make others.
        if fields is not None and data.format["type"] != "custom":
            data = data.select_columns(columns_of(fields))
        super().__init__(data, fields)

    def identity(self) -> Any:
        return self._data._fingerprint

    def cache_identity(self) -> Any:
        return self.identity(), self._data.format["format_kwargs"]  # which holds any transform


class Unmade(Source):
    """Rows that exist only once `make` has been called, on one rank."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = self.data = make
        self.fields = None

    def __len__(self) -> int:
        return 0

    def read(self, rows: Index) -> Blocks:
        yield from ()

    def content(self) -> Any:
        return getattr(self.make, "__qualname__", None)

    def identity(self) -> Any:
        raise Opaque("make")  # the first release had no such entries

    def cache_identity(self) -> Any:
        return self.make
