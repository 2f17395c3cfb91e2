"""Put ranks into namespaces of their own, as container runtimes and separate machines do."""

import ctypes
import os
import subprocess
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import torch.distributed as dist

MOUNT, HOST, USER, PID, NETWORK = 0x20000, 0x4000000, 0x10000000, 0x20000000, 0x40000000


@cache
def _allowed():
    command = "unshare -Urnmpuf --mount-proc ip link add v0 type veth peer name v1"
    return subprocess.run(command, shell=True, capture_output=True, timeout=30).returncode == 0


def require_namespaces():
    if not _allowed():
        pytest.skip("needs user namespaces, and the commands unshare and ip")


def _call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}{args}: {os.strerror(ctypes.get_errno())}")


def mount(kind, folder, options=""):
    _call("mount", kind.encode(), os.fsencode(folder), kind.encode(), 0, options.encode())


def enter(kinds):
    """Go on in new namespaces. For a user namespace, this process must have one thread."""
    user, group = os.getuid(), os.getgid()
    _call("unshare", kinds)
    if kinds & USER:
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1")):
            Path("/proc/self", name).write_text(text)
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    if kinds & PID:
        if child := os.fork():  # only children are in it
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        mount("proc", "/proc")


def join(rank, size, folder, backend="gloo", seconds=60):
    """Start a process group. "fake" is like NCCL in that it gives gloo no help."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    store, timeout = dist.FileStore(str(folder / "store"), -1), timedelta(seconds=seconds)
    store.set_timeout(timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return store


def meet(store, name, size):
    """A barrier that needs no network."""
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(size)], timedelta(seconds=60))
