"""What names a source and a load: for loader states, and for ranks to compare."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from partition._comm.collective import Collective
from partition._order.content import content_digest
from partition._sources.files import FilesSource, catalog_of
from partition._sources.frames import FrameSource
from partition._sources.objects import Deferred, is_plain
from partition._sources.source import Source, columns_of
from partition._sources.tables import reader_of
from partition._sources.tabular import TableSource
from partition._store.encoding import as_array
from partition._store.forms import Sample, dumps, is_dense
from partition._store.images import encode_frame, is_image
from partition._store.list_array import ListArray

_built: dict[str, list[str]] = defaultdict(list)  # the loads so far, for each content


def state_digest(source: Source) -> str | None:
    """Return a digest of some of the rows. Loader states hold it, so it never changes."""
    if isinstance(source, TableSource):
        return reader_of(source.data).signature()
    if isinstance(source, FilesSource):
        return catalog_of(source.data).digest
    if isinstance(source, FrameSource):
        return _sampled(len(source), partial(_frame_row, source))
    return _sampled(len(source), source.data.__getitem__) if is_plain(source.data) else None


def rows_digest(source: Source) -> str | None:
    """Return what ranks compare to know that they have the same rows in the same order."""
    if isinstance(source, TableSource):
        return reader_of(source.data).content_digest()
    if isinstance(source, FilesSource | Deferred):
        return state_digest(source)
    if isinstance(source, FrameSource) and not source.has_all_columns:
        return content_digest(source.data[columns_of(source.fields)])
    return content_digest(source.data)


def values_digest(source: Source, rows: str | None) -> str:
    """Return a digest of those `rows`, with whatever else decides the values."""
    facts: list[object] = [rows, source.fields]
    if isinstance(source, TableSource):
        facts.append(reader_of(source.data).request())
    if isinstance(source, Deferred):
        facts.append(getattr(source.data, "__qualname__", None))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def load_name(load: object) -> str:
    """Return where a function is written. What it closes over may rightly differ by rank."""
    while isinstance(load, partial):
        load = load.func
    if load is None:
        return "none"
    name: str = getattr(load, "__qualname__", type(load).__qualname__)
    code = getattr(load, "__code__", None)
    return f"{name}, line {code.co_firstlineno}" if code else name


class DatasetName(NamedTuple):
    """Tells apart a process's datasets over the same rows, so that ranks exchange the same one."""

    content: str
    load: str
    number: int  # among those with the same content and load

    @classmethod
    def register(cls, content: str, load: object) -> DatasetName:
        name = load_name(load)
        _built[content].append(name)
        return cls(content, name, _built[content].count(name))

    @staticmethod
    def require_same(name: DatasetName | None, ranks: Collective) -> None:
        pooled = ranks.all_gather(name and sorted(_built[name.content]))
        if name is None or None in pooled:
            return
        facts = {"source, its order and its columns": name.content}
        # A rank may have built a dataset more than the others, and its numbers then say nothing.
        if all(theirs == pooled[0] for theirs in pooled):
            facts["dataset that is meant"] = f"number {name.number} with load {name.load}"
        ranks.require_equal(facts)


def _frame_row(source: FrameSource, row: int) -> dict[Hashable, object]:
    cells = source.cells(row)
    return {
        key: np.array([cells[name] for name in held]) if isinstance(held, list) else cells[held]
        for key, held in source.fields.items()
    }


def _sampled(length: int, row: Callable[[int], Sample]) -> str:
    digest = hashlib.sha256(str(length).encode())
    for number in np.unique(np.linspace(0, length - 1, min(length, 16)).astype(int)).tolist():
        value = row(number)
        with contextlib.suppress(TypeError):
            parts = _parts(os.fspath(value) if isinstance(value, os.PathLike) else value, 0)
            digest.update(b"".join(parts))
    return digest.hexdigest()[:16]


def _parts(value: Sample, depth: int) -> Iterator[bytes]:
    kind = type(value)
    is_record = kind is dict and all(type(key) in (str, int) for key in value)
    is_array = kind in (np.ndarray, ListArray) or isinstance(value, np.generic)
    if depth < 16 and (is_record or (kind is tuple and len(value) <= 256)):
        for member in value.values() if is_record else value:
            yield from _parts(member, depth + 1)
    elif kind is str:  # machines keep their files in different folders
        yield value.encode("utf-8", "surrogatepass").rpartition(b"/")[2]
    elif kind is bytes:
        yield value
    elif kind in (float, bool) or (kind is int and -(2**63) <= value < 2**63):
        yield np.array(value, {int: "<i8", float: "<f8", bool: "?"}[kind]).tobytes()
    elif kind is torch.Tensor and is_dense(value):
        yield as_array(value)[0].tobytes()
    elif is_array and value.dtype.kind in "biufcmM":
        yield value.tobytes()
    elif is_image(value):
        yield encode_frame(value)
    else:  # pickles differ between processes, and a row that cannot be pickled counts for nothing
        dumps(value)
