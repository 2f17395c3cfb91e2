"""No file or row appears or vanishes without a word."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest

from partition import Table
from support.internals import shrink
from support.tables import content


@pytest.mark.parametrize("ids", [range(1000), [f"img/{n}.jpg" for n in range(1000)]])
@pytest.mark.parametrize("cell", ["Dear Bob\nThanks, Al", "Dear Bob\r\n\r\nwell, yes\nThanks, Al"])
@pytest.mark.parametrize("chunk", [500, 1 << 20])
def test_the_reading_of_quotes_that_keeps_the_types_wins(tmp_path, monkeypatch, ids, cell, chunk):
    shrink(monkeypatch, block_bytes=chunk)
    data = pd.DataFrame({"id": ids, "text": "plain"})
    data.loc[700, "text"] = cell
    data.to_csv(tmp_path / "a.csv", index=False)
    assert content(tmp_path / "a.csv") == data.to_dict("list")


@pytest.mark.parametrize(
    "line",
    [
        "utt{0} sox {0}.flac -t wav - |",
        "utt{0} flac -cds {0}.flac|",
        "utt{0} sph2pipe -f wav {0}.sph | sox - -t wav - |",
        "SELECT name FROM t{0};",
    ],
)
def test_a_mark_that_ends_every_line_is_part_of_it(write, line):
    lines = [line.format(n) for n in range(5)]
    assert content(write("\n".join(lines) + "\n", "wav.scp")) == {"text": lines}


def test_a_pipe_after_the_last_of_several_values_is_a_separator(write):
    path = write("0|ALGERIA|7|\n1|PERU|9|\n", "nation.tbl")
    assert content(path) == {
        "column_0": [0, 1],
        "column_1": ["ALGERIA", "PERU"],
        "column_2": [7, 9],
    }


@pytest.mark.parametrize("sep", ["::", " ||| ", "<SEP>", "\t\t"])
@pytest.mark.parametrize("chunk", [7, 1 << 20])
def test_a_separator_of_several_characters(write, monkeypatch, sep, chunk):
    shrink(monkeypatch, block_bytes=chunk)
    rows = [("1", "Red (1990)", "4"), ("2", '"Blue": a, b', "5"), ("3", "é", "")]
    path = write("\n".join(map(sep.join, rows)), "movies.dat")
    assert content(path, sep=sep, names=["id", "title", "n"]) == {
        "id": [1, 2, 3],
        "title": [row[1] for row in rows],
        "n": [4, 5, None],
    }
    with pytest.raises(ValueError, match="very characters"):
        Table(path, sep=r"\s*:\s*")
    with pytest.raises(ValueError, match="one character"):
        Table(path, sep=sep, quotechar="'")


def saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


def workbook(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("xl/workbook.xml", "")


OTHERS = {
    "a.jpg": (b"\xff\xd8\xff\xe0\0\x10JFIF\0", "a JPEG image.*load="),
    "a.tar": (saved(tar), "a tar archive.*Unpack"),
    "a.tar.gz": (gzip.compress(saved(tar)), "a tar archive.*Unpack"),
    "a.xlsx": (saved(workbook), "an Excel.*read_excel"),
    "a.pkl": (pickle.dumps([1, 2]), "a pickle"),
    "a.npy.gz": (gzip.compress(saved(lambda file: np.save(file, [1]))), "a compressed.*Unpack"),
    "a.parquet": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS"),
    "a.csv": ("<!DOCTYPE html>\n<html>\n", "a web page"),
    "download": ("<!DOCTYPE html>\n<html>\n", "a web page"),
    "one line.jsonl": (json.dumps([{"a": 1}, {"a": 2}]), "named as.*array.*format='json'"),
    "indented.jsonl": (json.dumps([{"a": 1}], indent=1), "named as.*array.*format='json'"),
    "a row a line.jsonl": ('[{"a": 1},\n{"a": 2}]', "named as.*array.*format='json'"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_kind_of_file_is_called_what_it_is(write, name):
    data, message = OTHERS[name]
    with pytest.raises(ValueError, match=f"{name} is {message}"):
        Table(write(data, name))
