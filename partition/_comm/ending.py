"""Tell at exit whether the program ran to its end. Python shows no exit code to its hooks."""

from __future__ import annotations

import dis
import sys
import threading


class Program:
    """The outermost call of the main thread, or of a process that multiprocessing has started."""

    def __init__(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        while (caller := frame.f_back) is not None:
            where = caller.f_globals.get("__name__"), caller.f_code.co_name
            if where == ("multiprocessing.process", "_bootstrap"):
                break
            frame = caller
        self._frame = frame

    def has_returned(self) -> bool:
        """Whether it has ended, and neither by an error nor by `sys.exit` with any code."""
        last = self._frame.f_code.co_code[self._frame.f_lasti]
        return dis.opname[last] in ("RETURN_VALUE", "RETURN_CONST")
