"""A digest of objects that may refer to each other, in time linear in their size.

An object's digest is that of its parts' digests, so it does not matter whether equal parts are
one object or two. A part that is still being digested closes a cycle, and gets a number instead.
"""

from __future__ import annotations

import hashlib
import marshal
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from operator import length_hint
from pathlib import PurePath
from typing import Any

SCALARS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_CONTAINERS = (list, tuple, dict)
_MARSHAL = 2  # later versions also write down which objects are shared
_LONG, _RUN, _SMALL, _DEEPEST = 1 << 14, 1024, 256, 200_000


class Opaque(Exception):
    """Something that the value depends on cannot be looked into."""


class Raw(bytes):
    """A part that is already spelled as bytes."""


class Unordered(list[object]):
    """Parts whose order does not count, except for how cycles through them are numbered."""


class _Frame:
    __slots__ = ("cost", "is_bulk", "number", "parts", "spelled", "value")

    def __init__(self, value: object, parts: Iterator[object], is_bulk: bool) -> None:
        self.value, self.parts, self.is_bulk = value, parts, is_bulk
        self.spelled: list[bytes] = []
        self.cost, self.number = 1, 0

    def add(self, spelled: bytes, cost: int) -> None:
        self.spelled.append(spelled if len(spelled) < _SMALL else _hashed(spelled))
        self.cost += cost + len(spelled) // _SMALL
        if len(self.spelled) > _RUN and type(self.value) is not Unordered:
            self.spelled = [b"\5" + _hashed(b"".join(self.spelled))]

    def finish(self) -> bytes:
        if type(self.value) is Unordered:
            self.spelled.sort()
        return _hashed(b"".join([b"\4%d:" % self.number, *self.spelled]))


class Graph:
    """`parts_of` says what a value consists of, unless it is a scalar, path, list, tuple or dict.

    `words` gains each text that is met outside of long containers.
    """

    def __init__(self, parts_of: Callable[[Any], Iterable[object]]) -> None:
        self.words: set[str] = set()
        self._parts_of, self._cycles = parts_of, 0
        self._done: dict[int, tuple[bytes, object]] = {}  # with the value, lest its id be reused
        self._open: dict[int, _Frame] = {}

    def digest(self, root: object) -> bytes:
        stack = [_Frame(None, iter([root]), False)]
        while True:
            frame = stack[-1]
            for value in frame.parts:
                if (spelled := self._spell(value, frame.is_bulk)) is None:
                    if len(stack) > _DEEPEST:
                        raise Opaque("objects nested too deeply")
                    stack.append(self._enter(value, frame.is_bulk))
                    break
                frame.add(spelled, 1)
            else:
                spelled = stack.pop().finish()
                if not stack:
                    return spelled
                del self._open[id(frame.value)]
                # Remembering each small row of a long list would take as much memory as the list.
                if frame.cost > _SMALL or frame.number or type(frame.value) not in _CONTAINERS:
                    self._done[id(frame.value)] = spelled, frame.value
                stack[-1].add(spelled, frame.cost)

    def _spell(self, value: Any, is_bulk: bool) -> bytes | None:
        """Return the bytes that stand for a value, or None if its parts must be visited."""
        kind = type(value)
        if kind is Raw:
            return b"\2%d:%b" % (len(value), value)
        if kind in SCALARS and length_hint(value) < _LONG:
            if kind is str and not is_bulk:
                self.words.add(value)
            return marshal.dumps(value, _MARSHAL)
        if issubclass(kind, PurePath):
            return b"\6" + marshal.dumps(str(value), _MARSHAL)
        if id(value) in self._done:
            return self._done[id(value)][0]
        if frame := self._open.get(id(value)):
            if not frame.number:
                frame.number = self._cycles = self._cycles + 1
            return b"\3%d:" % frame.number
        if kind in _CONTAINERS and len(value) <= _SMALL:
            held = [*value, *value.values()] if kind is dict else value
            if _is_flat(held):
                if not is_bulk:
                    self.words.update(each for each in held if type(each) is str)
                return marshal.dumps(value, _MARSHAL)
        return None

    def _enter(self, value: Any, is_bulk: bool) -> _Frame:
        kind = type(value)
        is_long = kind in (*_CONTAINERS, Unordered) and len(value) > _SMALL
        frame = self._open[id(value)] = _Frame(value, self._parts(value), is_bulk or is_long)
        return frame

    def _parts(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if kind in SCALARS:
            yield Raw(_hashed(marshal.dumps(value, _MARSHAL)))
        elif kind is Unordered:
            yield from value
        elif kind in _CONTAINERS:
            yield _CONTAINERS.index(kind)
            for values in (value, value.values()) if kind is dict else (value,):
                yield from members(values) if len(value) > _SMALL else list(values)
        else:
            yield from self._parts_of(value)


def _hashed(content: bytes) -> bytes:
    return b"\1" + hashlib.sha256(content).digest()


def _is_flat(values: Collection[object]) -> bool:
    if not SCALARS.issuperset(map(type, values)):
        return False
    return max(map(length_hint, values), default=0) < _LONG


def members(values: Iterable[object]) -> Iterator[object]:
    """Yield the values as parts, with whole runs of scalars spelled at once."""
    values = iter(values)
    while run := list(islice(values, _RUN)):
        yield from [Raw(marshal.dumps(run, _MARSHAL))] if _is_flat(run) else run
