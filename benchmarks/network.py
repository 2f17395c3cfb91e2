"""Machines as network namespaces, joined by links of limited bandwidth."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator

_CLONE_NEWNET = 0x40000000


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


@contextlib.contextmanager
def machines(count: int, rate: str) -> Iterator[list[str]]:
    """Give the namespaces' names, or none without iproute2 or the privilege to make them."""
    hub, *names = (f"partition-{os.getpid()}-{number}" for number in range(count + 1))
    with contextlib.ExitStack() as stack:
        try:
            for name in (hub, *names):
                _run(f"ip netns add {name}")
                stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {hub} link add hub up type bridge")
            for number, name in enumerate(names):
                _run(f"ip -n {hub} link add port{number} type veth peer name wire netns {name}")
                _run(f"ip -n {hub} link set port{number} master hub up")
                _run(f"ip -n {name} address add 192.0.2.{number + 1}/24 dev wire")
                for device in ("wire", "lo"):
                    _run(f"ip -n {name} link set {device} up")
                for space, device in ((name, "wire"), (hub, f"port{number}")):
                    _run(
                        f"tc -n {space} qdisc add dev {device} root tbf rate {rate} burst 256kb "
                        "latency 100ms"
                    )
        except (OSError, subprocess.CalledProcessError):
            names = []
        yield names


def enter(name: str) -> None:
    """Move this thread, and those that it starts, to a machine."""
    with open(f"/run/netns/{name}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"Cannot enter {name}")
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
