"""Kills, full disks and tight limits, each with real processes."""

import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from partition import FoldLoader, PreloadedDataset
from support.data import ids, ragged, segments
from support.programs import finish, start
from support.ranks import DIED, failure, in_process

pytestmark = pytest.mark.usefixtures("linux")


def large(row):
    return {"id": row, "x": np.full(100_000, row % 251, np.uint8)}


def killed_at(rank, point, cache, scratch):
    def die(*args):
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ["TMPDIR"] = str(scratch)
    if point in ("fsync", "link"):
        setattr(os, point, die)
    load = lambda row: die() if row == point else large(row)  # noqa: E731
    PreloadedDataset(range(100), load, cache=cache, cache_key=cache and "k")


@pytest.mark.alone
@pytest.mark.parametrize(
    ("point", "is_cached"), [(3, False), (3, True), ("fsync", True), ("link", True)]
)
def test_sigkill_leaves_nothing_that_affects_the_next_run(tmp_path, point, is_cached):
    cache, scratch = tmp_path / "cache", tmp_path / "scratch"
    scratch.mkdir()
    before = set(os.listdir("/dev/shm"))
    assert in_process(killed_at, point, cache if is_cached else None, scratch, may_die=[0]) == DIED
    assert (set(os.listdir("/dev/shm")) - before, os.listdir(scratch)) == (set(), [])
    dataset = PreloadedDataset(range(100), large, cache=cache, cache_key="k")
    assert [sample["x"][-1] for sample in dataset] == list(dataset.fold)
    assert [path.suffix for path in cache.iterdir()] == [".fold"]


SLOW_LOAD = """
import sys, time
from partition import PreloadedDataset

def load(row):
    print("loading", flush=True)
    time.sleep(600)

try:
    PreloadedDataset(range(1000), load, threads=4, cache=sys.argv[1])
except KeyboardInterrupt:
    sys.exit(7)
"""


def test_ctrl_c_does_not_wait_for_slow_loads_and_leaves_nothing(write, tmp_path):
    process = start(write(SLOW_LOAD, "slow.py"), tmp_path / "cache")
    assert "loading" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    finish(process, timeout=20, succeeds=False)
    assert (process.returncode, os.listdir(tmp_path / "cache")) == (7, [])


def with_small_mount(folder, size, code):
    """Run Python with a tmpfs of `size` over `folder`, which only that process sees."""
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, str(folder)]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs the privilege to mount in a private namespace")
    done = subprocess.run(
        [*prefix, sys.executable, "-c", code], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_full_disk_is_an_error_that_names_the_folder(tmp_path):
    code = f"""
import os, numpy as np
from partition import PreloadedDataset
try:
    PreloadedDataset(range(100), lambda n: np.ones(100_000), cache={str(tmp_path)!r})
except OSError as error:
    print(error, os.listdir({str(tmp_path)!r}))
"""
    printed = with_small_mount(tmp_path, "4m", code)
    assert f"No room for the samples in {tmp_path}" in printed
    assert printed.endswith("[]\n")


def test_a_200_mb_fold_works_with_a_64_mb_dev_shm():
    code = """
import numpy as np
from partition import FoldLoader, PreloadedDataset
data = PreloadedDataset(range(2000), lambda n: np.full(25_000, n, np.int32), num_workers=2)
loader = FoldLoader(data, 16, num_workers=2, timeout=100)
print(data.nbytes // 10**6, sum(int(batch[:, -1].sum()) for batch in loader))
"""
    assert with_small_mount("/dev/shm", "64m", code).split() == ["200", str(sum(range(2000)))]


def under_a_size_limit(rank, cache):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    return failure(PreloadedDataset, range(100), large, cache=cache)


def test_a_quota_is_an_error_that_names_the_folder(tmp_path):
    assert f"No room for the samples in {tmp_path}" in in_process(under_a_size_limit, tmp_path)


def with_few_files(rank):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    dataset = PreloadedDataset(range(100_000), lambda n: (n, np.full(n % 5, n)))
    loader = FoldLoader(dataset, 1000, num_workers=2, collate_fn=lambda s: [n for n, _ in s])
    return sorted(ids(loader))


def test_100_000_samples_load_under_a_limit_of_256_files():
    assert in_process(with_few_files) == list(range(100_000))


def build_and_drop(rank, cache):
    def usage():
        process = psutil.Process()
        return (
            process.num_fds(),
            len(segments()),
            threading.active_count(),
            process.memory_info().rss,
        )

    def repeat(times):
        for turn in range(times):
            dataset = PreloadedDataset(
                range(20), large, threads=2, cache=cache if turn % 2 else None
            )
            assert len(list(FoldLoader(dataset, 4))) == 5

    gc.disable()  # the memory must go with the last reference
    repeat(20)
    before = usage()
    repeat(200)
    return before, usage()


def test_building_and_dropping_200_times_leaks_nothing(tmp_path):
    before, after = in_process(build_and_drop, tmp_path)
    assert after[:3] == before[:3]
    assert after[3] - before[3] < 20 * 10**6  # 200 leaked datasets would be 400 MB


def test_a_load_is_refused_under_a_real_cgroup_limit():
    group = Path("/sys/fs/cgroup/memory")
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if line.split(":")[1] == "memory":
            group = group / line.split(":")[2].lstrip("/") / f"partition-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / "memory.limit_in_bytes").write_text(str(400 * 10**6))
    except OSError:
        pytest.skip("needs the privilege to make a cgroup (v1)")
    try:
        assert f"in the cgroup {group}" in in_process(in_cgroup, group)
    finally:
        group.rmdir()


def in_cgroup(rank, group):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    assert len(PreloadedDataset(range(500), ragged)) == 500
    return failure(PreloadedDataset, range(8000), large)
