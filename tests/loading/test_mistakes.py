"""What would give other samples than were meant is refused, and the programs nearest to it run."""

import collections
import dataclasses
import json
import operator
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate, default_convert

from partition import Files, FoldLoader, PackedList, PreloadedDataset, Table
from support.data import assert_same
from support.internals import pretend_memory

X, Y = np.zeros((5, 3)), torch.arange(5)
Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "source", [(X, Y), (X, X), [X, Y], (list("abcde"), [0] * 5), [list("abcde"), range(5)]]
)
@pytest.mark.parametrize("load", [None, len])
def test_features_beside_their_labels_are_refused(source, load):
    with pytest.raises(ValueError, match=r"would be 2 samples.*TensorDataset\(x, y\)"):
        PreloadedDataset(source, load)


@pytest.mark.parametrize(
    "source",
    [[X, X], (X, X[1:]), torch.zeros(100, 3).unbind(), [[1, 2], [3, 4]], [[], []], ("ab", "cd")],
)
def test_a_few_arrays_that_are_samples_are_kept(source):
    assert_same(list(PreloadedDataset(source)), list(source))


def test_a_list_of_tables_is_refused_unless_each_is_meant_as_a_sample(write):
    paths = [str(write("a\n1\n2\n", name)) for name in ("a.csv", "b.csv")]
    frames = [pd.read_csv(path) for path in paths]
    for options in ({}, {"load": lambda row: row.upper()}, {"transform": lambda sample: sample}):
        with pytest.raises(ValueError, match=r"one sample.*Table\(paths\)"):
            PreloadedDataset(paths, **options)
    for source in (frames, list(map(Table, paths)), [TensorDataset(Y)] * 2):
        for load in (None, lambda row: row["a"]):
            with pytest.raises(ValueError, match=r"one sample.*pandas\.concat"):
                PreloadedDataset(source, load)
    for function in (pd.read_csv, lambda row: pd.read_csv(row), lambda p: p, len):
        assert len(PreloadedDataset(paths, function)) == 2
        assert len(PreloadedDataset(paths, transform=function)) == 2
    assert list(PreloadedDataset(frames, lambda table: len(table))) == [2, 2]
    assert len(PreloadedDataset(paths, lambda row: [row] * 3, flatten=True)) == 6
    for source in (["a.jpg"], ["a.csv", "words"]):
        assert list(PreloadedDataset(source)) == source


@pytest.mark.parametrize(
    "made",
    [(X, 1), (X, X), (Y, Y + 1), (Y[:-1], Y[1:]), ("a", "b"), (X, X, X, 1), Pair(1, 2), (1, 2, 3)],
)
def test_a_pair_is_not_flattened(made):
    with pytest.raises(TypeError, match=r"return \[sample\].*return a list"):
        PreloadedDataset(range(3), lambda row: made, flatten=True, max_errors=3)


@pytest.mark.parametrize(
    "made",
    [Y.split(3), Y.split(1), Y.chunk(3), torch.eye(2).unbind(1), (X,), (1, 2, 3, 4), [X, 1]],
)
def test_the_pieces_of_a_tensor_and_any_list_are_flattened(made):
    assert_same(list(PreloadedDataset(range(2), lambda row: made, flatten=True)), [*made, *made])


ROWS = [
    {"ids": [5, 6], "words": ["a"], "inner": {"ids": [1]}, "turns": [[1], [2, 3]], "u": 1, "v": 2},
    {"ids": [7], "words": ["b"], "inner": {"ids": [2]}, "turns": [[4]], "u": 3, "v": 4},
]


@pytest.fixture(params=["jsonl", "parquet"])
def lists(request, tmp_path):
    path = tmp_path / f"a.{request.param}"
    if request.param == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path)
    else:
        path.write_text("\n".join(map(json.dumps, ROWS)))
    return path


def extended(row):
    row["ids"] += [102]
    return row["ids"]


JOINS = [
    lambda row: [101] + row["ids"],
    lambda row: row["ids"][:1] + [102],  # noqa: RUF005
    lambda row: ["<s>"] + row["words"],
    lambda row: row["inner"]["ids"] + [0],
    lambda row: row["turns"][0] + [0],
    extended,
]


@pytest.mark.parametrize("join", JOINS, ids=range(len(JOINS)))
def test_a_python_list_is_never_added_to_the_values_of_a_rows_list(lists, join):
    with pytest.raises(RuntimeError, match="raw=True"):
        PreloadedDataset(lists, join)
    dataset = PreloadedDataset(lists, transform=join)
    for view in (dataset, pickle.loads(pickle.dumps(dataset.with_transform(extended)))):
        with pytest.raises(TypeError, match="raw=True"):
            view[0]
    expected = [join(json.loads(json.dumps(row))) for row in ROWS]
    assert list(PreloadedDataset(Table(lists, raw=True), join)) == expected


def test_lists_are_guarded_in_a_batched_load_a_loader_and_a_cached_dataset(lists, tmp_path):
    with pytest.raises(RuntimeError, match="raw=True"):
        PreloadedDataset(
            lists,
            lambda rows: {"x": [ids + rows["u"].tolist() for ids in rows["ids"]]},
            batched=True,
        )
    for _ in ("written", "found"):
        dataset = PreloadedDataset(lists, transform=extended, cache=tmp_path / "cache")
        with pytest.raises(TypeError, match="raw=True"):
            list(FoldLoader(dataset, 2))


@pytest.mark.parametrize("join", JOINS, ids=range(len(JOINS)))
def test_a_rows_list_is_guarded_wherever_it_reaches_the_user(lists, join):
    for dataset in (PreloadedDataset(lists), PreloadedDataset(lists, lambda row: row)):
        for use in (
            lambda data: join(data[0]),
            lambda data: list(map(join, data)),
            lambda data: list(data.with_transform(join)),
            lambda data: list(FoldLoader(data, 2, collate_fn=lambda rows: join(rows[0]))),
            lambda data: list(DataLoader(data, 2, collate_fn=lambda rows: join(rows[0]))),
        ):
            with pytest.raises(TypeError, match="raw=True"):
                use(dataset)


@dataclasses.dataclass(frozen=True)
class Tokens:
    ids: np.ndarray


X_OF = operator.itemgetter("x")
PASSING = {
    "alone": (lambda row: row["ids"], {}, lambda sample: sample),
    "cut, in a tuple": (lambda row: (0, row["ids"][:9]), {}, lambda sample: sample[1]),
    "in a list": (lambda row: [0, row["ids"]], {}, lambda sample: sample[1]),
    "in a dataclass": (lambda row: Tokens(row["ids"]), {}, lambda sample: sample.ids),
    "by workers": (lambda row: {"x": row["ids"]}, {"num_workers": 2, "freeze": True}, X_OF),
    "batched": (lambda rows: {"x": rows["ids"]}, {"batched": True}, X_OF),
    "yielded": (lambda row: iter([{"x": row["ids"]}]), {"flatten": True}, X_OF),
    "listed": (lambda row: [{"x": row["ids"]}], {"flatten": True}, X_OF),
}


@pytest.mark.parametrize("case", PASSING)
def test_a_list_that_load_passes_on_stays_guarded(lists, case, tmp_path):
    load, options, pick = PASSING[case]
    for _ in ("written", "found"):
        dataset = PreloadedDataset(lists, load, cache=tmp_path / "cache", **options)
        assert [(pick(sample) + 1).tolist() for sample in dataset] == [[6, 7], [8]]
        with pytest.raises(TypeError, match="raw=True"):
            operator.add([101], pick(dataset[0]))


def test_lists_stay_guarded_in_a_column_and_from_a_worker(lists):
    dataset = PreloadedDataset(lists)
    (rows,) = DataLoader(dataset, 2, collate_fn=list, num_workers=1, timeout=60)
    for ids in (rows[0]["ids"], dataset.column("ids")[0], dataset.array("ids")[0]):
        with pytest.raises(TypeError, match="raw=True"):
            operator.add([101], ids)


def test_lists_are_guarded_in_a_taken_frame_and_in_a_packed_list(lists, tmp_path):
    frame = Table(lists).take([0, 1])
    packed = PackedList((ids, np.array(ids)) for ids in frame["ids"])
    restored = pickle.loads(pickle.dumps(packed))
    for ids in (frame["ids"][0], packed[0][0], packed[:1][0][0], next(iter(restored))[0]):
        assert (ids + 1).tolist() == [6, 7]
        with pytest.raises(TypeError, match="raw=True"):
            operator.add([101], ids)
    assert operator.add(packed[0][1], [1, 2]).tolist() == [6, 8]
    frame[["ids"]].to_parquet(tmp_path / "again.parquet")
    assert list(map(list, pd.read_parquet(tmp_path / "again.parquet")["ids"])) == [[5, 6], [7]]


def test_torch_takes_a_guarded_list_for_the_array_that_it_is(lists):
    dataset = PreloadedDataset(lists, columns=["ids", "words"])
    plain = {"ids": np.array([5, 6]), "words": np.array(["a"], object)}
    assert_same(default_convert(dataset[0]), default_convert(plain))
    assert default_collate([dataset[0]["ids"]] * 2).tolist() == [[5, 6]] * 2
    assert type(pickle.loads(pickle.dumps(dataset[0]))["ids"]) is np.ndarray
    own = PreloadedDataset(lists, lambda row: (row["ids"], np.array(row["ids"])))
    assert (own[0][1] + [1, 2]).tolist() == [6, 8]


def test_arithmetic_on_a_rows_list_gives_plain_arrays(lists):
    def compute(row):
        ids = row["ids"]
        return {
            "same": ids,
            "sums": (ids + 1, ids + ids, ids + np.array([1]), ids * 2 + [1], ids.sum()),
            "joined": np.concatenate([[101], ids]),
            "tensor": torch.as_tensor(ids),
            "words": row["words"],
            "vector": row["x"] + [1, 2],
        }

    columns = {"ids": "ids", "words": "words", "x": ["u", "v"]}
    plain = [
        {
            "ids": np.array(row["ids"]),
            "words": np.array(row["words"], object),
            "x": np.array([row["u"], row["v"]]),
        }
        for row in ROWS
    ]
    assert_same(list(PreloadedDataset(lists, compute, columns=columns)), list(map(compute, plain)))
    (batch,) = FoldLoader(PreloadedDataset(lists, transform=lambda row: row["ids"]), 2, pad=0)
    assert batch.tolist() == [[5, 6], [7, 0]]


def test_an_array_file_has_no_lists(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    dataset = PreloadedDataset(tmp_path / "a.npz", lambda row: row["x"] + [1, 2, 3])
    assert dataset[0].tolist() == [1, 2, 3]


def endless(row):
    for _ in range(10_000):
        yield bytes(10_000)
    raise AssertionError("100 MB were loaded")


@pytest.mark.parametrize("options", [{}, {"max_errors": 9}, {"threads": 2}, {"num_workers": 1}])
def test_the_budget_holds_inside_one_row(options):
    with pytest.raises(MemoryError, match=r"max_memory allows 10\.0 MB"):
        PreloadedDataset(range(3), endless, flatten=True, max_memory="10MB", **options)


def test_the_machines_memory_holds_inside_one_row(monkeypatch):
    pretend_memory(monkeypatch, 50 * 10**6)
    with pytest.raises(MemoryError, match=r"is available in a test"):
        PreloadedDataset(range(3), endless, flatten=True)


def test_many_broken_rows_are_all_listed_and_too_many_stop_the_load_early():
    dataset = PreloadedDataset(range(20_000), lambda n: n // (n % 2), max_errors=10_000)
    assert dataset.errors["row"].tolist() == list(range(0, 20_000, 2))
    assert list(dataset) == list(range(1, 20_000, 2))
    calls = []
    with pytest.raises(RuntimeError, match="More than max_errors=20"):
        PreloadedDataset(range(20_000), lambda n: calls.append(n) or 1 / 0, max_errors=20)
    assert len(calls) < 100


def test_opening_the_path_of_a_row_is_sent_to_its_bytes(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.txt").write_text("a cat")
    with pytest.raises(RuntimeError, match=r"cat/1.txt.*relative.*row\['bytes'\]"):
        PreloadedDataset(Files(tmp_path), lambda row: Path(row["path"]).read_text())
