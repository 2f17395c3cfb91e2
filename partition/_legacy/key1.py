"""The digest by which release 9c5761a named its entries, in format 1.

It misses some changes, and visits an object once for each path to it.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from partition._disk.bytecode import codes_in
from partition._disk.fingerprint import unhooked
from partition._disk.graph import Opaque
from partition._legacy.key2 import RELEASED_NAMES, fold_state
from partition._order.fold import Fold
from partition._store.encoding import as_array
from partition._system.pickles import Stored

_SPELLED = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
}
# Steps that a digest may take: about a minute's worth, and more for each new thing met.
_STEPS, _STEPS_EACH = 10_000_000, 20


def released_fingerprint(
    value: object, hidden: Collection[str] = (), has_facts: bool = False
) -> str:
    """Return the digest, or raise Opaque. The modules in `hidden` count as not yet imported."""
    try:
        return _Walk(_Visit(hidden, has_facts)).of(value)
    except RecursionError:
        raise Opaque("objects nested too deeply") from None


@dataclass
class _Visit:
    hidden: Collection[str]
    has_facts: bool
    seen: set[int] = field(default_factory=set)
    steps: int = 0  # spent on objects that were met before, less an allowance for each new one

    def count(self, value: Any) -> None:
        """End a visit that keeps coming back to the same objects."""
        steps = 5
        if issubclass(type(value), list | tuple | dict | set | frozenset):
            steps += len(value)
        elif issubclass(type(value), np.ndarray | torch.Tensor):
            steps += value.nbytes >> 9
        self.steps += steps if id(value) in self.seen else -_STEPS_EACH * steps
        self.seen.add(id(value))
        if self.steps > _STEPS:
            raise Opaque("objects that refer to each other in too many ways")


class _Walk:
    def __init__(self, visit: _Visit) -> None:
        self.digest = hashlib.sha256()
        self._visit = visit
        self._open: dict[int, int] = {}  # what is being walked, to cut cycles
        self._done: set[Any] = set()  # functions and classes, which many others refer to

    def of(self, value: object) -> str:
        walk = _Walk(self._visit)
        walk.add(value)
        return walk.digest.hexdigest()

    def _say(self, text: str) -> None:
        self.digest.update(f"{len(text)}:{text}".encode("utf-8", "surrogatepass"))

    def add(self, value: object) -> None:
        value = unhooked(value)
        kind = type(value)
        if kind in _SPELLED:
            self._say(ascii(value))
        elif id(value) in self._open:
            self._say(f"cycle {self._open[id(value)]}")
        elif isinstance(value, types.FunctionType | type) and value in self._done:
            self._say(f"again {_name(value)[1]} {self.of(getattr(value, '__code__', None))}")
        else:
            self._visit.count(value)
            self._open[id(value)] = len(self._open)
            self._say(f"({_name(kind)[1] if _is_ours(kind) else kind.__name__}")
            for part in self._parts(value):
                self.add(part)
            self._say(")")
            del self._open[id(value)]

    def _parts(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if kind in (list, tuple):
            return value  # type: ignore[no-any-return]
        if kind in (dict, types.MappingProxyType):
            return value.items()  # type: ignore[no-any-return]
        if isinstance(value, set | frozenset):  # their order differs between processes
            return sorted(map(self.of, value))
        if isinstance(value, np.ndarray | torch.Tensor):
            return self._array(value)
        if isinstance(value, os.PathLike):
            return [os.fspath(value)]
        if isinstance(value, types.ModuleType):
            return [value.__name__, _version(value.__name__)]
        if isinstance(value, types.CodeType):
            return (
                value.co_code,
                value.co_consts,
                value.co_names,
                getattr(value, "co_exceptiontable", b""),
            )
        if isinstance(value, types.FunctionType):
            if not value.__closure__ and "<" not in value.__qualname__:
                self._done.add(value)
            return _function(value, self._visit.hidden)
        if isinstance(value, type):
            self._done.add(value)
            return _class(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, staticmethod | classmethod) or hasattr(kind, "cache_info"):
            return [value.__wrapped__]
        if kind is Fold:
            state = fold_state(value, self._visit.has_facts)
            return [kind, copyreg.__newobj__, (kind,), state, None, None]  # type: ignore[attr-defined]
        if issubclass(kind, Stored):
            raise Opaque("readers and records that no longer exist")
        return _pickled(value)

    def _array(self, array: Any) -> Iterator[object]:
        yield str(array.dtype), tuple(array.shape)
        array = array.reshape(1) if array.ndim == 0 else array
        step = max(1, (4 << 20) * len(array) // max(1, array.nbytes))
        for start in range(0, len(array), step):
            part = array[start : start + step]
            if isinstance(part, torch.Tensor):
                self.digest.update(as_array(part)[0].tobytes())
            elif part.dtype.hasobject:
                yield part.tolist()
            else:
                self.digest.update(part.tobytes())


def _is_ours(kind: Any) -> bool:
    return str(kind.__module__).startswith("partition.") and kind.__qualname__ in RELEASED_NAMES


def _name(kind: Any) -> tuple[str, ...]:
    if _is_ours(kind):
        return tuple(RELEASED_NAMES[kind.__qualname__].rsplit(".", 1))
    return kind.__module__, kind.__qualname__


def _version(module: str) -> str:
    return str(getattr(sys.modules.get(module.partition(".")[0]), "__version__", ""))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [
        paths["stdlib"],
        paths["purelib"],
        *site.getsitepackages(),
        site.getusersitepackages(),
    ]
    return tuple(os.path.join(folder, "") for folder in folders)


def _is_library(module: str | None) -> bool:
    """Whether a module is installed and versioned, so that its code need not be read."""
    top = (module or "").partition(".")[0]
    if top in sys.stdlib_module_names or top == "partition":
        return True
    path = getattr(sys.modules.get(top), "__file__", None) or ""
    return path.startswith(_library_folders())


def _function(function: types.FunctionType, hidden: Collection[str]) -> Iterator[object]:
    code, scope = function.__code__, function.__globals__
    yield code, function.__defaults__, function.__kwdefaults__
    used = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            used.append(cell.cell_contents)
    if _is_library(scope.get("__name__")):
        yield from (function.__qualname__, _version(scope["__name__"]), used)
        return
    for inner in codes_in(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                used.append(scope[step.argval])
            elif step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):
                    name = "." * steps[at - 2].argval + step.argval
                    used.append(importlib.import_module(name, scope.get("__package__")))
    names = sorted({name for inner in codes_in(code) for name in inner.co_names})
    for value in used:  # grows, as the user's own modules give up what is used of them
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            known = (name for name in names if f"{value.__name__}.{name}" not in hidden)
            held = [vars(value)[name] for name in known if name in vars(value)]
            used += [each for each in held if not any(each is other for other in used)]
    yield from (vars(function), used)


def _class(kind: type) -> Iterator[object]:
    if _is_library(kind.__module__):
        yield (*_name(kind), _version(kind.__module__))
        return
    yield kind.__qualname__, kind.__bases__
    for name, member in vars(kind).items():
        is_code = isinstance(member, types.FunctionType)
        is_slot = isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)
        if name not in _BOOKKEEPING and not is_slot and (is_code or not name.startswith("__")):
            yield name, member


def _pickled(value: object) -> list[object]:
    """Return what pickle would rebuild the value from."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        raise Opaque(f"a {type(value).__name__} object") from None
    if isinstance(parts, str):
        module = getattr(value, "__module__", None) or ""
        return [module, parts, _version(module)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts)]
