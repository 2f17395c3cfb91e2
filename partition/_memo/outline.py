"""A quick sign of whether anything that a function names has changed.

A fingerprint takes half a millisecond, which is too long for every call. An outline takes a few
microseconds, holds within one process only, and changes at least whenever the fingerprint would.
"""

from __future__ import annotations

import argparse
import hashlib
import pickle
import sys
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from partition._disk.bytecode import Read, codes_in, imports_in, reads_in
from partition._disk.fingerprint import setting_in
from partition._disk.modules import Module, Watch

_NAMESPACES = (argparse.Namespace, SimpleNamespace, ModuleType)
_IMPORTERS = frozenset({"import_module", "__import__", "modules"})


def outline(function: object) -> str | None:
    """Return None where only a fingerprint can tell."""
    digest = hashlib.sha256()
    try:
        _Outliner(SimpleNamespace(write=digest.update), protocol=5).dump([function, sys.argv])
    except Exception:
        return None
    return digest.hexdigest()


class _Outliner(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is int:
            return NotImplemented
        if kind is FunctionType:
            return int, (id(value.__code__),), _named_by(value)
        if kind is ModuleType and _is_own(value.__name__, vars(value).get("__file__")):
            raise pickle.PicklingError("any of its attributes may be read")
        if kind is ModuleType:
            return int, (id(value),)
        if isinstance(value, type):
            return _class(value)
        if kind is torch.Tensor:
            return int, (), [value.numpy(force=True)]
        if kind is property:
            return int, (), [value.fget]
        if kind in (staticmethod, classmethod) or hasattr(kind, "cache_info"):
            return int, (), [value.__wrapped__]
        return NotImplemented


def _class(kind: type) -> tuple[object, ...]:
    module = Module.named(kind.__module__) if kind.__module__ != "builtins" else None
    if module is None or not _is_own(module.name, module.path):
        return int, (id(kind),)
    members = {
        name: member
        for name, member in vars(kind).items()
        if type(member) is FunctionType or not name.startswith(("__", "_abc_"))
    }
    return int, (id(kind),), [members, kind.__bases__]


def _named_by(function: FunctionType) -> list[object]:
    scope, code = function.__globals__, function.__code__
    if str(scope.get("__name__")).startswith("partition."):
        return [getattr(function, "__wrapped__", None)]
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    enclosed = dict(zip(code.co_freevars, cells, strict=True))
    if not _is_own(scope.get("__name__"), scope.get("__file__")):
        return [enclosed]
    named: list[object] = [function.__defaults__, function.__kwdefaults__, vars(function)]
    for read in _reads(code, scope.get("__package__")):
        value = (scope if read.is_global else enclosed).get(read.name)
        named += _part_of(value, read), setting_in(value, read, bool)
    return named


def _part_of(value: Any, read: Read) -> object:
    """Return the part that is read, so that `args.size` leaves out `args.step`."""
    for is_attribute, key in read.steps:
        if type(value) not in (_NAMESPACES if is_attribute else (dict,)):
            break
        if type(value) is ModuleType and not _is_own(value.__name__, vars(value).get("__file__")):
            break
        fields = vars(value) if is_attribute else value
        if key not in fields:
            break
        value = fields[key]
    return value


@cache
def _reads(code: CodeType, package: str | None) -> tuple[Read, ...]:
    reads = tuple(dict.fromkeys(reads_in(code)))
    imported = filter(None, (Module.named(each.module) for each in imports_in(code, package)))
    is_open_ended = any(read.name in ("eval", "exec", "globals") for read in reads)
    is_open_ended |= any(_IMPORTERS.intersection(inner.co_names) for inner in codes_in(code))
    if is_open_ended or any(_is_own(module.name, module.path) for module in imported):
        raise pickle.PicklingError("it reads names that its code does not spell")
    return reads


@cache
def _is_own(name: str, path: str | None) -> bool:
    return Watch().library(Module.of({"__name__": name, "__file__": path})) is None
