"""Sources that are reached by number: sequences, arrays and map-style Datasets."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from partition._sources.source import Blocks, Fields, columns_of, select
from partition._store.encoding import BLOCK_BYTES, stacked
from partition._store.forms import Sample
from partition._store.packed_list import PackedList
from partition._store.spans import Index

_TINY_BYTES = 64
# Older versions of torch index only the signed ones.
_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_plain(data: object) -> bool:
    """Whether its rows are simply there, with no code of the user's in between."""
    return isinstance(data, np.ndarray | torch.Tensor) or type(data) in (list, tuple, range)


def _unmapped(data: object) -> Any:
    return np.asarray(data) if type(data) is np.memmap else data


class Indexed:
    def __init__(self, data: object, fields: Fields | None) -> None:
        self.data = _unmapped(data)
        self.fields = fields
        self.is_thread_safe = is_plain(data) or type(data) is PackedList

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, row: int) -> Sample:
        return select(self.data[row], self.fields)

    def fetching(self, rows: Index) -> AbstractContextManager[None]:
        return nullcontext()


class HuggingFace(Indexed):
    """A `datasets.Dataset`, which decodes every column of a row unless told otherwise."""

    def __init__(self, data: Any, fields: Fields | None) -> None:
        # A transform may need any of the columns, and may make others.
        if fields is not None and data.format["type"] != "custom":
            data = data.select_columns(columns_of(fields))
        super().__init__(data, fields)


class ArraySource:
    """An array or tensor of numbers, whose rows are stored as they are."""

    fields: Fields | None = None

    def __init__(self, data: Any) -> None:
        self.data = _unmapped(data)
        # To sort such rows would take more time and room than they do. A file is read in order.
        self.takes_any_order = data[:1].nbytes <= _TINY_BYTES and not isinstance(data, np.memmap)

    def __len__(self) -> int:
        return len(self.data)

    def scan(self, rows: Index) -> Blocks:
        data = self.data
        step = max(1, BLOCK_BYTES // max(data[:1].nbytes, 16))
        for first in range(0, len(rows), step):
            some: Any = rows[first : first + step].astype(np.int64)
            if isinstance(data, torch.Tensor) and data.dtype in _UNSIGNED:
                yield stacked(data.view(_UNSIGNED[data.dtype])[some].view(data.dtype))
            else:
                yield stacked(data[some])


class Deferred(Indexed):
    """Rows that exist only once `data` has been called, on one rank."""

    def __init__(self, make: Callable[[], object]) -> None:
        super().__init__(make, None)

    def __len__(self) -> int:
        return 0
