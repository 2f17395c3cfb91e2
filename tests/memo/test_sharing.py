import contextlib
import os
import signal
import stat
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch.distributed as dist
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset

from partition import CachedDataset, FoldLoader
from partition._system import limits
from support.containers import MOUNT, USER, enter, mount, require_namespaces
from support.ranks import DIED, die, in_process, on_ranks
from support.readers import Photos, Reading, counts, epoch, noise, photos, same_as_unwrapped

pytestmark = pytest.mark.usefixtures("linux")
ONE_COPY = 24 * 32 * 24 * 3


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path / "photos")


def memory_files(processes):
    """Return the status of each file of entries that these processes hold, by its inode."""
    found = {}
    for process in processes:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{process}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if "memfd:partition-entries" in os.readlink(link):
                        found[link.stat().st_ino] = link.stat()
    return found


def train_on_ranks(rank, folder):
    data = CachedDataset(Photos(folder))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 2, sampler=sampler, num_workers=2)
    for number in range(3):
        sampler.set_epoch(number)
        assert len(list(loader)) == 3
        dist.barrier()
    return data.stats(), memory_files([os.getpid()])


def test_ranks_and_their_workers_hold_one_private_copy_that_ends_with_them(folder):
    stats, files = zip(*on_ranks(4, train_on_ranks, folder), strict=True)
    assert [counts(each) for each in stats] == [(12, 6)] * 4
    assert ONE_COPY < stats[0]["bytes"] < 1.15 * ONE_COPY
    ((inode, status),) = files[0].items()
    assert [list(each) for each in files] == [[inode]] * 4
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert inode not in memory_files(psutil.pids())


def one_job(_, folder, **options):
    return same_as_unwrapped(Photos(folder), epochs=1, **options)


def test_another_datasets_entries_are_still_found_after_many_files_that_it_lacks(tmp_path):
    paths = sorted(photos(tmp_path / "photos", 300).iterdir())
    first = CachedDataset(Reading(lambda path: Image.open(path).tobytes(), paths[100:]))
    expected = list(first)
    second = CachedDataset(Reading(first.read, paths))
    assert list(second)[100:] == expected
    assert 100 <= second.stats()["misses"] < 120


def test_a_second_job_decodes_nothing_and_the_copy_outlives_the_first(folder):
    first = CachedDataset(Photos(folder))
    assert counts(in_process(one_job, folder)) == (0, 24)
    assert counts(in_process(one_job, folder)) == (24, 0)
    epoch(first)
    assert counts(first.stats()) == (24, 0)
    del first
    assert counts(in_process(one_job, folder)) == (0, 24)


class Numbered(Photos):
    fold = 3  # as k-fold classes keep one

    def __getitem__(self, index):
        super().__getitem__(index)
        return index


def keep_to_a_fold(rank, folder):
    seen = {}
    for name in ("whole", "parts"):
        data = CachedDataset(Numbered(folder / name))
        parts = ConcatDataset([Subset(data, range(10)), Subset(data, range(10, 24))])
        loader = FoldLoader(data if name == "whole" else parts, 2, shuffle=True, num_workers=1)
        epochs = []
        for number in range(3):
            loader.set_epoch(number)
            epochs.append([index for batch in loader for index in batch.tolist()])
        seen[name] = epochs, counts(data.stats())
    in_order = [index.item() for index in FoldLoader(data)]
    return seen, in_order, list(DistributedSampler(range(24), shuffle=False))


def test_fold_loader_keeps_each_rank_to_its_share_of_the_files(tmp_path):
    for name in ("whole", "parts"):
        photos(tmp_path / name)
    ranks = on_ranks(4, keep_to_a_fold, tmp_path)
    for name in ("whole", "parts"):
        assert sorted(i for seen, *_ in ranks for i in seen[name][0][0]) == list(range(24))
        for epochs, counted in (seen[name] for seen, *_ in ranks):
            assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
            assert not epochs[0] == epochs[1] == epochs[2]
            assert counted == (12, 6)
    assert all(in_order == expected for _, in_order, expected in ranks)


def write_until(folder, count, then, **options):
    """Read some photos, and do something in the middle of the `count`-th write."""
    data = CachedDataset(Photos(folder), **options)
    write, counter = os.pwrite, iter(range(1, 1000))

    def interrupted(descriptor, content, offset):
        if next(counter) == count:
            if len(content) > 64:  # the kernel writes a few bytes whole or not at all
                write(descriptor, content[: len(content) // 2], offset)
            then()
        return write(descriptor, content, offset)

    with mock.patch("os.pwrite", interrupted):
        for index in range(24):
            data[index]


def killed_in_every_write(_, folder, directory):
    data = CachedDataset(Photos(folder), directory=directory)
    for count in range(1, 16):
        if not (child := os.fork()):
            write_until(folder, count, die, directory=directory)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert epoch(data) == epoch(Photos(folder))
    return same_as_unwrapped(Photos(folder), directory=directory)


@pytest.mark.parametrize("directory", [None, "entries"])
def test_a_process_killed_inside_a_write_leaves_no_wrong_entry_and_no_lock(folder, directory):
    directory = directory and folder.with_name(directory)
    assert counts(in_process(killed_in_every_write, folder, directory)) == (72, 0)


def killed_alone(_, folder):
    def note_and_die():
        (folder / "inodes").write_text(" ".join(map(str, memory_files([os.getpid()]))))
        die()

    write_until(folder, 20, note_and_die)


def test_a_killed_job_leaves_no_memory_and_no_file(folder):
    before = set(os.listdir("/dev/shm"))
    assert in_process(killed_alone, folder, may_die=[0]) == DIED
    assert int((folder / "inodes").read_text()) not in memory_files(psutil.pids())
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "partition" in name]


def test_a_writer_that_is_stopped_holds_nobody_up_for_long(folder):
    is_stopped, goes_on = threading.Event(), threading.Event()
    writer = threading.Thread(
        target=write_until, args=(folder, 2, lambda: (is_stopped.set(), goes_on.wait(60)))
    )
    writer.start()
    try:
        assert is_stopped.wait(60)
        assert counts(same_as_unwrapped(Photos(folder))) == (0, 72)
    finally:
        goes_on.set()
        writer.join()


def test_entries_stop_when_the_machine_runs_low(folder, monkeypatch):
    low = limits.MemoryLimit(available=10**9, name="a cgroup", total=10**10)
    monkeypatch.setattr(limits, "rooms", lambda: [low])
    stats = same_as_unwrapped(Photos(folder))
    assert (stats["bytes"], stats["full"]) == (0, True)
    assert counts(same_as_unwrapped(Photos(folder), max_memory="1MB")) == (48, 24)


def test_entries_in_a_directory_outlive_the_job_and_are_private(folder, tmp_path):
    directory = tmp_path / "new" / "entries"
    assert counts(one_job(0, folder, directory=directory)) == (0, 24)
    assert counts(in_process(in_directory, folder, directory)) == (24, 0)
    for path in (directory, *directory.iterdir()):
        assert not path.stat().st_mode & 0o077


def in_directory(_, folder, directory):
    return one_job(0, folder, directory=directory)


def overwrite(start, step):
    def damage(path):
        content = np.fromfile(path, np.uint8)
        content[start::step] ^= 0x10
        with open(path, "r+b") as file:
            file.write(content)

    return damage


DAMAGES = {
    "a bit of the pixels": overwrite(-1000, 10**9),
    "bits everywhere": overwrite(5000, 97),
    "the header": overwrite(0, 10**9),
    "every byte after the header": overwrite(4096, 1),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 5000),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": Path.unlink,
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_directory_gives_the_right_samples_and_is_rebuilt(folder, tmp_path, damage):
    directory = tmp_path / "entries"
    running = CachedDataset(Photos(folder), directory=directory)
    epoch(running)
    DAMAGES[damage](*directory.iterdir())
    assert one_job(0, folder, directory=directory)["misses"] > 0
    assert counts(one_job(0, folder, directory=directory)) == (24, 0)
    assert epoch(running) == epoch(Photos(folder))


def test_damage_inside_a_large_entry_is_noticed(tmp_path):
    np.save(tmp_path / "a.npy", noise(0, 5 << 20))
    data = CachedDataset(Reading(np.load, [tmp_path / "a.npy"]), directory=tmp_path / "entries")
    data[0]
    overwrite(3 << 20, 10**9)(*(tmp_path / "entries").iterdir())
    assert all(np.array_equal(data[0], noise(0, 5 << 20)) for _ in range(2))
    assert counts(data.stats()) == (1, 2)


def test_another_users_directory_is_refused(folder, tmp_path):
    as_another = mock.patch("os.geteuid", return_value=os.geteuid() + 1)
    with as_another, pytest.raises(PermissionError, match="belongs to another user"):
        CachedDataset(Photos(folder), directory=tmp_path)
    assert list(tmp_path.iterdir()) == [folder]


def on_small_disks(_, folder):
    enter(USER | MOUNT)
    disk = folder.with_name("disk")
    disk.mkdir()
    mount("tmpfs", "/dev/shm", "size=4k")
    results = {"small /dev/shm": same_as_unwrapped(Photos(folder))}
    mount("tmpfs", disk, "size=128k")
    results["small disk"] = same_as_unwrapped(Photos(folder), directory=disk / "a")
    results["free"] = psutil.disk_usage(str(disk)).free
    mount("tmpfs", disk, "size=1m")
    data = CachedDataset(Photos(folder), directory=disk / "b")
    data[0]
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(2 << 20))
    assert epoch(data) == epoch(Photos(folder))
    results["filled meanwhile"] = data.stats()
    with warnings.catch_warnings(record=True) as caught:
        results["full disk"] = same_as_unwrapped(Photos(folder), directory=disk / "c")
    return results, [str(each.message) for each in caught]


def test_a_full_disk_or_a_small_dev_shm_ends_no_job(folder):
    require_namespaces()
    results, warned = in_process(on_small_disks, folder)
    assert counts(results["small /dev/shm"]) == (48, 24)
    assert 0 < results["small disk"]["hits"] < 48
    assert results["free"] > 0
    assert all(results[name]["full"] for name in ("small disk", "filled meanwhile", "full disk"))
    assert warned == [
        "CachedDataset will read every file at every access: No space left on device."
    ]
