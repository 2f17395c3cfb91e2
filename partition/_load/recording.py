"""Recording: all that the user's functions read during one rank's load."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import Dataset

from partition._disk.bytecode import imports_in
from partition._disk.key import unknown
from partition._memo import hooks
from partition._memo.observations import Reads
from partition._memo.reads import Recorder
from partition._memo.repeats import is_users, reachable

_T = TypeVar("_T")
_END = object()
_COMPILED_READERS = ("cv2", "torchvision")


class Recording:
    """With `has_key`, the user answers for whatever cannot be named."""

    def __init__(self, has_key: bool) -> None:
        self._has_key = has_key
        self._reads = Reads()
        self._recorders: list[Recorder] = []
        self._inodes: set[int] = set()

    @property
    def reads(self) -> Reads:
        """All that has been read so far. No call may be running."""
        for recorder in self._recorders:
            self._reads.update(recorder.take())
        return self._reads

    def _recorder(self) -> Recorder:
        recorder = Recorder(self._inodes, partial(hooks.install, only_openers=True), is_long=True)
        self._recorders.append(recorder)
        return recorder

    def of(self, function: Callable[..., _T], yields: bool = False) -> Callable[..., Any]:
        """Return the function, recorded. One that `yields` may do its reading only later."""
        recorder = self._recorder()
        _import_readers(function)
        if not yields:
            return partial(recorder.call, function)

        def recorded(*arguments: object) -> object:
            made = recorder.call(function, *arguments)
            is_lazy = isinstance(made, Iterator | Dataset)
            return self.each_of(made, recorder) if is_lazy else made  # type: ignore[arg-type]

        return recorded

    def each_of(self, values: Iterable[_T], recorder: Recorder | None = None) -> Iterator[_T]:
        recorder = recorder or self._recorder()
        iterator = recorder.call(iter, values)
        while (value := recorder.call(next, iterator, _END)) is not _END:
            yield value

    def apart(self, work: Callable[[Any], _T], task: object) -> tuple[_T, Reads]:
        """In a worker, return a task's result and what was read for it."""
        self._reads = Reads()
        return work(task), self.reads

    def require_named(self) -> None:
        for reads in (self._reads, *(recorder.reads for recorder in self._recorders)):
            if reads.unnamed and not self._has_key:
                reason = f"something that it reads through {reads.unnamed}, and that has no name"
                raise unknown("load", reason)

    def close(self) -> None:
        for recorder in self._recorders:
            recorder.close()


def _import_readers(root: object) -> None:
    """Import what a function would import, so that its first call finds the hooks in place."""
    for function in filter(is_users, reachable([root])):
        for module, _ in imports_in(function.__code__, None):
            if module.partition(".")[0] in _COMPILED_READERS:
                with suppress(ImportError):
                    importlib.import_module(module)
