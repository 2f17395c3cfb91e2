"""One `dataset[i]`, and one reader's call in it: key -> get, or else the reader and put."""

from __future__ import annotations

import contextlib
import io
import operator
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import numpy as np

from partition._memo import codec
from partition._memo.arena import Bytes
from partition._memo.cache import HAS_SPOKEN, HITS, MISSES, Cache
from partition._memo.keys import Identity, digest, drop_buffer, identify, spell

_T = TypeVar("_T")


class Access:
    __slots__ = ("_is_first", "began", "cache", "encoded", "endings", "indices")

    def __init__(self, cache: Cache, indices: Iterable[object]) -> None:
        self.cache = cache
        self.indices = indices
        self.began = time.time_ns()
        self.encoded: tuple[int, ...] = ()  # the lengths of the bytes that it has made itself
        self.endings: tuple[Callable[[], None], ...] = ()  # what is to be done when it ends
        self._is_first: bool | None = None

    def is_first_visit(self, reader: str) -> bool:
        """Say whether these indices have never decoded bytes before, and note that they have."""
        if self._is_first is None:
            self._is_first = False
            with contextlib.suppress(TypeError):
                for key in [digest(f"visit {_spell_index(index)}") for index in self.indices]:
                    if self.cache.get_own(key) is None:
                        self.cache.put(key, [np.empty(0, np.uint8)], reader)
                        self._is_first = True
        return self._is_first


def _spell_index(index: object) -> str:
    return spell(operator.index(index) if isinstance(index, SupportsIndex) else index)


ACCESS: ContextVar[Access | None] = ContextVar("access", default=None)


def unhooked(call: Callable[[], _T]) -> _T:
    """Make a call as outside a CachedDataset, so that the readers that it calls store nothing."""
    token = ACCESS.set(None)
    try:
        return call()
    finally:
        ACCESS.reset(token)


class Request(NamedTuple):
    """A reader's source, and all else that decides its result. Paths are text, never bytes."""

    source: object
    arguments: object = ()
    most: int = 2**62  # the bytes in memory that are worth hashing
    moves: bool = True  # an open file is read from its position on, and left at another
    is_alone: Callable[[], bool] | None = None  # whether the source is all that the reader reads


class Call(NamedTuple):
    """A call of a hooked function, inside a CachedDataset."""

    access: Access
    reader: str
    build: str
    original: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.original(*self.args, **self.kwargs)


def remember(call: Call, request: Request | None) -> Any:
    """Return what the reader would, from the cache if it is there."""
    request = request or Request(None)
    stream = request.source if request.moves and isinstance(request.source, io.IOBase) else None
    if stream is not None:
        try:
            position = stream.tell()
        except (OSError, ValueError):
            request = Request(None)
        else:
            most = 0 if position else request.most
            request = request._replace(arguments=(position, request.arguments), most=most)
    lookup = Lookup(call, request)
    if lookup.payload is not None:
        result, end = codec.decode(lookup.payload)
        if stream is not None:
            stream.seek(end)
        return result
    may_keep = lookup.may_keep()
    result = unhooked(call.run)
    if may_keep and result is not None and lookup.is_unchanged():
        with contextlib.suppress(codec.Unstorable):
            lookup.keep(codec.encode((result, None if stream is None else stream.tell())))
    return result


class Lookup:
    """The look for one request's entry. `payload` is None if there is none."""

    def __init__(self, call: Call, request: Request, to_read: bool = False) -> None:
        access, reader = call.access, call.reader
        self.payload: Bytes | None = None
        self._access = access
        self._reader = reader
        self._request = request
        self._identity: Identity | None = None
        try:
            identity = identify(request.source, request.most)
            self._key = digest(f"{call.build} {identity.facts} {spell(request.arguments)}")
        except Exception:  # what is wrong with the source is for the reader to say
            pass
        else:
            self._identity = identity
            self.payload = access.cache.get(self._key, to_read)
        counters = access.cache.counters
        counters.count(reader, MISSES if self.payload is None else HITS)
        if self.payload is not None:
            counters.flags[HAS_SPOKEN] = True

    def may_keep(self, size: int = 0) -> bool:
        """Say whether a result of about this size may be stored. Ask before the reader runs."""
        identity, access = self._identity, self._access
        if identity is None:
            return False
        if not access.cache.has_room(size):
            access.cache.counters.flags[HAS_SPOKEN] = True
            return False
        if identity.file is None:
            # Bytes that an augmentation has made must not fill the cache.
            if identity.size in access.encoded:
                return False
            return access.is_first_visit(self._reader) or access.cache.counters.has_seen(self._key)
        try:
            drop_buffer(self._request.source)
            return identity.is_trustworthy(access.began)
        except OSError:
            return False

    def is_unchanged(self) -> bool:
        """Say whether the source is still what it was. Ask after the reader has read it."""
        source, is_alone = self._request.source, self._request.is_alone
        with contextlib.suppress(Exception):
            is_same = identify(source, self._request.most) == self._identity
            return is_same and (is_alone is None or unhooked(is_alone))
        return False

    def keep(self, parts: list[Bytes]) -> None:
        self._access.cache.put(self._key, parts, self._reader)
        self._access.cache.counters.flags[HAS_SPOKEN] = True
