"""`cached`: a function of the user's own as a reader."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from partition._disk.graph import Opaque
from partition._disk.settings import fingerprint, switches
from partition._memo import codec
from partition._memo.access import ACCESS, Access, unhooked
from partition._memo.arena import Bytes
from partition._memo.cache import HAS_SPOKEN, HITS, MISSES
from partition._memo.keys import Unkeyable, digest, identify, spell
from partition._memo.observations import Reads, are_unchanged
from partition._memo.outline import outline
from partition._memo.reads import EVAL, NETWORK, PROGRAM, Recorder, is_recording
from partition._memo.repeats import Repeater, users_memos
from partition._memo.sameness import snapshot
from partition._system.generators import GeneratorStates

_P = ParamSpec("_P")
_T = TypeVar("_T")

_CHECKS = 4  # the calls that each process repeats
_PATIENCE = 8  # calls in a row that cannot be remembered, before it stops trying
_SLOW = 0.01  # seconds for a look at what it names, which every hit would pay
_SLACK = 64 << 10  # bytes that a reader may read twice
# Other compiled code may have read only the arguments. h5py and netCDF4 show which file they read.
_NO_ARGUMENT = (NETWORK, PROGRAM, EVAL, "h5py", "netCDF4")


def cached(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a function a reader: inside a CachedDataset, it runs once for the same arguments.

    It takes plain values, such as paths and numbers, and must draw no random numbers. It runs again
    when its code, a value that it names or a file that it read has changed. Outside a
    CachedDataset it is a plain call.

    >>> cached(len)("path")
    4
    """

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        access = ACCESS.get()
        if access is None or is_recording():
            return function(*args, **kwargs)
        return remembered.call(access, functools.partial(function, *args, **kwargs))

    remembered = _Remembered(function)
    return wrapper


class _Remembered(Generic[_T]):
    def __init__(self, function: Callable[..., _T]) -> None:
        self._function = function
        self._name = str(getattr(function, "__name__", type(function).__name__))
        self._known = "", ""  # an outline, and the full fingerprint that it stands for
        self._checks = 0
        self._failures = 0
        self._local = threading.local()  # for a recorder

    def __reduce__(self) -> tuple[object, ...]:
        return _Remembered, (self._function,)

    def call(self, access: Access, run: functools.partial[_T]) -> _T:
        cache = access.cache
        cache.counters.flags[HAS_SPOKEN] = True
        key = self._key(run)
        payload = None if key is None else cache.get(key)
        if payload is not None and (entry := _if_unchanged(payload)):
            cache.counters.count(self._name, HITS)
            # Once in a job, since another rank or job may have seen something that we do not.
            if not cache.counters.has_seen(digest(self._known[1])):
                self._check_repeats(run, codec.decode(payload)[0])
            result: _T = entry[0]
            return result
        cache.counters.count(self._name, MISSES)
        if key is None:
            return run()
        if not cache.has_room(0):
            return unhooked(run)
        result, reads = self._watch(run)
        if parts := self._encode(run, key, result, reads):
            self._failures = 0
            if self._checks < _CHECKS:
                self._check_repeats(run, codec.decode(np.concatenate(parts))[0])
                self._checks += 1
            if _is_settled(reads, access):
                cache.put(key, parts, self._name, replace=payload is not None)
        return result

    def _key(self, run: functools.partial[_T]) -> bytes | None:
        """Return a digest of the arguments, the code and the values that the code names."""
        try:
            arguments = spell([run.args, run.keywords])
        except Unkeyable as error:
            raise TypeError(
                f"The cached function {self._name} was given a {error}, and takes only plain "
                "values: paths, text, numbers, and tuples, lists and dicts of them. Pass it what "
                "it needs of that object. A method becomes a function, or a static method."
            ) from None
        if self._failures >= _PATIENCE:
            return None
        try:
            now = outline(self._function) or fingerprint(self._function)
            if now != self._known[0]:
                for memo in users_memos([self._function]):
                    raise Opaque(f"the memoised function {memo.__wrapped__.__name__}")
                self._known = now, fingerprint(self._function, with_modules=True)
        except Opaque as error:
            self._fail(f"it names {error}, whose changes cannot be seen", _PATIENCE)
            return None
        return digest(f"{self._known[1]} {switches()} {arguments}")

    def _watch(self, run: functools.partial[_T]) -> tuple[_T, Reads]:
        """Run it. Compiled code may read the arguments' files, and no more."""
        files = list(filter(os.path.isfile, _paths_in([run.args, run.keywords])))
        allowed = sum(os.path.getsize(path) * 3 // 2 + _SLACK for path in files)

        def watched() -> _T:
            for path in files:
                os.stat(path)  # which the recording notes
            return run()

        recorder = self._local.recorder = getattr(self._local, "recorder", None) or Recorder()
        generators = GeneratorStates.now()
        try:
            result = unhooked(lambda: recorder.call(watched))
        finally:
            reads = recorder.take()
        if GeneratorStates.now() != generators:
            self._check_repeats(run, result)
            self._fail("later random numbers depend on its use of the global generators", _PATIENCE)
        reads.unexplained = max(0, reads.unexplained - allowed - 128)
        if reads.unnamed and (reads.unexplained or not files or reads.unnamed in _NO_ARGUMENT):
            self._fail(_unwatched(reads.unnamed), _PATIENCE)
        return result, reads

    def _encode(
        self, run: functools.partial[_T], key: bytes, result: _T, reads: Reads
    ) -> list[Bytes] | None:
        """Return the entry, unless a hit would not be the same as this call."""
        start = time.thread_time()
        if self._key(run) != key:
            self._fail("it changes an argument, or a global or closure value that it names")
        elif time.thread_time() - start > _SLOW:
            self._fail("it names a large value. Look up what it needs outside, and pass that")
        elif reads.unexplained:
            self._fail(_unwatched("compiled code"))
        else:
            try:
                return codec.encode((result, reads.of_others()), takes_records=True)
            except codec.Unstorable as error:
                self._fail(
                    f"it returns {error}. Return arrays, tensors, plain values, and images that "
                    'are decoded, as by .convert("RGB")'
                )
        return None

    def _check_repeats(self, run: Callable[[], _T], result: object) -> None:
        field = unhooked(lambda: Repeater(self._function).difference(run, snapshot(result)))
        if field is not None:
            raise ValueError(
                f"The cached function {self._name} gave two results for the same arguments: "
                f"{field.replace('sample', 'result', 1)} differs. Remembering one would freeze "
                "it. Move what is random, or differs by rank, out of the function."
            )

    def _fail(self, reason: str, count: int = 1) -> None:
        if self._failures < _PATIENCE <= self._failures + count:
            message = f"The cached function {self._name} runs at every access: {reason}."
            warnings.warn(message, stacklevel=2)
        self._failures += count


def _unwatched(means: str) -> str:
    reason = f"it reads through {means} what cannot be watched"
    is_mendable = means not in (NETWORK, PROGRAM, EVAL)
    return f"{reason}. Pass it the path of each file that it reads" if is_mendable else reason


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(member)


def _if_unchanged(payload: Bytes) -> tuple[Any, object] | None:
    """Return the result and what was read for it, if all of that is as it was."""
    with contextlib.suppress(Exception):  # the result's class may be gone
        result, observed = codec.decode(payload)
        if are_unchanged(observed):
            return result, observed
    return None


def _is_settled(reads: Reads, access: Access) -> bool:
    try:
        is_old = all(identify(path).is_trustworthy(access.began) for path in reads.files)
    except (OSError, Unkeyable):
        return False
    return is_old and are_unchanged(reads.of_others())
