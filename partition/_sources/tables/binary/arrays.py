"""Arrays whose first axis is the rows, and the two formats that are mapped: `.npy` and `.pt`."""

import math
import pickle
from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import DTypeLike, NDArray

from partition._io import File, brief
from partition._sources.tables import limits
from partition._sources.tables.arrow_types import normalise
from partition._sources.tables.file_reader import FileReader, Indices, RecordBatches, side_by_side
from partition._sources.tables.keywords import Layout
from partition._sources.tables.names import match, numbered

Picks = Generator[NDArray[np.generic], None, None]
Values = NDArray[np.generic] | torch.Tensor
_LONGEST_LIST = 16


class Arrays(FileReader):
    record_path: str | None = None

    def __init__(self, file: File, arrays: Mapping[str, Any], columns: Sequence[str] | None):
        self.file = file
        if not arrays:
            raise file.empty()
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

    def _type(self, name: str, array: object) -> pa.DataType:
        if isinstance(array, Mapping):
            raise ValueError(
                f"{self.file.label}: {name!r} is a group, not an array of rows. To read what it "
                f"holds, pass it as record_path=, such as record_path={self._below(name)!r}. "
                "Otherwise leave it out with columns=."
            )
        if not isinstance(array, np.ndarray | torch.Tensor) or array.ndim == 0:
            raise ValueError(
                f"{self.file.label}: {name!r} is a single {type(array).__name__}, not an array "
                "of rows. Leave it out with columns=."
            )
        try:
            return normalise(self._arrow(name, array[:0]).type)
        except (pa.ArrowException, TypeError, RuntimeError):
            raise ValueError(
                f"{self.file.label}: {name!r} holds {array.dtype} values in a form that cannot "
                "be read. Save it as a dense array of real numbers."
            ) from None

    def _below(self, name: str) -> str:
        return f"{self.record_path.rstrip('/')}/{name}" if self.record_path else name

    def _arrow(self, name: str, rows: Values) -> pa.Array:
        return column_of(rows)

    def decisions(self) -> Layout:
        path = {} if self.record_path is None else {"record_path": self.record_path}
        return super().decisions() | path

    def names(self) -> list[str]:
        return self._names

    def count(self) -> int:
        return self._length

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self._types[name]).with_nullable(False)


class Streamed(Arrays):
    """Arrays that cannot be mapped, and are read a window of rows at a time."""

    @abstractmethod
    def _open(self) -> AbstractContextManager[Any]:
        """Open the file, and name it in its library's errors."""

    @abstractmethod
    def _pick(self, opened: Any, name: str, rows: Indices, room: int) -> Picks:
        """Yield these sorted rows of one column, reading about `room` bytes at a time."""

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        names, room = schema.names, limits.BATCH_BYTES // len(schema)
        with self._open() as opened, ExitStack() as stack:
            picks = [stack.enter_context(closing(self._pick(opened, n, rows, room))) for n in names]
            for parts in side_by_side(picks):
                columns = list(map(self._arrow, names, parts))
                yield pa.RecordBatch.from_arrays(columns, names=names)


def outline(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[np.generic]:
    """Return an array that has this shape and type, and takes no memory."""
    return np.broadcast_to(np.empty((), dtype), shape)


def row_bytes(array: Any) -> int:
    return int(array.dtype.itemsize * math.prod(array.shape[1:]))


def windows(rows: Indices, step: int) -> Iterator[tuple[int, int, Indices]]:
    """Yield the start and stop of the rows in each `step` of the file, and their places there.

    >>> [(a, b, own.tolist()) for a, b, own in windows(np.array([1, 3, 9]), 4)]
    [(1, 4, [0, 2]), (9, 10, [0])]
    """
    done = 0
    while done < len(rows):
        start = rows.item(done)
        end = int(np.searchsorted(rows, (start // step + 1) * step))
        yield start, rows.item(end - 1) + 1, rows[done:end] - start
        done = end


class _Mapped(Arrays):
    def __init__(self, file: File, columns: Sequence[str] | None, record_path: str | None = None):
        self.file, self.record_path = file, record_path
        super().__init__(file, self._map(), columns)

    @abstractmethod
    def _map(self) -> dict[str, Any]:
        """Map the file anew. Its pages stop being resident when the result is dropped."""

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        step = max(1, 2 * limits.BATCH_BYTES * self._length // self.file.size)
        cuts = np.searchsorted(rows, np.arange(step, self._length, step))
        for part in filter(len, np.split(rows, cuts)):
            arrays = self._map()
            columns = [column_of(arrays[name][part]) for name in schema.names]
            del arrays
            yield pa.RecordBatch.from_arrays(columns, names=schema.names)


class Npy(_Mapped):
    format = "npy"

    def _map(self) -> dict[str, Any]:
        try:
            array = np.lib.format.open_memmap(self.file.local_path(), mode="r")
        except (ValueError, EOFError, SyntaxError, TypeError) as error:
            if "Python objects" in str(error):
                raise pickled(self.file.label) from None
            raise self.file.damaged(".npy", error) from error
        if array.dtype.names:
            return {name: array[name] for name in array.dtype.names}
        return {numbered(1)[0]: array}


class Pt(_Mapped):
    format = "pt"

    def _map(self) -> dict[str, Any]:
        label = self.file.label
        if self.file.read(0, 2) != b"PK":
            raise ValueError(
                f"{label} is not in the zip format that torch.save writes by default, so it "
                "cannot be mapped. If you trust it, load it and save it again."
            )
        try:
            held = torch.load(self.file.local_path(), "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{label} holds objects other than tensors, and reading those could run code. "
                "Save a tensor, or a dict or tuple of tensors."
            ) from None
        except (RuntimeError, OSError, EOFError) as error:
            raise self.file.damaged(".pt", error) from error
        if self.record_path is not None:
            held = _descend(held, self.record_path, label)
        if isinstance(held, dict):
            return {str(key): value for key, value in held.items()}
        if isinstance(held, list) and len(held) > _LONGEST_LIST:
            raise ValueError(
                f"{label} holds a list of {len(held)} items, which look like rows. Save "
                "torch.stack(items), or a tuple if each item is a column."
            )
        held = held if isinstance(held, list | tuple) else [held]
        return dict(zip(numbered(len(held)), held, strict=True))


def _descend(held: object, path: str, label: str) -> object:
    """Return what lies under a key, or under several with slashes between them."""
    members: Any = enumerate(held) if isinstance(held, list | tuple) else ()
    members = {str(k): v for k, v in (held.items() if isinstance(held, dict) else members)}
    if path in members:
        return members[path]
    first, _, rest = path.partition("/")
    if first not in members:
        raise no_such_key(label, first, list(members))
    return _descend(members[first], rest, label) if rest else members[first]


def no_such_key(label: str, key: str, keys: list[str]) -> ValueError:
    return ValueError(f"{label} has nothing under {key!r}, but {brief(keys)}. Check record_path=.")


def pickled(label: str) -> ValueError:
    return ValueError(
        f"{label} holds pickled objects, and reading those could run code. "
        "Save an array of numbers or of fixed-width text."
    )


def column_of(rows: Values, item: pa.DataType | None = None) -> pa.Array:
    """Return an array's rows as an Arrow column, with a fixed-size list for each further axis.

    `item` is the type of the values, if they are objects.
    """
    values = _numpy(rows)
    flat = values.reshape(-1)
    if item is not None:
        column = pa.array(flat.tolist(), item)
    elif values.dtype.kind in "US":  # Arrow would cut these at their first zero
        column = pa.array(flat.tolist(), pa.from_numpy_dtype(values.dtype))
    else:
        column = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(column.type, values.shape[axis])
        count = math.prod(values.shape[:axis])
        column = pa.Array.from_buffers(kind, count, [None], children=[column])
    return column


def _numpy(rows: Values) -> NDArray[np.generic]:
    if not isinstance(rows, torch.Tensor):
        return np.asarray(rows)
    if rows.is_floating_point() and rows.element_size() < 4 and rows.dtype != torch.float16:
        rows = rows.float()  # NumPy lacks bfloat16 and float8; float32 holds all their values
    return np.asarray(rows.numpy(force=True))
