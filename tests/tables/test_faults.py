import bz2
import gzip
import lzma
import os
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import torch

from partition import PreloadedDataset, Table, partition
from support.data import frame
from support.internals import shrink
from support.tables import content

GOOD = "a,b,c\n" + "1,2,3\n" * 500


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + "1,2,3,4\n", "line 502: 4 fields where the header has 3.*in quotes"),
        (GOOD + "\n\n1,2", "line 504: 2 fields.*truncated"),
        (GOOD + "1,2\n1,2,3,4\n", "line 502: 2 fields"),
        ("a,b\n1,2,3\n", "line 2: 3 fields where the header has 2"),
        ("a,b,c\n1,2\n3,4\n", "line 2: 2 fields where the header has 3"),
        ('a,b\n1,"x\ny"\n2,z,z\n', "line 4: 3 fields"),
        ("x.jpg,1\ny.jpg,2\nz.jpg,3,4\n", "line 3: 3 fields where the first row has 2"),
        ("a,b\n" + "1,2,\n" * 50 + "1,2,3\n", "line 52: 3 fields where the header has 2"),
        ('"a","b"\n' + '"1","x"\n' * 50 + '"2","cut', "line 52: a quote that never closes"),
        ("a,b\n1,é\n2,é\n".encode() + b"3,\xff\n", "line 4: bytes that are not UTF-8"),
        (GOOD * 3 + "1,2,\0\0\0", "line 1504: a zero byte"),
        (GOOD.encode("utf-16")[:-1], "not valid utf-16"),
        ("", "is empty"),
        ("\n \n", "is empty"),
        (b"PK\x03\x04rest", "zip archive"),
    ],
    ids=range(15),
)
def test_a_fault_in_text_names_the_file_and_the_line(write, text, message):
    with pytest.raises(ValueError, match=rf"meta\.csv.*{message}"):
        len(Table(write(text)))


WRITERS = {
    "a.parquet": lambda path: frame(5000).to_parquet(path),
    "a.feather": lambda path: frame(5000).to_feather(path),
    "a.npy": lambda path: np.save(path, np.arange(5000)),
    "a.pt": lambda path: torch.save(torch.arange(5000), path),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(GOOD.encode())),
    "a.csv.bz2": lambda path: path.write_bytes(bz2.compress(GOOD.encode())),
    "a.csv.xz": lambda path: path.write_bytes(lzma.compress(GOOD.encode())),
    "a.csv.zst": lambda path: path.write_bytes(pa.compress(GOOD.encode(), "zstd", asbytes=True)),
}


@pytest.mark.parametrize("kept", [0.5, 0.95])
@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = tmp_path / name
    WRITERS[name](path)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(ValueError, match=f"{name}.*truncated"):
        content(path)


@pytest.mark.parametrize("name", [name for name in WRITERS if ".csv" in name])
def test_a_corrupt_stream_is_named(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    data = path.read_bytes()
    path.write_bytes(data[:12] + b"\xff" * (len(data) - 12))
    with pytest.raises(ValueError, match=f"{name}.*corrupt"):
        content(path)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_changes_between_len_and_take_is_an_error(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    table = Table(path)
    assert len(table) >= 500
    os.utime(path, (1, 1))
    with pytest.raises(RuntimeError, match="changed after it was opened"):
        table.take([0])


def test_bad_arguments_name_the_value_and_the_fix(write, tmp_path):
    path = write(GOOD)
    with pytest.raises(FileNotFoundError, match=r"nowhere\.csv does not exist"):
        Table(tmp_path / "nowhere.csv")
    with pytest.raises(FileNotFoundError, match="No data files"):
        Table(tmp_path / "*.parquet")
    for call, message in [
        (lambda: Table(path, columns=["d"]), "no column 'd'. It has 'a', 'b', 'c'"),
        (lambda: Table(path, dtype={"d": int}), "no column 'd'"),
        (lambda: Table(path, dtype={"a": "flot"}), "'flot' is not a type"),
        (lambda: Table(path, header=False), "header=False is not valid"),
        (lambda: Table(path, orient="index", sep=","), "orient= does not apply"),
        (lambda: Table(path, names=["x"]), "names= has 1 names"),
        (lambda: Table(path).take([500]), "Row 500 is out of range"),
        (lambda: Table(path).take([-1]), "Row -1 is out of range"),
        (lambda: Table(path).take(partition(499)), "made for 499 rows, but .* has 500"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "above"),
    [
        ("a.csv", ""),
        ("a.csv", GOOD),
        ("a.txt", "x\n" * 99),
        ("a.jsonl", "{}\n"),
        ("a.json", '[1,"'),
    ],
    ids=range(5),
)
def test_a_row_past_the_limit_is_refused_before_its_end(write, monkeypatch, name, above):
    shrink(monkeypatch, row_bytes=1 << 18, block_bytes=1 << 16)
    # The stream is cut short, so reading all of it would be another error.
    data = gzip.compress(above.encode() + b"x" * (32 << 20))[:-20]
    with pytest.raises(ValueError, match="which is the limit"):
        len(Table(write(data, name)))


def test_columns_past_the_limit_are_refused(write):
    with pytest.raises(ValueError, match="more than 100,000 columns"):
        Table(write(("1," * 100_001 + "1\n") * 2))


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("cell", [",", '"a",', "1, ", "1 "])
@pytest.mark.parametrize("above", [0, 5000])
def test_a_row_of_countless_cells_is_refused_in_little_memory(write, monkeypatch, cell, above):
    shrink(monkeypatch, block_bytes=1 << 14, head_bytes=1 << 10, columns=100)
    path = write(f"1{cell}2\n" * above + "1" + cell * ((4 << 20) // len(cell)) + "\n")

    def count():
        with pytest.raises(ValueError, match="more than 100 columns"):
            len(Table(path, header=None))

    assert peak_of(count) < 6 * (4 << 20)


@pytest.mark.parametrize("piece", ['{"k": "v"}, ', 'a "line",\r\n', "plain ", '""'])
def test_a_long_quoted_value_takes_a_few_times_its_size(write, monkeypatch, piece):
    shrink(monkeypatch, block_bytes=1 << 14)
    value = piece * 200_000
    path = write("id,text\n" + "1,x\n" * 20_000 + '2,"' + value.replace('"', '""') + '"\n3,y\n')
    table = Table(path)
    assert peak_of(lambda: table.take([0])) < 4.5 * path.stat().st_size
    assert table.take([20_000, 20_001])["text"].tolist() == [value, "y"]


@pytest.mark.parametrize("length", [*range(2000, 2004), 5001])
@pytest.mark.parametrize("form", ["a,{}\n", "a,x{}\n", 'a,"{}\n,"\n'])
def test_a_long_run_of_quotes_reads_as_a_short_one_would(write, monkeypatch, length, form):
    def outcome():
        try:
            return content(path)
        except ValueError as error:
            return str(error)

    path = write("id,text\n" + form.format('"' * length) + 'b,"c,d"\n')
    expected = outcome()
    shrink(monkeypatch, block_bytes=64)
    assert outcome() == expected


def test_records_that_each_have_keys_of_their_own_are_refused_or_raw(write):
    path = write("".join(f'{{"id": {n}, "key {n}": 1}}\n' for n in range(1001)), "a.jsonl")
    with pytest.raises(ValueError, match=r"1,002 keys.*the limit.*raw=True"):
        Table(path).take([0])
    assert content(path, columns=["id"]) == {"id": list(range(1001))}
    assert {"id": 7, "key 7": 1} in list(PreloadedDataset(Table(path, raw=True)))
