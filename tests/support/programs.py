"""Run whole programs, alone or under torchrun, over loopback and with a timeout."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from support.ranks import LOOPBACK

ROOT = Path(__file__).parents[2]

# A port lies idle between its choice and its use. These are below the ones that the system hands
# out meanwhile, and each test process starts at a place of its own.
_PORTS = (20_000 + number % 12_000 for number in itertools.count(os.getpid() * 101))


def free_port():
    for port in itertools.islice(_PORTS, 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port on loopback is free.")


def start(*arguments, cwd=None, python=sys.executable, **variables):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(ROOT / "tests"),
        **variables,
    }
    command = [python, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=environment, **pipes)


def finish(process, timeout=240, succeeds=True):
    """Return what the process printed, after making sure that it and its children are gone."""
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        raise AssertionError(f"{process.args} hung:\n{process.communicate()[1][-4000:]}") from None
    assert (process.returncode == 0) == succeeds, f"{out[-2000:]}\n{err[-6000:]}"
    return out if succeeds else err


def run(*arguments, timeout=240, succeeds=True, **options):
    return finish(start(*arguments, **options), timeout, succeeds)


def torchrun(ranks, *, nodes=1, node=0, port=None):
    """Return the interpreter's arguments that launch a script on `ranks` ranks."""
    layout = [f"--nproc-per-node={ranks}", f"--nnodes={nodes}", f"--node-rank={node}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return ["-m", "torch.distributed.run", *layout, *address]
