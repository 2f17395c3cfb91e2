"""`.npz`: a zip of `.npy` files, each of which is a column."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from tokenize import TokenError
from typing import IO, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from partition._io import File
from partition._io.zips import data_offset, members_by_path, name_crc, obstacle, open_zip
from partition._sources.tables import limits
from partition._sources.tables.binary.arrays import (
    Picks,
    Streamed,
    outline,
    pickled,
    row_bytes,
    windows,
)
from partition._sources.tables.file_reader import Indices

_GLANCE = 1000  # a read of less than one row in so many does not wait for the checksum


class _Array(NamedTuple):
    member: zipfile.ZipInfo
    start: int  # of its values, in the member
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    is_fortran: bool
    field: str | None = None

    def outline(self) -> NDArray[np.generic]:
        whole = outline(self.shape, self.dtype)
        return whole if self.field is None else cast(NDArray[np.void], whole)[self.field]


class Npz(Streamed):
    format = "npz"

    def __init__(self, file: File, columns: Sequence[str] | None) -> None:
        self.file = file
        with open_zip(file) as archive:
            listed = members_by_path(archive, file.label, bool).values()
            members = [m for m in listed if m.filename.endswith(".npy")]
            self._arrays = {m.filename[:-4]: self._header(archive, m) for m in members}
        if len(members) == 1 and (only := next(iter(self._arrays.values()))).dtype.names:
            self._arrays = {name: only._replace(field=name) for name in only.dtype.names}
        self._checked: set[str] = set()
        outlines = {name: array.outline() for name, array in self._arrays.items()}
        super().__init__(file, outlines, columns)

    def _header(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> _Array:
        if reason := obstacle(member):
            raise ValueError(f"{self.file.label}/{member.filename} {reason}. Unpack it first.")
        npy = np.lib.format
        with archive.open(member) as stream:
            with self.file.read_as(".npz", (ValueError, SyntaxError, TypeError, TokenError)):
                version = npy.read_magic(stream)[0]
                read = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
                shape, is_fortran, dtype = read(stream)
                if version == 3 and dtype.names:  # its header is UTF-8, and was read as Latin-1
                    dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
            start = stream.tell()
        if not dtype.hasobject and start + math.prod(shape) * dtype.itemsize > member.file_size:
            raise self.file.damaged(".npz", f"{member.filename} is shorter than its shape {shape}")
        return _Array(member, start, shape, dtype, is_fortran and len(shape) > 1)

    def _type(self, name: str, array: object) -> pa.DataType:
        if self._arrays[name].dtype.hasobject:
            raise pickled(f"{self.file.label}: {name!r}")
        return super()._type(name, array)

    def _open(self) -> AbstractContextManager[zipfile.ZipFile]:
        return open_zip(self.file)

    @contextmanager
    def _values(self, archive: zipfile.ZipFile, array: _Array, checks: bool) -> Iterator["_Values"]:
        if array.member.compress_type == zipfile.ZIP_STORED and not checks:
            with self.file.open() as stream:
                member = array.member
                start = data_offset(stream, member.header_offset, name_crc(member)) + array.start
                yield _Values(stream, start, array.dtype, can_jump=True)
        else:
            with archive.open(array.member.filename) as stream:
                yield _Values(stream, array.start, array.dtype, can_jump=False)

    def _pick(self, opened: zipfile.ZipFile, name: str, rows: Indices, room: int) -> Picks:
        array = self._arrays[name]
        checks = name not in self._checked and len(rows) * _GLANCE >= self._length
        with self._values(opened, array, checks) as values:
            left = len(rows)
            for part in (_by_column if array.is_fortran else _by_row)(values, array, rows, room):
                left -= len(part)
                if checks and not left:
                    values.finish()
                    self._checked.add(name)
                yield part if array.field is None else cast(NDArray[np.void], part)[array.field]


class _Values:
    """An array's values in the order of the file, read forwards."""

    def __init__(
        self, stream: IO[bytes], start: int, dtype: np.dtype[np.generic], can_jump: bool
    ) -> None:
        self._stream, self._start, self._dtype, self._can_jump = stream, start, dtype, can_jump

    def read(self, first: int, count: int) -> NDArray[np.generic]:
        offset, stream = self._start + first * self._dtype.itemsize, self._stream
        if self._can_jump:
            stream.seek(offset)
        # zipfile's own seek takes 16 MiB at a time, or gives up the checksum.
        while (gap := offset - stream.tell()) and stream.read(min(gap, 1 << 20)):
            pass
        data = stream.read(count * self._dtype.itemsize)
        if len(data) < count * self._dtype.itemsize:
            raise EOFError("an array ends early")
        return np.ndarray(count, self._dtype, data)

    def finish(self) -> None:
        """Read to the end, where zipfile compares the checksum."""
        while self._stream.read(1 << 20):
            pass


def _by_row(values: _Values, array: _Array, rows: Indices, room: int) -> Picks:
    shape = array.shape[1:]
    width = math.prod(shape)
    for start, stop, own in windows(rows, max(1, room // max(1, row_bytes(array)))):
        yield values.read(start * width, (stop - start) * width).reshape(stop - start, *shape)[own]


def _by_column(values: _Values, array: _Array, rows: Indices, room: int) -> Picks:
    """In Fortran's order a row is spread over the whole file, so all are gathered at once."""
    length, *shape = array.shape
    taken = np.empty((math.prod(shape), len(rows)), array.dtype)
    step = max(1, limits.BATCH_BYTES // max(1, taken.itemsize))
    for first in range(0, len(taken), several := max(1, step // length)):
        count, done = min(several, len(taken) - first), 0
        for start, stop, own in [(0, length, rows)] if count > 1 else windows(rows, step):
            found = values.read(first * length + start, count * (stop - start))
            taken[first : first + count, done : done + len(own)] = found.reshape(count, -1)[:, own]
            done += len(own)
    by_row = taken.reshape(*shape[::-1], len(rows)).T
    for start in range(0, len(rows), step := max(1, room // max(1, row_bytes(by_row)))):
        yield by_row[start : start + step]
