"""Run a function on new ranks, while this process keeps them in step and watches their memory."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks import meters

Figures = dict[str, float]

_TIMEOUT, _POLL = 900, 0.01
_CONTEXT = multiprocessing.get_context("forkserver")
# Ranks fork from a server that has imported everything and has read no data.
_CONTEXT.set_forkserver_preload(["benchmarks.imports"])


def is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None  # the examples' folder has no origin


@dataclass
class Rank:
    """One rank's view. Every method is collective."""

    number: int
    world: int
    _folder: str
    _pipe: Connection

    def _ask(self, request: str, value: Any = None) -> Any:
        self._pipe.send((request, value))
        return self._pipe.recv()

    def pool(self, value: Any = None) -> list[Any]:
        """Wait for all ranks, and return their values."""
        return list(self._ask("pool", value))

    def join_group(self) -> None:
        store = Path(self._folder, "store").as_uri()
        dist.init_process_group("gloo", store, timedelta(seconds=_TIMEOUT), self.world, self.number)
        dist.barrier()

    def watch(self) -> None:
        """Start to look for the peak."""
        self._ask("watch")

    def peak(self) -> Figures:
        return dict(self._ask("peak"))

    def resident(self) -> Figures:
        return dict(self._ask("resident"))

    def timed(self, work: Callable[[], Any]) -> tuple[Any, Figures]:
        """Return this rank's result, the slowest rank's seconds and all ranks' CPU seconds."""
        self.pool()
        start, cpu = time.perf_counter(), meters.cpu_seconds()
        result = work()
        spent = self.pool((time.perf_counter() - start, meters.cpu_seconds() - cpu))
        return result, {"seconds": max(s for s, _ in spent), "cpu": sum(c for _, c in spent)}


def launch(world: int, function: Callable[..., Figures], *args: Any) -> Figures:
    """Return rank 0's `function(rank, *args)`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes, pids, shared = [], [], meters.shared_memory()
        for number in range(world):
            ours, theirs = _CONTEXT.Pipe()
            rank = Rank(number, world, folder, theirs)
            process = _CONTEXT.Process(target=_main, args=(rank, function, args))
            process.start()
            theirs.close()
            assert process.pid is not None
            stack.callback(process.join)
            stack.callback(_end, process.pid)
            pipes.append(ours)
            pids.append(process.pid)
        return _serve(pipes, pids, shared)


def _end(pid: int) -> None:
    """Kill a rank and its children, and wait for them: the next run must not see memory go."""
    members = meters.family(pid)
    for member in members:
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(member)
            # A process is a zombie once its first thread has ended, and the last frees its memory.
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.001)


def _serve(pipes: list[Connection], pids: list[int], shared: int) -> Figures:
    peak, deadline = None, time.monotonic() + _TIMEOUT
    while True:
        asked: dict[Any, Any] = {}
        while waiting := [pipe for pipe in pipes if pipe not in asked]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The ranks ran for more than {_TIMEOUT} seconds.")
            for pipe in wait(waiting, _POLL if peak else 1):
                assert isinstance(pipe, Connection)
                request, asked[pipe] = pipe.recv()
                if request == "failed":
                    raise RuntimeError(asked[pipe])
            if peak:
                peak.sample()
        answer: Any = [asked[pipe] for pipe in pipes]
        if request == "done":
            return dict(answer[0])
        if request == "watch":
            peak = meters.Peak(pids)
        elif request == "peak" and peak:
            answer, peak = peak.result(), None
        elif request == "resident":
            answer = meters.resident(pids, shared)
        for pipe in pipes:
            pipe.send(answer)


def _main(rank: Rank, function: Callable[..., Figures], args: tuple[Any, ...]) -> None:
    gc.freeze()  # or a collection would copy the server's pages, at a moment that varies
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(rank.world))
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        rank._ask("done", function(rank, *args))
    except Exception:
        rank._ask("failed", traceback.format_exc())
