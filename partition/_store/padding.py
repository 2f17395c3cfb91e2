"""Padded batches of a ragged column, with no Python for each row."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import count, repeat
from operator import setitem
from typing import Any

import numpy as np
import torch

from partition._store.block import Ragged
from partition._store.collate import Place, filler_as
from partition._store.forms import to_tensor
from partition._store.spans import Array, Index

_WIDEST = 8192
_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def padded(block: Ragged, cuts: Sequence[slice], place: Place) -> Iterator[torch.Tensor]:
    data, form, convert = block.data, block.form, to_tensor(block.form)
    dtype = np.dtype(form.dtype)
    starts, shapes = block.starts.astype(np.intp), block.shapes.astype(np.intp)
    firsts, filler = [cut.start for cut in cuts], np.zeros(1, dtype)
    largest = np.maximum.reduceat(shapes, firsts)
    is_uneven = np.minimum.reduceat(shapes, firsts) != largest
    if is_uneven.any():
        convert(filler).fill_(filler_as(convert(filler).dtype, place))
    # Where only the first axis varies, a row is one run of the data. Short ones are taken as
    # windows, with their neighbours' values, which a mask then replaces.
    widths, tails = largest.prod(axis=1), _WIDEST - block.counts()
    is_window = np.maximum.reduceat(starts, firsts) + widths <= len(data)
    is_window &= ~is_uneven[:, 1:].any(axis=1) & (widths > 0) & (widths <= _WIDEST)
    is_window &= dtype.itemsize <= 8
    is_zero = not any(filler.tobytes())
    windows = cache(partial(_windows, data.data))
    copier = cache(partial(_copier, data, starts, shapes, dtype))

    # A function, where a generator would hold each batch while the next takes fresh memory.
    def pad(cut: slice, shape: list[int], width: int, by_window: bool) -> torch.Tensor:
        if not width and form.kind == "numbers":  # empty lists have no type of their own
            return torch.from_numpy(np.full((len(starts[cut]), 0), place.filler))
        if not by_window:
            size = len(starts[cut]) * width
            room = _rounded(size)
            batch = np.zeros(room, dtype) if is_zero else np.full(room, filler[0], dtype)
            batch = batch[:size].reshape(len(starts[cut]), *shape)
            copier()(batch, cut)
            return convert(batch)
        batch = windows(width)[starts[cut]].view(data.dtype)
        if is_zero:  # which the narrow type holds too, and there the mask is less work
            _fill_tails(batch, tails[cut], width, None)
        batch = batch.astype(dtype, copy=False)
        if not is_zero:
            _fill_tails(batch, tails[cut], width, filler)
        return convert(batch.reshape(-1, *shape))

    return map(pad, cuts, largest.tolist(), widths.tolist(), is_window.tolist())


def _rounded(size: int) -> int:
    """Add up to a quarter, so that a batch fits the memory of an earlier one of about its size.

    Otherwise the heap keeps growing and shrinking, and page faults double a batch's cost.
    """
    return size + -size % (1 << max(0, size.bit_length() - 3))


def _copier(
    data: Array, starts: Index, shapes: Index, dtype: np.dtype[np.generic]
) -> Callable[[Array, slice], None]:
    """Return what copies some of these rows into the corners of a batch's."""
    # Axes at the end that every row fills are one with the axis before them.
    axes = shapes.shape[1]
    while axes > 1 and (shapes[:, axes - 1] == shapes[0, axes - 1]).all():
        axes -= 1
    shapes = np.column_stack([shapes[:, : axes - 1], shapes[:, axes - 1 :].prod(axis=1)])
    offsets, memory = (starts * data.itemsize).tolist(), data.data
    view: Any = np.ndarray

    def joined(batch: Array) -> Array:
        return batch.reshape(*batch.shape[:axes], math.prod(batch.shape[axes:]))

    def by_values(batch: Array, cut: slice) -> None:
        corners = zip(count(), *(map(slice, sizes) for sizes in shapes[cut].T.tolist()))
        rows = map(view, shapes[cut].tolist(), repeat(data.dtype), repeat(memory), offsets[cut])
        deque(map(joined(batch).__setitem__, corners, rows), 0)

    if dtype != data.dtype or shapes[:, -1].max() > _WIDEST or not shapes.all():
        return by_values
    # NumPy copies a short line sooner as one element than as an axis.
    all_cells = list(map(_cell, (shapes[:, -1] * data.itemsize).tolist()))
    all_lines = shapes[:, :-1].tolist()

    def by_lines(batch: Array, cut: slice) -> None:
        lines, cells, (step, *strides, _) = all_lines[cut], all_cells[cut], joined(batch).strides
        rows = map(view, lines, cells, repeat(memory), offsets[cut])
        places = map(view, lines, cells, repeat(batch.data), count(0, step), repeat(strides))
        deque(map(setitem, places, repeat(...), rows), 0)

    return by_lines


@lru_cache(maxsize=1024)
def _cell(nbytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, nbytes))


def _windows(data: memoryview, width: int) -> Array:
    """Return an element for every run of `width` values."""
    return np.ndarray((len(data) - width + 1,), _cell(width * data.itemsize), data, 0, data.strides)


@lru_cache(maxsize=4)
def _mask(itemsize: int) -> memoryview:
    return np.repeat(np.array([-1, 0], f"i{itemsize}"), _WIDEST).data


@lru_cache(maxsize=1024)
def _masks(itemsize: int, width: int) -> Array:
    return _windows(_mask(itemsize), width)


def _fill_tails(batch: Array, tails: Index, width: int, filler: Array | None) -> None:
    bits = batch.view(_BITS[batch.itemsize])
    if filler is not None:
        bits ^= filler.view(bits.dtype)[0]
    bits &= _masks(batch.itemsize, width)[tails].view(bits.dtype)
    if filler is not None:
        bits ^= filler.view(bits.dtype)[0]
