"""A digest of a few rows of something in memory. Loader states hold it, so it never changes."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from partition._store.encoding import as_array
from partition._store.forms import dumps, is_dense
from partition._store.images import encode_frame, is_image


def sampled_digest(length: int, row: Callable[[int], Any]) -> str:
    digest = hashlib.sha256(str(length).encode())
    for number in np.unique(np.linspace(0, length - 1, min(length, 16)).astype(int)).tolist():
        value = row(number)
        with contextlib.suppress(TypeError):
            parts = _parts(os.fspath(value) if isinstance(value, os.PathLike) else value, 0)
            digest.update(b"".join(parts))
    return digest.hexdigest()[:16]


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    kind = type(value)
    is_record = kind is dict and all(type(key) in (str, int) for key in value)
    if depth < 16 and (is_record or (kind is tuple and len(value) <= 256)):
        for member in value.values() if is_record else value:
            yield from _parts(member, depth + 1)
    elif kind is str:  # machines keep their files in different folders
        yield value.encode("utf-8", "surrogatepass").rpartition(b"/")[2]
    elif kind is bytes:
        yield value
    elif kind in (float, bool) or (kind is int and -(2**63) <= value < 2**63):
        yield np.array(value, {int: "<i8", float: "<f8", bool: "?"}[kind]).tobytes()
    elif kind is torch.Tensor and is_dense(value):
        yield as_array(value)[0].tobytes()
    elif (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmM":
        yield value.tobytes()
    elif is_image(value):
        yield encode_frame(value)
    else:  # pickles differ between processes, and a row that cannot be pickled counts for nothing
        dumps(value)
