"""Probe: loads a few rows on the side, and leaves the source's rows as they are."""

from __future__ import annotations

import contextlib
import copy
import io
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import TypeVar, cast

import numpy as np
import pandas as pd
import torch

from partition._load.apply import Chunk
from partition._load.pipeline import Pipeline
from partition._sources.frames import FrameSource
from partition._sources.kinds import is_scanned
from partition._sources.returned import returned_block
from partition._sources.source import IndexedSource
from partition._sources.tabular import TableSource
from partition._store.forms import Sample
from partition._store.spans import Index

_T = TypeVar("_T")
FIRST_SAMPLES = 8  # of a row under flatten=True, which may be a whole shard
_DEEPEST, _MOST_BYTES = 4, 64 << 20


class Probe:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._rows: Index = np.empty(0, np.int64)
        self._items: dict[int, Sample] = {}
        self._frame: pd.DataFrame | None = None

    def read(self, rows: Sequence[int]) -> None:
        """Read rows in one pass over a file, and before `load` has had a chance to edit them."""
        source = self._pipeline.source
        self._rows = ascending = np.array(sorted(set(rows) - self._items.keys()), np.int64)
        if self._pipeline.users_fetch or not len(ascending):
            return
        with contextlib.suppress(Exception):  # a load that meets this row will report it
            if self._pipeline.apply.batched and isinstance(source, TableSource | FrameSource):
                (self._frame,) = source.frames(ascending, ascending.__len__)
                self._items = {row: place for place, row in enumerate(ascending.tolist())}
            elif is_scanned(source):
                items = (item for block in source.scan(ascending) for item in block)
                self._items |= zip(ascending.tolist(), items, strict=True)
            else:
                self._read_each(cast(IndexedSource, source), ascending)

    def _read_each(self, source: IndexedSource, rows: Index) -> None:
        with source.fetching(rows):
            for row in rows.tolist():
                with contextlib.suppress(Exception):
                    self._items[row] = copied(source[row])

    def item(self, row: int) -> Sample:
        fetch = self._pipeline.users_fetch
        item = self._items[row] if fetch is None else fetch(row)
        return item if self._pipeline.load is None else copied(item)

    def samples(self, rows: Sequence[int]) -> dict[int, Sample]:
        """Call `load` once. With `flatten=True`, the first row gets a list of the first samples."""
        load, apply = self._pipeline.load, self._pipeline.apply
        if load is not None and apply.batched:
            items = [self.item(row) for row in rows] if self._frame is None else self._part(rows)
            index = items.index if isinstance(items, pd.DataFrame) else None
            made = returned_block(
                load(items), None if apply.flatten else len(rows), index
            ).samples()
            return (
                {rows[0]: made[:FIRST_SAMPLES]}
                if apply.flatten
                else dict(zip(rows, made, strict=True))
            )
        made = self.item(rows[0]) if load is None else load(self.item(rows[0]))
        if apply.flatten:
            made = [copied(each) for each in islice(() if made is None else made, FIRST_SAMPLES)]
        return {rows[0]: made}

    def _part(self, rows: Sequence[int]) -> pd.DataFrame:
        assert self._frame is not None
        frame = self._frame.take([self._items[row] for row in rows])
        for name in frame.columns[frame.dtypes == object]:  # noqa: E721
            frame[name] = pd.Series(list(map(copied, frame[name])), frame.index, object)
        return frame

    def where_load_runs(self, function: Callable[[], _T], salt: bytes = b"") -> _T:
        """Call in a worker, if any are forked: a file that `load` opens here, they would share."""
        if not self._pipeline.workers or "fork" not in multiprocessing.get_all_start_methods():
            return function()
        chunks = iter([Chunk(0, self._rows, None)])
        with closing(
            self._pipeline.in_workers(partial(_call, function), chunks, 1, salt)
        ) as results:
            (result,) = results
        return result


def _call(function: Callable[[], _T], chunk: Chunk) -> _T:
    return function()


def copied(value: Sample, depth: int = _DEEPEST) -> object:
    """Return a copy that `load` may edit. Unlike `deepcopy`, it leaves out what is far or large."""
    if isinstance(value, np.ndarray | torch.Tensor):
        if getattr(value, "is_sparse", False) or value.nbytes > _MOST_BYTES:
            return value
        return value.copy(order="K") if isinstance(value, np.ndarray) else value.detach().clone()
    if isinstance(value, pd.DataFrame | pd.Series | io.IOBase | Iterator):
        return copy.deepcopy(value)  # a row that is used up by reading it may well raise here
    if not depth or hasattr(type(value), "__del__"):
        return value
    if type(value) in (list, tuple):
        return type(value)(copied(member, depth - 1) for member in value)
    try:
        twin = copy.copy(value)
    except Exception:
        return value
    if twin is not value:
        members = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
        if isinstance(members, dict):
            members.update({key: copied(held, depth - 1) for key, held in members.items()})
    return twin
