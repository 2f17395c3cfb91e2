"""A digest of a value or a function, which changes when what it would compute may change.

Our own objects count by what a user can see of them, or by what they store in a pickle, so that
no private name enters a digest.
"""

from __future__ import annotations

import argparse
import contextlib
import copyreg
import dataclasses
import functools
import gc
import hashlib
import heapq
import importlib
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from partition._disk.arrays import parts_of_array
from partition._disk.bytecode import Import, Read, code_digest, codes_in, imports_in, reads_in
from partition._disk.graph import SCALARS, Graph, Opaque, Raw, Unordered
from partition._disk.modules import SCRIPT, Module, Watch
from partition._order.fold import Fold
from partition._sources.files import Files, catalog_of
from partition._sources.tables import Table, reader_of
from partition._store.schema import kinds_in, to_plain
from partition._store.store import Store
from partition._system.pickles import Stored
from partition._system.stamps import LocalFile

_SPECIAL_MEMBERS = ("__call__", "__getitem__", "__new__", "__pydantic_fields__")
# A cache, and the function behind the annotations, which closes over the class's whole namespace.
_IGNORED = ("_abc_impl", "__annotate__", "__annotate_func__")
_EVALUATORS = ("eval", "exec", "globals")
_FEW = 256
_DISPATCHER = functools.singledispatch(id).__code__  # type: ignore[attr-defined]
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


class Facts(NamedTuple):
    """Stands for an object of ours that holds open files or mapped memory."""

    facts: object


class Walk:
    """One visit to a value and to all that it leads to, which tells `watch` of the modules met.

    Without `follows_names`, a function or class is not followed to the globals that it names.
    """

    def __init__(self, watch: Watch, *, follows_names: bool = True) -> None:
        self.gaps: list[str] = []  # what could not be looked into
        self.files: set[LocalFile] = set()
        self.imported: set[str] = set()  # submodules that only this visit has imported
        self.may_reach_any_module = False
        self.spelled: dict[str, object] = {}  # libraries' plain attributes that the code reads
        self.searched: list[Module] = []  # in which the code looks up globals by their names
        self._watch = watch
        self._follows_names = follows_names
        self._graph = Graph(self._parts)
        # What has a name is digested apart and in the order of the names, so that the order in
        # which a set leads to it does not matter.
        self._named: list[tuple[tuple[object, ...], Iterable[object]]] = []
        self._namesakes = Counter[tuple[str, ...]]()
        # Code can take any attribute of a module that it holds as a value. Those count whose
        # name is among the words, which are the names and short texts that the visit has met.
        self.held: dict[int, Module] = {}
        self.words = self._graph.words

    def whole_digest(self, value: object) -> str:
        """Return the digest, or raise Opaque if it would have gaps."""
        digest = self.digest(value)
        if self.gaps:
            raise Opaque(self.gaps[0])
        return digest

    def digest(self, value: object) -> str:
        digest = hashlib.sha256(self._graph.digest(value))
        taken: set[tuple[int, str]] = set()
        while True:
            while self._named:
                name, parts = heapq.heappop(self._named)
                digest.update(self._graph.digest([name, *parts]))
            for key, module in self.held.items():
                for word in self.words.intersection(module.scope):
                    if (key, word) not in taken and not word.startswith("__"):
                        taken.add((key, word))
                        self._defer((module.name, word), [module.scope[word]])
            if not self._named:
                break
        if self.may_reach_any_module:
            for word in {each.strip(".") for each in self.words}:
                found = Module.named(word) if word.replace(".", "_").isidentifier() else None
                if found and found.name != SCRIPT and self._watch.library(found) is None:
                    self._watch.add_with_submodules(found)
        return digest.hexdigest()

    def _label(self, *name: str) -> tuple[object, ...]:
        """Number what shares a name, as the contents of two files that were run by path can."""
        self._namesakes[name] += 1
        return *name, self._namesakes[name]

    def _defer(self, name: tuple[str, ...], parts: Iterable[object]) -> tuple[object, ...]:
        heapq.heappush(self._named, (label := self._label(*name), parts))
        return label

    def _parts(self, value: Any) -> Iterable[object]:
        value = unhooked(value)
        kind = type(value)
        if kind is FunctionType and value.__code__ is _DISPATCHER:  # whose cache comes and goes
            return ["singledispatch", dict(value.registry)]
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return ["module", self._hold(Module.of(vars(value)))]
        if issubclass(kind, set | frozenset):
            return [kind, getattr(value, "__dict__", None), _in_order(value)]
        if kind is MappingProxyType:
            return ["proxy", dict(value)]
        if kind is CodeType:
            return ["code", code_digest(value)]
        if kind is LocalFile:
            self.files.add(value)
            return ["file", os.path.abspath(value.path), value.size, value.modified]
        if kind is Store:
            return self._store(value)
        if kind is Facts:
            return ["ours", value.facts]
        if issubclass(kind, Stored):
            return self._ours(value)
        if (inner := _wrapped(value)) is not None:
            return [kind, *inner]
        return parts_of_array(value) or self._pickled(value)

    def _ours(self, value: Any) -> list[object]:
        kind = type(value)
        others = {name: held for name, held in vars(value).items() if name not in value._packed}
        if isinstance(value, Table):
            return [kind, reader_of(value).cache_identity(), others]
        if isinstance(value, Files):
            return [kind, catalog_of(value).cache_identity(), others]
        if isinstance(value, Fold):
            return [kind, repr(value), value.indices, value.is_padding]
        _, *parts = value.__reduce_ex__(4)
        return ["stored", *parts]

    def _store(self, store: Store) -> Iterator[object]:
        if "pickle" in kinds_in(store.schema):  # equal objects can have other pickles
            for start in range(0, len(store), _FEW):
                samples = store.take(slice(start, start + _FEW)).samples()
                yield Raw(Graph(self._parts).digest(samples))
        else:
            yield to_plain(store.schema)
            yield Raw(store.digest())

    def _pickled(self, value: object) -> list[object]:
        """Return what pickle would rebuild the value from."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            parts = reducer(value) if reducer else value.__reduce_ex__(4)
            if not isinstance(parts, str):
                return [kind, *(list(p) if isinstance(p, Iterator) else p for p in parts)]
        except Exception:
            if isinstance(value, os.PathLike):
                return ["path", os.fspath(value)]
            self.gaps.append(f"a {kind.__name__} object")
            return [kind]
        module = self._meet(_module_of(value))
        # np.frompyfunc keeps its function where only the garbage collector sees it.
        inner = gc.get_referents(value) if kind is np.ufunc else []
        return [module.name, parts, [each for each in inner if callable(each)]]

    def _meet(self, module: Module) -> Module:
        # A script imports the model too, and all else that has no bearing on the samples.
        self._watch.add(module, with_imports=module.name != SCRIPT)
        return module

    def _hold(self, module: Module) -> tuple[object, ...]:
        self._watch.add_with_submodules(module)
        self._take_named_attributes(module)
        return self._label(module.name)

    def _take_named_attributes(self, module: Module) -> None:
        if self._follows_names and self._watch.library(module) is None:
            self.held[id(module.scope)] = module

    def _class(self, kind: type) -> Iterable[object]:
        module, name = self._meet(_module_of(kind)), kind.__qualname__
        if module.name.startswith("partition."):
            return ["class", self._own_name(name)]
        is_named, is_own = module.scope.get(name) is kind, self._watch.library(module) is None
        if is_named and is_own and self._follows_names:
            return self._defer((module.name, name), self._members(kind))
        # A class that a call made is known by its content, whichever module it claims.
        is_made = "<" in name or name.partition(".")[0] not in module.scope
        has_code = FunctionType in map(type, vars(kind).values())
        if not is_named and (is_own or (is_made and has_code)):
            return self._members(kind)
        return ["class", module.name, name]

    def _own_name(self, name: str) -> str:
        return name

    def _members(self, kind: type) -> Iterator[object]:
        yield from (kind.__qualname__, kind.__bases__, type(kind), _field_types(kind))
        for name, member in list(vars(kind).items()):
            is_code = type(member) is FunctionType or name in _SPECIAL_MEMBERS
            is_slot = type(member) in (MemberDescriptorType, GetSetDescriptorType)
            if name not in _IGNORED and not is_slot and (is_code or not name.startswith("__")):
                yield from (name, member)

    def _function(self, function: FunctionType) -> Iterable[object]:
        module, name = self._meet(Module.of(function.__globals__)), function.__qualname__
        if module.name.startswith("partition.") and "<" not in name:
            return ["function", name]  # its code changes from release to release
        is_followed = self._follows_names and self._watch.library(module) is None
        parts = self._definition(function, module if is_followed else None)
        is_named = is_followed and module.scope.get(name) is function
        return self._defer((module.name, name), parts) if is_named else parts

    def _definition(self, function: FunctionType, module: Module | None) -> Iterator[object]:
        code, enclosed = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                enclosed[name] = cell.cell_contents
        yield from (function.__name__, code, function.__defaults__, function.__kwdefaults__)
        if module is not None:
            yield vars(function)
            for statement in imports_in(code, module.scope.get("__package__")):
                yield list(self._import(statement))
            self._note_words(code, module)
            reads = dict.fromkeys(reads_in(code))
            for read in reads:
                scope = module.scope if read.is_global else enclosed
                if read.name in scope:
                    yield from (read.name, self._read(scope[read.name], read))
                    self.spelled.update(setting_in(scope[read.name], read, self._is_library))
                elif read.name in _EVALUATORS:
                    self._hold(module)
                    self.may_reach_any_module = True
            for read in reads:
                if not read.is_global:
                    enclosed.pop(read.name, None)
        yield enclosed

    def _is_library(self, module: ModuleType) -> bool:
        return self._watch.library(Module.of(vars(module))) is not None

    def _note_words(self, code: CodeType, module: Module) -> None:
        for inner in codes_in(code):
            names = set(inner.co_names)
            self.words |= names
            for constant in inner.co_consts:
                held = constant if type(constant) in (tuple, frozenset) else [constant]
                self.words.update(each for each in held if type(each) is str)
            if names & {"import_module", "__import__"} or names >= {"sys", "modules"}:
                self.may_reach_any_module = True
            if "globals" in names or names >= {"modules", "__name__"}:
                self.searched.append(module)

    def _read(self, value: object, read: Read) -> object:
        """Return the part of a value that is read, so that `args.size` leaves out `args.lr`."""
        for is_attribute, key in read.steps:
            fields = self._fields(value) if is_attribute else value if type(value) is dict else {}
            if key not in fields:
                break
            value = fields[key]
        return value

    def _fields(self, value: object) -> Mapping[str, object]:
        """Return the attributes that can be read without running any code."""
        kind = type(value)
        if kind is ModuleType and self._watch.library(module := Module.of(vars(value))) is None:
            self._watch.add(module, with_imports=False)
            return module.scope
        if kind in (argparse.Namespace, SimpleNamespace):
            return dict(vars(value))
        if dataclasses.is_dataclass(kind) and type(kind.__getattribute__) is not FunctionType:
            held = getattr(value, "__dict__", {})
            return {k: v for k, v in held.items() if not hasattr(getattr(kind, k, 0), "__set__")}
        return {}

    def _import(self, statement: Import) -> Iterator[object]:
        """Yield what an import inside a function gives it. Only the user's modules are run."""
        name, taken = statement
        if (module := Module.named(name)) is None:
            return
        self._watch.add(module, with_imports=not taken and name != SCRIPT)
        if self._watch.library(module) is not None:
            return
        with contextlib.suppress(Exception):  # `load` will meet the same, if it comes that far
            imported = importlib.import_module(name)
            if not taken:
                for each in (imported, sys.modules[name.partition(".")[0]]):
                    self._take_named_attributes(Module.of(vars(each)))
            before = set(sys.modules)
            __import__(name, fromlist=taken)
            self.imported |= sys.modules.keys() - before
            yield from (getattr(imported, each) for each in taken)


def setting_in(
    value: object, read: Read, is_library: Callable[[ModuleType], bool]
) -> dict[str, object]:
    """Return the plain attribute of a library that is read, such as `sys.argv`, by its name."""
    for is_attribute, key in read.steps:
        if not (is_attribute and isinstance(value, ModuleType) and key in vars(value)):
            break
        module, value = value, vars(value)[key]
        if is_plain_setting(value) and value is not sys.path and is_library(module):
            return {f"{module.__name__}.{key}": value}
    return {}


def is_plain_setting(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return SCALARS.issuperset(map(type, value.values() if type(value) is dict else value))
    return type(value) in SCALARS


def unhooked(value: Any) -> object:
    """Return the function that a wrapper of ours stands in for, since both give the same."""
    kind = type(value)
    if kind is FunctionType:
        is_ours = value.__code__.co_filename.startswith(_PACKAGE)
    else:
        is_ours = str(kind.__module__).startswith("partition._memo.")
        is_ours = is_ours and "__call__" in vars(kind)
    return getattr(value, "__wrapped__", value) if is_ours else value


def _module_of(value: object) -> Module:
    name = str(getattr(value, "__module__", None))
    module = sys.modules.get(name)
    return Module.of(vars(module)) if hasattr(module, "__dict__") else Module(name)


def _field_types(kind: type) -> dict[str, str]:
    """Name the types that a class's fields are annotated with, since code may cast by them."""
    try:
        types = inspect.get_annotations(kind)
    except Exception:  # evaluated only now, since Python 3.14
        return {}
    return {name: repr(each) for name, each in types.items() if type(each) in (type, str)}


def _wrapped(value: Any) -> list[object] | None:
    """Return what a method or a decorator's result calls, which its pickle would only name."""
    kind = type(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, property):
        return [value.fget, value.fset]
    if issubclass(kind, functools.cached_property):
        return [value.func]
    if issubclass(kind, staticmethod | classmethod) or hasattr(kind, "cache_info"):
        return [value.__wrapped__] if hasattr(value, "__wrapped__") else None
    return None


def _in_order(values: Any) -> list[object]:
    """Sort a set's members by what they hold, since its own order differs between processes."""
    if SCALARS.issuperset(map(type, values)):
        return sorted(values, key=ascii)

    def outline(value: object) -> str:
        held = value if type(value) is tuple else getattr(value, "__dict__", {}).values()
        return ascii([each for each in held if type(each) in SCALARS])

    return Unordered(sorted(values, key=outline))
