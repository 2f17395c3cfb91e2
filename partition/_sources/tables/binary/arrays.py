"""`.npy` and `.pt` files: mapped arrays whose first axis is the rows."""

import math
import pickle
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import normalise
from partition._sources.tables.binary.mapping import mappable
from partition._sources.tables.file_reader import Indices, Reader, RecordBatches
from partition._sources.tables.files import File
from partition._sources.tables.names import match, numbered

_LONGEST_LIST = 16


class _Arrays(Reader):
    def __init__(self, file: File, columns: Sequence[str] | None) -> None:
        self.file = file
        arrays = self._map()
        self._names = list(arrays)
        limits.check_width(len(arrays), file.label)
        if columns is not None:
            loose = {name.strip().casefold() for name in columns}
            chosen = [name for name in arrays if name.strip().casefold() in loose]
            arrays = {
                name: arrays[name] for name in chosen or match(columns, self._names, file.label)
            }
        self._types = {name: self._type(name, array) for name, array in arrays.items()}
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"{file.label} holds arrays of the lengths {lengths}, which are not the columns "
                "of one table. Choose those that are with columns=."
            )
        self._length = max(lengths.values())

    @abstractmethod
    def _map(self) -> dict[str, Any]:
        """Map the file anew. Its pages stop being resident when the result is dropped."""

    def _type(self, name: str, array: Any) -> pa.DataType:
        if not isinstance(array, np.ndarray | torch.Tensor) or array.ndim == 0:
            raise ValueError(
                f"{self.file.label}: {name!r} is a single {type(array).__name__}, not an array "
                "of rows. Leave it out with columns=."
            )
        try:
            return normalise(_column(array[:0]).type)
        except (pa.ArrowException, TypeError, RuntimeError):
            raise ValueError(
                f"{self.file.label}: {name!r} holds {array.dtype} values in a form that cannot "
                "be read. Save it as a dense array of real numbers."
            ) from None

    def names(self) -> list[str]:
        return self._names

    def count(self) -> int:
        return self._length

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self._types[name]).with_nullable(False)

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        step = max(1, 2 * limits.BATCH_BYTES * self._length // self.file.size)
        cuts = np.searchsorted(rows, np.arange(step, self._length, step))
        for part in filter(len, np.split(rows, cuts)):
            arrays = self._map()
            columns = [_column(arrays[name][part]) for name in schema.names]
            del arrays
            yield pa.RecordBatch.from_arrays(columns, names=schema.names)


class Npy(_Arrays):
    format = "npy"

    def _map(self) -> dict[str, Any]:
        try:
            array = np.lib.format.open_memmap(mappable(self.file), mode="r")
        except (ValueError, EOFError, SyntaxError, TypeError) as error:
            if "Python objects" in str(error):
                raise ValueError(
                    f"{self.file.label} holds pickled objects, and reading those could run code. "
                    "Save an array of numbers or of fixed-width text."
                ) from None
            raise self.file.damaged(".npy", error) from error
        if array.dtype.names:
            return {name: array[name] for name in array.dtype.names}
        return {numbered(1)[0]: array}


class Pt(_Arrays):
    format = "pt"

    def _map(self) -> dict[str, Any]:
        label = self.file.label
        if self.file.read(0, 2) != b"PK":
            raise ValueError(
                f"{label} is not in the zip format that torch.save writes by default, so it "
                "cannot be mapped. If you trust it, load it and save it again."
            )
        try:
            held = torch.load(mappable(self.file), "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{label} holds objects other than tensors, and reading those could run code. "
                "Save a tensor, or a dict or tuple of tensors."
            ) from None
        except (RuntimeError, OSError, EOFError) as error:
            raise self.file.damaged(".pt", error) from error
        if isinstance(held, dict):
            return {str(key): value for key, value in held.items()}
        if isinstance(held, list) and len(held) > _LONGEST_LIST:
            raise ValueError(
                f"{label} holds a list of {len(held)} items, which look like rows. Save "
                "torch.stack(items), or a tuple if each item is a column."
            )
        held = held if isinstance(held, list | tuple) else [held]
        return dict(zip(numbered(len(held)), held, strict=True))


def _column(rows: Any) -> pa.Array:
    """Return an array's rows as an Arrow column, with a fixed-size list for each further axis."""
    values = _numpy(rows)
    flat = values.reshape(-1)
    # Arrow would cut fixed-width text and bytes at their first zero.
    if values.dtype.kind in "US":
        column = pa.array(flat.tolist(), pa.from_numpy_dtype(values.dtype))
    else:
        column = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(column.type, values.shape[axis])
        count = math.prod(values.shape[:axis])
        column = pa.Array.from_buffers(kind, count, [None], children=[column])
    return column


def _numpy(rows: Any) -> NDArray[Any]:
    if not isinstance(rows, torch.Tensor):
        return np.asarray(rows)
    if rows.is_floating_point() and rows.element_size() < 4 and rows.dtype != torch.float16:
        rows = rows.float()  # NumPy lacks bfloat16 and float8; float32 holds all their values
    return np.asarray(rows.numpy(force=True))
