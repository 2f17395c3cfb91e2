"""One folder under several machines, jobs, pods and releases."""

import contextlib
import errno
import hashlib
import importlib
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch.distributed as dist

from partition import PreloadedDataset, Table, partition
from support.data import sampler_rows
from support.internals import (
    FOR_GOOD,
    create_draft,
    entry_checksum,
    intercept,
    pretend_other_machine,
    pretend_windows,
    released_fingerprint,
    without_locks,
)
from support.ranks import in_process, on_ranks

pytestmark = pytest.mark.usefixtures("linux")
FIXTURE = Path(__file__).parent / "fixtures" / "cache-v1.zip"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def mapped(cache):
    """Return the entries and drafts that this process has mapped, as the kernel names them."""
    pattern = rf"{re.escape(str(cache))}/([0-9a-f]{{32}}.*)"
    return sorted(set(re.findall(pattern, Path("/proc/self/maps").read_text())))


def without_hard_links():
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    def slowly(*paths, replace=os.replace):
        time.sleep(0.1)  # so that others meet the empty file
        replace(*paths)

    os.link, os.replace = refuse, slowly


def drawn(row):
    """No two loads give the same, so ranks that map different files are found out."""
    return np.array([row, int.from_bytes(os.urandom(4), "little")])


def on_two_machines(rank, cache, has_links):
    os.environ["GROUP_RANK"] = str(rank // 2)
    if not has_links:
        without_hard_links()

    def built():
        kept.append(PreloadedDataset(range(40), drawn, shared=True, cache=cache, freeze=True))
        dist.barrier()
        return np.stack(list(kept[-1])).tolist(), mapped(cache), sorted(os.listdir(cache))

    kept = []
    results = [built(), built()]
    dist.barrier()
    if rank == 0:
        with open(next(cache.iterdir()), "r+b") as file:
            file.seek(-5, os.SEEK_END)
            file.write(b"?")
    dist.barrier()
    with pytest.warns(UserWarning, match="damaged"):
        results.append(built())
    return [*results, built()]


@pytest.mark.parametrize("has_links", [True, False])
def test_machines_on_one_folder_map_one_file_that_keeps_its_name(cache, has_links):
    first, *others = on_ranks(4, on_two_machines, cache, has_links)
    assert others == [first] * 3
    for (samples, maps, names), count in zip(first, (1, 1, 2, 2), strict=True):
        assert [row for row, _ in samples] == list(range(40))
        assert (maps, len(names)) == (names, count)
    assert first[0] == first[1] != first[2] == first[3]


def as_separate_jobs(rank, cache, has_links):
    def load(row):
        dist.barrier()  # nobody finishes before all have missed the entry
        return drawn(row)

    if not has_links:
        without_hard_links()
    fold = partition(3, rank=0, world_size=1)
    data = PreloadedDataset(range(3), load, fold=fold, cache=cache, cache_key="v1", freeze=True)
    dist.barrier()
    return np.stack(list(data)).tolist(), mapped(cache)


@pytest.mark.parametrize("has_links", [True, False])
def test_jobs_that_build_one_entry_at_once_keep_one(cache, has_links):
    first, *others = on_ranks(3, as_separate_jobs, cache, has_links)
    assert others == [first] * 2
    assert first[1] == os.listdir(cache)


def after_losing_one_entry(rank, cache):
    def built():
        data = PreloadedDataset(range(8), drawn, cooperative=True, cache=cache, freeze=True)
        return np.stack(list(data)).tolist(), mapped(cache)

    old, (name,) = built()
    if rank == 1:
        (cache / name).unlink()
    dist.barrier()
    new, again = built(), built()
    return old != new[0], new == again


def test_ranks_that_had_to_load_again_all_keep_the_new_samples(cache):
    assert on_ranks(2, after_losing_one_entry, cache) == [(True, True)] * 2


def test_a_stale_entry_keeps_its_name_while_it_is_in_use(cache):
    class Rows:
        def __len__(self):
            return 2

        def __getitem__(self, row):
            return self.value

    source, kept = Rows(), []
    for source.value in (1, 2):
        kept.append(PreloadedDataset(source, cache=cache, cache_key="v1"))
    assert [list(data) for data in kept] == [[1, 1], [2, 2]]
    assert mapped(cache) == sorted(os.listdir(cache))


def test_a_name_held_by_a_process_that_was_killed_is_passed_over(cache):
    PreloadedDataset([1], cache=cache)
    (name,) = cache.iterdir()
    name.write_bytes(b"")
    with pytest.warns(UserWarning, match="truncated"):
        PreloadedDataset([1], cache=cache)
    assert list(PreloadedDataset([1], cache=cache)) == [1]
    assert len(os.listdir(cache)) == 2


def test_a_restarted_pod_finds_its_entry_by_doing_what_the_error_says(tmp_path, write, monkeypatch):
    cache, path = tmp_path / "my cache", write("n\n1\n2\n")
    cold = np.stack(list(PreloadedDataset(path, noise, cache=cache, freeze=True)))
    monkeypatch.setattr(socket, "gethostname", lambda: "pod-2")
    subprocess.run(["chmod", "-R", "g+rw", tmp_path], check=True)
    with pytest.raises(PermissionError, match="fsGroup") as refusal:
        PreloadedDataset(path, noise, cache=cache, freeze=True)
    subprocess.run(re.search("`(.*)`", str(refusal.value))[1], shell=True, check=True)
    assert (np.stack(list(PreloadedDataset(path, noise, cache=cache, freeze=True))) == cold).all()


def noise(row):
    return drawn(row["n"])


def test_only_drafts_that_are_surely_abandoned_are_removed(cache, monkeypatch):
    def draft(content, days, is_elsewhere=False, is_locked=False):
        with monkeypatch.context() as patch:
            if is_elsewhere:
                pretend_other_machine(patch)
            else:
                patch.setattr(socket, "gethostname", lambda: "the pod before")
            segment, path = create_draft(cache, "a" * 32, stack)
        segment.write(0, content)
        os.utime(path, (time.time() - days * 86400,) * 2)
        held.append(segment) if is_locked else segment.close()
        return Path(path)

    cache.mkdir()
    held = []
    with contextlib.ExitStack() as stack:
        gone = [draft(b"x", 0), draft(b"", 1), draft(b"x", 2, True)]
        kept = [draft(b"x", 9, is_locked=True), draft(b"x", 0.5, True), draft(b"", 9, True)]
        PreloadedDataset([1], cache=cache)
        assert [path.exists() for path in gone + kept] == [False] * 3 + [True] * 3


def test_no_credential_is_kept(cache):
    class Vault(type(fsspec.filesystem("memory"))):
        protocol = "vault"

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.rpartition("/")[2]

    fsspec.register_implementation("vault", Vault, clobber=True)
    fsspec.filesystem("vault").pipe("/meta.csv", b"n\n1\n2\n")
    table = Table("vault://me:hunter2@host/meta.csv", storage_options={"token": "hunter2"})
    for _ in range(2):
        data = PreloadedDataset(table, lambda row: row["n"] * len(table), cache=cache)
    fsspec.filesystem("vault").rm("/meta.csv")
    (path,) = cache.iterdir()
    assert sorted(data) == [2, 4]
    assert b"hunter2" not in path.name.encode() + path.read_bytes()


def test_windows_is_refused_before_anything_is_loaded(cache, monkeypatch):
    pretend_windows(monkeypatch)
    with pytest.raises(RuntimeError, match=r"does not work on Windows.*WSL"):
        PreloadedDataset([1], pytest.fail, cache=cache)
    assert not cache.exists()


def put_released_entry(cache, load, rows):
    """Store the fixture's six samples, as the first release would have for this `load`."""
    parts = [released_fingerprint(list(range(6))), None, released_fingerprint(load), rows]
    key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
    shutil.unpack_archive(FIXTURE, cache)
    (path,) = cache.iterdir()
    data = bytearray(path.read_bytes().replace(path.stem.encode(), key.encode()))
    struct.pack_into("32s", data, 32, entry_checksum(memoryview(data)[4096:]))
    path.write_bytes(data)
    path.chmod(0o600)
    path.rename(cache / f"{key}.fold")


def with_readers(rank, folder, is_release=False):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    load = importlib.import_module("readers").load
    if is_release:
        return put_released_entry(folder / "cache", load, ["default", 0, 1])
    first = PreloadedDataset(list(range(6)), load, cache=folder / "cache")[0]
    return "released" if isinstance(first, dict) else first


@pytest.mark.parametrize(
    ("old", "new"), [("K = 1", "K = 2"), ("(a, b): return a", "(b, a): return b")]
)
def test_a_released_entry_is_trusted_once_and_does_not_come_back(tmp_path, write, cache, old, new):
    def run(edit, *args):
        write(edit("K = 1"), "pk/h.py")
        code = "def pick(a, b): return a\ndef load(r):\n from pk import h\n"
        code += " return 2 // (pick(a=h.K, b=2) - 1)"  # cannot be compared until it is edited
        write(edit(code), "readers.py")
        return in_process(with_readers, tmp_path, *args)

    def edited(text):
        return text.replace(old, new)

    def remove_all_new_entries():
        for path in cache.glob("*.3.fold"):
            path.unlink()

    write("", "pk/__init__.py")
    run(str, True)
    assert [run(str), run(edited), run(str)] == ["released", 2, "released"]
    remove_all_new_entries()
    assert run(edited) == 2
    remove_all_new_entries()
    assert run(str) == "released"


def gone(row):
    raise FileNotFoundError(row)


def migrating(rank, cache, has_locks):
    def counted(migrate, *args):
        if not has_locks:
            dist.barrier()
        copies.append(1)
        return migrate(*args)

    copies = []
    intercept(FOR_GOOD, "migrate", counted)
    if not has_locks:
        without_locks(FOR_GOOD)
    dist.barrier()
    os.environ["GROUP_RANK"] = str(rank)
    source = list(range(6))
    data = PreloadedDataset(source, gone, shared=True, cache=cache, cache_key="v1")
    return [sample["numbers"][0] for sample in data], mapped(cache), len(copies)


@pytest.mark.parametrize("has_locks", [True, False])
def test_ranks_that_migrate_one_entry_at_once_map_one_file(cache, has_locks):
    put_released_entry(cache, ("cache_key", "v1"), ["whole", None])
    (path,) = cache.iterdir()
    data = path.read_bytes()
    offset, fold = struct.unpack_from("<q", data, 16)[0], re.search(rb'"fold": (".*?")', data)[1]
    data = bytearray(data[:offset] + data[offset:].replace(fold, b"null".ljust(len(fold))))
    struct.pack_into("32s", data, 32, entry_checksum(memoryview(data)[4096:]))
    path.write_bytes(data)
    samples, maps, copies = zip(*on_ranks(3, migrating, cache, has_locks), strict=True)
    assert samples == (sampler_rows(6, 0, 1),) * 3
    assert maps == ([each.name for each in cache.glob("*.3.fold")],) * 3
    assert (len(maps[0]), sum(copies), path.read_bytes()) == (1, 1 if has_locks else 3, data)


def test_a_released_entry_in_a_read_only_folder_opens_with_a_warning(cache, monkeypatch):
    put_released_entry(cache, ("cache_key", "v1"), ["default", 0, 1])
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.warns(UserWarning, match="read-only"):
        data = PreloadedDataset(list(range(6)), gone, cache=cache, cache_key="v1")
    assert ([s["numbers"][0] for s in data], len(os.listdir(cache))) == (list(data.fold), 1)
