"""Run a function over many items on a few threads, giving the results in order."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    CancelledError,
    Future,
    ThreadPoolExecutor,
    thread,
    wait,
)
from typing import Any

import torch

from partition._system.pages import trim_own_heap


class Stopped(threading.Event):
    def check(self) -> None:
        if self.is_set():
            raise CancelledError


def _in_callers_modes(work: Callable[..., Any]) -> Callable[..., Any]:
    """Return `work`, to run under the modes that torch and NumPy keep for this thread alone."""
    grad, inference, context = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        contextvars.copy_context(),
    )
    casts = {
        kind: torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda", "xpu")
        if torch.is_autocast_enabled(kind)
    }
    default = torch.empty(0).device
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def in_modes(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            if gpu >= 0:
                stack.enter_context(torch.cuda.device(gpu))
            if default.type != "cpu":
                stack.enter_context(default)
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            return context.copy().run(work, *arguments)

    return in_modes


def in_order(
    work: Callable[..., Any], items: Iterator[Any], threads: int, check: Callable[[], None]
) -> Generator[Any, None, None]:
    """Yield `work(item, stopped)` for each item. The first error is raised at once."""
    work, stopped = _in_callers_modes(work), Stopped()
    members: list[threading.Thread] = []
    pool, ready = ThreadPoolExecutor(threads, "partition-load"), threading.Barrier(threads + 1)

    def enlist(_: int) -> None:
        members.append(threading.current_thread())
        ready.wait()

    def leave() -> None:
        ready.wait()
        trim_own_heap()

    # Python waits at exit for an executor's threads, so Ctrl-C would wait for a slow call. Those
    # that a daemon starts are daemons, and below they leave the executors' list.
    starter = threading.Thread(target=pool.map, args=(enlist, range(threads)), daemon=True)
    starter.start()
    pending: deque[Future[Any]] = deque()
    try:
        starter.join()
        ready.wait(60)
        while True:
            while len(pending) < 2 * threads and (item := next(items, None)) is not None:
                pending.append(pool.submit(work, item, stopped))
            if not pending:
                break
            while not pending[0].done():
                wait([each for each in pending if not each.done()], 0.1, FIRST_COMPLETED)
                check()
                for failed in (each for each in pending if each.done() and each.exception()):
                    failed.result()
            yield pending.popleft().result()
        leaving = [pool.submit(leave) for _ in range(threads)]
        ready.wait(60)
        wait(leaving)
    finally:
        stopped.set()
        ready.abort()
        pool.shutdown(wait=False, cancel_futures=True)
        for member in members:
            thread._threads_queues.pop(member, None)  # type: ignore[attr-defined]
            member.join(0.5 / threads)
