import numpy as np
import pytest
import torch.distributed as dist

from partition import PreloadedDataset, partition
from support.internals import (
    FOR_GOOD,
    left_in_cgroups,
    pretend_memory,
    pretend_proc,
    share_of_cores,
)
from support.ranks import failure, on_ranks

MB = 10**6


class Counted:
    def __init__(self, size):
        self.size, self.calls = size, 0

    def __call__(self, row):
        self.calls += 1
        return np.zeros(self.size(row), np.uint8)


def test_a_load_that_cannot_fit_is_refused_within_its_first_samples():
    load = Counted(lambda row: 100_000)
    with pytest.raises(MemoryError, match=r"needs about 1\.0 TB.*is available") as refusal:
        PreloadedDataset(range(10**7), load)
    assert load.calls < 400
    assert all(way in str(refusal.value) for way in ("more machines", "compressed", "cache="))


def test_max_memory_is_the_ranks_own_limit():
    load = Counted(lambda row: 10_000)
    with pytest.raises(MemoryError, match=r"about 50\.0 MB, but max_memory allows 20\.0 MB"):
        PreloadedDataset(range(5000), load, max_memory="20MB")
    assert len(PreloadedDataset(range(1900), load, max_memory="20MB")) == 1900
    with pytest.raises(ValueError, match="'lots' is not a size"):
        PreloadedDataset(range(3), max_memory="lots")


def test_a_table_without_load_is_checked_too(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((50_000, 100), np.float32))
    with pytest.raises(MemoryError, match=r"about 20\.\d MB"):
        PreloadedDataset(tmp_path / "a.npy", max_memory="10MB")


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_few_large_first_samples_do_not_refuse_a_load_that_fits(shuffle):
    fold = partition(20_000, shuffle=shuffle)
    giants = set(fold.indices[:8].tolist())
    load = Counted(lambda row: 2 * MB if row in giants else 100)
    assert PreloadedDataset(range(20_000), load, fold=fold, max_memory="20MB").nbytes < 20 * MB


def test_a_file_sorted_from_large_to_small_is_not_refused():
    load = Counted(lambda row: 10_000 if row < 1000 else 10)
    fold = partition(20_000, shuffle=False)
    assert len(PreloadedDataset(range(20_000), load, fold=fold, max_memory="15MB")) == 20_000


@pytest.mark.parametrize("load", [None, dict])
def test_a_table_sorted_from_long_to_short_is_not_refused(write, load):
    path = write(("x" * 10_000 + "\n") * 1000 + "x\n" * 19_000, "a.txt")
    assert len(PreloadedDataset(path, load, max_memory="15MB")) == 20_000


def test_it_keeps_checking_when_later_samples_are_larger():
    load = Counted(lambda row: 10 if load.calls < 1000 else 100_000)
    with pytest.raises(MemoryError):
        PreloadedDataset(range(20_000), load, threads=1, max_memory="50MB")
    assert load.calls < 1600


def fake_proc(root, groups, mount, files):
    (root / "self").mkdir()
    (root / "self/cgroup").write_text(groups)
    (root / "self/mountinfo").write_text(f"1 2 0:3 {mount.format(root / 'cg')}\n")
    for name, value in files.items():
        (root / "cg" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "cg" / name).write_text(f"{value}\n")


V2 = "0::/job/step\n", "/ {} rw shared:4 - cgroup2 cgroup2 rw"
V1 = "5:cpu:/other\n4:memory:/docker/x/job/step\n", "/docker/x {} rw - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        (
            V2,
            {
                "job/step/memory.max": "max",
                "job/memory.max": 300 * MB,
                "job/memory.current": 250 * MB,
                "job/memory.stat": f"anon 1\ninactive_file {40 * MB}\nactive_file {10 * MB}",
            },
        ),
        (
            V1,
            {
                "job/step/memory.limit_in_bytes": 2**63 - 4096,
                "job/memory.limit_in_bytes": 300 * MB,
                "job/memory.usage_in_bytes": 250 * MB,
                "job/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MB}",
            },
        ),
    ],
)
def test_a_parent_cgroups_limit_is_shared_by_the_machines_ranks(
    tmp_path, monkeypatch, layout, files
):
    fake_proc(tmp_path, *layout, files)
    pretend_proc(monkeypatch, tmp_path)
    assert left_in_cgroups() == [100 * MB]
    load = Counted(lambda row: 10_000)
    assert len(PreloadedDataset(range(2000), load)) == 2000
    for name, value in {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(MemoryError, match=r"160\.\d MB for the 8 ranks.*cgroup .*job"):
        PreloadedDataset(range(16_000), load)


def test_threads_respect_a_cpu_quota(tmp_path, monkeypatch):
    fake_proc(tmp_path, *V2, {"job/cpu.max": "400000 100000"})
    pretend_proc(monkeypatch, tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    assert [share_of_cores(ranks) for ranks in (1, 2, 8)] == [4, 2, 1]


def load_in_turn(rank):
    # 50 MB in all. The second rank finds 30 left, and must see that its neighbour is done.
    pretend_memory(FOR_GOOD, (50 - 20 * rank) * MB)
    kept = []
    if rank == 1:
        dist.barrier()
    refusal = failure(
        lambda: kept.append(PreloadedDataset(range(4000), Counted(lambda row: 10_000)))
    )
    if rank == 0:
        dist.barrier()
    dist.barrier()
    return refusal


def test_a_late_rank_is_not_refused_for_what_its_neighbours_hold(linux):
    assert on_ranks(2, load_in_turn) == [None, None]
