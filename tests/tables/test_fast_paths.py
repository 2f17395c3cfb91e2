"""Each shortcut of the text readers gives what the long way gives."""

import csv
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partition import PreloadedDataset, Table
from support.internals import forbid, intercept, shrink
from support.tables import content

INTEGERS = st.integers(0, 127).map(str)
FLOATS = st.floats(-1e30, 1e30).map(repr) | st.integers(0, 10**25).map("{0}.{0}".format)
ODD = st.text("019.-+eEx ", max_size=5) | st.sampled_from(
    ["inf", "Nan", "nan(1)", "1e999", "1e39", "0x1F", "9" * 19, "-0", "\ufeff1", "true", "?", "-99"]
)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 400), max_size=12), st.sampled_from(["\n", "\r", "\r\n"]))
def test_line_ends_are_found_whether_rare_or_common(write, lengths, end):
    lines = ["y", *("x" * length for length in lengths), "z"]
    assert content(write(end.join(lines)), format="lines") == {"text": lines}


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["\n", "\r\n", "\r", "\n" * 40]), min_size=12, max_size=12),
    st.sets(st.integers(0, 11), min_size=1).map(sorted),
    st.integers(8, 80),
    st.integers(0, 40),
    st.lists(st.sampled_from(["t", '"a,b"', '5" disk']), min_size=12, max_size=12),
)
def test_rows_of_several_chunks_keep_their_values_and_lines(write, ends, rows, block, bad, texts):
    lines = [f"{n},{'oops' if n == bad else n / 4},{texts[n]}{end}" for n, end in enumerate(ends)]
    path = write("id,x,text\n" + "".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, block_bytes=block)
        table = Table(path, dtype={"x": "float32"}, header=0, quoting=csv.QUOTE_MINIMAL)
        if bad in rows:
            line = 2 + len("".join(lines[:bad]).splitlines())
            with pytest.raises(ValueError, match=f"line {line}: column 'x' holds 'oops'"):
                table.take(rows)
        else:
            expected = [[n, n / 4, next(csv.reader([texts[n]]))[0]] for n in rows]
            assert table.take(rows).to_numpy().tolist() == expected


def test_a_row_from_each_chunk_does_not_keep_the_file_in_memory(write, monkeypatch):
    shrink(monkeypatch, block_bytes=50_000)
    table = Table(write("id,text\n" + "".join(f"{n},{'t' * 95}\n" for n in range(50_000))))
    table.take([0])
    tracemalloc.start()
    try:
        assert table.take(range(0, 50_000, 500))["id"].tolist() == list(range(0, 50_000, 500))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


CELLS = [INTEGERS, FLOATS, INTEGERS | st.just(""), FLOATS | st.just("NA")]


@settings(max_examples=150)
@given(st.data(), st.integers(8, 200), st.sampled_from(["\n", "\r\n", "\r"]))
def test_types_and_faults_are_the_same_if_numbers_are_counted_unparsed(write, data, block, end):
    columns = data.draw(st.lists(st.sampled_from(CELLS), min_size=1, max_size=4))
    rows = data.draw(st.lists(st.tuples(*columns).map(list), min_size=1, max_size=12))
    for cell in data.draw(st.lists(ODD | st.sampled_from(["007", "1,2", '"3"', "\n"]), max_size=2)):
        data.draw(st.sampled_from(rows))[data.draw(st.integers(0, len(columns) - 1))] = cell
    path = write("".join(",".join(row) + end for row in ["abcd"[: len(columns)], *rows]))

    def outcome(is_expected):
        try:
            table = Table(path, header=0, sep=",")
            if is_expected:
                table._reader.expect_types(None)
            taken = table.take(range(len(table)))
            return list(taken.dtypes), repr(taken.to_dict())
        except ValueError as error:
            return str(error)

    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, block_bytes=block)
        counted = outcome(True), outcome(False)
        intercept(patch, "count numerals", lambda *arguments: None)
        assert counted == (outcome(False),) * 2


@pytest.mark.parametrize("cell", ["Nan", "+nan", "-nan(ind)"])
@pytest.mark.parametrize("block", [8, 1 << 20])
def test_any_spelling_of_nan_is_missing_only_among_numbers(write, monkeypatch, cell, block):
    shrink(monkeypatch, block_bytes=block)
    path = write("x,y,name\n" + f"0.5,1,{cell}\n" * 9 + f"{cell},{cell},{cell}\n")
    frame = Table(path, header=0).take(range(10))
    np.testing.assert_array_equal(frame["x"].to_numpy(), [0.5] * 9 + [np.nan], strict=True)
    assert frame["y"].tolist()[:9] == [1] * 9
    assert frame["y"].isna().tolist() == [False] * 9 + [True]
    assert frame["name"].tolist() == [cell] * 10


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a"{}é', max_size=3),
    lambda held: st.lists(held, max_size=3) | st.dictionaries(st.sampled_from("abc"), held),
    max_leaves=6,
)


@settings(max_examples=100)
@given(JSON, st.sampled_from(["", "", " ", "}", ",{}", " {}", "{", "\x0c"]), st.integers(1, 40))
def test_a_json_row_is_what_json_loads_gives_or_refuses(write, value, slip, place):
    def outcome(read):
        try:
            return repr(read())
        except ValueError:
            return "refused"

    text = json.dumps({"a": value})
    for row in (text[:place] + slip + text[place:], text + slip, text[:place]):
        table = Table(write('{"a": 1}\n' + row, "a.jsonl"), raw=True, format="jsonl")
        assert outcome(lambda: PreloadedDataset(table)[1]) == outcome(lambda: json.loads(row))  # noqa: B023


@settings(max_examples=100)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(0, 9), min_size=2), min_size=1))
def test_json_columns_are_the_same_whether_or_not_records_are_alike(write, records):
    keys = dict.fromkeys(key for record in records for key in record)
    found = content(write("\n".join(map(json.dumps, records)), "a.jsonl"))
    assert list(found.items()) == [(key, [record.get(key) for record in records]) for key in keys]


def test_a_table_of_numbers_needs_no_pass_for_its_types(write, monkeypatch):
    path = write("a,b\n" + "1,2.5\n" * 100)
    forbid(monkeypatch, "scanning for types")
    assert list(PreloadedDataset(path)) == [{"a": 1, "b": 2.5}] * 100
