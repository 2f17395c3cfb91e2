import csv
import gzip
import io
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from partition import Table
from support.internals import shrink
from support.tables import content, plain, read_in_parts

texts = st.text('ab é語,;|\t"\\\n\r{}[]:', max_size=12).map("w{}w".format)
rows = st.lists(
    st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), texts),
    min_size=1,
    max_size=25,
)
block_sizes = st.sampled_from([1, 2, 7, 33, 200, 1 << 20])
NAMES = ["id", "score", "text"]


def check(path, block, rows, picks, parts, **options):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, block_bytes=block)
        table = read_in_parts(path, parts, **options) if parts > 1 else Table(path, **options)
        assert content(table) == dict(zip(NAMES, map(list, zip(*rows, strict=True)), strict=True))
        picks = [pick % len(rows) for pick in picks]
        taken = table.take(picks)
    assert list(taken.index) == picks
    assert [plain(text) for text in taken["text"]] == [rows[pick][2] for pick in picks]


@settings(max_examples=250)
@given(
    rows,
    st.sampled_from(",\t;| "),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "gzip"]),
    block_sizes,
    st.lists(st.integers(0, 99), max_size=6),
    st.integers(1, 4),
)
def test_delimited_text_round_trips(write, rows, sep, end, quoting, form, block, picks, parts):
    lines = []
    for row in [NAMES, *rows]:
        line = io.StringIO()
        csv.writer(line, delimiter=sep, quoting=quoting).writerow(row)
        lines.append(line.getvalue()[:-2] + end)
    text = "".join(lines)
    data = gzip.compress(text.encode()) if form == "gzip" else text.encode(form)
    # A bare tab in a value of a space-separated file is ambiguous by nature.
    options = {"sep": " "} if sep == " " and "\t" in text else {}
    check(write(data), block, rows, picks, parts, **options)


@settings(max_examples=150)
@example(["a\nb", "c"], csv.QUOTE_NONE, "\n", 1 << 20, 4)
@example(["a", "b\n"], csv.QUOTE_NONE, "\n", 1 << 20, 1)
@given(
    st.lists(st.text('a ,"\\\n\r', max_size=4).map("w{}".format), min_size=1, max_size=8),
    st.sampled_from([csv.QUOTE_NONE, csv.QUOTE_MINIMAL]),
    st.sampled_from(["\n", "\r\n"]),
    block_sizes,
    st.integers(1, 4),
)
def test_escaped_text_round_trips(write, values, quoting, end, block, parts):
    options = {"quoting": quoting, "escapechar": "\\"}
    text = "text,again" + end
    for value in values:
        csv.writer(line := io.StringIO(), doublequote=False, **options).writerow([value] * 2)
        text += line.getvalue()[:-2] + end
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, block_bytes=block)
        layout = {"sep": ",", "header": 0, "skipinitialspace": False}
        table = read_in_parts(write(text), parts, **layout, **options)
        assert content(table) == {"text": values, "again": values}


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_last_row_that_ends_in_an_escape_is_refused_and_not_lost(write, end):
    path = write("a,b\n1,x\n2,y\\" + end)
    with pytest.raises(ValueError, match="line 3: the last row ends in"):
        len(Table(path, escapechar="\\"))
    assert content(path) == {"a": [1, 2], "b": ["x", "y\\"]}
    doubled = write("a,b\n1,x\n2,y\\\\" + end)
    assert content(doubled, escapechar="\\") == {"a": [1, 2], "b": ["x", "y\\"]}


@settings(max_examples=120)
@given(
    rows,
    st.sampled_from(["lines", "array", "pretty", "wrapped"]),
    block_sizes,
    st.lists(st.integers(0, 99), max_size=6),
    st.integers(1, 3),
)
def test_json_round_trips(write, rows, layout, block, picks, parts):
    records = [dict(zip(NAMES, row, strict=True)) for row in rows]
    text = {
        "lines": "".join(json.dumps(record) + "\n" for record in records),
        "array": json.dumps(records, ensure_ascii=False),
        "pretty": json.dumps(records, indent=2),
        "wrapped": json.dumps({"version": "1", "data": records, "about": {"a": [1]}}),
    }[layout]
    check(write(text, "a.jsonl" if layout == "lines" else "a.json"), block, rows, picks, parts)
