"""Run a function over many chunks in worker processes, giving the results in order.

They are a DataLoader's: those take chunks in turn, so a seeded run repeats, and they end with
their parent. Results are arrays, which cross a pipe and need no room in /dev/shm.
"""

from __future__ import annotations

import hashlib
import multiprocessing
import pickle
import random
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

from partition._load.loading import Chunk


class _Work(Dataset[Any]):
    def __init__(self, work: Callable[[Chunk], Any], device: torch.device) -> None:
        self._work, self._device = work, device

    def __getitem__(self, chunk: Chunk) -> tuple[Any, BaseException | None, str]:
        try:
            with self._device if self._device.type != "cpu" else nullcontext():
                return self._work(chunk), None, ""
        except (RuntimeError, MemoryError, TypeError, KeyboardInterrupt) as error:
            return None, type(error)(*map(str, error.args)), traceback.format_exc()


def _seed(seeds: list[bytes], worker: int) -> None:
    seeders: list[Any] = [torch.manual_seed, np.random.seed, random.seed]
    for seed, seeder in zip(seeds, seeders, strict=True):
        seeder(int.from_bytes(hashlib.sha256(seed + b"%d" % worker).digest()[:4], "little"))


def in_processes(
    work: Callable[[Chunk], Any], chunks: Iterator[Chunk], count: int, salt: bytes
) -> Generator[Any, None, None]:
    """Each library's numbers follow from its state here, which stays as it is, and from `salt`."""
    states = torch.get_rng_state().numpy().tobytes(), np.random.get_state(), random.getstate()
    sent: deque[tuple[int, Any]] = deque()

    def feed() -> Iterator[Chunk]:
        for number, chunk in enumerate(chunks):
            sent.append((number % count, chunk.rows))
            yield chunk

    default = torch.empty(0).device
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    loader = DataLoader(
        _Work(work, default),
        batch_size=None,
        sampler=feed(),
        num_workers=count,
        collate_fn=tuple,
        worker_init_fn=partial(_seed, [pickle.dumps(state) + salt for state in states]),
        multiprocessing_context="fork" if can_fork else None,  # so that a lambda works
        generator=torch.Generator("cpu"),
    )
    earlier, results = set(multiprocessing.active_children()), None
    workers: list[Any] = []
    try:
        # torch draws a seed, on the default device.
        with _uninterrupted(), torch.device("cpu") if default.type != "cpu" else nullcontext():
            results = iter(loader)
        workers = getattr(results, "_workers", [])
        _require_alive(workers, sent)
        for result, error, trace in results:
            if error is not None:
                raise error from RuntimeError(f"In a worker:\n{trace}")
            sent.popleft()
            with _uninterrupted():
                yield result
            _require_alive(workers, sent)
    except RuntimeError as error:
        if "DataLoader worker" in str(error):
            _require_alive(workers, sent)
        raise
    finally:
        # Ctrl-C may come before the iterator is there to name its workers.
        workers = workers or list(set(multiprocessing.active_children()) - earlier)
        with _uninterrupted():
            for worker in workers:
                worker.terminate()  # or torch would wait for a slow call
            getattr(results, "_shutdown_workers", lambda: None)()
            for worker in workers:
                worker.join(5)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Keep torch's signal handler from raising a worker's death in whatever code is running.

    It must still end the wait for a result, of which the worker may have written only a part.
    """
    _set_SIGCHLD_handler()
    has_signals = sys.platform != "win32" and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if has_signals else None
    if not callable(handler):
        yield
        return

    def quietly(number: int, frame: Any) -> None:
        with suppress(RuntimeError):
            handler(number, frame)

    signal.signal(signal.SIGCHLD, quietly)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGCHLD) is quietly:
            signal.signal(signal.SIGCHLD, handler)


def _require_alive(workers: list[Any], sent: deque[tuple[int, Any]]) -> None:
    for number, worker in enumerate(workers):
        if (code := worker.exitcode) is not None:
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            rows: list[int] = next((rows.tolist() for owner, rows in sent if owner == number), [])
            raise RuntimeError(
                f"Load worker {number} (pid {worker.pid}) {how} while it had {len(rows)} rows, "
                f"beginning with {rows[:8]}. If memory ran out, lower num_workers=; to find a "
                "crash in load, pass num_workers=0."
            )
