"""Changes to the source, and to the data that `load` holds."""

import os
import random
import sqlite3
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from partition import PackedList, PreloadedDataset, Table, partition
from support.data import assert_same
from support.internals import shrink
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache):
    return len(os.listdir(cache))


def as_text(row):
    return repr(row)


def frames(*columns):
    return [pd.DataFrame({"a": column}) for column in columns]


NOON = pd.to_datetime(["2020-01-01 12:00"], utc=True)
ALIKE = {
    "Int64": frames(*(pd.array([2**60 + n, None], "Int64") for n in (1, 2))),
    "categories": frames(*(pd.Categorical.from_codes([0, -1], [2**60 + n]) for n in (1, 2))),
    "time zones": frames(NOON, NOON.tz_convert("Asia/Tokyo")),
    "labels": [pd.DataFrame({label: [1]}) for label in (0, "0")],
    "masks": [np.ma.array([[1, 2]], mask=[mask]) for mask in ([0, 0], [0, 1])],
    "subclasses": [np.ones((1, 2)), np.ma.array(np.ones((1, 2)))],
}


@pytest.mark.parametrize("case", ALIKE)
def test_sources_that_look_alike_each_get_their_own_samples(cache, case):
    for source in ALIKE[case] * 2:
        expected = list(PreloadedDataset(source, as_text))
        assert list(PreloadedDataset(source, as_text, cache=cache)) == expected
    assert entries(cache) == 2


def test_the_index_of_a_frame_does_not_count(cache):
    for index in ([0, 1], [7, 3]):
        PreloadedDataset(pd.DataFrame({"a": [1, 2]}, index), cache=cache)
    assert entries(cache) == 1


def with_new_ctime(path, change):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of a file system is coarse
        time.sleep(0.002)
        change()
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def chmod(path):
    with_new_ctime(path, lambda: path.chmod(0o664))


def rewrite(path, old, new):
    with_new_ctime(path, lambda: path.write_text(path.read_text().replace(old, new)))


def total(source, cache, **options):
    return int(PreloadedDataset(source, cache=cache, **options).column("n").sum())


def test_a_chmod_is_no_change_but_other_content_of_the_same_size_and_time_is(write, cache):
    path = write("n\n" + "1\n" * 300_000 + "5\n" + "1\n" * 300_000)
    for _ in range(3):
        assert (total(path, cache), entries(cache)) == (600_005, 1)
        chmod(path)
    rewrite(path, "5", "7")
    assert (total(path, cache), entries(cache)) == (600_007, 2)


def test_huge_files_are_read_whole_only_after_a_first_chmod(write, cache, monkeypatch):
    shrink(monkeypatch, cheap_file_bytes=0)
    path = write("n,unused\n" + f"5,{'x' * 10_000}\n" * 2)
    counts = []
    for change in (chmod, chmod, chmod, lambda path: rewrite(path, "5", "7")):
        assert total(path, cache, columns=["n"]) == 10
        counts.append(entries(cache))
        change(path)
    assert counts == [1, 2, 2, 2]
    assert total(path, cache, columns=["n"]) == 14


def looking_up(held):
    if isinstance(held, Table):
        return lambda row: int(held.take([row])["n"].item())
    return lambda row: held[row]


def test_a_table_that_load_holds_counts_by_its_files(write, cache):
    def values():
        return sorted(PreloadedDataset(range(2), looking_up(Table(path)), cache=cache))

    path = write("n\n1\n2\n")
    assert values() == [1, 2]
    chmod(path)
    assert (values(), entries(cache)) == ([1, 2], 1)
    rewrite(path, "2", "3")
    assert values() == [1, 3]


@pytest.mark.parametrize("make", [PackedList, PreloadedDataset])
@pytest.mark.parametrize("kind", [int, str, frozenset])
def test_packed_samples_that_load_holds_count_by_their_content(cache, make, kind):
    for last in "232":
        held = make([kind("1"), kind(last)])
        data = PreloadedDataset(range(2), looking_up(held), cache=cache)
        assert list(data) == [held[row] for row in data.fold]
    assert entries(cache) == 2


READS = []


class Scaled(Dataset):
    def __init__(self, factor):
        self.factor = factor

    def __len__(self):
        return 40

    def __getitem__(self, row):
        READS.append(row)
        return row * self.factor


class Negated(Scaled):
    def __getitem__(self, row):
        return -super().__getitem__(row)


def made_by_a_call(factor):
    class Made(Scaled):
        def __getitem__(self, row):
            return super().__getitem__(row) * factor

    return Made(1)


def one_odd_row(value):
    return TensorDataset(torch.zeros(40).index_fill(0, torch.tensor(13), value))


TWINS = {
    "an attribute": lambda: (Scaled(1), Scaled(2)),
    "the class": lambda: (Scaled(1), Negated(1)),
    "a closure": lambda: (made_by_a_call(1), made_by_a_call(2)),
    "a subset": lambda: (Subset(Scaled(1), range(20)), Subset(Scaled(1), range(20, 40))),
    "one row": lambda: (one_odd_row(1), one_odd_row(2)),
}


@pytest.mark.parametrize("case", TWINS)
def test_datasets_of_one_length_under_one_key_each_get_their_own_in_any_order(cache, case):
    for turn in range(3):
        for source in TWINS[case]():
            READS.clear()
            data = PreloadedDataset(source, cache=cache, cache_key="v1")
            assert not (turn and READS)
            assert_same(list(data), [source[row] for row in data.fold])
    assert entries(cache) == 2


class Stored(Dataset):
    """Its only attribute cannot be looked into, and its rows are augmented at random."""

    def __init__(self, value, draw=random.random):
        self.connection = sqlite3.connect(":memory:")
        self.connection.create_function("value", 0, lambda: value + draw() + torch.rand(1).item())

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return self.connection.execute("select value()").fetchone()[0]


def frozen(source, cache, **options):
    return PreloadedDataset(source, cache=cache, cache_key="v1", freeze=True, **options)


def test_datasets_that_hide_their_state_are_told_apart_by_rows_and_draw_as_a_loop_would(cache):
    def seeded(build):
        random.seed(5), torch.manual_seed(5)
        return list(build()), random.random(), torch.rand(1).item()

    for value in (10, 20):
        source = Stored(value)
        expected = seeded(lambda: [source[0] for _ in range(40)])  # noqa: B023
        assert seeded(partial(frozen, source, cache)) == expected
    for value in (10, 20):
        assert value <= frozen(Stored(value), cache)[0] < value + 2
    assert entries(cache) == 2


def test_rows_that_never_repeat_do_not_prevent_a_warm_start(cache):
    for _ in range(2):
        frozen(Stored(0, random.SystemRandom().random), cache)
    assert entries(cache) == 1


class Remembering(Scaled):
    def __getitem__(self, row):
        self.last = row
        return row


def test_what_loading_leaves_in_a_dataset_is_no_change(cache):
    used = Remembering(1)
    for source in (used, used, Remembering(1)):
        PreloadedDataset(source, cache=cache, cache_key="v1")
    assert entries(cache) == 1


def test_a_dataset_that_differs_at_every_start_is_told_the_way_out(cache):
    for factor in (1, 2):
        PreloadedDataset(Scaled(factor), cache=cache, cache_key="v1")
    with pytest.warns(UserWarning, match=r"load=dataset.__getitem__") as caught:
        PreloadedDataset(Scaled(3), cache=cache, cache_key="v1")
    assert caught[0].filename == __file__
    for factor in (4, 5):
        PreloadedDataset(range(40), Scaled(factor).__getitem__, cache=cache, cache_key="v2")
    assert entries(cache) == 4


def together(rank, cache):
    def built(source):
        READS.clear()
        return list(frozen(source, cache, shared=True)), len(READS)

    def knowing_its_rank():
        source = Scaled(3)
        source.rank = rank
        return source

    built(Scaled(1 + rank))  # by mistake, each rank has another Dataset
    sources = [Scaled(1), Scaled(2), knowing_its_rank()], [Scaled(1), Scaled(2), knowing_its_rank()]
    return [built(source) for turn in sources for source in turn]


def test_ranks_that_load_for_each_other_agree_on_the_entry(cache):
    expected = [([row * n for row in range(40)], reads) for reads in (20, 0) for n in (1, 2, 3)]
    assert on_ranks(2, together, cache) == [expected] * 2


def test_the_name_of_an_entry_stays_the_same(cache):
    source = [{"n": 1, "x": np.arange(3, dtype="<i4")}, {"n": 2**70, "x": ("a", None, 0.5)}]
    fold = partition(2, rank=1, world_size=2)
    PreloadedDataset(source, as_text, fold=fold, columns=["n"], cache=cache, cache_key="v1")
    assert os.listdir(cache) == ["2604439916861eada2ed3c254da22cff-0.3.fold"]
