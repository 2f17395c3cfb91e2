"""Run a function over many items on a few threads, giving the results in order.

The threads are daemons of our own. Python waits at exit for a ThreadPoolExecutor's, so Ctrl-C would
wait for a slow call; and a ThreadPool needs /dev/shm, and hangs if a call raises SystemExit.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

import torch

from partition._system.pages import trim_own_heap

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL = 0.1  # seconds between the calls of `check`
_PATIENCE = 0.5  # seconds for which a failed run waits for its threads


class Stopped(threading.Event):
    """Set when the results are no longer wanted."""

    def check(self) -> None:
        if self.is_set():
            raise CancelledError


class _Modes:
    """What torch and NumPy keep for each thread, as the caller's has it."""

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        self._has_grad = torch.is_grad_enabled()
        self._is_inference = torch.is_inference_mode_enabled()
        self._device = torch.empty(0).device
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        cast = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu"))
        self._casts = {kind: torch.get_autocast_dtype(kind) for kind in cast}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(self._has_grad))
            if self._gpu is not None:
                stack.enter_context(torch.cuda.device(self._gpu))
            if self._device.type != "cpu":
                stack.enter_context(self._device)
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield


def in_order(
    work: Callable[[Item, Stopped], Result],
    items: Iterator[Item],
    count: int,
    check: Callable[[], None],
) -> Generator[Result, None, None]:
    """Yield `work(item, stopped)` for each item. The first error is raised at once."""
    modes = _Modes()
    stopped = Stopped()
    tasks: SimpleQueue[tuple[Item, Future[Result]] | None] = SimpleQueue()

    def run(item: Item, future: Future[Result]) -> None:
        try:
            stopped.check()
            with modes.entered():
                future.set_result(modes.context.copy().run(work, item, stopped))
        except BaseException as error:
            future.set_exception(error)

    def serve() -> None:
        while task := tasks.get():
            run(*task)
            del task  # or an idle thread would keep its last result
        trim_own_heap()

    threads: list[threading.Thread] = []
    pending: deque[Future[Result]] = deque()
    try:
        for _ in range(count):
            thread = threading.Thread(target=serve, name="partition-load", daemon=True)
            thread.start()
            threads.append(thread)
        while True:
            for item in islice(items, 2 * count - len(pending)):
                pending.append(Future())
                tasks.put((item, pending[-1]))
            if not pending:
                return
            _await_first(pending, check)
            yield pending.popleft().result()
    finally:
        stopped.set()
        for _ in range(count):
            tasks.put(None)
        for thread in threads:
            thread.join(_PATIENCE / count if pending else None)


def _await_first(pending: deque[Future[Result]], check: Callable[[], None]) -> None:
    while not pending[0].done():
        wait([future for future in pending if not future.done()], _POLL, FIRST_COMPLETED)
        check()
        for future in pending:
            if future.done():
                future.result()  # raises if it failed
