"""`cached`: a function of the user's own as a reader."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from partition._disk.fingerprint import full_fingerprint
from partition._disk.graph import Opaque
from partition._memo import codec
from partition._memo.access import ACCESS, Access, unhooked
from partition._memo.counters import HAS_SPOKEN, HITS, MISSES
from partition._memo.keys import Unkeyable, digest, identify, spell
from partition._memo.outline import outline
from partition._memo.reads import Reads, Recorder, is_recording
from partition._memo.sameness import Repeater, snapshot
from partition._system.generators import GeneratorStates

_P = ParamSpec("_P")
_T = TypeVar("_T")

_CHECKS = 4  # the calls that each process repeats
_PATIENCE = 8  # calls in a row that cannot be remembered, before it stops trying
_SLACK = 64 << 10  # bytes that a reader may read twice
# These show which file they read, so they are accused only of one that is not an argument.
_NEVER_AN_ARGUMENT = ("the network", "h5py", "netCDF4")


def cached(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a function a reader: inside a CachedDataset, it runs once for the same arguments.

    It takes plain values, such as paths and numbers, and must draw no random numbers. It runs again
    when its code, a value that it names or a file that it read has changed. Outside a
    CachedDataset it is a plain call.

    >>> cached(len)("path")
    4
    """
    if not callable(function):
        raise TypeError(f"cached takes a function, and got a {type(function).__name__}.")

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        access = ACCESS.get()
        if access is None or is_recording():
            return function(*args, **kwargs)
        result: _T = remembered.call(access, args, kwargs)
        return result

    remembered = _Remembered(function)
    return wrapper


class _Remembered:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = str(getattr(function, "__name__", type(function).__name__))
        self._outline: bytes | None = None
        self._fingerprint = ""
        self._checks = 0
        self._failures = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Remembered, (self._function,)

    @functools.cached_property
    def _recorder(self) -> Recorder:
        return Recorder()

    def call(self, access: Access, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache = access.cache
        run = functools.partial(self._function, *args, **kwargs)
        arguments = self._spell(args, kwargs)
        cache.counters.flags[HAS_SPOKEN] = True
        state = self._state() if self._failures < _PATIENCE else None
        if state is None:
            cache.counters.count(self._name, MISSES)
            return run()
        key = digest(f"{state} {arguments}")
        if (payload := cache.get(key)) is not None:
            with contextlib.suppress(Exception):  # its class may be gone
                result, observed = codec.decode(payload)
                if Reads.from_plain(observed).change() is None:
                    cache.counters.count(self._name, HITS)
                    return result
        cache.counters.count(self._name, MISSES)
        if not cache.has_room(0):
            return unhooked(run)
        reads = Reads()
        files = list(filter(os.path.isfile, _paths_in([args, kwargs])))
        generators = GeneratorStates.now()
        result = unhooked(lambda: self._recorder.call(reads, _after_stat, files, run))
        if GeneratorStates.now() != generators:
            self._check_repeats(run, result)
            self._fail("later random numbers depend on its use of the global generators", _PATIENCE)
            return result
        try:
            self._check_reads(reads, files)
            if self._state() != state:
                raise codec.Unstorable("it changes a global or closure value that it names")
            parts = _encode(result, reads)
        except codec.Unstorable as error:
            self._fail(str(error))
            return result
        self._failures = 0
        if self._checks < _CHECKS:
            self._check_repeats(run, codec.decode(np.concatenate(parts))[0])
            self._checks += 1
        if _is_settled(reads, access):
            cache.put(key, parts, self._name, replace=payload is not None)
        return result

    def _spell(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        try:
            return spell([args, kwargs])
        except Unkeyable as error:
            raise TypeError(
                f"The cached function {self._name} was given a {error}, and takes only plain "
                "values: paths, text, numbers, and tuples, lists and dicts of them. Pass it what "
                "it needs of that object. A method becomes a function, or a static method."
            ) from None

    def _state(self) -> str | None:
        """Return a digest of the function's code and of the values that it names."""
        now = outline(self._function)
        if now is None or now != self._outline:
            try:
                self._fingerprint = full_fingerprint(self._function)
            except Opaque as error:
                self._fail(f"it names {error}, whose changes cannot be seen", _PATIENCE)
                return None
            self._outline = now
        return self._fingerprint

    def _check_reads(self, reads: Reads, files: list[str]) -> None:
        """Compiled code and other programs may read the files that are arguments, and no more."""
        allowed = sum(os.path.getsize(path) * 3 // 2 + _SLACK for path in files)
        is_unnamed = reads.unnamed and (not files or reads.unnamed in _NEVER_AN_ARGUMENT)
        if is_unnamed or reads.unexplained > allowed + 128:
            reason = (
                f"it reads through {reads.unnamed or 'compiled code'} what cannot be watched. "
                "Pass it the path of each file that it reads"
            )
            if reads.unnamed:  # later calls are watched less closely
                self._fail(reason, _PATIENCE)
            raise codec.Unstorable(reason)

    def _check_repeats(self, run: Callable[[], Any], result: object) -> None:
        field = unhooked(lambda: Repeater(self._function).difference(run, snapshot(result)))
        if field is not None:
            raise ValueError(
                f"The cached function {self._name} gave two results for the same arguments: "
                f"{field.replace('sample', 'result', 1)} differs. Remembering one would freeze "
                "it. Move what is random out of the function, into __getitem__."
            )

    def _fail(self, reason: str, count: int = 1) -> None:
        if self._failures < _PATIENCE <= self._failures + count:
            warnings.warn(
                f"The cached function {self._name} runs at every access: {reason}.", stacklevel=2
            )
        self._failures += count


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        yield from itertools.chain.from_iterable(map(_paths_in, members))


def _after_stat(files: list[str], run: Callable[[], _T]) -> _T:
    for path in files:
        os.stat(path)  # which the recording notes
    return run()


def _encode(result: object, reads: Reads) -> list[Any]:
    try:
        return codec.encode((result, reads.to_plain()), takes_records=True)
    except codec.Unstorable as error:
        raise codec.Unstorable(
            f"it returns {error}. Return arrays, tensors, decoded images and plain values"
        ) from None


def _is_settled(reads: Reads, access: Access) -> bool:
    try:
        is_old = all(identify(path).is_trustworthy(access.began) for path in reads.files)
    except (OSError, Unkeyable):
        return False
    return is_old and reads.change() is None
