import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

from partition import PreloadedDataset, Table
from support.internals import shrink
from support.tables import content


def lines(write, rows, name="a.jsonl"):
    return write("".join(json.dumps(row) + "\n" for row in rows), name)


def column(write, values, **options):
    table = Table(lines(write, [{"c": value} for value in values]), **options)
    return table.take(range(len(values)))["c"].tolist()


def spelled(value):
    """Return JSON text, which tells 3 from 3.0 and one order of keys from another."""
    return json.dumps(value, default=np.ndarray.tolist)


def records(table, rows, names=None):
    return [row for found in table._reader.records(np.array(rows), names) for row in found]


@pytest.mark.parametrize(
    "values",
    [
        [[{"image": "a"}, {"text": "b"}]],
        [{"n": 3}, {"n": 2.5}, {}, {"n": None}, None],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [[[0, 2, "Gene"]], []],
        [{f"key {n}": n} for n in range(500)],
        [[{"content": "hi"}], [{"content": [{"type": "text"}]}]],
        [{"id": 2**70}, {"id": 1}],
        [[2**70, 1], [True, 2]],
        [[2**60 + 1, 0.5], [0.5]],
        [{"half of a pair": "\ud83d"}],
    ],
    ids=range(10),
)
def test_nested_values_are_as_written(write, values):
    assert spelled(column(write, values)) == spelled(values)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(0, 1) | st.text("ab", max_size=2)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=8,
)


def same(found, written):
    if isinstance(written, dict):
        return list(found) == list(written) and all(same(found[k], written[k]) for k in written)
    if not isinstance(written, list):
        return (type(found), found) == (type(written), written)
    if found.dtype == float:  # a list of numbers has one type, and NaN for a missing one
        return [None if n != n else n for n in found.tolist()] == written
    return len(found) == len(written) and all(map(same, found.tolist(), written))


@settings(max_examples=100)
@given(st.lists(VALUES, min_size=1, max_size=5))
def test_any_nested_value_survives_whichever_rows_are_read(write, values):
    rows = [{"c": {"v": value}} for value in values]
    path = lines(write, rows)
    table = Table(path)
    dataset = PreloadedDataset(table)
    assert sorted(dataset.fold) == list(range(len(rows)))
    for row, sample in zip(dataset.fold, dataset, strict=True):
        found = sample["c"]
        assert same(found, rows[row]["c"])
        assert spelled(table.take([row])["c"].iloc[0]) == spelled(found)
    assert spelled(records(Table(path, raw=True), range(len(rows)))) == spelled(rows)


def test_lists_are_arrays_of_one_dtype_in_each_place(write):
    values = [{"box": [1, 2], "ids": [], "t": ["a"]}, {"box": [0.5, 1], "ids": [7], "t": []}]
    for found in column(write, values):
        assert [held.dtype for held in found.values()] == [np.float64, np.int64, object]
    assert [found.dtype for found in column(write, [[1], []])] == [np.int64] * 2
    assert column(write, [[{"a": 1}]])[0].dtype == object


def test_dtype_still_converts_the_elements_of_lists(write):
    assert column(write, [[[0, "Gene"]]], dtype=str)[0][0].tolist() == ["0", "Gene"]


def test_files_of_one_table_keep_their_own_keys(write, tmp_path):
    for n, row in enumerate([{"c": {"a": 1}, "n": 0}, {"n": 1}, {"c": {"b": [2]}, "n": 2}]):
        lines(write, [row], f"t/{n}.jsonl")
    assert content(tmp_path / "t")["c"] == [{"a": 1}, None, {"b": [2]}]


def test_an_object_that_wraps_keyed_rows_names_record_path(write):
    items = {key: {"n": n} for n, key in enumerate("abc")}
    path = write(json.dumps({"name": "v1", "items": items}), "a.json")
    with pytest.raises(ValueError, match="record_path="):
        Table(path)
    assert content(path, record_path="items") == {"key": ["a", "b", "c"], "n": [0, 1, 2]}
    for wrapper in ({"items": items}, {"info": {"year": 1}, "items": items}):
        with pytest.raises(ValueError, match="record_path='items'"):
            Table(write(json.dumps(wrapper), "b.json"))
    assert len(Table(write(json.dumps(items), "c.json"))) == 3


CHAT = [{"m": [{"image": "a"}], "ids": [5, 6], "n": 1}, {"n": 2.5, "ids": []}, {"n": "x"}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_raw_json_rows_are_those_of_json_loads(write, name):
    path = lines(write, CHAT) if name == "a.jsonl" else write(json.dumps(CHAT), name)
    table = Table(path, raw=True)
    assert spelled(records(table, [0, 1, 2])) == spelled(CHAT)
    assert records(table, [1, 2], ["ids"]) == [{"ids": []}, {}]
    assert records(Table(path, raw=True, columns=[" N"]), [2]) == [{"n": "x"}]
    taken = table.take([1, 0, 1])
    assert list(taken.index) == [1, 0, 1]
    assert spelled(taken.to_dict("list")) == spelled(
        {"m": [None, CHAT[0]["m"], None], "ids": [[], [5, 6], []], "n": [2.5, 1, 2.5]}
    )
    assert table.take([]).shape == (0, 3)


def test_raw_lines_parse_only_the_rows_asked_for(write):
    path = write('{"a": 1}\nnot JSON\n[2]\n', "a.jsonl")
    table = Table(path, raw=True)
    table._reader.cooperate(0, 1, lambda mine: [mine], None)
    assert records(table, [0, 2]) == [{"a": 1}, [2]]
    assert records(Table(path, raw=True, columns=["a"]), [0]) == [{"a": 1}]
    with pytest.raises(ValueError, match="line 2: not valid JSON"):
        records(table, [1])


@pytest.mark.parametrize("save", [pq.write_table, feather.write_feather])
def test_raw_arrow_rows_are_those_of_to_pylist(tmp_path, save):
    table = pa.table(
        {
            "ids": [[1, 2], None, []],
            "x": [None, 0.5, 1.5],
            "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
            "day": [datetime.date(2020, 1, 2)] * 3,
        }
    )
    (folder := tmp_path / "t/part=7").mkdir(parents=True)
    save(table, folder / "0")
    rows = table.to_pylist()
    assert records(Table(folder / "0", raw=True), [0, 2]) == [rows[0], rows[2]]
    whole = Table(tmp_path / "t", raw=True)
    assert whole.take([1]).to_dict("records") == [rows[1] | {"part": 7}]
    assert records(whole, [0, 1], ["part"]) == [{"part": 7}] * 2


def test_raw_says_where_it_cannot_apply_and_has_its_own_identity(write):
    with pytest.raises(ValueError, match="reads as csv, to which raw= does not apply"):
        Table(write("a,b\n1,2\n"), raw=True)
    path = lines(write, CHAT)
    with pytest.raises(ValueError, match="dtype= cannot apply"):
        Table(path, raw=True, dtype=str)
    plain, off, on = (Table(path, **o)._reader for o in ({}, {"raw": False}, {"raw": True}))
    assert plain.cache_identity() == off.cache_identity() != on.cache_identity()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_row_of_countless_parts_is_refused_before_it_is_parsed(write, monkeypatch, name):
    shrink(monkeypatch, json_parts=100)
    wrap = "{}\n" if name == "a.jsonl" else "[{}]"
    assert len(content(write(wrap.format(json.dumps({"c": "[]" * 500})), name))["c"][0]) == 1000
    with pytest.raises(ValueError, match=r"line 1.*more than 100 strings.*the limit"):
        content(write(wrap.format(json.dumps({"c": [[]] * 500})), name))


def test_a_time_of_day_keeps_its_nanoseconds(tmp_path):
    times = pa.array([3_600_000_001_000, 1_000_000_001, None], pa.time64("ns"))
    pq.write_table(pa.table({"t": times}), tmp_path / "a.parquet")
    expected = [datetime.time(1, 0, 0, 1), pd.Timedelta(1_000_000_001, "ns"), None]
    assert content(tmp_path / "a.parquet") == {"t": expected}
