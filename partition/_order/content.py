"""What ranks compare to know that they hold the same rows in the same order.

It is a digest of every row, or of a sample where reading all would take long. No
Dataset's `__getitem__` is called. Machines may keep their files in different folders, so what the
paths of a field begin with does not count.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import marshal
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from partition._system.checksum import checksum
from partition._system.pickles import MARSHAL, Stored

SAME_SOURCE = (
    "Give every rank the same, whole source: sort what os.listdir, glob or a set gives, seed any "
    "shuffle alike, and do not cut it to one rank's rows first. If each rank computes it and "
    "machines round differently, have one compute it: PreloadedDataset.build_once(make_source). "
    "Files must be equal byte for byte, so copy one rather than compress it on each machine."
)
_SAMPLE = 1024  # rows
_CHUNK = 4096  # rows that are looked at together
_FIELDS = 64  # a longer list is a run of values, and not a record
_DEEPEST = 4
_AT_ONCE = 1 << 20  # bytes, letters or members
# Of arrays, which may be a file's mapping on some ranks, and must then have the same digest.
_MOST_BYTES = 1 << 30
MOST_READ = 64 << 20  # bytes of files, which would otherwise be read only to be compared
_PLAIN = {int, float, bool, type(None)}
_SEQUENCES = (list, tuple, range, pd.DataFrame, pd.Series, pd.Index, np.ndarray, torch.Tensor)


def content_digest(data: object) -> str | None:
    """Return None where the rows cannot be seen."""
    parts = list(_parts(data, 0))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if parts else None


def _parts(data: Any, depth: int) -> Iterator[object]:
    if hasattr(type(data), "_content_digest"):  # one of ours
        yield from filter(None, [data._content_digest()])
    elif isinstance(data, _SEQUENCES) or (_is_packed_list(data) and data.nbytes < len(data) << 10):
        yield len(data), _of_sequence(data)
    elif _is_packed_list(data):  # whose rows are large, and are copied to be read
        yield len(data), _of_rows([data[row] for row in _spread(len(data), _SAMPLE // 4)])
    elif isinstance(data, Subset):
        yield "subset", _of_sequence(np.asarray(data.indices, np.int64))
        yield from _parts(data.dataset, depth)
    elif isinstance(data, ConcatDataset):
        yield [
            (length, content_digest(part))
            for length, part in zip(data.cumulative_sizes, data.datasets, strict=True)
        ]
    elif hasattr(data, "_fingerprint") and hasattr(data, "with_format"):  # Hugging Face's
        rows = slice(None) if data.data.nbytes <= MOST_READ else _spread(len(data), _FIELDS)
        yield len(data), _of_sequence(data.with_format("arrow")[rows].to_pandas())
    elif depth < 2 and hasattr(data, "__len__") and hasattr(data, "__dict__"):
        # A Dataset's list of paths, its frame or its tensors. Holes mark a cache being filled.
        for name, held in sorted(vars(data).items()):
            for member in held if name == "tensors" else [held]:
                if _has_length(member, len(data)) and not _has_holes(member):
                    yield from _parts(member, depth + 1)


def _has_length(value: object, length: int) -> bool:
    is_ours = hasattr(type(value), "_content_digest") or _is_packed_list(value)
    if not (is_ours or isinstance(value, (*_SEQUENCES, torch.utils.data.Dataset))):
        return False
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and len(value) == length


def _is_packed_list(value: object) -> bool:
    return isinstance(value, Stored) and isinstance(value, Sequence)


def _has_holes(value: object) -> bool:
    return isinstance(value, list) and type(None) in map(type, value)


def _spread(length: int, count: int) -> list[int]:
    return sorted(set(np.linspace(0, length - 1, min(length, count)).astype(np.int64).tolist()))


def _of_sequence(data: Any) -> bytes:
    if isinstance(data, pd.DataFrame):
        return _hash(_of_sequence(column) for _, column in data.items())
    if isinstance(data, range):
        return repr(data).encode()
    if isinstance(data, torch.Tensor):
        return _of_tensor(data)
    if isinstance(data, pd.Series | pd.Index):
        data = data.values
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufcmM":
        return _of_numbers(data)
    if getattr(data, "ndim", 1) == 0:
        data = data.reshape(1)
    rows = _spread(len(data), _SAMPLE)  # which shows the folders that a chunk may have in common
    parts: Iterable[Any] = [
        [data[row] for row in rows] if isinstance(data, Sequence) else data[rows]
    ]
    if len(data) > _SAMPLE and not (isinstance(data, np.ndarray) and data.nbytes > _MOST_BYTES):
        parts = chain(parts, (data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)))
    return _hash(_of_chunk(part, _MOST_BYTES * len(part) // max(1, len(data))) for part in parts)


def _of_chunk(chunk: Any, room: int) -> bytes:
    if isinstance(chunk, pd.arrays.ArrowStringArray) and len(chunk):
        return _of_arrow_texts(pa.chunked_array(chunk.__arrow_array__()))
    return _of_rows(chunk.tolist() if hasattr(chunk, "tolist") else chunk, room)


def _of_tensor(tensor: torch.Tensor) -> bytes:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or tensor.is_meta:
        return b""
    if tensor.nbytes > _MOST_BYTES and len(tensor) > _FIELDS:  # before any leaves its device
        tensor = tensor[_spread(len(tensor), _FIELDS)]
    try:
        return _of_numbers(tensor.numpy(force=True))
    except TypeError:  # NumPy lacks bfloat16 and the like
        return _of_tensor(tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")))
    except RuntimeError:  # a subclass that has no values of its own
        return b""


def _of_numbers(array: NDArray[Any]) -> bytes:
    if array.dtype.char in "gG":  # whose unused bytes may be anything
        array = array.astype(np.complex128)
    if array.nbytes <= _AT_ONCE:
        return _hash([repr(array.shape).encode(), array.tobytes()])
    if array.nbytes > _MOST_BYTES:
        return _of_some(array, 4 * _SAMPLE)
    step = max(1, 4 * _AT_ONCE * len(array) // array.nbytes)
    parts = (np.ascontiguousarray(array[at : at + step]) for at in range(0, len(array), step))
    return _hash(checksum(part.reshape(-1).view(np.uint8).data) for part in parts)


def _of_some(array: Any, count: int) -> bytes:
    size = math.prod(array.shape)
    places = np.unravel_index(np.array(_spread(size, count), np.int64), array.shape) if size else ()
    return _of_sequence(array[places])


def _of_rows(rows: Sequence[Any], room: int = _MOST_BYTES, depth: int = 0) -> bytes:
    """Go field by field, which keeps the loops out of Python. Arrays may fill `room` bytes."""
    kinds = set(map(type, rows))
    if kinds <= _PLAIN:
        return _hash([marshal.dumps(list(rows), MARSHAL)])
    if len(kinds) > 1:
        groups = defaultdict(list)
        for row in rows:
            groups[type(row)].append(row)
        codes = {kind: code for code, kind in enumerate(groups)}
        order = [codes[type(row)] for row in rows]
        return _hash(_of_rows(group, room, depth) for group in (order, *groups.values()))
    (kind,) = kinds
    if issubclass(kind, str | os.PathLike):
        return _of_texts(rows if issubclass(kind, str) else list(map(os.fsdecode, rows)))
    if issubclass(kind, bytes):
        return _hash([_of_rows(list(map(len, rows))), *rows])
    if issubclass(kind, np.number | np.bool_ | np.datetime64):
        return _of_numbers(np.array(rows))
    if issubclass(kind, int | float | datetime.date):
        return _hash([ascii(list(rows)).encode()])
    if kind is list and (numbers := _of_runs(rows)):
        return numbers
    if depth == _DEEPEST:
        return b""
    if issubclass(kind, np.ndarray | torch.Tensor):
        return _of_arrays(rows, room)
    return _hash(_of_rows(field, room, depth + 1) for field in _fields(rows, kind))


def _of_runs(rows: Sequence[list[object]]) -> bytes | None:
    """Return a digest of long lists of plain numbers, such as tokens, if that is what they are."""
    longest = max(rows, key=len)
    if len(longest) > _FIELDS and set(map(type, longest)) <= _PLAIN:
        with contextlib.suppress(ValueError):
            return _hash(marshal.dumps(row, MARSHAL) for row in rows)
    return None


def _of_arrays(rows: Sequence[Any], room: int) -> bytes:
    with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError):  # unequal or sparse
        size = sum(map(attrgetter("nbytes"), rows))
        if size > room:
            some = (_of_some(rows[row], 4) for row in _spread(len(rows), _FIELDS))
            return _hash([_of_rows(list(map(attrgetter("nbytes"), rows))), *some])
        if size <= 8 * _AT_ONCE:
            is_tensor = isinstance(rows[0], torch.Tensor)
            return _of_sequence(torch.stack(list(rows)) if is_tensor else np.array(rows))
    return _hash(map(_of_sequence, rows))


def _fields(rows: Sequence[Any], kind: type) -> Iterator[Sequence[object]]:
    if issubclass(kind, Mapping):
        keys = sorted(set(chain.from_iterable(rows)), key=str)
        if len(keys) > _FIELDS + 2 * max(map(len, rows)):  # they are data, which few rows share
            yield [[row[key] for key in sorted(row, key=str)] for row in rows]
        else:
            yield from ([row.get(key) for row in rows] for key in keys)
    elif issubclass(kind, list | tuple):
        yield (lengths := list(map(len, rows)))
        if min(lengths) == max(lengths) <= _FIELDS:
            yield from (list(map(itemgetter(place), rows)) for place in range(lengths[0]))
        elif sum(lengths) <= _AT_ONCE:
            yield list(chain.from_iterable(rows))
        else:
            yield from rows
    else:
        for name in [*getattr(kind, "__dataclass_fields__", ()), "filename"]:  # of a lazy image
            if hasattr(rows[0], name):
                yield [getattr(row, name, None) for row in rows]


def _of_texts(texts: Sequence[str]) -> bytes:
    folder = _folder(min(filter(None, texts), default=""), max(texts))
    step = max(1, _AT_ONCE * len(texts) // max(1, sum(map(len, texts))))
    digest = hashlib.sha256()
    for start in range(0, len(texts), step):
        joined = "\0".join(["", *texts[start : start + step]])
        joined = joined.replace("\0" + folder, "\0") if folder else joined
        digest.update(joined.encode("utf-8", "surrogatepass"))
    return digest.digest()


def _of_arrow_texts(texts: pa.ChunkedArray) -> bytes:
    """Do the same without a Python object for each."""
    texts = pa.concat_arrays(texts.cast(pa.large_binary()).fill_null(b"").chunks)
    edges = pc.min_max(pc.if_else(pc.equal(texts, b""), None, texts)).as_py().values()
    folder = _folder(*((edge or b"").decode("latin-1") for edge in edges))
    _, ends, letters = pc.binary_replace_slice(texts, 0, len(folder), b"").buffers()
    ends = np.frombuffer(ends, np.int64, len(texts) + 1)
    return _hash([ends.data, letters[: ends[-1]]])


def _folder(lowest: str, highest: str) -> str:
    """Return what all texts between these begin with, up to its last slash."""
    start = os.path.commonprefix([lowest, highest])  # noqa: RUF071
    return start[: start.replace("\\", "/").rfind("/") + 1]


def _hash(parts: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()
