"""Run a function over many chunks in worker processes, giving the results in order.

Each worker has a pipe of its own, so its death is seen at once. A ProcessPoolExecutor waits for
ever for one that died in the middle of a result, and cannot say which died or end a slow one.
"""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import pickle
import random
import signal
import traceback
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from partition._load.threads import Result, Stopped, in_order
from partition._order.shuffles import Index
from partition._system.generators import GeneratorStates
from partition._system.orphans import end_with_parent

_PATIENCE = 5.0  # seconds for which a worker may take to exit


class _HasRows(Protocol):
    @property
    def rows(self) -> Index: ...


Task = TypeVar("Task", bound=_HasRows)


def in_processes(
    work: Callable[[Task], Result],
    chunks: Iterator[Task],
    count: int,
    salt: bytes,
    check: Callable[[], None] = lambda: None,
) -> Generator[Result, None, None]:
    """Yield `work(chunk)` for each chunk. The first error is raised at once.

    A chunk's random numbers follow from its number, from `salt` and from each global generator's
    state here, which stays as it is. So a seeded run repeats, whichever worker takes the chunk.
    """
    seeds = [hashlib.sha256(pickle.dumps(state) + salt).digest() for state in GeneratorStates.now()]
    idle: SimpleQueue[_Worker[Task, Result]] = SimpleQueue()

    def delegate(numbered: tuple[int, Task], stopped: Stopped) -> Result:
        worker = idle.get()
        try:
            return worker.run(*numbered)
        finally:
            idle.put(worker)

    workers: list[_Worker[Task, Result]] = []
    results = in_order(delegate, enumerate(chunks), count, check)
    try:
        for number in range(count):
            workers.append(_Worker(number, work, seeds))
            idle.put(workers[-1])
        yield from results
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.process.join(_PATIENCE)
    finally:
        for worker in workers:
            worker.process.kill()  # it may have inherited a handler that ignores SIGTERM
        for worker in workers:
            worker.process.join(_PATIENCE)


class _Worker(Generic[Task, Result]):
    def __init__(self, number: int, work: Callable[[Task], Result], seeds: list[bytes]) -> None:
        self._number = number
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = theirs, work, seeds, torch.empty(0).device
        # Forked where possible, so that `load` may be a lambda.
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        context = multiprocessing.get_context("fork") if can_fork else multiprocessing
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        with theirs:
            self.process.start()

    def run(self, number: int, chunk: Task) -> Result:
        result: Result
        try:
            self._pipe.send((number, chunk))
            result, error, trace = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death(chunk.rows) from None
        if error is not None:
            raise error from RuntimeError(f"In a worker:\n{trace}")
        return result

    def dismiss(self) -> None:
        """Let it exit by itself, and flush what `load` has printed."""
        with contextlib.suppress(OSError):
            self._pipe.send(None)

    def _death(self, rows: Index) -> RuntimeError:
        self.process.join(_PATIENCE)
        code = self.process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return RuntimeError(
            f"Load worker {self._number} (pid {self.process.pid}) {how} while it had {len(rows)} "
            f"rows, beginning with {rows[:8].tolist()}. If memory ran out, lower num_workers=; to "
            "find a crash in load, pass num_workers=0."
        )


def _serve(
    pipe: Connection, work: Callable[[Task], object], seeds: list[bytes], device: torch.device
) -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if device.type not in ("cpu", "meta"):
        # A forked process cannot enter CUDA again, and samples are stored on the CPU in any case.
        torch.device("cpu").__enter__()
    while task := pipe.recv():
        number, chunk = task
        _seed(seeds, number)
        try:
            pipe.send((work(chunk), None, ""))
        except (Exception, KeyboardInterrupt) as error:
            pipe.send((None, _portable(error), traceback.format_exc()))


def _seed(seeds: list[bytes], number: int) -> None:
    """Seed each generator apart, so that one which the user has not seeded moves no other."""
    digests = (hashlib.sha256(seed + b"%d" % number).digest() for seed in seeds)
    of_python, of_numpy, of_torch = (int.from_bytes(each[:8], "little") for each in digests)
    random.seed(of_python)
    np.random.seed(divmod(of_numpy, 2**32))
    torch.default_generator.manual_seed(of_torch)


def _portable(error: BaseException) -> BaseException:
    """Return the error as the parent can raise it."""
    text = str(error)
    if "CUDA in forked" in text:
        advice = "A load that uses the GPU needs threads= in place of num_workers=."
        return RuntimeError(f"{advice} {text}")
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {text}")
    return error
