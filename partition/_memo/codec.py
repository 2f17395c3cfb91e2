"""A reader's result as bytes, and back: the same types, values, strides and flags.

the arrays' bytes, each aligned | a pickle of all the rest | the pickle's length
"""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import enum
import io
import itertools
import pickle
import sys
from pathlib import PurePath
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from partition._memo.arena import ALIGNMENT, LARGE, Bytes
from partition._store.images import decode_frame, encode_frame

_PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, range}
    | {collections.OrderedDict, SimpleNamespace, torch.Size, torch.dtype}
)
_SAME_SIZE = {1: torch.uint8, 2: torch.int16}  # stand in for the types that NumPy lacks
_PADDING = np.zeros(ALIGNMENT, np.uint8)
_MOST_ARRAYS_TO_COMPARE = 64


class Unstorable(Exception):
    """A copy of this value might behave otherwise than the value."""


def encode(value: object, takes_records: bool = False) -> list[Bytes]:
    """Return the parts of a payload. Records are dataclasses, named tuples and enums.

    >>> decode(np.concatenate(encode({"rate": 8000, "sound": np.arange(3)[::-1]})))
    {'rate': 8000, 'sound': array([2, 1, 0])}
    """
    rest = io.BytesIO()
    encoder = _PayloadPickler(rest, takes_records)
    try:
        encoder.dump(value)
    except Unstorable:
        raise
    except Exception as error:
        raise Unstorable(f"something that cannot be copied ({error})") from error
    if _overlap(encoder.arrays):
        raise Unstorable("arrays that share memory")
    rest.write(rest.tell().to_bytes(8, "little"))
    return [*encoder.parts, np.frombuffer(rest.getvalue(), np.uint8)]


def decode(payload: Bytes) -> Any:
    """Return the value. Its arrays lie in the payload."""
    length = int.from_bytes(payload.data[-8:], "little")
    return _PayloadUnpickler(payload, io.BytesIO(payload.data[-8 - length : -8])).load()


class _PayloadPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, takes_records: bool) -> None:
        super().__init__(file, protocol=4)
        self.parts: list[Bytes] = []
        self.arrays: list[NDArray[Any]] = []
        self._takes_records = takes_records
        self._size = 0
        self._met: dict[int, tuple[object, tuple[Any, ...]]] = {}

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if type(value) in _PLAIN or self._pickles_exactly(value):
            return None
        if id(value) not in self._met:
            self._met[id(value)] = value, (len(self._met), *self._describe(value))
        return self._met[id(value)][1]

    def _pickles_exactly(self, value: object) -> bool:
        if isinstance(value, np.generic):
            return not value.dtype.hasobject and not isinstance(value, np.void)
        if isinstance(value, type | BuiltinFunctionType | np.dtype | PurePath):
            return True
        is_record = dataclasses.is_dataclass(value) or isinstance(value, tuple | enum.Enum)
        return (is_record and self._takes_records) or value is copyreg.__newobj__  # type: ignore[attr-defined]

    def _describe(self, value: Any) -> tuple[object, ...]:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject and value.itemsize:
            return "array", self._add(value), value.flags.writeable
        if kind is torch.Tensor and _is_plain(value):
            alias = value.view(_SAME_SIZE.get(value.element_size(), value.dtype))
            # Through DLPack, since .numpy() would forbid resizing the caller's tensor.
            return "tensor", self._add(np.from_dlpack(alias)), (value.dtype, value.stride())
        if kind is getattr(sys.modules.get("PIL.Image"), "Image", None):
            return "image", self._add(np.frombuffer(encode_frame(value), np.uint8)), None
        raise Unstorable(f"a {kind.__name__}")

    def _add(self, array: NDArray[Any]) -> tuple[object, ...]:
        """Add the values in the order in which they lie in memory, and return their layout."""
        self.arrays.append(array)
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        values = array.transpose(axes)
        is_dense = values.flags.c_contiguous
        if not is_dense:
            values = np.ascontiguousarray(array)
        start = self._size
        padding = _PADDING[: -array.nbytes % ALIGNMENT]
        self.parts += [values.reshape(-1).view(np.uint8), padding]
        self._size += array.nbytes + padding.size
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        return start, dtype, array.shape, array.strides, is_dense


class _PayloadUnpickler(pickle.Unpickler):
    def __init__(self, payload: Bytes, file: io.BytesIO) -> None:
        super().__init__(file)
        self._payload = payload
        self._made: dict[int, object] = {}

    def persistent_load(self, description: tuple[Any, ...]) -> object:
        number, kind, layout, detail = description
        if number not in self._made:
            self._made[number] = self._make(kind, self._array(*layout), detail)
        return self._made[number]

    def _make(self, kind: str, array: NDArray[Any], detail: Any) -> object:
        if kind == "image":
            return decode_frame(array.data)
        if kind == "array":
            array.flags.writeable = detail
            return array
        dtype, strides = detail
        tensor = torch.from_numpy(array).view(dtype)
        if array.size and (array.nbytes >= LARGE or 0 in strides):
            return tensor
        # In torch's own memory, a tensor can be resized.
        return torch.empty_strided(tensor.shape, strides, dtype=dtype, device="cpu").copy_(tensor)

    def _array(
        self, start: int, dtype: Any, shape: list[int], strides: list[int], is_dense: bool
    ) -> NDArray[Any]:
        if is_dense:
            return np.ndarray(shape, dtype, self._payload, start, strides)
        # A slice or a mirror image keeps its strides, since sums round by them.
        values = np.ndarray(shape, dtype, self._payload, start)
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        memory = np.empty(sum(map(abs, reaches)) + values.itemsize, np.uint8)
        array = np.ndarray(shape, dtype, memory, -sum(min(0, each) for each in reaches), strides)
        array[...] = values
        return array


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special and not is_lazy


def _overlap(arrays: list[NDArray[Any]]) -> bool:
    """Say whether painting into one array could change another."""
    if len(arrays) <= _MOST_ARRAYS_TO_COMPARE:
        return any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))
    if not all(array.flags.forc for array in arrays):
        return True
    ordered = sorted((array for array in arrays if array.size), key=lambda array: array.ctypes.data)
    return any(np.may_share_memory(*pair) for pair in itertools.pairwise(ordered))
