"""Samples that are written straight to their place equal those that wait in a scratch file."""

import os
import pickle
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from torch.utils.data import DataLoader, DistributedSampler

from partition import FoldLoader, PreloadedDataset, partition
from partition._store import encoding, writer
from partition._store.block import Struct
from partition._store.forms import Form
from partition._system.segment import Segment
from support.data import assert_same, segments
from support.internals import FOR_GOOD, shrink
from support.ranks import on_machines, on_ranks

COUNT = 1500


def run_of(n, length):
    return np.arange(n, n + length, dtype=np.float32)


# The first six stay as they begin. The others outgrow the room that their first samples suggest.
KINDS = {
    "dense": lambda n: {"x": run_of(n, 300), "y": n},
    "ragged": lambda n: (run_of(n, n * 37 % 900), n),
    "two runs": lambda n: (run_of(n, n * 37 % 5 * 300), "é" * (n * 11 % 3 * 200)),
    "holed": lambda n: (run_of(n, n * 37 % 900), None if n % 7 == 3 else n),
    "lists": lambda n: [{"text": "x" * (n * 7 % 500), "turn": k} for k in range(n % 4)],
    "dense and ragged": lambda n: (run_of(n, 300), str(n)),
    "growing": lambda n: run_of(n, n),
    "late shape": lambda n: run_of(n, 300 + (n == 1400)),
    "late none": lambda n: (run_of(n, 300), None if n == 1400 else n),
    "late wide numbers": lambda n: [n % 200 + (n == 1400) * 2**40] * 300,
    "late wide tokens": lambda n: np.full(300 + n % 9, n % 200 - (n == 1400) * 2**40),
    "late long axis": lambda n: np.full((1 + n % 9 + (n == 1400) * 300, 40), n),
}
STEADY = list(KINDS)[:6]


def use_small_sizes(patch):
    shrink(patch, telling_bytes=1 << 15, encoded_bytes=1 << 15, bucket_bytes=1 << 17)
    shrink(patch, round_bytes=1 << 16, peer_bytes=1 << 12)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    use_small_sizes(monkeypatch)


def written(samples, positions, length):
    target, done = writer.Writer(Segment.create(), Segment.create(), length), 0
    for block in encoding.encode(samples):
        target.append(block, None if positions is None else positions[done : done + len(block)])
        done += len(block)
    return target.finish()


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_sample_is_at_its_position(kind, is_shuffled, linux):
    samples = list(map(KINDS[kind], range(COUNT)))
    positions = np.random.default_rng(0).permutation(COUNT) if is_shuffled else None
    expected = [samples[n] for n in np.argsort(positions)] if is_shuffled else samples
    store = written(samples, positions, COUNT)
    assert (store.room is not None) == (kind in STEADY and not is_shuffled)
    assert_same(store.rows.samples(), expected)
    assert_same(pickle.loads(pickle.dumps(store)).rows.samples(), expected)
    assert store.digest() == written(expected, None, 0).digest()
    assert os.fstat(store.segment.fileno()).st_blocks * 512 < store.nbytes + (1 << 16)


@pytest.mark.parametrize("scattered", [0, 700])
@pytest.mark.parametrize("kind", ["dense", "holed", "lists", "late shape"])
def test_runs_that_come_out_of_turn_are_at_their_positions(kind, scattered):
    samples = list(map(KINDS[kind], range(COUNT)))
    positions = np.roll(np.arange(COUNT).reshape(5, -1)[[2, 0, 4, 1, 3]].ravel(), 1)
    np.random.default_rng(0).shuffle(positions[COUNT - scattered :])
    expected = [samples[n] for n in np.argsort(positions)]
    assert_same(written(samples, positions, COUNT).rows.samples(), expected)


@pytest.mark.parametrize("kind", ["dense", "ragged"])
def test_a_position_that_comes_twice_is_refused(kind):
    positions = np.append(np.arange(COUNT - 1), 5)
    with pytest.raises(RuntimeError, match="do not fill"):
        written(list(map(KINDS[kind], range(COUNT))), positions, COUNT)


def exchanged(rank):
    use_small_sizes(FOR_GOOD)
    for kind, make in KINDS.items():
        dataset, order = PreloadedDataset(range(COUNT), make), DistributedSampler(range(COUNT))
        options = {"num_workers": 1, "persistent_workers": True} if kind == "ragged" else {}
        loader = FoldLoader(dataset, 100, exchange=1.0, collate_fn=list, **options)
        for epoch in range(5):
            loader.set_epoch(epoch)
            order.set_epoch(epoch)
            assert_same([sample for batch in loader for sample in batch], list(map(make, order)))
        store = dataset._placement.store
        assert os.fstat(store.segment.fileno()).st_blocks * 512 < store.nbytes + (1 << 17), kind
    return True


def test_exchanges_keep_every_value_and_free_the_old_rows(linux):
    assert all(on_ranks(3, exchanged))


def with_a_view_held(rank):
    use_small_sizes(FOR_GOOD)
    dataset, views = PreloadedDataset(range(COUNT), KINDS["ragged"]), []
    tiny = PreloadedDataset(np.arange(COUNT + 1), fold=partition(COUNT + 1))
    for epoch in range(1, 7):
        dataset.exchange(epoch)
        if epoch in (2, 3):
            views.append((dataset.array(1), dataset.fold.indices.copy()))
        assert_same(list(dataset), list(map(KINDS["ragged"], dataset.fold.indices.tolist())))
        tiny.exchange(epoch)
        assert list(tiny) == list(partition(COUNT + 1, epoch=epoch))
    return all(np.array_equal(*pair) for pair in views)


def test_an_array_that_was_lent_outlives_later_exchanges():
    assert all(on_ranks(2, with_a_view_held))


def test_a_spawned_worker_reads_rows_that_came_in_another_order(tmp_path):
    texts = [str(n) * (n * 37 % 90) for n in range(COUNT)]
    pd.DataFrame({"text": texts}).to_parquet(tmp_path / "texts.parquet")
    dataset = PreloadedDataset(tmp_path / "texts.parquet", fold=partition(COUNT))
    loader = DataLoader(dataset, 500, num_workers=1, multiprocessing_context="spawn")
    found = [text for batch in loader for text in batch["text"]]
    assert found == [texts[row] for row in dataset.fold.indices]


FEATURES = [f"f{n}" for n in range(40)]


def wide_table(folder):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(101, 40)).astype(np.float32), columns=FEATURES)
    frame.loc[7, "f3"] = np.nan
    frame = frame.assign(flag=frame["f0"] > 0, small=np.arange(101, dtype=np.int16))
    frame["holed"] = pd.array([None if n % 9 == 4 else n for n in range(101)], "Int32")
    for number, part in enumerate((frame[:30], frame[30:])):
        part.to_parquet(folder / f"{number}.parquet", index=False, row_group_size=16)
    return frame


def shared_table(rank, path, shared, machines):
    on_machines(rank, machines)
    fields = {"x": FEATURES, "flag": "flag", "mixed": ["small", "holed", "f1"], "y": "small"}
    vectors = PreloadedDataset(path, columns=fields, shared=shared)
    scalars = PreloadedDataset(path, columns=[*FEATURES, "flag"], shared=shared)
    holed = PreloadedDataset(path, shared=shared)  # an integer that is missing must stay None
    alike = PreloadedDataset(path, columns={"y": "small", "x": FEATURES}, shared=shared)
    assert_same(list(alike), [{"y": each["y"], "x": each["x"]} for each in vectors])
    return [list(dataset) for dataset in (vectors, scalars, holed)]


@pytest.mark.parametrize(("shared", "machines"), [(True, "aaa"), (True, "aba"), ("job", "aba")])
def test_ranks_that_share_a_wide_table_hold_the_files_rows(tmp_path, shared, machines, linux):
    frame = wide_table(tmp_path)
    mixed = frame[["small", "holed", "f1"]].to_numpy(np.float64, na_value=np.nan)
    for vectors, scalars, holed in on_ranks(3, shared_table, tmp_path, shared, machines):
        for key, expected in {"x": frame[FEATURES], "mixed": mixed, "y": frame["small"]}.items():
            found = np.array([sample[key] for sample in vectors])
            np.testing.assert_array_equal(found, np.asarray(expected), strict=True)
        assert [sample["flag"] for sample in vectors] == frame["flag"].tolist()
        pd.testing.assert_frame_equal(pd.DataFrame(scalars), frame[[*FEATURES, "flag"]])
        assert [sample["holed"] for sample in holed[3:6]] == [3, None, 5]


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 1, "world_size": 3},
        {"rank": 2, "world_size": 3, "drop_last": True},
        {"rank": 2, "world_size": 3, "shuffle": False},  # its last row is padding, and comes first
        {"shuffle": False},
        {"rows": [100, 4, 4, 29, 30, 4]},
    ],
)
def test_a_fold_of_a_wide_table_holds_its_rows(tmp_path, options):
    frame, fold = wide_table(tmp_path), partition(101, **options)
    fields = {"x": FEATURES, "flag": "flag", "mixed": ["small", "holed", "f1"]}
    (batch,) = FoldLoader(PreloadedDataset(tmp_path, columns=fields, fold=fold), 101)
    own = frame.iloc[fold.indices].reset_index(drop=True)
    mixed = own[fields["mixed"]].to_numpy(np.float64, na_value=np.nan)
    for key, expected in {"x": own[FEATURES], "flag": own["flag"], "mixed": mixed}.items():
        np.testing.assert_array_equal(batch[key].numpy(), np.asarray(expected), strict=True)
    scalars = PreloadedDataset(tmp_path, columns=[*FEATURES, "small"], fold=fold)
    pd.testing.assert_frame_equal(pd.DataFrame(list(scalars)), own[[*FEATURES, "small"]])


@pytest.mark.parametrize(
    "options", [{"rank": 1, "world_size": 3}, {"rows": [100, 4, 4, 29, 30, 4]}]
)
def test_a_fold_of_a_csv_of_numbers_holds_its_rows(tmp_path, options):
    frame, fold = wide_table(tmp_path), partition(101, **options)
    frame.to_csv(tmp_path / "a.csv", index=False)
    fields = {"x": FEATURES, "flag": "flag", "mixed": ["small", "holed"], "y": "small"}
    (batch,) = FoldLoader(PreloadedDataset(tmp_path / "a.csv", columns=fields, fold=fold), 101)
    own = pyarrow.csv.read_csv(tmp_path / "a.csv").to_pandas().iloc[fold.indices]
    for key, names in fields.items():
        np.testing.assert_array_equal(batch[key].numpy(), own[names].to_numpy(), strict=True)


@pytest.mark.parametrize("kind", ["dense", "ragged", "growing"])
@pytest.mark.parametrize("rows", [None, [900, 4, 4, 29, 1499, 4, 0]])
def test_a_cached_fold_keeps_its_order(tmp_path, kind, rows, linux):
    fold = partition(COUNT, rank=1, world_size=2, rows=rows)
    for _ in ("written", "found"):
        dataset = PreloadedDataset(range(COUNT), KINDS[kind], fold=fold, cache=tmp_path)
        assert_same(list(dataset), list(map(KINDS[kind], fold)))
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize(
    "options", [{"world_size": 7}, {"world_size": 7, "drop_last": True}, {"rows": [9, 4, 4, 0]}]
)
def test_a_fold_of_tiny_rows_keeps_its_order(tmp_path, options):
    values = np.arange(2 * COUNT, dtype=np.uint16).reshape(COUNT, 2)
    fold = partition(COUNT, **{"rank": 0, "world_size": 1} | options)
    for more in ({}, {"cache": tmp_path}, {"cache": tmp_path}):
        dataset = PreloadedDataset(values, fold=fold, **more)
        assert_same(list(dataset), list(values[fold.indices]))
        assert_same(dataset.array(None), values[fold.indices])


def test_a_long_row_group_of_a_wide_table_keeps_its_rows(tmp_path):
    values = np.random.default_rng(0).normal(size=(70_000, 40)).astype(np.float32)
    frame = pd.DataFrame(values, columns=FEATURES).assign(name=np.arange(70_000).astype(str))
    frame.to_parquet(tmp_path / "a.parquet", use_dictionary=False)
    fold = partition(len(frame), rank=2, world_size=3)
    data = PreloadedDataset(tmp_path / "a.parquet", fold=fold, columns={"x": FEATURES, "n": "name"})
    assert_same(data.array("x"), values[fold.indices])
    assert list(map(int, data.array("n"))) == list(fold)


def test_folds_of_the_same_rows_share_an_entry_though_one_ends_in_padding(tmp_path):
    padded = partition(3, rank=1, world_size=2, shuffle=False)
    for folds in permutations([padded, partition(3, rows=[1, 0], shuffle=False)]):
        cache = tmp_path / str(folds[0].world_size)
        for fold in folds:
            assert list(PreloadedDataset(range(3), fold=fold, cache=cache)) == [1, 0]
        assert len(os.listdir(cache)) == 1


def test_an_array_of_a_shuffled_fold_is_in_its_order_and_is_held_once(linux):
    fold, before = partition(COUNT, rank=1, world_size=2), segments()
    dataset = PreloadedDataset(range(COUNT), KINDS["dense"], fold=fold)
    for name in ("y", "x"):
        assert np.shares_memory(dataset.array(name), dataset.array(name))
        assert_same(dataset.array(name), np.array([KINDS["dense"](row)[name] for row in fold]))
    assert not dataset.array("x").flags.owndata
    held = sum(size for inode, size in segments().items() if inode not in before)
    assert held < 1.1 * dataset.nbytes
    assert_same(list(dataset), list(map(KINDS["dense"], fold)))


def test_the_store_checks_the_size_of_what_it_is_given():
    with pytest.raises(ValueError, match="3 samples was given a column of 2"):
        writer.store_of([Struct(Form("dict", ("a",)), 3, [encoding.of_numbers(np.arange(2))])])
    with pytest.raises(ValueError, match="3 elements in all were given 4"):
        encoding.of_runs(np.arange(4), np.array([1, 2]))


def test_a_write_that_the_system_cuts_short_goes_on(monkeypatch, linux):
    pwrite, segment = os.pwrite, Segment.create()
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:7], at))
    segment.write(5, bytes(range(100)))
    assert bytes(segment.map(105)) == bytes(5) + bytes(range(100))


def test_arrays_over_bytes_are_stored_as_they_are_seen():
    def views(row):
        flat = np.frombuffer(bytes(range(row, row + 24)), np.uint8)
        square = np.ndarray((4, 6), np.uint8, flat.base)
        odd = (
            np.ndarray((4, 6), np.uint8, flat.base, order="F"),
            np.ndarray(24, "u1", flat.base, 23, (-1,)),
        )
        return flat, square, *odd, np.frombuffer(flat.base, np.uint16, 5, 2), square.T

    dataset = PreloadedDataset(range(9), views, fold=partition(9, shuffle=False))
    assert_same(list(dataset), list(map(views, range(9))))
