"""Apply: call `load` on a chunk of rows, as a plain loop would, and pack what it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from partition._sources.returned import returned_block
from partition._store.block import Block
from partition._store.encoding import Encoder
from partition._store.spans import Index

RowError = tuple[int, str]


class Chunk(NamedTuple):
    first: int  # how many rows come before it
    rows: Index
    items: Any  # a Block or a DataFrame, or None for rows that are yet to be fetched


class Loaded(NamedTuple):
    first: int  # its chunk's
    done: int  # how many rows have been finished since the last
    block: Block
    errors: list[RowError]


class Misuse(TypeError):
    """`load` returned the wrong kind of thing, which no `max_errors` excuses."""


@dataclass(frozen=True)
class Apply:
    load: Callable[[Any], Any] | None
    rank: int
    batched: bool = False
    flatten: bool = False
    skips_errors: bool = False
    fetch: Callable[[int], Any] = int  # gives the rows of a chunk that has no items

    def run(self, chunk: Chunk, encoder: Encoder, tick: Callable[[], None]) -> Iterator[Loaded]:
        """`tick` is called before each row, and may raise to stop the work."""
        if self.batched:
            tick()
            yield self._batch(chunk)
            return
        load, fetch, add, done, errors = self.load, self.fetch, encoder.add, 0, []
        flatten, skips_errors, is_unread = self.flatten, self.skips_errors, chunk.items is None
        items = repeat(None) if is_unread else chunk.items
        for row, item in zip(chunk.rows.tolist(), items, strict=False):
            tick()
            is_full, kept = False, len(encoder) if skips_errors else 0
            try:
                item = fetch(row) if is_unread else item
                made = item if load is None else load(item)
                if not flatten:
                    is_full = add(made)
                for sample in _samples(made) if flatten else ():
                    is_full = add(sample)
                    if is_full and not skips_errors:  # a shard may be large
                        yield Loaded(chunk.first, done, encoder.flush(), [])
                        is_full, done = False, 0
            except Exception as error:
                errors.append(self._failure(row, item, error))
                encoder.drop_after(kept)
            done += 1
            if is_full or errors:
                yield Loaded(chunk.first, done, encoder.flush(), errors)
                done, errors = 0, []
        if done:
            yield Loaded(chunk.first, done, encoder.flush(), [])

    def _failure(self, row: int, item: Any, error: Exception) -> RowError:
        """Return the error of a row that may be skipped, or raise it."""
        cause = f"{type(error).__name__}: {error}".rstrip(": .")
        is_memory = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
            "DefaultCPUAllocator" in cause
        )
        if isinstance(error, Misuse):
            raise TypeError(str(error)) from None
        if self.skips_errors and not is_memory:
            return row, cause + _hint(item, only_paths=True)
        is_file = isinstance(item, Mapping) and item.keys() == {"path", "label", "bytes"}
        if is_file and isinstance(error, FileNotFoundError):
            cause += ". The paths of Files are relative, and row['bytes'] has the file's content"
        kind = MemoryError if is_memory else RuntimeError
        raise kind(f"Rank {self.rank} could not load row {row}{_hint(item)}: {cause}.") from error

    def _batch(self, chunk: Chunk) -> Loaded:
        rows, items, errors = chunk.rows.tolist(), chunk.items, []
        if items is None:
            fetched = {}
            for place, row in enumerate(rows):
                try:
                    fetched[place] = self.fetch(row)
                except Exception as error:
                    errors.append(self._failure(row, None, error))
            rows, items = [rows[place] for place in fetched], list(fetched.values())
        try:
            block = self._call(items, range(len(rows)))
        except Exception as error:
            if isinstance(error, Misuse | MemoryError):
                self._failure(rows[0], None, error)
            broken = dict(self._culprits(items, rows, range(len(rows))))
            errors += broken.values()
            try:
                if not broken:
                    raise
                block = self._call(items, [n for n in range(len(rows)) if n not in broken])
            except Exception as again:
                raise RuntimeError(
                    f"Rank {self.rank} could not load the {len(rows)} rows from row {rows[0]} on, "
                    f"though no single one is at fault: {type(again).__name__}: {again}"
                ) from again
        return Loaded(chunk.first, len(chunk.rows), block, errors)

    def _culprits(
        self, items: Any, rows: list[int], places: range
    ) -> Iterator[tuple[int, RowError]]:
        """Halve a batch that failed, down to the rows that fail alone."""
        middle = len(places) // 2
        for half in filter(None, (places[:middle], places[middle:])):
            try:
                self._call(items, half)
            except Exception as error:
                if len(half) > 1:
                    yield from self._culprits(items, rows, half)
                else:
                    item = (
                        items.iloc[half[0]].to_dict() if hasattr(items, "iloc") else items[half[0]]
                    )
                    yield half[0], self._failure(rows[half[0]], item, error)

    def _call(self, items: Any, places: Any) -> Block:
        if not len(places):
            return Encoder().flush()
        # `load` may change what it gets, and may be called again.
        if isinstance(items, pd.DataFrame):
            items = items.copy() if len(places) == len(items) else items.take(places)
        else:
            items = [items[place] for place in places]
        assert self.load is not None
        index = items.index if isinstance(items, pd.DataFrame) else None
        made = self.load(items)
        try:
            return returned_block(made, None if self.flatten else len(places), index)
        except ValueError as error:
            raise Misuse(f"With batched=True, load {error}") from None


def _samples(made: Any) -> Iterable[Any]:
    is_sequence = hasattr(made, "__iter__") or hasattr(made, "__getitem__")
    is_one = isinstance(made, Mapping | str | bytes | pd.DataFrame | np.generic)
    if made is not None and (is_one or not is_sequence):
        raise Misuse(
            f"With flatten=True, load returns or yields samples, but it returned one "
            f"{type(made).__name__}. Return a list: [sample] for one, and [] for none."
        )
    if type(made) is tuple and len(set(map(type, made))) > 1:
        warnings.warn(
            "With flatten=True, each member of the tuple that load returned is a sample of its "
            "own. If the tuple is one sample, return [sample].",
            stacklevel=1,
        )
    return () if made is None else made


def _hint(item: Any, only_paths: bool = False) -> str:
    """Return the text in a row that is likeliest to be its path."""
    fields = item if isinstance(item, Mapping) else {"": item}
    texts = {k: os.fspath(v) for k, v in fields.items() if isinstance(v, str | os.PathLike)}
    if not texts:
        return ""
    key = max(
        texts, key=lambda key: bool(os.path.splitext(texts[key])[1]) and " " not in texts[key]
    )
    if only_paths and (not os.path.splitext(texts[key])[1] or " " in texts[key][-5:]):
        return ""
    return f" ({key}{'=' if key != '' else ''}{texts[key][:200]!r})"
