"""Line i keeps label i: a blank among the rows is a row, and blanks at the end are none."""

import gzip

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from partition import Table
from support.internals import shrink
from support.tables import content, plain, read_in_parts


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_texts_stay_beside_their_labels(write, end):
    texts = write(end.join(["", "eins zwei", "", " ", "drei", "", " ", ""]), "texts.txt")
    labels = write(end.join(["", "1", "", "3", "4", "", ""]), "labels.txt")
    assert content(texts) == {"text": ["", "eins zwei", "", " ", "drei"]}
    assert content(labels) == {"column_0": [None, 1, None, 3, 4]}
    assert content(texts, skip_blank_lines=True) == {"text": ["eins zwei", "drei"]}
    assert len(Table(texts, skip_blank_lines=False)) == 7


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize("header", [True, False])
def test_rows_that_pandas_writes_empty_are_rows(tmp_path, sep, header):
    values = [None, 1.5, None, None, 3.5]
    path = tmp_path / "a.csv"
    pd.DataFrame({"a": values, "b": values}).to_csv(path, sep=sep, header=header, index=False)
    assert list(content(path).values()) == [values, values]
    assert list(content(path, skip_blank_lines=True).values()) == [[1.5, 3.5]] * 2


def test_empty_rows_at_the_end_leave_the_types_alone(write):
    taken = Table(write("a,b\r\n1,2\r\n3,4\r\n,\r\n , \r\n,,,\r\n")).take([0, 1])
    assert list(map(str, taken.dtypes)) == ["int64", "int64"]


@pytest.mark.parametrize("parts", [1, 2, 3])
@pytest.mark.parametrize("block", [1, 2, 3, 1 << 20])
def test_the_doubled_line_ends_of_a_windows_script_add_no_rows(write, monkeypatch, block, parts):
    shrink(monkeypatch, block_bytes=block)
    path = write("id\r\r\n1\r\r\n22\r\r\n\r\r\n4\r\r\n")
    assert content(read_in_parts(path, parts)) == {"id": [1, 22, None, 4]}
    every_line = pd.read_csv(path, skip_blank_lines=False)["id"]
    table = read_in_parts(path, parts, skip_blank_lines=False)
    assert content(table)["id"] == list(map(plain, every_line))


@settings(max_examples=150)
@example([None, None], ("a::b", "::"), "\n", 1, 0)
@example([None, None, 7], ("a", ""), "\r", 1, 0)
@given(
    st.lists(st.sampled_from([None, None, 7, 123456]), max_size=14),
    st.sampled_from([("a", ""), ("a,b", ","), ("a::b", "::")]),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    st.sampled_from([1, 5, 16, 1 << 20]),
    st.integers(0, 4),
)
def test_blank_rows_are_the_same_however_the_file_is_divided(
    write, values, form, end, block, parts
):
    header, sep = form
    lines = [header, *(f"{value or ''}{sep}" for value in values)]
    data = "".join(line + end for line in lines).encode()
    while values and values[-1] is None:
        values.pop()
    keywords = {"header": 0, "sep": sep or ","}
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, block_bytes=block)
        table = read_in_parts(write(data if parts else gzip.compress(data)), parts or 1, **keywords)
        assert content(table)["a"] == values


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_blank_rows_at_the_edges_of_real_chunks_are_kept(write, end):
    values = [n if n % 50 == 49 else None for n in range(100_000)]
    path = write(end.join(["a", *(str(value or "") for value in values), ""]))
    assert content(Table(path, header=0, sep=","))["a"] == values


@settings(max_examples=150)
@example([("1", "\r", True), ("2", "\n", False), ("", "\n", True), ("3", "\n", True)], 1 << 20)
@example([(" 42", "\r", True), (" ", "\n", True), (" 42", "\n", True)], 1 << 20)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", " ", "7", " 42"]),
            st.sampled_from(["\n", "\r\n", "\r"]),
            st.booleans(),
        ),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([1, 5, 1 << 20]),
)
def test_any_rows_can_be_taken_from_a_file_that_mixes_line_ends(write, lines, block):
    text = "x\n" + "".join(value + end for value, end, _ in lines)
    values = [int(line) if line.strip() else None for line in text.splitlines()[1:]]
    rows = [row for row in range(len(values)) if lines[row][2]]
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, block_bytes=block)
        table = Table(write(text), format="csv", header=0, skip_blank_lines=False, dtype="Int64")
        assert len(table) == len(values)
        taken = [None if value is pd.NA else value for value in table.take(rows)["x"]]
    assert taken == [values[row] for row in rows]
