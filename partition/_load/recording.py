"""Recording: all that the user's functions read during one rank's load."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from types import FunctionType
from typing import Any, TypeVar

from torch.utils.data import Dataset

from partition._disk.bytecode import imports_in
from partition._disk.key import unknown
from partition._memo import hooks
from partition._memo.reads import Reads, Recorder
from partition._memo.sameness import is_installed, reachable

_T = TypeVar("_T")
_END = object()
_COMPILED_READERS = ("cv2", "torchvision")


class Recording:
    """With `has_key`, the user answers for whatever cannot be named."""

    def __init__(self, has_key: bool) -> None:
        self.reads = Reads()
        self._has_key = has_key
        self._inodes: set[int] = set()

    def of(self, function: Callable[..., _T], yields: bool = False) -> Callable[..., Any]:
        """Return the function, recorded. One that `yields` may do its reading only later."""
        recorder = Recorder(self._inodes)
        _import_readers(function)

        def recorded(*arguments: object) -> object:
            hooks.install()  # for what the last call has imported
            made = recorder.call(self.reads, function, *arguments)
            is_lazy = yields and isinstance(made, Iterator | Dataset)
            return self.each_of(made, recorder) if is_lazy else made  # type: ignore[arg-type]

        return recorded

    def each_of(self, values: Iterable[_T], recorder: Recorder | None = None) -> Iterator[_T]:
        recorder = recorder or Recorder(self._inodes)
        iterator = recorder.call(self.reads, iter, values)
        while (value := recorder.call(self.reads, next, iterator, _END)) is not _END:
            yield value

    def apart(self, work: Callable[[Any], _T], task: object) -> tuple[_T, Reads]:
        """In a worker, return a task's result and what was read for it."""
        self.reads = Reads()
        return work(task), self.reads

    def sending(self, work: Callable[[Any], _T]) -> Callable[[Any], tuple[_T, Reads]]:
        """Return what a worker does, with what it has read for that."""

        def work_and_reads(task: object) -> tuple[_T, Reads]:
            self.reads = Reads()
            return work(task), self.reads

        return work_and_reads

    def received(self, sent: Generator[tuple[_T, Reads], None, None]) -> Generator[_T, None, None]:
        with closing(sent):
            for result, reads in sent:
                self.reads.update(reads)
                yield result

    def require_named(self) -> None:
        if self.reads.unnamed and not self._has_key:
            reason = f"something that it reads through {self.reads.unnamed}, and that has no name"
            raise unknown("load", reason)


def _import_readers(root: object) -> None:
    """Import what a function would import, so that its first call finds the hooks in place."""
    for function in reachable([root]):
        if type(function) is FunctionType and not is_installed(function):
            for module, _ in imports_in(function.__code__, None):
                if module.partition(".")[0] in _COMPILED_READERS:
                    with suppress(ImportError):
                        importlib.import_module(module)
