import gc
import pickle
import threading
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import Dataset, default_collate

from partition import PreloadedDataset, Table, partition
from support.data import assert_same, frame, ragged, sampler_rows, segments
from support.internals import shrink

FOLD = partition(50, rank=1, world_size=4)
ROWS = sampler_rows(50, 1, 4)


@pytest.fixture(params=["csv", "parquet", "jsonl", "frame"])
def source(request, tmp_path):
    data, path = frame(50), tmp_path / f"a.{request.param}"
    if request.param == "frame":
        return data.set_axis(range(50, 0, -1))
    options = {"orient": "records", "lines": True} if request.param == "jsonl" else {"index": False}
    getattr(data, f"to_{request.param.removesuffix('l')}")(path, **options)
    return path


def test_a_sample_is_its_row_with_or_without_load(source):
    expected = frame(50).iloc[ROWS].to_dict("records")
    for load in (None, lambda row: row):
        assert_same(list(PreloadedDataset(source, load, fold=FOLD)), expected)


def test_a_list_of_columns_becomes_one_vector(source):
    dataset = PreloadedDataset(source, fold=FOLD, columns={"x": ["B", "a", "id"], "y": "name"})
    expected = [{"x": np.array([-n / 8, n / 4, n]), "y": f"n{n}"} for n in ROWS]
    assert_same(list(dataset), expected)
    assert_same(dataset.column("x"), np.stack([sample["x"] for sample in expected]))
    assert dataset.column("y").tolist() == [f"n{n}" for n in ROWS]
    with pytest.raises(ValueError, match="read-only"):
        dataset.column("x")[0] = 0
    with pytest.raises(ValueError, match=r"no field 'z'.*\['x', 'y'\]"):
        dataset.column("z")
    with pytest.raises(ValueError, match=r"'name' holds .* cannot be part of the vector"):
        PreloadedDataset(source, columns={"x": ["a", "name"]})
    with pytest.raises(ValueError, match="no column 'c'"):
        PreloadedDataset(source, columns=["c"])


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("load", [None, dict])
def test_tables_of_any_width_stream_in_small_pieces(tmp_path, monkeypatch, width, load):
    shrink(monkeypatch, batch_bytes=5000)
    values = np.random.default_rng(0).random((3000, width), np.float32)
    data = (
        pd.DataFrame(values)
        .rename(columns=str)
        .assign(text=[str(n) * (n % 3) for n in range(3000)])
    )
    data.to_parquet(tmp_path / "a.parquet")
    columns = {"text": "text", "x": list(data)[:-1]}
    dataset = PreloadedDataset(
        tmp_path / "a.parquet", load, columns=columns, fold=partition(3000, rank=0, world_size=2)
    )
    assert_same(dataset.column("x"), values[dataset.fold.indices])
    assert dataset.column("text").tolist() == data["text"][dataset.fold.indices].tolist()


def test_missing_values_lists_and_structs_arrive_as_in_the_table(tmp_path):
    columns = {
        "n": [1, None],
        "t": [None, "a"],
        "l": [[1.5], None],
        "b": [b"x", b""],
        "s": [{"k": 1}] * 2,
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    dataset = PreloadedDataset(tmp_path / "a.parquet", fold=partition(2, shuffle=False))
    first = {"n": 1, "t": None, "l": np.array([1.5]), "b": b"x", "s": {"k": 1}}
    assert_same(list(dataset), [first, {"n": None, "t": "a", "l": None, "b": b"", "s": {"k": 1}}])


def test_a_frame_of_categories_and_objects():
    data = pd.DataFrame({0: pd.Categorical(["b", "a"]), "n": pd.array([None, 2], "Int64")})
    fold = partition(2, shuffle=False)
    assert list(PreloadedDataset(data, fold=fold)) == [{0: "b", "n": None}, {0: "a", "n": 2}]
    data = pd.DataFrame({"x": [np.ones(2), np.ones(3)], "y": [1, 2]})
    assert_same(PreloadedDataset(data, fold=fold)[1], {"x": np.ones(3), "y": 2})


@pytest.mark.parametrize(
    "source",
    [
        [f"p{n}" for n in range(50)],
        np.arange(150.0).reshape(50, 3),
        np.arange(50, dtype=">i2"),
        np.array([1, "a"] * 25, object),
        torch.arange(100).reshape(50, 2).bfloat16(),
    ],
    ids=range(5),
)
def test_sequences_and_arrays(source):
    assert_same(list(PreloadedDataset(source, fold=FOLD)), [source[n] for n in ROWS])


def test_a_series_is_read_by_position():
    assert list(PreloadedDataset(pd.Series(range(50), range(50, 0, -1)), fold=FOLD)) == ROWS


class Watched(Dataset):
    def __init__(self):
        self.touched, self.threads = [], set()

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.touched.append(index)
        self.threads.add(threading.current_thread())
        return ragged(index)


def test_a_map_style_dataset_is_touched_only_at_the_folds_rows_on_the_callers_thread():
    source = Watched()
    assert list(PreloadedDataset(source, lambda s: s["id"], fold=FOLD, freeze=True)) == ROWS
    assert source.touched == sorted(ROWS)
    assert source.threads == {threading.current_thread()}
    PreloadedDataset(source, fold=FOLD, threads=2)
    assert len(source.threads) > 1


def test_a_hugging_face_dataset(tmp_path):
    pytest.importorskip("datasets.arrow_dataset")  # the examples' folder would pass for "datasets"
    import datasets

    source, touched = datasets.Dataset.from_dict(frame(50).to_dict("list")), []
    dataset = PreloadedDataset(source, fold=FOLD, columns={"x": ["a", "b"]}, cache=tmp_path)
    assert_same(list(dataset), [{"x": np.array([n / 4, -n / 8])} for n in ROWS])
    watched = source.with_transform(lambda batch: touched.extend(batch["id"]) or batch)
    assert PreloadedDataset(watched, fold=FOLD, freeze=True).column("id").tolist() == ROWS
    assert touched == sorted(ROWS)
    with pytest.raises(TypeError, match="one split"):
        PreloadedDataset(datasets.DatasetDict(train=source))


def test_load_runs_once_a_row_and_transform_at_every_access():
    loads, accesses = [], []
    fold = partition(9, rows=[4, 4, 7], shuffle=False)
    dataset = PreloadedDataset(
        range(9),
        lambda n: loads.append(n) or n,
        fold=fold,
        freeze=True,
        transform=lambda n: accesses.append(n) or -n,
    )
    assert [dataset[0], dataset[1], dataset[-1]] == [-4, -4, -7]
    assert (sorted(loads), accesses) == ([4, 7], [4, 4, 7])


def test_many_threads_give_what_one_gives_and_are_bounded():
    names = set()

    def load(row):
        names.add(threading.current_thread())
        time.sleep(row % 3 / 5000)
        return ragged(row)

    many = PreloadedDataset(range(400), load, threads=5, freeze=True)
    assert 1 < len(names) <= 5
    assert_same(list(many), list(PreloadedDataset(range(400), ragged, threads=1)))


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("error", [FileNotFoundError("gone"), StopIteration()])
def test_a_failed_load_names_rank_and_row_stops_and_frees(linux, threads, error):
    data = pd.DataFrame({"text": "a b", "path": [f"img/{n}.jpg" for n in range(40_000)]})
    fold, calls = partition(data, rank=3, world_size=4), []
    row = sorted(fold)[100]

    def load(item):
        calls.append(item)
        if item["path"] == f"img/{row}.jpg":
            raise error
        return np.zeros(10_000)

    gc.collect()
    before = segments()
    with pytest.raises(
        RuntimeError, match=rf"Rank 3 could not load row {row} \(path='img/{row}"
    ) as caught:
        PreloadedDataset(data, load, fold=fold, threads=threads)
    assert caught.value.__cause__ is error
    assert len(calls) < 2000
    assert segments() == before
    assert not [thread for thread in threading.enumerate() if "partition-load" in thread.name]


def test_bad_arguments_are_named(write):
    with pytest.raises(ValueError, match="made for 50 rows, but the source has 1"):
        PreloadedDataset(Table(write("a,b\n1,2\n")), fold=FOLD)
    with pytest.raises(IndexError, match="not a row number"):
        PreloadedDataset(range(50), fold=FOLD)[49]
    with pytest.raises(TypeError, match="map-style"):
        PreloadedDataset(iter([1]))
    with pytest.raises(TypeError, match="fold= takes"):
        PreloadedDataset([1], fold=[0])
    with pytest.raises(ValueError, match="threads must be at least 1"):
        PreloadedDataset([1], threads=0)


def test_an_empty_fold_is_an_empty_dataset(source):
    fold = partition(50, rank=3, world_size=4, rows=[1], pad=False)
    for load in (None, dict):
        assert list(PreloadedDataset(source, load, fold=fold)) == []


def test_a_slice_is_a_batch_and_a_pickle_is_a_copy():
    dataset = PreloadedDataset(frame(50), lambda row: row, fold=FOLD)
    assert_same(dataset[2:5], default_collate([dataset[n] for n in (2, 3, 4)]))
    assert_same(dataset[[-1, 0]], default_collate([dataset[12], dataset[0]]))
    assert_same(list(pickle.loads(pickle.dumps(dataset))), list(dataset))


def test_one_bar_a_machine_and_none_off_a_terminal(capsys, monkeypatch):
    PreloadedDataset(range(5), ragged)
    assert capsys.readouterr().err == ""
    PreloadedDataset(range(5), ragged, progress=True)
    assert "5/5" in capsys.readouterr().err
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    PreloadedDataset(range(5), ragged, progress=True)
    assert capsys.readouterr().err == ""


def test_a_vector_that_is_refused_names_the_cell_that_made_its_column_text(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,k\n" + "1.5,12\n" * 40 + "2.5,007\n3.5,4\n")
    with pytest.raises(ValueError, match=r"'k' holds text \(.*a\.csv, line 42: '007'\), so it"):
        PreloadedDataset(path, columns={"x": ["a", "k"]})
