import os
import tempfile
import warnings

import psutil
import pytest
import torch.distributed as dist

from partition import PreloadedDataset
from support.containers import MOUNT, PID, USER, enter, join, meet, mount, require_namespaces
from support.data import assert_same, ragged
from support.internals import (
    FOR_GOOD,
    left_in_cgroups,
    memory_file_of,
    pretend_free_ram,
    pretend_proc,
    pretend_windows,
)
from support.ranks import failure, on_ranks

MB = 10**6


def contained(rank, size, folder, kinds):
    enter(kinds | USER | MOUNT)
    tempfile.tempdir = str(folder / "tmp")
    os.makedirs(tempfile.tempdir, exist_ok=True)
    return join(rank, size, folder)


def build(**options):
    """Return the file that holds the samples, its folder, and the warnings."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        dataset = PreloadedDataset(range(40), ragged, shared=True, **options)
    assert_same(list(dataset), [ragged(row) for row in range(40)])
    segment = memory_file_of(dataset)
    return segment.identity(), segment.folder, [str(w.message) for w in said]


def share_less_and_less(rank, folder, kinds):
    store = contained(rank, 3, folder, kinds)
    found = {"shm": build()}
    mount("tmpfs", "/dev/shm", "size=64m")
    found["tmp"] = build()
    meet(store, "built", 3)
    left = os.listdir(tempfile.tempdir)
    if rank == 1:
        mount("tmpfs", tempfile.tempdir)
    found["apart"], found["cache"] = build(), build(cache=folder / "cache", cache_key="v1")
    meet(store, "done", 3)
    os.chdir("/")
    dist.destroy_process_group()
    return found, left


@pytest.mark.parametrize("kinds", [USER, PID], ids=["user", "pid"])
def test_containers_share_one_copy_or_say_that_they_cannot(tmp_path, kinds):
    require_namespaces()
    found, left = zip(*on_ranks(3, share_less_and_less, tmp_path, kinds, group=False), strict=True)
    for way in ("shm", "tmp", "cache"):
        assert found[0][way] == found[1][way] == found[2][way]
        assert found[0][way][2] == []
    is_roomy = psutil.disk_usage("/dev/shm").total >= psutil.virtual_memory().total // 4
    assert found[0]["shm"][1] == ("/dev/shm" if is_roomy else str(tmp_path / "tmp"))
    assert found[0]["tmp"][1] == str(tmp_path / "tmp")
    assert left == ([], [], [])
    assert [path.suffix for path in (tmp_path / "cache").glob("[!.]*")] == [".fold"]
    files, _, said = zip(*(one["apart"] for one in found), strict=True)
    assert files[0] == files[2] != files[1]
    assert [len(one) for one in said] == [1, 0, 0]
    assert "2 whole copies on this machine, since ranks 0, 1" in said[0][0]


def share_on_two_machines(rank, folder):
    store = contained(rank, 4, folder, USER)
    os.environ["GROUP_RANK"] = str(rank % 2)
    dataset = PreloadedDataset(range(8), lambda row: rank, shared=True, freeze=True)
    meet(store, "done", 4)
    dist.destroy_process_group()
    return list(dataset)


def test_the_containers_of_each_machine_fill_one_copy_together(tmp_path):
    require_namespaces()
    even, odd = [0] * 4 + [2] * 4, [1] * 4 + [3] * 4
    assert on_ranks(4, share_on_two_machines, tmp_path, group=False) == [even, odd] * 2


def load_in_turn(rank, folder, kinds):
    store = contained(rank, 2, folder, kinds)
    # 50 MB in all. The second rank finds 30 left, and cannot look into its neighbour.
    pretend_free_ram(FOR_GOOD, (50 - 20 * rank) * MB)
    kept, refusals = [], []
    for turn in range(2):
        if turn == rank:
            load = lambda: kept.append(PreloadedDataset(range(4000), lambda row: bytes(10_000)))  # noqa: E731
            refusals.append(failure(load))
        meet(store, turn, 2)
    dist.destroy_process_group()
    return refusals


@pytest.mark.parametrize("kinds", [USER, PID], ids=["user", "pid"])
def test_a_late_rank_is_not_refused_for_what_other_containers_hold(tmp_path, kinds):
    require_namespaces()
    assert on_ranks(2, load_in_turn, tmp_path, kinds, group=False) == [[None]] * 2


@pytest.mark.parametrize(
    ("membership", "kind", "files"),
    [
        (
            "0::/",
            "cgroup2 cgroup2 rw",
            {
                "memory.max": 300 * MB,
                "memory.current": 290 * MB,
                "memory.stat": f"active_file {10 * MB}\nslab_reclaimable {200 * MB}\n"
                f"slab_unreclaimable {7 * MB}\nslab {207 * MB}",
            },
        ),
        (
            "4:memory:/",
            "cgroup cgroup rw,memory",
            {
                "memory.limit_in_bytes": 300 * MB,
                "memory.usage_in_bytes": 290 * MB,
                "memory.kmem.usage_in_bytes": 200 * MB,
                "memory.stat": f"total_active_file {10 * MB}",
            },
        ),
    ],
)
def test_slab_that_can_be_reclaimed_is_available(
    write, tmp_path, monkeypatch, membership, kind, files
):
    write(membership, "self/cgroup")
    write(f"1 2 0:3 / {tmp_path / 'group'} rw - {kind}", "self/mountinfo")
    for name, value in files.items():
        write(str(value), f"group/{name}")
    pretend_proc(monkeypatch, tmp_path)
    assert left_in_cgroups() == [220 * MB]
    assert len(PreloadedDataset(range(3000), lambda row: bytes(10_000))) == 3000


def as_on_windows(rank):
    pretend_windows(FOR_GOOD)
    return failure(PreloadedDataset, range(4), shared=True)


def test_windows_is_refused_where_ranks_would_share():
    assert all("cannot work on Windows" in error for error in on_ranks(2, as_on_windows))
    assert on_ranks(1, as_on_windows) == [None]
