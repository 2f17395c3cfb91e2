"""Run a transform on a sample that is not copied first, so that a crop copies only the crop.

A large array is mapped privately, and an image stays packed, so the transform may change what it
gets. It is still the store's memory until then, and an exchange writes over that. So nothing that
outlives the call may depend on it.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from partition._store import packed_images
from partition._store.block import Block, Dense, Lists, Ragged, Struct, Union
from partition._store.collate import map_leaves
from partition._store.forms import Sample, is_dense, rebuild, to_tensor
from partition._store.images import decode_frame
from partition._store.schema import kinds_in
from partition._store.spans import Array
from partition._store.store import Store
from partition._system.pages import keep_heap, map_private, page_faults
from partition._system.segment import PAGE

LARGE_BYTES = 2 << 20
_LARGE_IMAGE = 64 << 10
_PAUSE = 32  # samples that are copied after a transform has changed much of one


def has_large_samples(store: Store) -> bool:
    least = _LARGE_IMAGE if "image" in kinds_in(store.schema) else LARGE_BYTES
    return sys.platform != "win32" and store.nbytes >= least * max(1, len(store))


class MappedSamples:
    def __init__(self) -> None:
        self._paused = 0

    def transformed(
        self, store: Store, position: int, transform: Callable[[Sample], Sample]
    ) -> Sample:
        keep_heap()  # from one batch to the next
        if self._paused:
            self._paused -= 1
            return transform(store.sample(position))
        loan = _Loan(store)
        slot = position if store.slots is None else store.slots.item(position)
        faults = page_faults()
        try:
            result = transform(loan.sample(store.rows, slot))
            result = map_leaves(loan.without_view, result) if loan.nbytes else result
        finally:
            loan.end()
        # Copying page by page takes several times as long as copying at once.
        if 0 < loan.nbytes < 4 * (page_faults() - faults) * PAGE:
            self._paused = _PAUSE
        return result


class _Loan:
    """The mappings and packed images that one sample is made of."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._mappings: list[weakref.ref[NDArray[np.uint8]]] = []
        self._addresses: list[range] = []
        self._images: list[packed_images.Image] = []
        self.nbytes = 0

    def sample(self, block: Block, row: int) -> Sample:
        if isinstance(block, Struct):
            return next(rebuild(block.form, [[self.sample(each, row) for each in block.columns]]))
        if isinstance(block, Union):
            return self.sample(block.parts[block.tags.item(row)], block.slots.item(row))
        if isinstance(block, Lists) and block.lengths.item(row) <= 64:
            rows = block.starts.item(row) + np.arange(block.lengths.item(row))
            return (block.form.type or list)(self.sample(block.members, n) for n in rows.tolist())
        if isinstance(block, Ragged) and block.form.kind == "image":
            return self._image(block.data[block.starts.item(row) :][: block.shapes.item(row)].data)
        view = _view(block, row)
        if view is None or view.nbytes < LARGE_BYTES or view.dtype != block.form.detail:
            return block.sample(row)
        try:
            mapping = map_private(
                self._store.segment.fileno(), self._store.offset(view), view.nbytes
            )
        except OSError:  # the process has as many as it may
            return block.sample(row)
        self._mappings.append(weakref.ref(mapping))
        self._addresses.append(range(mapping.ctypes.data, mapping.ctypes.data + view.nbytes))
        self.nbytes += view.nbytes
        array = np.ndarray(view.shape, view.dtype, mapping)
        return array if block.form.kind == "array" else to_tensor(block.form)(array)

    def _image(self, payload: memoryview) -> Sample:
        image = decode_frame(payload, may_stay_packed=True)
        if packed_images.packed_pixels(image):
            vars(image)["crop"] = partial(packed_images.crop, image)
            self._images.append(image)
        return image

    def without_view(self, value: Sample) -> Sample:
        if type(value) is np.ndarray and self._holds(value):
            return value.copy(order="K")
        if type(value) is torch.Tensor and is_dense(value) and self._holds(value):
            return value.clone()
        return value

    def _holds(self, value: Array | torch.Tensor) -> bool:
        address = value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()
        return any(address in addresses for addresses in self._addresses)

    def end(self) -> None:
        """Give whatever is still referred to memory of its own."""
        while self._images:
            del self._images[-1].crop
            packed_images.unpack(weakref.ref(self._images.pop())())
        for mapping in (each() for each in self._mappings):
            if mapping is not None:
                mapping[::PAGE] |= 0
                mapping[-1:] |= 0


def _view(block: Block, row: int) -> Array | None:
    if block.form.kind not in ("array", "tensor"):
        return None
    if isinstance(block, Dense):
        return np.asarray(block.values[row, ...])
    assert isinstance(block, Ragged)
    start, shape = block.starts.item(row), block.shapes[row].tolist()
    return np.reshape(block.data[start : start + math.prod(shape)], shape)
