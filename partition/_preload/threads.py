"""Run a function over many items on a few threads, giving the results in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, thread, wait
from typing import Any


def in_order(
    work: Callable[[Any], Any], items: Iterator[Any], threads: int, check: Callable[[], None]
) -> Generator[Any, None, None]:
    """Yield `work(item)` for each item. The first error is raised as soon as it happens."""
    members: list[threading.Thread] = []
    pool, ready = ThreadPoolExecutor(threads, "partition-load"), threading.Barrier(threads + 1)

    def enlist(_: int) -> None:
        members.append(threading.current_thread())
        ready.wait()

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
                pending.append(pool.submit(work, item))
            if not pending:
                return
            while not pending[0].done():
                wait([each for each in pending if not each.done()], 0.1, FIRST_COMPLETED)
                check()
                for failed in (each for each in pending if each.done() and each.exception()):
                    failed.result()
            yield pending.popleft().result()
    finally:
        ready.abort()
        pool.shutdown(wait=False, cancel_futures=True)
        for member in members:
            thread._threads_queues.pop(member, None)  # type: ignore[attr-defined]
            member.join(0.5 / threads)
