import argparse
import dataclasses
import functools
import json
import os
import pickle
import random
import runpy
import subprocess
import sys
import threading
import types
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

from partition import CachedDataset, cached
from support.ranks import failure, in_process, on_ranks
from support.readers import Reading, counts, epoch, noise, photos, same_as_unwrapped, settle

pytestmark = pytest.mark.usefixtures("linux")

SIZE = 8
ARGS = argparse.Namespace(size=8, step=0)
TABLE = {"size": [8]}
CALLS = []


class Config:
    size = 8


@pytest.fixture
def paths(tmp_path):
    return sorted(photos(tmp_path / "photos", 6).iterdir())


@cached
def resized(path):
    return Image.open(path).convert("RGB").resize((SIZE, SIZE))


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_functions_result_is_held_and_what_follows_it_stays_random(paths, workers):
    stats = same_as_unwrapped(
        Reading(lambda p: resized(p).rotate(random.random() * 90), paths), workers
    )
    assert list(stats["readers"]) == ["resized"]
    assert counts(stats) == (12, 6)
    assert stats["bytes"] < 6 * 32 * 24 * 3 / 2


def test_outside_a_cached_dataset_it_is_a_plain_call():
    draw = cached(lambda anything: random.random())
    assert draw(object()) != draw(object())
    assert pickle.loads(pickle.dumps(resized)) is resized


def size_of_helper():
    return SIZE


def changes(monkeypatch):
    """Return functions that name a size, each with a way to change it."""
    enclosed, array, tensor, holder = 8, np.array([8]), torch.tensor([8]), Config()
    module = types.ModuleType("settings")
    module.size = 8
    monkeypatch.setitem(sys.modules, "settings", module)

    def set_enclosed(size):
        nonlocal enclosed
        enclosed = size

    def imported():
        import settings

        return settings.size

    def setting(owner, name):
        return lambda size: monkeypatch.setattr(owner, name, size)

    def set_global(size):
        monkeypatch.setitem(globals(), "SIZE", size)

    inner = cached(lambda: SIZE)
    return {
        "global": (lambda: SIZE, set_global),
        "helper": (lambda: size_of_helper(), set_global),
        "cached helper": (lambda: inner(), set_global),
        "closure": (lambda: enclosed, set_enclosed),
        "namespace": (lambda: ARGS.size, setting(ARGS, "size")),
        "list in a dict": (lambda: TABLE["size"][0], lambda size: TABLE["size"].insert(0, size)),
        "class": (lambda: Config.size, setting(Config, "size")),
        "class of an object": (lambda: holder.size, setting(Config, "size")),
        "object": (lambda: holder.size, lambda size: setattr(holder, "size", size)),
        "array": (lambda: int(array[0]), array.fill),
        "tensor": (lambda: int(tensor[0]), tensor.fill_),
        "module": (lambda: module.size, setting(module, "size")),
        "import": (imported, setting(module, "size")),
        "partial": (functools.partial(np.sum, array), array.fill),
    }


@pytest.mark.parametrize("name", changes(mock.Mock()))
def test_a_change_to_a_value_that_it_names_is_a_miss(monkeypatch, tmp_path, name):
    function, change = changes(monkeypatch)[name]
    # The argument keeps out the entries of other runs of these tests, which share this machine.
    data = CachedDataset(Reading(cached(lambda _: function()), [tmp_path]))
    for size in (16, 32):
        change(size)
        assert [data[0], data[0]] == [size, size]
    assert counts(data.stats()) == (2, 2)


def test_a_change_to_what_it_does_not_name_is_no_miss(tmp_path):
    data = CachedDataset(Reading(cached(lambda _: 5 * ARGS.size), [tmp_path]))
    for ARGS.step in range(3):
        assert data[0] == 5 * ARGS.size
    assert counts(data.stats()) == (2, 1)


def test_the_files_folders_and_variables_that_it_reads_are_watched(tmp_path, monkeypatch):
    cv2 = pytest.importorskip("cv2")
    (tmp_path / "frames").mkdir()

    @cached
    def read(name):
        label = tmp_path / f"{name}.json"
        return (
            cv2.imread(str(tmp_path / f"{name}.png")),
            json.loads(label.read_text()) if label.exists() else None,
            os.listdir(tmp_path / "frames"),
            os.environ.get("SPLIT"),
        )

    dataset = Reading(read, ["a"])
    data = CachedDataset(dataset)
    steps = [
        lambda: Image.fromarray(noise(0)).save(tmp_path / "a.png"),
        lambda: Image.fromarray(noise(1)).save(tmp_path / "a.png"),
        lambda: (tmp_path / "a.json").write_text("1"),
        lambda: (tmp_path / "a.json").write_text("2"),
        (tmp_path / "frames" / "0").touch,
        lambda: monkeypatch.setenv("SPLIT", "val"),
    ]
    for step in steps:
        step()
        settle()
        assert epoch(data) == epoch(data) == epoch(dataset)
    assert counts(data.stats()) == (6, 6)


def test_compiled_readers_and_programs_are_served_when_given_the_path(tmp_path):
    h5py = pytest.importorskip("h5py")
    parquet = pytest.importorskip("pyarrow.parquet")
    pandas = pytest.importorskip("pandas")

    def write(seed):
        for number in range(6):
            with h5py.File(tmp_path / f"{number}.h5", "w") as file:
                file["x"] = noise(seed + number)
            pandas.DataFrame({"x": noise(seed + number, 999)}).to_parquet(tmp_path / f"{number}.pq")
        settle()

    @cached
    def of_hdf5(path):
        with h5py.File(path) as file:
            return file["x"][:]

    readers = [
        (of_hdf5, "*.h5"),
        (cached(lambda path: np.array(parquet.read_table(path)["x"])), "*.pq"),
        (cached(lambda path: subprocess.check_output(["cat", path])), "*.pq"),
    ]
    for read, pattern in readers:
        write(0)
        dataset = Reading(read, sorted(tmp_path.glob(pattern)))
        data = CachedDataset(dataset)
        for seed in (10, 20):
            write(seed)
            assert epoch(data) == epoch(data) == epoch(data) == epoch(dataset)
        assert data.stats()["hits"] >= 22


@pytest.fixture
def ffmpeg(tmp_path, monkeypatch):
    """A program of that name, which prints many times what its last argument holds."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "ffmpeg").write_text(
        '#!/bin/sh\nshift $(($# - 1))\ncat "${1#movie=}"\nseq 50000'
    )
    (tmp_path / "bin" / "ffmpeg").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "is_remembered"),
    [
        (["ffmpeg", "-i", "clip", "-i", "second"], True),
        (["ffmpeg", "-i", "clip", "-vf", "movie=second"], True),
        (["sh", "-c", "ffmpeg -i clip -i 'second'"], True),
        (["ffmpeg", "-f", "concat", "-i", "clip", "second"], False),
        (["sh", "-c", "cat sec* clip"], False),
        (["sh", "script", "clip"], False),
    ],
)
def test_a_second_file_that_a_program_reads_is_never_stale(
    tmp_path, ffmpeg, command, is_remembered
):
    (tmp_path / "clip").write_text("pixels")
    (tmp_path / "script").write_text("cat second $1")
    data = CachedDataset(
        Reading(cached(lambda _: subprocess.check_output(command)[:1]), [tmp_path / "clip"])
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in "12":
            (tmp_path / "second").write_text(value)
            settle()
            assert data[0] == data[0] == value.encode()
    assert counts(data.stats()) == ((2, 2) if is_remembered else (0, 4))
    assert any("another program" in str(each.message) for each in caught) != is_remembered


def test_a_change_to_the_command_line_or_the_default_dtype_is_a_miss(tmp_path, monkeypatch):
    data = CachedDataset(
        Reading(cached(lambda _: (sys.argv[0], torch.ones(1).itemsize)), [tmp_path])
    )
    try:
        for name, dtype in (("a", torch.float32), ("b", torch.float32), ("b", torch.float64)):
            monkeypatch.setattr(sys, "argv", [name])
            torch.set_default_dtype(dtype)
            assert data[0] == data[0] == (name, dtype.itemsize)
    finally:
        torch.set_default_dtype(torch.float32)
    assert counts(data.stats()) == (3, 3)


@pytest.mark.parametrize("is_given_another", [False, True])
def test_a_file_that_compiled_code_finds_by_itself_is_read_every_time(tmp_path, is_given_another):
    h5py = pytest.importorskip("h5py")
    (tmp_path / "image").write_text("pixels")

    @cached
    def read(_):
        with h5py.File(tmp_path / "mask.h5") as file:
            return file["x"][()]

    data = CachedDataset(Reading(read, [tmp_path / "image" if is_given_another else 0]))
    with pytest.warns(UserWarning, match="read runs at every access: it reads through h5py"):  # noqa: PT031
        for value in range(4):
            with h5py.File(tmp_path / "mask.h5", "w") as file:
                file["x"] = value
            settle()
            assert data[0] == value


@pytest.mark.parametrize(
    "function",
    [
        lambda _: random.random(),
        lambda _: {"x": 1, "flip": np.random.random() < 0.2},
        lambda _: torch.rand(2),
        lambda _: np.random.default_rng().random(),
    ],
)
def test_a_random_function_is_refused(function):
    data = CachedDataset(Reading(cached(function), [0]))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"two results.*Move what is random"):
            data[0]


def test_a_function_that_seeds_the_global_generator_leaves_it_as_unwrapped():
    @cached
    def seeded(number):
        np.random.seed(number)
        return np.random.random()

    dataset = Reading(lambda number: (seeded(number), np.random.random()), range(10))
    with pytest.warns(UserWarning, match="random"):
        same_as_unwrapped(dataset)


@pytest.mark.parametrize("argument", [np.zeros(2), object(), [torch.ones(1)], Config()])
def test_an_argument_that_is_not_plain_is_a_type_error(argument):
    with pytest.raises(TypeError, match="takes only plain values"):
        CachedDataset(Reading(cached(str), [argument]))[0]


def test_arguments_that_are_equal_but_not_the_same_are_told_apart():
    arguments = [1, 1.0, True, "1", b"1", np.int8(1), np.int64(1), (1,), [1], {1: 1}, 0.0, -0.0]
    assert counts(same_as_unwrapped(Reading(cached(lambda x: repr(x)), arguments))) == (24, 12)


class Pair(NamedTuple):
    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass
class Record:
    x: torch.Tensor


def test_results_keep_their_types_and_strides():
    @cached
    def make(number):
        table = noise(0, 6, 4).astype(np.float32)
        palette = Image.fromarray(noise(0)).quantize(9)
        views = table[::-1, ::2], np.broadcast_to(table[0], (3, 4)), table.T, table[:0]
        return [None, Pair(table[:, :3], table[:, 3]), Record(torch.ones(2)), palette, *views][
            number
        ]

    assert counts(same_as_unwrapped(Reading(make, range(8)))) == (16, 8)


def test_a_remembered_tensor_can_be_resized():
    ones = cached(lambda count: torch.ones(count))
    dataset = Reading(lambda count: ones(count).resize_(100)[:count], [3])
    assert counts(same_as_unwrapped(dataset)) == (2, 1)


def counting(number):
    CALLS.append(number)
    return len(CALLS) > 0


LOCK = threading.Lock()
LABELS = np.zeros(10**8, np.uint8)


@functools.cache
def memoised():
    return 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda number: {number}.__iter__, "it returns"),
        (lambda number: Config(), "it returns a Config"),
        (counting, "it changes an argument, or a global"),
        (lambda number: LOCK.locked(), "it names a lock"),
        (lambda number: memoised(), "it names the memoised function"),
        (lambda number: LABELS[number], "it names a large value"),
    ],
)
def test_what_cannot_be_remembered_runs_every_time_and_says_why(function, reason):
    data = CachedDataset(Reading(cached(function), range(10)))
    with pytest.warns(UserWarning, match=f"runs at every access: {reason}") as caught:
        assert len([data[index % 10] for index in range(30)]) == 30
    assert (len(caught), data.stats()["bytes"], counts(data.stats())) == (1, 0, (0, 30))


def test_an_error_reaches_the_caller_at_every_access(tmp_path):
    same_as_unwrapped(Reading(resized, [tmp_path / "missing.jpg"]))


def by_rank(rank):
    data = CachedDataset(Reading(cached(lambda number: dist.get_rank()), range(2)))
    data[rank]
    dist.barrier()
    return failure(data.__getitem__, 1 - rank)


def test_a_function_that_differs_by_rank_is_refused():
    assert all("gave two results" in error for error in on_ranks(2, by_rank))


SCRIPT = """
from partition import cached

@cached
def scaled(number):
    return number * FACTOR
"""


def job(_, script, directory, name):
    scaled = runpy.run_path(str(script), run_name=name)["scaled"]
    data = CachedDataset(Reading(scaled, range(3)), directory=directory)
    return [data[index] for index in range(3)], data.stats()["hits"]


def test_a_later_job_is_served_from_a_directory_until_the_code_changes(tmp_path):
    script, entries = tmp_path / "job.py", tmp_path / "entries"
    script.write_text(SCRIPT.replace("FACTOR", "2"))
    assert in_process(job, script, entries, "__main__") == ([0, 2, 4], 0)
    assert in_process(job, script, entries, "__mp_main__") == ([0, 2, 4], 3)  # as under spawn
    script.write_text(SCRIPT.replace("FACTOR", "30"))
    assert in_process(job, script, entries, "__main__") == ([0, 30, 60], 0)
