"""The process that lends a machine's rows: what it holds, and what it can serve."""

import enum
import gc
import os
import socket
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch.distributed as dist

from partition import FoldLoader, PreloadedDataset
from partition._comm import channel, row_server
from support.containers import join, meet
from support.data import assert_same
from support.ranks import on_machines, on_ranks

pytestmark = pytest.mark.usefixtures("linux")

Pair = namedtuple("Pair", "tokens label")
Key = enum.Enum("Key", "ONE")


def mixed(row):
    return [Pair(np.arange(row), row), (np.arange(row), row), [np.arange(row), row]][row % 3]


LOADS = [
    (lambda row: Pair(np.arange(row), row), ["label", 1, -1]),
    (lambda row: [np.arange(row), row], [1, -1]),
    (lambda row: {Key.ONE: row, "tokens": np.arange(row)}, [Key.ONE]),
    (mixed, [1]),
]


def own_classes(rank, may_fork):
    _ballast = None if may_fork or rank else np.ones(600 << 20, np.uint8)  # a fork would keep it
    on_machines(rank, (0, 1, 0))
    socket.setdefaulttimeout(30)  # as downloaders do
    for load, names in LOADS:
        dataset = PreloadedDataset(range(20), load, shared="job")
        assert_same(list(dataset), list(map(load, range(20))))
        for name in names:
            assert dataset.array(name).tolist() == list(range(20))
            assert dataset.column(name).tolist() == list(dataset.fold)
    dataset = PreloadedDataset(range(20), LOADS[0][0], shared="job")
    assert all(batch.tokens.numel() <= 40 for batch in FoldLoader(dataset, max_tokens=40, pad=0))
    return ["-c" in child.cmdline()[:2] and "helper" in child.cmdline()[2] for child in children()]


def children():
    return psutil.Process().children()


@pytest.mark.parametrize("may_fork", [True, False])
def test_one_server_a_machine_lends_classes_that_it_cannot_import(may_fork):
    assert on_ranks(3, own_classes, may_fork) == [[not may_fork], [False], []]


def lopsided(row):
    return np.arange(300_000 if row % 17 == 3 else row % 4, dtype=np.int32) + row


def any_size(rank, is_exact):
    if is_exact:  # as on macOS
        row_server.MAY_FALL_SHORT = channel.MAY_FALL_SHORT = False
        row_server._REQUEST_ROOM = 1024
    on_machines(rank, (0, 1, 2))
    dataset = PreloadedDataset(range(60), lopsided, shared="job")
    assert_same(list(dataset), list(map(lopsided, range(60))))
    loader = FoldLoader(dataset, 7, sampler=range(59, -1, -1), collate_fn=list)
    assert_same([each for batch in loader for each in batch], list(dataset)[::-1])
    rows = np.random.default_rng(rank).integers(0, 90, 500_000)
    return (PreloadedDataset(range(90), shared="job")[rows].numpy() == rows).all()


@pytest.mark.parametrize("is_exact", [False, True])
def test_requests_and_replies_may_be_far_larger_than_the_usual(is_exact):
    assert all(on_ranks(3, any_size, is_exact))


def held():
    """Return the bytes of the memory files that this rank or its server has open or mapped."""
    sizes = {}
    for process in (psutil.Process(), *children()):
        for folder in ("fd", "map_files"):
            for link in list(Path(f"/proc/{process.pid}/{folder}").iterdir()):
                try:
                    if "memfd:" in os.readlink(link):
                        sizes[link.stat().st_ino] = link.stat().st_blocks * 512
                except OSError:
                    continue
    return sum(sizes.values())


def dropped(rank):
    def megabytes(**options):
        return PreloadedDataset(range(30), lambda row: bytes(1 << 20), **options)

    on_machines(rank, (0, 1, 1))
    earlier = megabytes()  # which the server is forked with
    dataset = megabytes(shared="job")
    assert held() > 20 << 20
    del earlier, dataset
    gc.collect()
    deadline = time.monotonic() + 30
    while held() > 1 << 20 and time.monotonic() < deadline:
        time.sleep(0.01)
    return held() >> 20


def test_the_rows_are_freed_once_every_rank_has_dropped_them():
    assert on_ranks(3, dropped) == [0] * 3


def in_two_groups(rank, folder):
    on_machines(rank, (0, 1))
    datasets = []
    for life in range(2):
        store = join(rank, 2, folder / str(life))
        datasets.append(PreloadedDataset(range(life, 10), shared="job"))
        meet(store, "done", 2)
        dist.destroy_process_group()
    return list(map(list, datasets)), len(children())


def test_a_later_process_group_has_the_same_servers(tmp_path):
    for life in "01":
        (tmp_path / life).mkdir()
    expected = [list(range(10)), list(range(1, 10))], 1
    assert on_ranks(2, in_two_groups, tmp_path, group=False) == [expected] * 2
