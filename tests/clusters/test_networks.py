"""Two machines, which are network namespaces joined by a cable, and whose names mean loopback."""

import multiprocessing
import os
import socket
import subprocess
import time

import psutil
import pytest
import torch.distributed as dist

from partition import FoldLoader, PreloadedDataset
from support.containers import HOST, NETWORK, USER, enter, join, meet, require_namespaces
from support.data import sampler_rows
from support.internals import abandon_channel
from support.ranks import failure, in_process, on_ranks

GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def await_carrier(name):
    while not psutil.net_if_stats()[name].isup:
        time.sleep(0.01)


def train(**variables):
    """Return the epochs that were trained, the error that ended them, and the time taken."""
    for name in (GLOO, NCCL):
        os.environ.pop(name, None)
    os.environ.update(variables)
    loader, epochs = FoldLoader(PreloadedDataset(range(10)), None, exchange=1.0), []

    def run():
        for epoch in range(2):
            loader.set_epoch(epoch)
            epochs.append([int(row) for row in loader])

    start = time.monotonic()
    return epochs, failure(run), time.monotonic() - start


def machine(rank, folder, cabled, results):
    enter(NETWORK | HOST)
    socket.sethostname("localhost")
    cabled.wait(60)
    cabled.wait(60)
    ip(
        "link set lo up",
        f"addr add 192.0.2.{rank + 1}/24 dev fast{rank}",
        f"link set fast{rank} up",
    )
    store, found = join(rank, 2, folder, "fake", seconds=60), {}

    def case(name, **variables):
        meet(store, name, 2)
        found[name] = train(**variables)
        meet(store, f"{name} is over", 2)
        abandon_channel(name)

    await_carrier(f"fast{rank}")
    case("one interface")
    # A second interface, which leads nowhere.
    ip(
        "link add name admin type veth peer name spare",
        f"addr add 198.51.100.{rank + 1}/32 dev admin",
    )
    ip("link set admin up", "link set spare up")
    await_carrier("admin")
    case("two interfaces")
    case("nccl", **{NCCL: "fast"})
    case("nccl excludes", **{NCCL: "^admin,lo"})
    case("gloo", **{GLOO: f"fast{rank}", NCCL: "admin"})
    os.environ["GROUP_RANK"] = str(rank)
    found["job"] = list(PreloadedDataset(range(10), shared="job"))
    meet(store, "the job is over", 2)
    abandon_channel("job")
    case("mistyped", **{GLOO: "fast0"})
    dist.destroy_process_group()
    store = join(rank, 2, folder, "fake", seconds=2)
    case("no route", **{GLOO: "admin"})
    results.put((rank, found))


def two_machines(_, folder):
    enter(USER | NETWORK)
    cabled, results = multiprocessing.Barrier(3), multiprocessing.Queue()
    jobs = [
        multiprocessing.Process(target=machine, args=(rank, folder, cabled, results))
        for rank in range(2)
    ]
    for job in jobs:
        job.start()
    cabled.wait(60)
    ip(f"link add fast0 netns {jobs[0].pid} type veth peer name fast1 netns {jobs[1].pid}")
    cabled.wait(60)
    return dict(results.get(timeout=100) for _ in jobs)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    require_namespaces()
    found = in_process(two_machines, tmp_path_factory.mktemp("machines"))
    return {name: [found[rank][name] for rank in range(2)] for name in found[0]}


@pytest.mark.parametrize("name", ["one interface", "nccl", "nccl excludes", "gloo"])
def test_machines_connect_although_their_names_mean_loopback(cases, name):
    for rank, (epochs, error, _) in enumerate(cases[name]):
        assert (epochs, error) == ([sampler_rows(10, rank, 2, epoch) for epoch in range(2)], None)


def test_machines_lend_each_other_rows_over_the_cable(cases):
    assert cases["job"] == [list(range(10))] * 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("two interfaces", "fast0 at 192.0.2.1"),
        ("mistyped", "rank 1 has GLOO_SOCKET_IFNAME=fast0, and no address on an interface"),
        ("no route", "could not reach them"),
    ],
)
def test_a_connection_that_cannot_be_made_fails_before_the_first_step(cases, name, cause):
    for epochs, error, seconds in cases[name]:
        assert epochs == []
        assert cause in error
        assert f"Set {GLOO} on every machine" in error
        assert seconds < 30  # not after the group's minute


def listen_at_home(rank, folder):
    enter(USER | HOST)
    socket.sethostname("localhost")
    store = join(rank, 2, folder, "fake")
    error = train(**{NCCL: "^lo"})[1]
    addresses = {link.laddr.ip for link in psutil.net_connections("tcp") if link.pid == os.getpid()}
    meet(store, "done", 2)
    dist.destroy_process_group()
    return error, addresses


def test_ranks_on_one_machine_stay_on_loopback(tmp_path):
    require_namespaces()
    for error, addresses in on_ranks(2, listen_at_home, tmp_path, group=False):
        assert error is None
        assert addresses in ({"127.0.0.1"}, {"::1"})
