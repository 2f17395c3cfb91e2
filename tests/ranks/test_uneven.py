"""flatten, max_errors, batched and build_once, against the list that one process makes."""

import gc
import re
import time
import weakref
from functools import partial
from logging import getLogger
from logging.handlers import BufferingHandler

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

from partition import FoldLoader, PreloadedDataset, Table, partition
from support.data import assert_same, frame, ragged
from support.ranks import failure, on_machines, on_ranks

MODES = [{}, {"cooperative": True}, {"shared": True}, {"shared": "job"}]
ROWS = frame(41).to_dict("records")
LOADS = []


def pieces(row):
    LOADS.append(row["id"])
    for part in range(row["id"] % 4):
        yield ragged(10 * row["id"] + part)


def brittle(row):
    LOADS.append(row["id"])
    if row["id"] % 13 == 5:
        raise OSError(f"bad {row['id']}")
    return ragged(row["id"])


def brittle_pieces(row):
    yield from pieces(row)
    if row["id"] % 13 == 5:
        raise OSError(f"bad {row['id']}")


def doubled(rows):
    LOADS.extend(rows["id"])
    return {
        "id": rows["id"],
        "x": rows[["a", "b"]].to_numpy() * 2,
        "name": rows["name"].str.upper().tolist(),
    }


def brittle_batch(rows):
    if (rows["id"] % 13 == 5).any():
        raise OSError(f"bad {rows['id'].iloc[0]}")
    return doubled(rows)


def one_doubled(row):
    return {"id": row["id"], "x": np.array([row["a"], row["b"]]) * 2, "name": row["name"].upper()}


def generate():
    LOADS.extend(range(41))
    return map(ragged, range(41))


GOOD = [row for row in ROWS if row["id"] % 13 != 5]
CASES = {
    "flatten": (pieces, {"flatten": True}, [s for row in ROWS for s in pieces(row)]),
    "max_errors": (brittle, {"max_errors": 3}, list(map(brittle, GOOD))),
    "both": (
        brittle_pieces,
        {"flatten": True, "max_errors": 3},
        [s for row in GOOD for s in pieces(row)],
    ),
    "batched": (doubled, {"batched": True}, list(map(one_doubled, ROWS))),
    "batched errors": (
        brittle_batch,
        {"batched": True, "max_errors": 3},
        list(map(one_doubled, GOOD)),
    ),
    "build_once": (None, {}, list(map(ragged, range(41)))),
}


def every_case(rank, folder, machines):
    on_machines(rank, machines)
    loaded = {}
    getLogger("partition").addHandler(log := BufferingHandler(99))
    for name, (load, options, samples) in CASES.items():
        for number, mode in enumerate(MODES):
            expected = PreloadedDataset(samples, **mode)
            cache = {"cache": folder / f"{name} {number}", "cache_key": "v1"}
            for turn, more in enumerate(({"freeze": True}, cache, cache)):
                LOADS.clear()
                log.flush()
                if load is None:
                    dataset = PreloadedDataset.build_once(generate, **mode, **more)
                else:
                    dataset = PreloadedDataset(folder / "a.csv", load, **options, **mode, **more)
                loaded[name, number, turn] = list(LOADS)
                assert_same(list(dataset), list(expected))
                broken = [5, 18, 31] if "max_errors" in options else []
                assert dataset.errors.to_dict("list") == {
                    "row": broken,
                    "error": [f"OSError: bad {n}" for n in broken],
                }
                assert sum("dataset.errors" in line.getMessage() for line in log.buffer) == bool(
                    broken
                )
                if "flatten" not in options:
                    assert dataset.column("id").tolist() == list(dataset.fold)
            dataset.exchange(1), expected.exchange(1)
            assert_same(list(dataset), list(expected))
    return loaded


@pytest.mark.parametrize("machines", [(0,), (0, 0), (0, 1, 0), (0, 0, 1, 2)])
def test_the_dataset_equals_one_over_the_list_and_each_row_is_loaded_once(tmp_path, machines):
    frame(41).to_csv(tmp_path / "a.csv", index=False)
    results = on_ranks(len(machines), every_case, tmp_path, machines, timeout=240)
    for name, number, turn in results[0]:
        loads = sorted(row for result in results for row in result[name, number, turn])
        if turn == 2:
            assert loads == []
        elif turn == 0 and not name.startswith("batched"):
            assert loads == list(range(41))
        elif not name.startswith("batched"):
            assert set(loads) == set(range(41))
            assert len(loads) <= 41 + 16 * len(machines)


def given_folds(rank, folder):
    chosen = [40, 3, 7, 5, 2, 11, 18, 22]
    for options in (
        {"seed": 4, "epoch": 1},
        {"shuffle": False},
        {"pad": False},
        {"drop_last": True},
    ):
        fold = partition(41, rows=chosen, **options)
        samples = [sample for row in chosen for sample in pieces(ROWS[row])]
        for source in (ROWS, folder / "a.csv"):
            dataset = PreloadedDataset(source, pieces, fold=fold, flatten=True)
            expected = PreloadedDataset(samples, fold=partition(samples, **options))
            assert dataset.fold == expected.fold
            for each in (dataset, expected):
                each.exchange(5)
            assert_same(list(dataset), list(expected))
    labels = np.arange(41) % 3
    dataset = PreloadedDataset(ROWS, brittle, fold=partition(41, stratify=labels), max_errors=3)
    assert dataset.fold == partition(41, stratify=labels, rows=[row["id"] for row in GOOD])
    with pytest.raises(ValueError, match="stratify="):
        PreloadedDataset(ROWS, pieces, fold=partition(41, stratify=labels), flatten=True)
    with pytest.raises(ValueError, match="no sample for any of the 41 rows"):
        PreloadedDataset(ROWS, lambda row: None, flatten=True)

    def sums(rows):
        return {"sum": [sum(rows)], "first": [rows[0]]}

    blocks = PreloadedDataset(range(3500), sums, batched=True, flatten=True, shared=True)
    assert list(blocks) == [
        {"sum": sum(range(n, min(3500, n + 1000))), "first": n} for n in range(0, 3500, 1000)
    ]

    def no_memory(row):
        raise MemoryError

    return [
        failure(PreloadedDataset, ROWS, brittle, max_errors=2),
        failure(PreloadedDataset, ROWS, no_memory, max_errors=99),
        failure(PreloadedDataset, ROWS, dict, flatten=True, max_errors=99),
        failure(PreloadedDataset.build_once, lambda: 1 / 0),
    ]


def test_a_given_fold_chooses_the_rows_and_faults_reach_every_rank(tmp_path):
    frame(41).to_csv(tmp_path / "a.csv", index=False)
    for too_many, memory, misuse, unmade in on_ranks(3, given_folds, tmp_path):
        assert "More than max_errors=2 rows" in too_many
        assert "OSError: bad 5" in too_many
        assert memory.startswith("MemoryError")
        assert "returned one dict" in misuse
        assert "Rank 0 failed in build_once(): ZeroDivisionError" in unmade


class Preloading(Dataset):
    def __init__(self):
        self.samples, self.itself = list(map(ragged, range(20))), self

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.samples[index]


class Streaming(IterableDataset):
    def __iter__(self):
        return map(ragged, range(20))


def build_slowly(rank):
    gc.disable()
    made = []

    def make(kind, seconds=0):
        time.sleep(seconds)
        made.append(weakref.ref(original := kind()))
        return original

    for kind, seconds in ((Preloading, 5), (Streaming, 0)):
        for options in (
            {},
            {"load": lambda s: s["x"], "fold": partition(20, rows=[3, 1, 9])},
            {"columns": ["id"]},
        ):
            dataset = PreloadedDataset.build_once(
                partial(make, kind, seconds * (not options)), **options
            )
            assert_same(
                list(dataset), list(PreloadedDataset(list(map(ragged, range(20))), **options))
            )
    return [original() for original in made]


def test_one_rank_builds_however_long_it_takes_and_frees_the_original():
    assert on_ranks(2, build_slowly, group_timeout=4) == [[None] * 6, []]


def test_a_batched_load_gets_the_frames_that_take_gives(tmp_path):
    data = frame(3000).assign(
        n=pd.array([None] + [1] * 2999, "Int64"),
        at=pd.Timestamp("2020-01-01"),
        kind=list("ab") * 1500,
    )
    data.to_parquet(tmp_path / "a.parquet", row_group_size=700)
    table, seen = Table(tmp_path / "a.parquet", dtype={"kind": "category"}), []
    dataset = PreloadedDataset(
        table, lambda rows: seen.append(rows) or rows, batched=True, freeze=True
    )
    pd.testing.assert_frame_equal(pd.concat(seen), table.take(range(3000)))
    assert len(seen) < 5
    assert dataset.column("id").tolist() == list(dataset.fold)
    vectors = PreloadedDataset(
        table,
        lambda rows: {"x": torch.tensor(np.stack(rows["x"]))},
        columns={"x": ["a", "b"]},
        batched=True,
    )
    assert_same(
        next(iter(FoldLoader(vectors, 3000)))["x"],
        torch.tensor(data[["a", "b"]].to_numpy()[vectors.fold.indices]),
    )
    for load, message in (
        (lambda rows: rows[1:], "entries in 'id' where"),
        (lambda rows: rows.sort_values("name"), "in another order"),
        (len, "not a int"),
        (lambda rows: {"a": "b"}, "one str for 'a'"),
    ):
        with pytest.raises(TypeError, match=f"With batched=True, load .*{message}"):
            PreloadedDataset(table, load, batched=True)
    with pytest.raises(RuntimeError, match=r"could not load row 5 .*bad 5"):
        PreloadedDataset(table, brittle_batch, batched=True)


def test_a_list_of_shards_is_watched_and_a_broken_one_is_named(write, tmp_path):
    def words(path):
        return path.read_text().split()

    def cached():
        return list(
            PreloadedDataset([shard], words, flatten=True, shared=True, cache=tmp_path / "c")
        )

    for text in ("a b", "c d e"):
        shard = write(text, "one.shard")
        assert cached() == text.split()
    (cause,) = PreloadedDataset([shard], lambda path: 1 / 0, max_errors=1).errors["error"]
    assert re.search(r"ZeroDivisionError.*one\.shard", cause)


def test_samples_without_fields_are_an_array_too():
    dataset = PreloadedDataset(np.arange(9, dtype=np.uint16), shared=True)
    assert_same(dataset.array(None), np.arange(9, dtype=np.uint16))
    assert np.shares_memory(dataset.array(None), dataset.array(None))
