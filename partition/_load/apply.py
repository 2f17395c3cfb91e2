"""Apply: call `load` on a chunk of rows, as a plain loop would, and pack what it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from partition._load.budget import Limits
from partition._sources.returned import returned_block
from partition._store.block import Block
from partition._store.encoding import Encoder, as_array
from partition._store.forms import Sample
from partition._store.spans import Index

RowError = tuple[int, str]
Batch = pd.DataFrame | list[Sample]


class Chunk(NamedTuple):
    first: int  # how many rows come before it
    rows: Index
    items: Block | pd.DataFrame | None  # None for rows that are yet to be fetched


class Loaded(NamedTuple):
    first: int  # its chunk's
    done: int  # how many rows have been finished since the last
    block: Block
    errors: list[RowError]


class Misuse(TypeError):
    """`load` returned the wrong kind of thing, which no `max_errors` excuses."""


@dataclass(frozen=True)
class Apply:
    load: Callable[[Sample], Sample] | None
    rank: int
    batched: bool = False
    flatten: bool = False
    skips_errors: bool = False
    fetch: Callable[[int], Sample] = int  # gives the rows of a chunk that has no items
    limits: Limits | None = None  # for the samples of one row

    def run(self, chunk: Chunk, encoder: Encoder, tick: Callable[[], None]) -> Iterator[Loaded]:
        """`tick` is called before each row, and may raise to stop the work."""
        if self.batched:
            tick()
            yield self._batch(chunk)
            return
        load, fetch, add = self.load, self.fetch, encoder.add
        is_unread = chunk.items is None
        items: Iterable[Sample] = repeat(None) if chunk.items is None else chunk.items
        errors: list[RowError] = []
        done = reported = 0
        for row, item in zip(chunk.rows.tolist(), items, strict=False):
            tick()
            kept = len(encoder) if self.skips_errors else 0
            done += 1
            try:
                if is_unread:
                    item = fetch(row)
                made = item if load is None else load(item)
                if self.flatten:
                    is_full = yield from self._flattened(chunk, made, encoder)
                else:
                    is_full = add(made)
            except Exception as error:
                errors.append(self._failure(row, item, error))
                encoder.drop_after(kept)
                is_full = len(errors) > reported  # soon enough to stop, and seldom enough
            if is_full:
                yield Loaded(chunk.first, done, encoder.flush(), errors)
                reported += len(errors)
                done, errors = 0, []
        if done:
            yield Loaded(chunk.first, done, encoder.flush(), errors)

    def _flattened(
        self, chunk: Chunk, made: Sample, encoder: Encoder
    ) -> Generator[Loaded, None, bool]:
        """Add one row's samples, and say whether the encoder is full. A shard may be large."""
        is_full = False
        given = checked = 0
        for sample in _samples(made):
            is_full = encoder.add(sample)
            if not is_full:
                continue
            if self.limits is not None:
                self.limits.check_held(given + encoder.nbytes, checked)
                checked = given + encoder.nbytes
            if not self.skips_errors:  # or a failure later in the row would take them back
                given += encoder.nbytes
                is_full = False
                yield Loaded(chunk.first, 0, encoder.flush(), [])
        return is_full

    def _failure(self, row: int, item: Sample, error: Exception) -> RowError:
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
        rows, errors = chunk.rows.tolist(), []
        items: Batch
        if chunk.items is not None:
            items = chunk.items.samples() if isinstance(chunk.items, Block) else chunk.items
        else:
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
        self, items: Batch, rows: list[int], places: range
    ) -> Iterator[tuple[int, RowError]]:
        """Halve a batch that failed, down to the rows that fail alone."""
        middle = len(places) // 2
        for half in filter(None, (places[:middle], places[middle:])):
            try:
                self._call(items, half)
            except Exception as error:
                if len(half) > 1:
                    yield from self._culprits(items, rows, half)
                    continue
                place = half[0]
                item = items[place] if isinstance(items, list) else items.iloc[place].to_dict()
                yield place, self._failure(rows[place], item, error)

    def _call(self, items: Batch, places: Sequence[int]) -> Block:
        if not len(places):
            return Encoder().flush()
        # `load` may change what it gets, and may be called again.
        if isinstance(items, pd.DataFrame):
            items = items.copy() if len(places) == len(items) else items.take(list(places))
        else:
            items = [items[place] for place in places]
        assert self.load is not None
        index = items.index if isinstance(items, pd.DataFrame) else None
        made = self.load(items)
        try:
            return returned_block(made, None if self.flatten else len(places), index)
        except ValueError as error:
            raise Misuse(f"With batched=True, load {error}") from None


def _samples(made: Sample) -> Iterable[Sample]:
    is_sequence = hasattr(made, "__iter__") or hasattr(made, "__getitem__")
    is_one = isinstance(made, Mapping | str | bytes | pd.DataFrame | np.generic)
    if made is not None and (is_one or not is_sequence):
        raise Misuse(
            f"With flatten=True, load returns or yields samples, but it returned one "
            f"{type(made).__name__}. Return a list: [sample] for one, and [] for none."
        )
    if isinstance(made, tuple) and not _are_samples(made):
        raise Misuse(
            f"With flatten=True, load returned a tuple of {len(made)}, which may be one sample or "
            f"{len(made)}. If it is one, return [sample]. If each member is one, return a list."
        )
    return () if made is None else made


def _are_samples(members: tuple[Sample, ...]) -> bool:
    """Whether a tuple is too long to be a pair or a triple, or is what `Tensor.split` gives."""
    if type(members) is not tuple:
        return False
    kinds = {(type(each), getattr(each, "ndim", 0), getattr(each, "dtype", 0)) for each in members}
    if len(kinds) > 1:
        return False
    if len(members) not in (2, 3):
        return True
    if not isinstance(members[0], torch.Tensor):
        return False
    is_one_tensor = len({each.untyped_storage().data_ptr() for each in members}) == 1
    arrays = [as_array(each)[0] for each in members]
    return is_one_tensor and not any(np.shares_memory(*pair) for pair in pairwise(arrays))


def _hint(item: Sample, only_paths: bool = False) -> str:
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
