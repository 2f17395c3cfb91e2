"""Guess a user's sampler's next batches, without running any of it.

Running a sampler early would change whatever it keeps, wherever it keeps that. But most draw all
their indices at once and then walk through them. So this looks, among the objects that a sampler's
iterator holds, for the sequence from which its last batch came. A wrong guess only costs time.
"""

from __future__ import annotations

import copy
import gc
import sys
from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, product, repeat, takewhile
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import RandomSampler

_Sequence: TypeAlias = Any  # one of these:
_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
_Place: TypeAlias = tuple[_Sequence, int]
_WALKERS: list[type] = [type(iter(each)) for each in list[Any](([], (), range(0), np.empty(0)))]
_MOST_OBJECTS = 256
_MOST_TURNS = 1024


def upcoming(iterator: object, batch: list[int], count: int) -> Iterator[list[int]]:
    """Return the batches that are likely to follow, if `batch` was the last of `count` so far.

    >>> batches = iter([[4, 2], [0, 3], [1]])
    >>> list(upcoming(batches, next(batches), 1))
    [[0, 3], [1]]
    """
    held = _held_by(iterator) if batch else []
    if draws := _draws_with_replacement(held):
        return (list(islice(draws, size)) for size in repeat(len(batch)))
    sequences = [each for each in held if _is_sequence(each)]
    walked = [_place_of(each) for each in held if type(each) in _WALKERS]
    sliced = [(each, position) for each in sequences for position in (count, count * len(batch))]
    ways: list[tuple[_Place, _Sequence | None]] = [(place, None) for place in walked + sliced]
    ways += product(walked, sequences)  # as in `for place in order: yield table[place]`
    for (sequence, position), table in ways:
        items = sequence if table is None else table
        holds_batches = len(items) > 0 and _is_sequence(items[0])
        width = 1 if holds_batches else len(batch)
        read = partial(_batch_at, sequence, table, width)
        stride = max(width, position // count)  # more, where the ranks take turns
        for start in range(position - width, position - stride - 1, -width)[:_MOST_TURNS]:
            if 0 <= start < len(sequence) - stride and read(start) == batch:
                return takewhile(bool, map(read, range(start + stride, len(sequence), stride)))
    return iter(())


def _held_by(iterator: object) -> list[Any]:
    """Return what it refers to, nearest first. Of a generator, that is its variables and loops."""
    found, known = [iterator], {id(iterator)}
    for each in found:
        is_end = issubclass(type(each), (*_SEQUENCES, type, ModuleType, FunctionType))
        if is_end or (type(each) is dict and len(each) > _MOST_OBJECTS // 4):
            continue
        for inner in islice(gc.get_referents(each), _MOST_OBJECTS - len(found)):
            if id(inner) not in known:
                known.add(id(inner))
                found.append(inner)
    return found


def _is_sequence(value: object) -> bool:
    """Whether it may hold indices, and reading it runs none of the user's code."""
    if type(value) is torch.Tensor:
        is_plain = value.is_cpu and value.layout == torch.strided and not value.is_nested
        return is_plain and value.ndim > 0 and value.dtype in (torch.int32, torch.int64)
    if type(value) is np.ndarray:
        return value.ndim > 0 and value.dtype.kind in "iu"
    return type(value) in (list, tuple) or (type(value) is range and value.stop <= sys.maxsize)


def _place_of(walker: Any) -> _Place:
    """Return the sequence that a built-in iterator walks through, and how far it has come."""
    _, (sequence,), *rest = walker.__reduce__()
    position = rest[0] if rest and rest[0] else 0
    if type(sequence) is range:  # of which Python 3.12 keeps only what is left
        sequence, position = range(sequence.stop), sequence[position:].start
    return (sequence, position) if _is_sequence(sequence) else ((), 0)


def _batch_at(sequence: _Sequence, table: _Sequence | None, width: int, start: int) -> list[int]:
    """Return that many indices, or one whole batch, or else nothing."""
    with suppress(TypeError, IndexError, OverflowError):
        items = _as_list(sequence[start : start + width])
        if table is not None:
            items = [table[place] for place in array("q", items)]
        is_batch = width == 1 and _is_sequence(items[0])
        return array("q", _as_list(items[0]) if is_batch else items).tolist()
    return []


def _as_list(sequence: _Sequence) -> list[Any]:
    return sequence.tolist() if isinstance(sequence, np.ndarray | torch.Tensor) else list(sequence)


def _draws_with_replacement(held: list[Any]) -> Iterator[int] | None:
    """Go on as torch's RandomSampler will, which then draws only a few indices at a time."""
    nearest = {type(each): each for each in reversed(held)}
    sampler, generator, walker = map(nearest.get, (RandomSampler, torch.Generator, _WALKERS[0]))
    if sampler is None or generator is None or walker is None or not sampler.replacement:
        return None
    twin = torch.Generator(generator.device).set_state(generator.get_state())
    draw = partial(torch.randint, len(sampler.data_source), (1024,), generator=twin)
    return chain(copy.copy(walker), chain.from_iterable(draw().tolist() for _ in repeat(None)))
