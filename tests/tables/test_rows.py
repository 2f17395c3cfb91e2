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
from partition._sources.tables import limits
from support.tables import content

CSV = "a,b\n1,2\n"


@pytest.fixture
def folder(write, tmp_path):
    def folder(*names, text=CSV):
        for name in names:
            write(text, f"t/{name}")
        return tmp_path / "t"

    return folder


def test_data_that_is_named_like_a_note_is_read(folder):
    names = "success_cases.txt", "license_plates.txt", "citation_needed.txt", "notice_board.txt"
    path = folder(*names, "README.txt", "LICENSE", "_SUCCESS", "notes.md", text="word\n")
    assert len(Table(path)) == len(Table(path / "*.txt")) == 4


@pytest.mark.parametrize(
    ("data", "other", "text"),
    [
        ("a.jsonl", "extra.json", '{"a": 1}\n'),
        ("a.csv", "b.txt", CSV),
        ("a.csv", "b.xlsx", CSV),
        ("a.csv", "_b.csv", CSV),
        ("a.txt", "success.txt", "word\n"),
        ("a.txt", "Readme_first.txt", "word\n"),
    ],
)
def test_a_file_that_is_left_out_and_may_hold_rows_is_named(folder, data, other, text):
    path = folder(data, other, "x.jpg", ".hidden.csv", text=text)
    with pytest.warns(UserWarning, match=f"is read without '{other}'\\. "):
        assert len(Table(path)) == 1


def test_the_leftovers_of_a_map_are_not_more_rows(folder):
    path = folder("state.json", "dataset_info.json")
    for name in ("data-00000-of-00001.arrow", "cache-0123456789abcdef.arrow"):
        pd.DataFrame({"a": [1]}).to_feather(path / name)
    with pytest.warns(UserWarning, match="without 'cache-0123456789abcdef.arrow'\\. "):
        assert len(Table(path)) == 1
    assert len(Table(path / "cache-*.arrow")) == 1


def test_a_file_beside_its_compressed_copy_is_named(folder, write):
    write(gzip.compress(CSV.encode()), "t/a.csv.gz")
    with pytest.warns(UserWarning, match=r"'a.csv.gz' also unpacked"):
        Table(folder("a.csv"))


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["train-0.csv", "train-1.csv", "test-0.csv"], "'test', 'train'"),
        (["train/a.csv", "val/a.csv"], "'train', 'val'"),
        (["en_dev.csv", "en_train2017.csv"], "'dev', 'train'"),
        (["train-00000-of-00001.csv", "extra-00000-of-00001.csv"], "'extra', 'train'"),
        (["dataset_dict.json", "en/0.csv", "fr/0.csv"], "'en', 'fr'"),
    ],
)
def test_splits_that_are_read_together_are_named(folder, names, splits):
    path = folder(*names)
    with pytest.warns(UserWarning, match=f"the splits {splits}, .*glob"):
        Table(path)
    assert len(Table([path / name for name in names[-2:]])) == 2


def test_one_split_and_splits_as_a_column_pass_in_silence(folder):
    path = folder("split=train/latest.csv", "split=test/contest.csv")
    assert content(path)["split"] == ["test", "train"]
    assert len(Table(folder("train-0.csv", "train-1.csv", "test-0.csv") / "train-*")) == 2


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("snapshot/snapshot-1", "Paimon"),
    ],
)
def test_a_table_that_keeps_old_versions_is_refused(folder, mark, kind):
    path = folder(mark, "data/k=1/0.csv")
    with pytest.raises(ValueError, match=f"{kind}.*current files"):
        Table(path)
    for part in ("data", "data/k=1/*.csv", "**/*.csv"):
        with pytest.warns(UserWarning, match=f"{kind}.*current files"):
            Table(path / part)
    assert len(Table([path / "data/k=1/0.csv"])) == 1


@pytest.mark.parametrize("ids", [range(1000), [f"img/{n}.jpg" for n in range(1000)]])
@pytest.mark.parametrize("cell", ["Dear Bob\nThanks, Al", "Dear Bob\r\n\r\nwell, yes\nThanks, Al"])
@pytest.mark.parametrize("chunk", [500, 1 << 20])
def test_the_reading_of_quotes_that_keeps_the_types_wins(tmp_path, monkeypatch, ids, cell, chunk):
    monkeypatch.setattr(limits, "BLOCK_BYTES", chunk)
    data = pd.DataFrame({"id": ids, "text": "plain"})
    data.loc[700, "text"] = cell
    data.to_csv(tmp_path / "a.csv", index=False)
    assert content(tmp_path / "a.csv") == data.to_dict("list")


@pytest.mark.parametrize(
    "text",
    ["a,b\n1,2\n,\n3,4\n", "a\tb\n1\t2\n\t\n3\t4\n", "a;b\r\n1;2\r\n ; \r\n3;4", "a\n1\n\n3"],
)
def test_a_row_of_empty_cells_between_others_is_named(write, text):
    path = write(text)
    with pytest.warns(UserWarning, match="line 3: a row of only empty cells"):
        assert content(path)["a"] == [1, 3]
    assert content(path, skip_blank_lines=True)["a"] == [1, 3]
    assert content(path, skip_blank_lines=False)["a"] == [1, None, 3]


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
    monkeypatch.setattr(limits, "BLOCK_BYTES", chunk)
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
    "one line.jsonl": (json.dumps([{"a": 1}, {"a": 2}]), "named as.*array.*format='json'"),
    "indented.jsonl": (json.dumps([{"a": 1}], indent=1), "named as.*array.*format='json'"),
    "a row a line.jsonl": ('[{"a": 1},\n{"a": 2}]', "named as.*array.*format='json'"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_kind_of_file_is_called_what_it_is(write, name):
    data, message = OTHERS[name]
    with pytest.raises(ValueError, match=f"{name} is {message}"):
        Table(write(data, name))
