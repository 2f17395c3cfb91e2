"""Putting the readers' hooks in place, so that every name for a reader leads to its hook."""

from __future__ import annotations

import copyreg
import functools
import gc
import importlib
import inspect
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from partition._memo.access import ACCESS, Call
from partition._memo.readers import READERS, Hooked
from partition._memo.reads import is_recording, reading

_waiting = list(READERS)
_natives: dict[int, _Native] = {}
_locks: dict[int, threading.RLock] = {}
_modules = [0, 0]  # how many there were at the last look, by `only_openers`


def install(*, only_openers: bool = False) -> None:
    """Hook the readers of the libraries that have been imported since the last call.

    A record of reads needs `only_openers`: those whose compiled code opens a file.
    """
    if len(sys.modules) == _modules[only_openers]:
        return
    with _locks.setdefault(os.getpid(), threading.RLock()):
        count, known = len(sys.modules), len(_natives)
        for reader in list(_waiting):
            library = sys.modules.get(reader.library)
            if library is None or (only_openers and not reader.opens_natively):
                continue
            if getattr(getattr(library, "__spec__", None), "_initializing", False):
                count = 0  # look again when it is whole
                continue
            _waiting.remove(reader)
            _hook(reader)
        if len(_natives) > known:
            _rebind()
        _modules[only_openers] = count


def _hook(reader: Hooked) -> None:
    package = sys.modules[reader.library.partition(".")[0]]
    version = str(getattr(package, "__version__", ""))
    major = re.match(r"\d+", version)
    if reader.majors is not None and not (major and int(major[0]) in reader.majors):
        return
    holder, _, name = reader.target.rpartition(".")
    try:
        importlib.import_module(reader.target.partition(":")[0])
        owner = pkgutil.resolve_name(holder) if ":" in holder else None
        original = pkgutil.resolve_name(reader.target)
    except (ImportError, AttributeError):
        return
    # Two builds of one version can hold different codecs.
    build = f"{reader.target} {version} {getattr(package, '__file__', '')}"
    if type(original) is BuiltinFunctionType:
        hook = _hooked(reader, build, original.__call__)  # which _rebind does not take for a name
        _natives[id(original)] = _Native(reader.target, original, hook)
    elif not getattr(original, "__globals__", {}).get("__name__", "").startswith(package.__name__):
        return  # the program has put something of its own there
    elif owner is not None:
        setattr(owner, name, functools.wraps(original)(_hooked(reader, build, original)))
    elif original.__closure__ is None:
        _redirect(original, functools.partial(_hooked, reader, build))


def _hooked(reader: Hooked, build: str, original: Callable[..., object]) -> Callable[..., object]:
    def hook(*args: object, **kwargs: object) -> object:
        if is_recording():  # the entry of `load` or of a cached function must name every file
            given = [*args[:2], *kwargs.values()] if reader.opens_natively else []
            for path in given:
                if isinstance(path, str | bytes | os.PathLike):
                    with reading(path):
                        return original(*args, **kwargs)
        elif (access := ACCESS.get()) is not None:
            return reader.handle(Call(access, reader.name, build, original, args, kwargs))
        return original(*args, **kwargs)

    return hook


def _redirect(function: FunctionType, make_hook: Callable[[FunctionType], object]) -> None:
    """Give a function new code. It stays the same object, wherever it is held or pickled."""
    original = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    original.__qualname__ = function.__qualname__
    vars(original).update(vars(function))
    vars(function).update(__signature__=inspect.signature(function), __wrapped__=original)
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_hook": make_hook(original)}
    function.__code__ = _trampoline.__code__


def _trampoline(*args: object, _hook: Callable[..., object], **kwargs: object) -> object:
    return _hook(*args, **kwargs)


class _Native:
    """Stands in for a compiled function. Like it, it does not bind as a method."""

    __slots__ = ("__dict__", "_hook", "_original", "_target")

    def __init__(self, target: str, original: Any, hook: Callable[..., Any]) -> None:
        self._target = target
        self._original = original
        self._hook = hook
        vars(self).update(__name__=original.__name__, __qualname__=original.__qualname__)
        vars(self).update(__doc__=original.__doc__, __module__=target.partition(":")[0])

    @property
    def __wrapped__(self) -> Any:
        return self._original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._hook(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


def _rebind() -> None:
    """Replace the compiled readers wherever they are held, as after `from cv2 import imread`."""
    copyreg.pickle(BuiltinFunctionType, _reduce_builtin)
    originals = [each.__wrapped__ for each in _natives.values()]
    # The collector knows nothing of what gc.freeze() has put aside.
    names = {each.__name__ for each in originals}
    scopes = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    holders: list[object] = [scope for scope in scopes if not scope.keys().isdisjoint(names)]
    holders += gc.get_referrers(*originals)
    # Classes and functions own the dicts and tuples that hold their attributes and defaults.
    inner = [each for each in holders if type(each) is tuple or _is_of_class(each)]
    outer = gc.get_referrers(*inner) if inner else []
    owners = [each for each in outer if issubclass(type(each), type | FunctionType)]
    for holder in [*owners, *holders]:
        _replace_in(holder)


def _is_of_class(holder: object) -> bool:
    return type(holder) is dict and "__module__" in holder and "__name__" not in holder


def _replace_in(holder: Any) -> None:
    def swapped(value: object) -> object:
        return _natives.get(id(value), value)

    kind = type(holder)
    if kind is dict:
        found = [(key, value) for key, value in list(holder.items()) if id(value) in _natives]
        holder.update((key, swapped(value)) for key, value in found)
    elif kind is list:
        holder[:] = map(swapped, holder)
    elif kind is CellType:
        holder.cell_contents = swapped(holder.cell_contents)
    elif kind is FunctionType:
        holder.__defaults__ = holder.__defaults__ and tuple(map(swapped, holder.__defaults__))
    elif kind is staticmethod:
        holder.__init__(swapped(holder.__func__))
    elif kind is functools.partial:
        holder.__setstate__((swapped(holder.func), holder.args, holder.keywords, vars(holder)))
    elif issubclass(kind, type):
        for name, value in list(vars(holder).items()):
            if id(value) in _natives:
                type.__setattr__(holder, name, swapped(value))
    elif kind.__dictoffset__:
        _replace_in(object.__getattribute__(holder, "__dict__"))


def _reduce_builtin(function: BuiltinFunctionType) -> Any:
    """Let a compiled reader that is still held somewhere be pickled, though its name has moved."""
    native = _natives.get(id(function))
    return function.__reduce__() if native is None else (pkgutil.resolve_name, (native._target,))
