"""Which address gloo listens on, so that ranks on other machines can reach it.

Left alone, gloo takes whatever the hostname resolves to. On many machines that is loopback, and a
job that trains over NCCL has never had a reason to notice.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil
import torch.distributed as dist

GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"
_BRIDGES = ("docker", "virbr")  # they lead to this machine's own guests


class Endpoint(NamedTuple):
    """What one rank brings to a connection."""

    network: str  # the same for ranks that reach each other over loopback
    address: str | None = None  # for other machines to call; None leaves the choice to gloo
    fault: str | None = None  # why it cannot connect
    fault_if_spread: str | None = None  # why it cannot connect to another machine


def kernel() -> str:
    """Return a name for this machine that its containers share."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def namespace() -> str:
    """Return a name that is the same for the processes that share a loopback interface."""
    link = Path("/proc/self/ns/net")
    return f"{kernel()} {os.readlink(link)}" if link.is_symlink() else kernel()


def endpoint() -> Endpoint:
    network = namespace()
    if names := os.environ.get(GLOO_VARIABLE):
        try:
            for name in names.split(","):
                dist.ProcessGroupGloo.create_device(interface=name)
        except RuntimeError:
            fault = f"has {GLOO_VARIABLE}={names}, and no address on an interface {name!r}"
            return Endpoint(network, fault=f"{fault} {_listed(_interfaces())}")
        return Endpoint(network)
    interfaces = _interfaces()
    if named := chosen_by(os.environ.get(NCCL_VARIABLE, ""), interfaces):
        return Endpoint(network, named[0])
    if not _hostname_is_loopback():
        return Endpoint(network)
    outward = [address for name, address in interfaces.items() if not name.startswith(_BRIDGES)]
    if len(outward) == 1:
        return Endpoint(network, outward[0])
    fault = f"cannot be reached from other machines under its hostname {socket.gethostname()!r}"
    return Endpoint(network, fault_if_spread=f"{fault} {_listed(interfaces)}")


def chosen_by(pattern: str, interfaces: Mapping[str, str]) -> list[str]:
    """Return the addresses of the interfaces that a value of NCCL_SOCKET_IFNAME allows.

    It lists prefixes; or, after "=", whole names; and a leading "^" excludes them.

    >>> interfaces = {"eth0": "a", "eth01": "b", "ib0": "c"}
    >>> [chosen_by(pattern, interfaces) for pattern in ("ib,eth0", "=eth0", "^eth", "^=eth0", "")]
    [['a', 'b', 'c'], ['a'], ['c'], ['b', 'c'], []]
    """
    is_excluding = pattern.startswith("^")
    is_exact = pattern.startswith(("=", "^="))
    names = pattern.lstrip("^=").split(",")
    prefixes = tuple(filter(None, names))
    return [
        address
        for name, address in interfaces.items()
        if (name in names if is_exact else name.startswith(prefixes)) != is_excluding
    ]


def _interfaces() -> dict[str, str]:
    """Return an address for each interface that is up and leads off this machine, IPv4 first."""
    states = psutil.net_if_stats()
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in sorted(entries, key=lambda entry: entry.family):
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and _is_outward(entry.address) and name in states and states[name].isup:
                found[name] = entry.address
                break
    return found


def _is_outward(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return not (address.is_loopback or (address.version == 6 and address.is_link_local))


def _hostname_is_loopback() -> bool:
    """Follow gloo, which takes the first of the name's addresses that it can bind, or loopback."""
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except OSError:
        return True
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    for address in (str(entry[4][0]) for entry in found):
        if address in own or ipaddress.ip_address(address).is_loopback:
            return not _is_outward(address)
    return True


def _listed(interfaces: Mapping[str, str]) -> str:
    listed = ", ".join(f"{name} at {address}" for name, address in interfaces.items())
    return f"(it has {listed or 'only loopback'})"
