"""Tell apart a process's datasets over the same rows, so that ranks exchange the same one."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from partition._comm.collective import Collective

_built: dict[str, list[str]] = defaultdict(list)  # the loads so far, for each content


def load_name(load: Any) -> str:
    """Return where a function is written. What it closes over may rightly differ by rank."""
    while isinstance(load, partial):
        load = load.func
    name = getattr(load, "__qualname__", type(load).__qualname__)
    code = getattr(load, "__code__", None)
    return "none" if load is None else f"{name}, line {code.co_firstlineno}" if code else name


class Twin(NamedTuple):
    content: str
    load: str
    number: int  # among those with the same content and load

    @classmethod
    def register(cls, content: str, load: Any) -> Twin:
        _built[content].append(name := load_name(load))
        return cls(content, name, _built[content].count(name))

    @staticmethod
    def require_same(twin: Twin | None, ranks: Collective) -> None:
        pooled = ranks.all_gather(twin and sorted(_built[twin.content]))
        if twin is None or None in pooled:
            return
        ranks.require_equal({"source, its order and its columns": twin.content})
        # A rank may have built a dataset more than the others, and its numbers then say nothing.
        if all(theirs == pooled[0] for theirs in pooled):
            ranks.require_equal(
                {"dataset that is meant": f"number {twin.number} with load {twin.load}"}
            )
