"""What the call stack shows of a framework, which never says what it is doing."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType


def callers(*modules: str, depth: int = 18) -> Iterator[FrameType]:
    """Yield the nearby frames that belong to these modules."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(depth):
        if frame is None:
            return
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame
        frame = frame.f_back


def is_called_by(module: str, function: str) -> bool:
    return any(frame.f_code.co_name == function for frame in callers(module, depth=4))


def is_run_by(kind: str, *modules: str) -> bool:
    """Whether a method of an object whose class has this name is calling."""
    return any(type(frame.f_locals.get("self")).__name__ == kind for frame in callers(*modules))
