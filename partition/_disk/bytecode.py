"""What compiled code is, what it imports, and which outside names it reads."""

from __future__ import annotations

import dis
import hashlib
import importlib.util
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_IMPORT = dis.opmap["IMPORT_NAME"]
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ENCLOSED = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]  # what follows `from module import`


class Read(NamedTuple):
    """`config.sizes["x"]` is a read of `config`, with two steps."""

    name: str
    is_global: bool
    steps: tuple[tuple[bool, Any], ...]  # whether it is an attribute, and its name or key


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def code_digest(code: CodeType) -> str:
    """Return a digest of all that decides what the code does, which leaves out where it stands."""
    facts = (
        (code.co_code, getattr(code, "co_exceptiontable", b""), list(map(_spell, code.co_consts))),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
    )
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _spell(constant: object) -> object:
    if isinstance(constant, CodeType):
        return {"code": code_digest(constant)}
    return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def imports_in(code: CodeType, package: str | None) -> Iterator[Import]:
    for inner in codes_in(code):
        listed = _instructions(inner) if _IMPORT in inner.co_code[::2] else []
        for level, names, last in zip(listed, listed[1:], listed[2:], strict=False):
            if last.opcode == _IMPORT:
                try:
                    module = importlib.util.resolve_name("." * level.argval + last.argval, package)
                except ImportError:  # as it would be when run
                    continue
                yield Import(module, names.argval or ())


def reads_in(code: CodeType) -> Iterator[Read]:
    for inner in codes_in(code):
        listed = _instructions(inner)
        for at, first in enumerate(listed):
            if first.opname in _GLOBAL + _ENCLOSED:
                yield Read(first.argval, first.opname in _GLOBAL, tuple(_steps(listed, at + 1)))


def _steps(listed: list[dis.Instruction], at: int) -> Iterator[tuple[bool, object]]:
    while at + 1 < len(listed):
        this, following = listed[at : at + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield True, this.argval
            at += 1
        elif this.opname == "LOAD_CONST" and type(this.argval) is str and is_subscript:
            yield False, this.argval
            at += 2
        else:
            return
