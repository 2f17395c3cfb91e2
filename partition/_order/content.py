"""What ranks compare to know that they hold the same rows in the same order.

It is a digest of a thousand rows, read without a call of any Dataset's `__getitem__`. Machines may
keep their files in different folders, so what all paths of a field begin with does not count.
"""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import ConcatDataset, Subset

from partition._order.shuffles import Index
from partition._system.pickles import Stored

SAME_SOURCE = (
    "Give every rank the same, whole source: sort what os.listdir, glob or a set gives, seed any "
    "shuffle alike, and do not cut it to one rank's rows first. If each rank computes it and "
    "machines round differently, have one compute it: PreloadedDataset.build_once(make_source)."
)
_ROWS, _MEMBERS, _BYTES, _DEEPEST = 1024, 64, 4096, 4
_WHOLE_BYTES = 64 << 20  # an array up to this size is read whole
_ARRAYS = (np.ndarray, torch.Tensor)
_SEQUENCES = (list, tuple, range, pd.DataFrame, pd.Series, pd.Index, *_ARRAYS)


def content_digest(data: object) -> str | None:
    """Return None where the rows cannot be seen."""
    parts = list(_parts(data, 0))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if parts else None


def _parts(data: Any, depth: int) -> Iterator[object]:
    if hasattr(type(data), "_content_digest"):  # one of ours
        yield from filter(None, [data._content_digest()])
    elif isinstance(data, _SEQUENCES):
        yield len(data), _of_sequence(data)
    elif _is_packed_list(data):  # whose rows may be large, and are copied to be read
        yield len(data), _of_rows(data[row] for row in _spread(len(data), _ROWS // 4).tolist())
    elif isinstance(data, Subset):
        yield "subset", _of_sequence(np.asarray(data.indices, np.int64))
        yield from _parts(data.dataset, depth)
    elif isinstance(data, ConcatDataset):
        yield [
            (length, content_digest(part))
            for length, part in zip(data.cumulative_sizes, data.datasets, strict=True)
        ]
    elif hasattr(data, "_fingerprint") and hasattr(data, "with_format"):  # Hugging Face's
        arrow = data.with_format("arrow")
        rows = (arrow[row].to_pylist() for row in _spread(len(data), _MEMBERS).tolist())
        yield len(data), _of_rows(rows)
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
    return isinstance(value, list) and any(member is None for member in value)


def _spread(length: int, count: int) -> Index:
    return np.unique(np.linspace(0, length - 1, min(length, count)).astype(np.int64))


def _of_sequence(data: Any) -> str:
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc" and data.nbytes <= _WHOLE_BYTES:
        return hashlib.sha256(np.ascontiguousarray(data).view(np.uint8).data).hexdigest()
    rows = _spread(len(data), _ROWS)
    if isinstance(data, pd.DataFrame):
        columns = _spread(data.shape[1], _MEMBERS)
        return _of_rows(data.iloc[rows, columns].itertuples(index=False, name=None))
    if isinstance(data, pd.Series | pd.Index):
        return _of_rows(data.take(rows))
    return _of_rows(data[row] for row in rows.tolist())


def _of_rows(rows: Iterable[object]) -> str:
    fields: dict[tuple[object, ...], list[object]] = defaultdict(list)
    for row in rows:
        _collect(row, (), fields)
    digest = hashlib.sha256()
    for path in sorted(fields, key=repr):
        texts = [value for value in fields[path] if type(value) is str]
        skipped = _common_folder(texts)
        values = [value[skipped:] if type(value) is str else value for value in fields[path]]
        digest.update(ascii(values).encode())
    return digest.hexdigest()


def _common_folder(texts: list[str]) -> int:
    """Return the length of what all begin with, up to its last slash."""
    low, high = min(texts, default=""), max(texts, default="")
    same = next((n for n, (a, b) in enumerate(zip(low, high, strict=False)) if a != b), len(low))
    return low[:same].replace("\\", "/").rfind("/") + 1


def _collect(
    value: object, path: tuple[object, ...], fields: dict[tuple[object, ...], list[object]]
) -> None:
    members: Any = None
    if isinstance(value, str | os.PathLike):
        value = str(os.fsdecode(value))[:_BYTES]
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        value = (
            tuple(value.shape),
            value.detach().flatten()[:_MEMBERS].tolist(),
            value.detach().flatten()[-1:].tolist(),
        )
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        value = value.shape, _hash(np.asarray(value).flat[_spread(value.size, _MEMBERS)].tobytes())
    elif isinstance(value, bytes):
        value = len(value), _hash(value[-_BYTES:])
    elif isinstance(value, Mapping):
        members = ((str(key), held) for key, held in value.items())
    elif isinstance(value, list | tuple | np.ndarray):
        members = enumerate(value if getattr(value, "ndim", 1) else [])
    elif not (value is None or isinstance(value, int | float | np.generic | pd.Timestamp)):
        names = [*getattr(value, "__dataclass_fields__", ()), "filename"]  # a lazy image has that
        members = ((name, getattr(value, name)) for name in names if hasattr(value, name))
    if members is None:
        fields[path].append(value)
    elif len(path) < _DEEPEST:
        for _, (key, held) in zip(range(_MEMBERS), members, strict=False):
            _collect(held, (*path, key), fields)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:8]
