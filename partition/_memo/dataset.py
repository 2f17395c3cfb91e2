"""CachedDataset: a user's Dataset, unedited, with its readers remembered."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from partition._memo import hooks
from partition._memo.access import ACCESS, Access
from partition._memo.cache import ACCESSES, HAS_SPOKEN, Cache, Stats
from partition._memo.places import name_of
from partition._system.pickles import Stored
from partition._system.sizes import parse_size, readable
from partition._system.stamps import SECOND, TICK

_T_co = TypeVar("_T_co", covariant=True)
_ENOUGH = 2000  # accesses, after which a long first epoch has shown what it reads


class CachedDataset(Stored, Dataset[_T_co], stored_as="CachedDataset"):
    """`dataset` as it is, except that each file is decoded once on a machine.

    `dataset[i]` runs in full at every access. Only the library calls in it that decode files are
    remembered, so augmentation and random numbers are what they would have been.

    Args:
        dataset: Any map-style Dataset. Its attributes can be read and set through this one.
        max_memory: The most that its entries may take, in bytes or as text such as "20GB". By
            default it stops taking entries when the machine runs low.
        directory: A folder of your own in which the entries outlive the job.

    >>> data = CachedDataset([10, 20, 30])
    >>> len(data), data.stats()["hits"]
    (3, 0)
    """

    # All other names are the wrapped dataset's.
    _packed = ("_memo_options", "_memo_cache")
    _memo_dataset: Any
    _memo_options: dict[str, Any]

    def __init__(
        self,
        dataset: Dataset[_T_co] | Any,
        *,
        max_memory: int | str | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset | type | str | os.PathLike) or not hasattr(
            type(dataset), "__getitem__"
        ):
            raise TypeError(
                f"CachedDataset wraps a map-style Dataset, and got a {type(dataset).__name__}. "
                "Pass the object whose __getitem__ reads the files."
            )
        length = len(dataset) if isinstance(dataset, Sized) else _ENOUGH
        options = {
            "name": name_of(dataset, length),
            "length": length,
            "max_memory": None if max_memory is None else parse_size(max_memory),
            "directory": None if directory is None else _absolute(directory),
        }
        vars(self).update(_memo_dataset=dataset, _memo_options=options)
        self._memo_cache  # noqa: B018  # here, so that workers find the memory and the hooks
        time.sleep(TICK / SECOND)  # files that were written just now can then be trusted

    @functools.cached_property
    def _memo_cache(self) -> Cache:
        hooks.install()
        options = self._memo_options
        return Cache(options["name"], options["max_memory"], options["directory"])

    def __len__(self) -> int:
        return len(self._memo_dataset)

    def __getitem__(self, index: Any) -> _T_co:
        sample: _T_co = self._memo_run(self._memo_dataset.__getitem__, index, (index,))
        return sample

    def __iter__(self) -> Iterator[_T_co]:
        if isinstance(self._memo_dataset, Iterable):
            yield from self._memo_dataset
            return
        with contextlib.suppress(IndexError):  # as Python iterates a class without __iter__
            yield from map(self.__getitem__, itertools.count())

    def _memo_run(
        self, fetch: Callable[[Any], Any], asked: object, indices: Iterable[object]
    ) -> Any:
        cache = self._memo_cache
        hooks.install()
        access = Access(cache, indices)
        token = ACCESS.set(access)
        try:
            result = fetch(asked)
        finally:
            ACCESS.reset(token)
            for ending in access.endings:
                ending()
        flags = cache.counters.flags
        if not flags[HAS_SPOKEN]:
            flags[ACCESSES] += len(indices) if isinstance(indices, Sized) else 1
            if flags[ACCESSES] >= min(self._memo_options["length"], _ENOUGH):
                flags[HAS_SPOKEN] = True
                warnings.warn(
                    f"CachedDataset has remembered nothing in {flags[ACCESSES]} samples of "
                    f"{type(self._memo_dataset).__name__}, so it saves no time. Put "
                    "@partition.cached on the function that reads and decodes a file.",
                    stacklevel=3,
                )
        return result

    def stats(self) -> Stats:
        """Return `hits`, `misses` and `bytes`, the same under `readers` for each, and `full`.

        Hits and misses are this object's and its workers'. The bytes are the machine's one copy.
        """
        return self._memo_cache.stats()

    def __repr__(self) -> str:
        stats = self.stats()
        name = type(self._memo_dataset).__name__
        place = self._memo_options["directory"] or "memory"
        held = f"{readable(stats['bytes'])} in {place}{', full' * stats['full']}"
        readers = "".join(
            f"; {reader}: {each['hits']} hits, {each['misses']} misses"
            for reader, each in stats["readers"].items()
        )
        return f"CachedDataset({name}, {held}{readers})"

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__" and type(self).__getitem__ is CachedDataset.__getitem__:
            fetch = self._memo_dataset.__getitems__
            return fetch and (lambda indices: self._memo_run(fetch, indices, indices))
        if name.startswith(("__", "_memo_")):
            raise AttributeError(name)
        return getattr(self._memo_dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        if self._memo_is_own(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._memo_dataset, name, value)

    def __delattr__(self, name: str) -> None:
        if self._memo_is_own(name):
            object.__delattr__(self, name)
        else:
            delattr(self._memo_dataset, name)

    def _memo_is_own(self, name: str) -> bool:
        """Say whether a name is Python's, or one that a subclass has defined or set beforehand."""
        is_of_subclass = hasattr(type(self), name) and not hasattr(CachedDataset, name)
        is_early = "_memo_dataset" not in vars(self) or name in vars(self)
        return name.startswith("__") or is_of_subclass or is_early

    def __copy__(self) -> CachedDataset[_T_co]:
        twin = super().__copy__()
        # Or setting the copy's transform would set this one's too.
        vars(twin)["_memo_dataset"] = copy.copy(self._memo_dataset)
        return twin

    def _pack(self) -> dict[str, object]:
        if get_spawning_popen() is None:
            return self._memo_options
        return {**self._memo_options, "cache": self._memo_cache}

    def _unpack(self, values: dict[str, Any]) -> None:
        options = dict(values)
        vars(self)["_memo_options"] = options
        if "cache" in options:
            vars(self)["_memo_cache"] = options.pop("cache")
        elif options["directory"] is None:  # a directory need not be at hand until it is used
            self._memo_cache  # noqa: B018


def _absolute(directory: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(directory))
