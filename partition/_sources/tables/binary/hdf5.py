"""HDF5, through h5py: the datasets of one group are the columns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from partition._io import File
from partition._sources.tables.binary.arrays import (
    Picks,
    Streamed,
    Values,
    column_of,
    no_such_key,
    outline,
    row_bytes,
    windows,
)
from partition._sources.tables.file_reader import Indices

_MOST_CHUNK_BYTES = 256 << 20
_OBJECT_BYTES = 1024  # what a text or a list is taken to need


class Hdf5(Streamed):
    format = "hdf5"

    def __init__(self, file: File, columns: Sequence[str] | None, record_path: str | None) -> None:
        self.file, self.record_path = file, record_path
        self._places: dict[str, tuple[str, str | None]] = {}  # each column's dataset and field
        self._outside: set[str] = set()
        self._ragged: dict[str, pa.DataType] = {}
        self.fixed_text: set[str] = set()  # of UTF-8, which NumPy takes for bytes
        with self._open() as opened:
            outlines = self._outlines(opened)
        super().__init__(file, outlines, columns)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        file, h5py = self.file, _h5py(self.file)
        with file.read_as("HDF5", (OSError, KeyError)), ExitStack() as stack:
            is_copied = not file.is_ranged
            source = file.local_path() if is_copied else stack.enter_context(file.open())
            yield stack.enter_context(h5py.File(source, "r"))

    def _outlines(self, opened: Any) -> dict[str, object]:
        h5py, node = _h5py(self.file), opened
        for key in filter(None, (self.record_path or "").split("/")):
            keys = list(node) if isinstance(node, h5py.Group) else []
            if key not in keys:
                raise no_such_key(self.file.label, key, keys)
            if isinstance(node.get(key, getlink=True), h5py.ExternalLink):
                raise self._elsewhere(key)
            node = node[key]
        if "pandas_type" in node.attrs or "PYTABLES_FORMAT_VERSION" in opened.attrs:
            groups = node.values() if isinstance(node, h5py.Group) else ()
            if any("pandas_type" in each.attrs for each in (node, *groups)):
                raise ValueError(
                    f"{self.file.label} is an HDF5 file in pandas' own layout. Pass the frame of "
                    "pandas.read_hdf to PreloadedDataset, or save it as Parquet."
                )
        group = node if isinstance(node, h5py.Group) else node.parent
        names = list(group) if group is node else [node.name.rpartition("/")[2]]
        outlines: dict[str, object] = {}
        for name in names:
            is_link = isinstance(group.get(name, getlink=True), h5py.ExternalLink)
            held: Any = None if is_link else group[name]
            is_array = isinstance(held, h5py.Dataset)
            if is_link or (is_array and (held.is_virtual or held.external)):
                self._outside.add(name)
            if not is_array or not held.shape:
                outlines[name] = {} if isinstance(held, h5py.Group) else np.float64()
                continue
            whole = outline(held.shape + held.dtype.shape, held.dtype.base)
            for field in (len(names) == 1 and held.dtype.names) or [None]:
                column = name if field is None else field
                self._places[column] = held.name, field
                outlines[column] = whole if field is None else whole[field]
                self._outside |= {column} if name in self._outside else set()
                dtype = held.dtype if field is None else held.dtype[field]
                item, text = h5py.check_vlen_dtype(dtype), h5py.check_string_dtype(dtype.base)
                if text and text.length and text.encoding == "utf-8":
                    self.fixed_text.add(column)
                if item in (str, bytes):
                    self._ragged[column] = pa.large_string() if item is str else pa.large_binary()
                elif item is not None:
                    self._ragged[column] = pa.large_list(pa.from_numpy_dtype(item))
        return outlines

    def _elsewhere(self, name: str) -> ValueError:
        return ValueError(
            f"{self.file.label}: {name!r} lies in other files, and if one of them changed or "
            "were missing that would go unseen. Pass those files, or leave it out with columns=."
        )

    def _type(self, name: str, array: object) -> pa.DataType:
        if name in self._outside:
            raise self._elsewhere(name)
        if getattr(array, "dtype", None) == np.dtype(object) and name not in self._ragged:
            raise ValueError(
                f"{self.file.label}: {name!r} holds references. Leave it out with columns=."
            )
        return super()._type(name, array)

    def _arrow(self, name: str, rows: Values) -> pa.Array:
        item = pa.large_string() if name in self.fixed_text else self._ragged.get(name)
        with self.file.read_as("HDF5", (pa.ArrowInvalid,)):
            return column_of(rows, item)

    def _pick(self, opened: Any, name: str, rows: Indices, room: int) -> Picks:
        path, field = self._places[name]
        dataset = opened[path]
        size = max(1, row_bytes(dataset)) * (_OBJECT_BYTES // 8 if name in self._ragged else 1)
        step = max(1, room // size)
        if dataset.chunks and dataset.compression:  # a chunk is inflated whole, so read it once
            height = min(dataset.chunks[0], max(1, _MOST_CHUNK_BYTES // size))
            step = max(height, step - step % height)
        for start, stop, own in windows(rows, step):
            yield (dataset if field is None else dataset.fields(field))[start:stop][own]


def _h5py(file: File) -> Any:
    try:
        import h5py
    except ImportError:
        raise RuntimeError(
            f"{file.label} is an HDF5 file, and reading it needs h5py. Install that, or the "
            "extra `hdf5`."
        ) from None
    return h5py
