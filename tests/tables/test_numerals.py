import re
from unittest import mock

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from partition._sources.tables.infer import numerals
from partition._sources.tables.infer.numerals import count_numerals
from partition._sources.tables.text.splitting import RowSpans, Syntax

WHOLE = r"-?(0|[1-9]\d*)"
KINDS = (r"-?(0|[1-9]\d{0,14})", rf"{WHOLE}(\.\d*|(\.\d*)?[eE](-\d+|\+?\d\d?))", "")
CELLS = st.text("0019..-+eEx ", max_size=6) | st.from_regex(
    r"-?[0-9]{1,20}(\.[0-9]{0,20})?(e-?[0-9])?", fullmatch=True
)


@settings(max_examples=300)
@given(st.lists(CELLS, min_size=6, max_size=60), st.integers(1, 6), st.sampled_from(["\n", "\r\n"]))
@example(
    [
        "1.2.3",
        "1-2",
        "--1",
        "1e",
        "1e+",
        "e5",
        "00",
        "-01.5",
        "1e5e5",
        "1e5.0",
        "1e309",
        "1E+309",
        "1e-309",
    ],
    1,
    "\n",
)
def test_the_counts_are_those_of_a_regular_expression(cells, width, end):
    rows = np.array(cells[: len(cells) // width * width], object).reshape(-1, width)
    data = "".join(";".join(row) + end for row in rows).encode()
    expected = [
        [sum(bool(re.fullmatch(kind, cell)) for cell in column) for kind in KINDS]
        for column in rows.T
    ]
    split = RowSpans(data, Syntax(";", keep_hollow=True, keep_empty=True), True)
    for piece in (24, 1 << 18):
        with mock.patch.object(numerals, "_PIECE", piece):
            assert count_numerals(split, width).tolist() == expected


def test_a_run_of_digits_longer_than_a_word_is_never_an_integer():
    for length in range(60, 200):
        data = f"{'7' * length},1\n0.{'7' * length}x,2\n".encode()
        assert count_numerals(RowSpans(data, Syntax(","), True), 2).tolist() == [
            [0, 0, 0],
            [2, 0, 0],
        ]


def test_rows_that_are_not_simply_lines_are_left_to_the_parser():
    for data in (b'"1,2",3\n', b"1,2\n\n", b",\n1\n", b"1,2,3\n4\n", b"1\n2,3,4\n", b"1,\r2\n"):
        assert count_numerals(RowSpans(data, Syntax(",", '"'), True), 2) is None
