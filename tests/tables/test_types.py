import numpy as np
import pytest

from partition import Table
from support.internals import shrink
from support.tables import content


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink(monkeypatch, block_bytes=64)


def column(write, cells, sep=",", **options):
    quoted = [f'"{cell}"' if sep in cell else cell for cell in cells]
    rows = "".join(f"{n}{sep}{cell}\n" for n, cell in enumerate(quoted))
    return content(write(f"id{sep}value\n{rows}"), **options)["value"]


@pytest.mark.parametrize("odd", ["007", "0x1F", "-01", "00.5", str(2**63), "9" * 5000])
@pytest.mark.parametrize("sep", ",|\t")
def test_one_code_on_the_last_row_keeps_the_column_text(write, odd, sep):
    assert column(write, ["1"] * 50 + [odd], sep) == ["1"] * 50 + [odd]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "NA", "", "-3"], [1, None, None, -3]),
        (["EU", "NA", "", "null"], ["EU", "NA", "", "null"]),
        ([str(2**63 - 1), "NA", "+4"], [2**63 - 1, None, 4]),
        (["1"] * 50 + ["2.5"], [1.0] * 50 + [2.5]),
        (["1e-05", "-inf", "nan", ".5", "5."], [1e-5, -np.inf, None, 0.5, 5.0]),
        (["True", "false", ""], [True, False, None]),
        (["1,234.5", "12", "0.5"], [1234.5, 12.0, 0.5]),
        (["1,234,567", "1,000"], [1234567, 1000]),
        (["2024-01-02", "2024-03-04"], ["2024-01-02", "2024-03-04"]),
        (["1.5"] * 50 + ["008.45"], ["1.5"] * 50 + ["008.45"]),
    ],
)
def test_values(write, cells, values):
    found = column(write, cells)
    assert found == values
    assert list(map(type, found)) == list(map(type, values))


def test_decimal_commas(write):
    assert column(write, ["1,5", "-2", "1.234,25"], ";") == [1.5, -2, 1234.25]
    assert column(write, ["1,5", "2"], ";", dtype={"value": "float32"}) == [1.5, 2]
    assert column(write, ["1.234", "2"], ";", thousands=".") == [1234, 2]
    assert column(write, ["1,5", "2"], ",", decimal=",") == [1.5, 2]


def test_a_row_that_one_rank_holds_sets_the_type_for_every_rank(write):
    table = Table(write("a,b,c\n" + "1,1,1\n" * 99 + "0.5,,1\n"))
    for rows in ([0], [99], []):
        assert list(map(str, table.take(rows).dtypes)) == ["float64", "Int64", "int64"]


def test_dtype_is_obeyed_or_the_cell_is_named(write):
    path = write("a,b,c\n007,1.0,x\n8,300,y\n")
    taken = Table(path, dtype={"a": "int16", "b": "int32", "c": "category"}).take([1, 0])
    assert taken.to_dict("list") == {"a": [8, 7], "b": [300, 1], "c": ["y", "x"]}
    assert list(map(str, taken.dtypes)) == ["int16", "int32", "category"]
    assert list(Table(path, dtype={"c": "category"}).take([1])["c"].cat.categories) == ["x", "y"]
    with pytest.raises(ValueError, match=r"line 3: column 'b' holds '300'.*uint8"):
        content(path, dtype={"b": "uint8"})
    with pytest.raises(ValueError, match=r"missing value.*Int64"):
        content(write("a,b\n1,\n2,3\n"), dtype={"b": "int64"})


def test_files_of_one_table_decide_together(write, tmp_path):
    write("a,b\n1,1\n", "parts/0.csv")
    write("b,a\n007,2.5\n", "parts/1.csv")
    assert content(tmp_path / "parts") == {"a": [1.0, 2.5], "b": ["1", "007"]}


def test_len_parses_no_value(write, monkeypatch):
    monkeypatch.setattr("pyarrow.csv.read_csv", None)
    assert len(Table(write("a,b\n" + "1,2\n" * 100))) == 100


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("above", [[], ["1e5"] * 50])
def test_an_id_that_would_overflow_keeps_the_column_text(write, quote, above):
    ids = [*above, "12E345", "47E10", "123456"]
    assert column(write, [quote + text + quote for text in ids]) == ids


def test_no_number_overflows_to_infinity(write):
    assert column(write, ["1.5"] * 50 + ["1e308", "inf"])[-2:] == [1e308, np.inf]
    with pytest.raises(ValueError, match=r"line 52.*'1.5e999'"):
        column(write, ["1.5"] * 50 + ["1.5e999"])
    assert column(write, ["1", "-Infinity"], dtype="float32") == [1, -np.inf]
    with pytest.raises(ValueError, match=r"line 3.*'1e39'"):
        column(write, ["inf", "1e39"], dtype="float32")
    with pytest.raises(ValueError, match=r"'a'.*too large"):
        content(write('{"a": 1e39}\n', "a.jsonl"), dtype="float32")
