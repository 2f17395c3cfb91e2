"""Fetch rows from a source whose `__getitem__` may refill one buffer, or hold an open file."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_WATCHED = 8


class Guarded:
    """Fetches one row at a time, and gives a copy that no later fetch can change.

    If `may_relax`, that ends once the first rows have shown that they share nothing: with no
    `load`, threads have nothing to do but fetch.
    """

    def __init__(self, fetch: Callable[[int], Any], may_relax: bool) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._watched: list[Any] | None = [] if may_relax else None
        self._left = _WATCHED

    def __call__(self, row: int) -> Any:
        with self._lock:
            if self._left:
                item = self._fetch(row)
                if self._watched is not None:
                    parts = list(_mutable(item, 0))
                    is_reused = any(_overlap(a, b) for a in parts for b in self._watched)
                    self._left -= not is_reused
                    self._watched = None if is_reused else self._watched + parts
                return _copied(item)
        return self._fetch(row)


def _mutable(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor) and value.device.type == "cpu":
        with contextlib.suppress(TypeError, RuntimeError):
            value = value.detach().numpy()
    if not isinstance(value, str | bytes | int | float | np.generic | tuple | None):
        yield value
    members = (
        value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
    )
    for member in (
        list(value if isinstance(value, list | tuple) else members)[:32] if depth < 3 else ()
    ):
        yield from _mutable(member, depth + 1)


def _overlap(one: Any, other: Any) -> bool:
    are_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return bool(np.may_share_memory(one, other)) if are_arrays else one is other


def _copied(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _copied(held) for key, held in value.items()}
    if kind in (list, tuple):
        return kind(map(_copied, value))
    if isinstance(value, torch.Tensor):
        return value.clone()  # deepcopy would copy the whole storage behind a view
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):  # a handle, which is no buffer
        return value
