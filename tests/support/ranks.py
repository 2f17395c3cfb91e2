"""Run a test's function on real gloo ranks, over loopback and with a timeout."""

import contextlib
import faulthandler
import gc
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
DIED = "died"

# Ranks fork from a server that has imported torch, so a launch takes a fraction of a second.
_PRELOADED = ["partition", "pytest", "hypothesis.strategies", "torch._dynamo", "torch.optim"]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(_PRELOADED)
# The frameworks have a server of their own, so that all other ranks run without them.
_FRAMEWORKS = forkserver.ForkServer()
_FRAMEWORKS.set_forkserver_preload([*_PRELOADED, "lightning", "accelerate", "transformers.trainer"])


def on_ranks(
    world,
    function,
    *args,
    timeout=120,
    group_timeout=60,
    group=True,
    may_die=(),
    backend="gloo",
    frameworks=False,
):
    """Return each rank's `function(rank, *args)`. It must be defined at the top of its file.

    With `frameworks`, the ranks start with Lightning, Accelerate and transformers imported.
    """
    with tempfile.TemporaryDirectory() as folder:
        job = (
            function.__code__.co_filename,
            function.__name__,
            args,
            group and group_timeout,
            backend,
        )
        ranks = [
            _CONTEXT.Process(target=_rank, args=(r, world, folder, *job)) for r in range(world)
        ]
        try:
            for process in ranks:
                _start(process, frameworks)
            deadline = time.monotonic() + timeout
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(ranks) if process.is_alive()]
            stacks = [f"rank {rank} hung:\n{_stacks(ranks[rank], folder, rank)}" for rank in hung]
            orphans = [] if hung else [each for r in may_die for each in _orphans(ranks[r].pid)]
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError, TypeError):
                    os.killpg(process.pid, signal.SIGKILL)
        files = [Path(folder, str(rank)) for rank in range(world)]
        outcomes = [pickle.loads(f.read_bytes()) if f.exists() else (None, DIED) for f in files]
    failures = [f"rank {rank}:\n{error}" for rank, (error, _) in enumerate(outcomes) if error]
    assert not failures + stacks, "\n".join(failures + stacks)
    assert not orphans, f"these outlive their rank: {orphans}"
    crashed = {r: p.exitcode for r, p in enumerate(ranks) if p.exitcode and r not in may_die}
    assert not crashed, f"exit codes {crashed}"
    return [result for _, result in outcomes]


def survivors(world, victim, function, *args, **options):
    """Return the other ranks' results, where `victim` calls `die` or is killed by one of them.

    All the others must finish, and all that the victim has started must end with it.
    """
    results = on_ranks(world, function, *args, may_die=[victim], **options)
    assert results.pop(victim) == DIED
    return results


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _orphans(group):
    """Return what is left of a rank's process group, once it has had 5 seconds to go."""
    deadline = time.monotonic() + 5
    while True:
        left = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process)
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.05)


def in_process(function, *args, **options):
    """Return `function(0, *args)` from a new process that has no process group."""
    return on_ranks(1, function, *args, group=False, **options)[0]


def _start(process, frameworks):
    if not frameworks:
        return process.start()
    # multiprocessing has no way to choose among servers.
    with mock.patch.object(
        forkserver, "connect_to_new_process", _FRAMEWORKS.connect_to_new_process
    ):
        return process.start()


def _stacks(process, folder, rank):
    """Have a rank and its forked workers say where they are."""
    with contextlib.suppress(psutil.Error):
        for member in [own := psutil.Process(process.pid), *own.children(recursive=True)]:
            member.send_signal(signal.SIGUSR1)
            time.sleep(0.5)
    path = Path(folder, f"stacks {rank}")
    return path.read_text() if path.exists() else "before it started"


def _rank(rank, world, folder, file, name, args, group_timeout, backend):
    os.setsid()
    stacks = os.open(Path(folder, f"stacks {rank}"), os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stacks)
    gc.freeze()  # or each collection walks, and so copies, all that the server has imported
    os.environ.update(
        GLOO_SOCKET_IFNAME=LOOPBACK, LOCAL_WORLD_SIZE=str(world), LOCAL_RANK=str(rank)
    )
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    pids = [os.getpid()] * world
    try:
        spec = importlib.util.spec_from_file_location("rank_code", file)
        module = sys.modules["rank_code"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if group_timeout:
            store = Path(folder, "store").as_uri()
            if backend == "nccl":
                torch.cuda.set_device(rank)
            dist.init_process_group(backend, store, timedelta(seconds=group_timeout), world, rank)
            dist.all_gather_object(pids, os.getpid())
        outcome = None, getattr(module, name)(rank, *args)
    except BaseException:
        outcome = traceback.format_exc(), None
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    if dist.is_initialized():
        if outcome[0] is None:
            _wait_for(folder, pids)
        dist.destroy_process_group()


def _wait_for(folder, pids):
    """Stay until every rank is done or dead. One that left would fail those still connecting."""
    for rank, pid in enumerate(pids):
        while not Path(folder, str(rank)).exists() and psutil.pid_exists(pid):
            time.sleep(0.005)


def failure(function, *args, **options):
    """Return the exception that a call raises, as text, or None."""
    try:
        function(*args, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def on_machines(rank, machines):
    """Put this rank on the machine that `machines[rank]` names, as torchrun's agents would."""
    os.environ["GROUP_RANK"] = str(machines[rank])


def as_launched():
    """Set the variables by which frameworks know that torchrun started this rank."""
    os.environ.update(
        RANK=str(dist.get_rank()),
        WORLD_SIZE=str(dist.get_world_size()),
        MASTER_ADDR="127.0.0.1",
        OMP_NUM_THREADS="1",
    )
