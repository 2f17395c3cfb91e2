import bz2
import csv
import gzip
import lzma
import pickle

import pyarrow as pa
import pytest

from partition import Table
from support.tables import content

TEXT = "path,label\na/é.jpg,0\nb/y.jpg,1\nc/z.jpg,2\n"
PATHS, LABELS = ["a/é.jpg", "b/y.jpg", "c/z.jpg"], [0, 1, 2]
EXPECTED = {"path": PATHS, "label": LABELS}

SPELLINGS = {
    **{f"sep {sep!r}": TEXT.replace(",", sep) for sep in ["\t", ";", "|", " ", "   "]},
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "mixed line ends": TEXT.replace("0\n", "0\r").replace("1\n", "1\r\n"),
    "no last line end": TEXT.rstrip(),
    "blank lines": "\n" + TEXT.replace("\n", "\n\n  \n"),
    "bare separators": TEXT + ",\n , \n",
    "trailing separator": TEXT.replace("\n", ",\n"),
    "trailing separator on data": TEXT.replace("\n", ",\n").replace("label,", "label"),
    "trailing separator on header": TEXT.replace("label", "label,"),
    "spaces": TEXT.replace(",", " , ").replace("\n", " \n"),
    "spaces before quotes": 'path, label\n "a/é.jpg" , 0\n "b/y.jpg", 1\n c/z.jpg, "2"\n',
    "sep line": "sep=;\n" + TEXT.replace(",", ";"),
    "titles": "Training set\nExported on Monday\n\n" + TEXT,
    "padded title": "Training set,\n,\n" + TEXT,
    "comments": "# made by a script, version 2\n" + TEXT,
    "all quoted": "".join(f'"{line}"\n'.replace(",", '","') for line in TEXT.splitlines()),
    "end-of-file mark": TEXT + "\x1a",
    **{name: TEXT.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]},
    "utf-32": TEXT.encode("utf-32"),
    "pzstd": b"P*M\x18\4\0\0\0size" + pa.compress(TEXT.encode(), "zstd", asbytes=True),
    "gzip and padding": gzip.compress(TEXT.encode()) + bytes(100),
    "gzip": gzip.compress(TEXT.encode()),
    "two gzip members": gzip.compress(TEXT[:15].encode()) + gzip.compress(TEXT[15:].encode()),
    "bz2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode("utf-16")),
    "zstd": pa.compress(TEXT.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", ["meta.csv", "META.TSV", "meta.txt", "meta", "meta.csv.gz"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_table_reads_the_same(write, spelling, name):
    assert content(write(SPELLINGS[spelling], name)) == EXPECTED


@pytest.mark.parametrize("sep", ",\t;| ")
def test_columns_without_a_header_get_stable_names(write, sep):
    path = write(TEXT.replace(",", sep).partition("\n")[2])
    assert content(path) == {"column_0": PATHS, "column_1": LABELS}
    assert content(path, names=["path", "label"]) == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",a\n0,5\n1,6\n", {"Unnamed: 0": [0, 1], "a": [5, 6]}),
        ("0,1\n0.5,1.5\n2.5,3.5\n", {"0": [0.5, 2.5], "1": [1.5, 3.5]}),
        ("name,2019,2020\nPeru,7,9\n", {"name": ["Peru"], "2019": [7], "2020": [9]}),
        ("a,a\n1,2\n", {"a": [1], "a.1": [2]}),
        ('"a" "b"\n"r1" 1 2\n"r2" 3 4\n', {"Unnamed: 0": ["r1", "r2"], "a": [1, 3], "b": [2, 4]}),
        ("# a,b\n1.5,2\n3.5,4\n", {"a": [1.5, 3.5], "b": [2, 4]}),
        ("a,b\n", {"a": [], "b": []}),
        ("a,b,\n1,2,\n3,4,x\n", {"a": [1, 3], "b": [2, 4], "Unnamed: 2": ["", "x"]}),
        ("x.jpg,\ny.jpg,1\n", {"column_0": ["x.jpg", "y.jpg"], "column_1": [None, 1]}),
        ("path\na b.jpg\nc d e.jpg\n", {"path": ["a b.jpg", "c d e.jpg"]}),
        ("image,mask\n1.png,m1.png\n", {"image": ["1.png"], "mask": ["m1.png"]}),
    ],
)
def test_headers(write, text, expected):
    assert content(write(text)) == expected


def test_stray_quotes_far_down_do_not_swallow_the_rows_between(write):
    texts = [f"sentence number {n}" for n in range(9000)]
    texts[7000], texts[8000] = '"he began', 'she said "no'
    path = write("".join(f"{n}.wav|{text}\n" for n, text in enumerate(texts)))
    assert content(path)["column_1"] == texts
    assert f"quoting={csv.QUOTE_NONE}" in repr(Table(path))


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        (['"a, b"', '"say ""hi"""'], ["a, b", 'say "hi"']),
        (['"one\r\ntwo"', "x"], ["one\r\ntwo", "x"]),
        (['"a, b"', '5" disk'], ["a, b", '5" disk']),
        (['"Go."', 'he said "go"'], ['"Go."', 'he said "go"']),
        (['"Go" he said', "x"], ['"Go" he said', "x"]),
        (['"say \\"hi\\", ok"', "x"], ['say "hi", ok', "x"]),
        (['"C:\\dir\\"', "x"], ["C:\\dir\\", "x"]),
        (["\ufeffmark", " Straße "], ["\ufeffmark", " Straße "]),
    ],
)
def test_quotes_are_decided_by_the_whole_file(write, cells, texts):
    path = write("text,id\n" + "".join(f"{cell},{n}\n" for n, cell in enumerate(cells)))
    assert content(path) == {"text": texts, "id": [0, 1]}


def test_a_row_of_many_megabytes(write):
    value = 'word, "word"\n' * 700_000
    path = write('id,text\n0,"' + value.replace('"', '""') + '"\n1,short\n')
    assert content(path) == {"id": [0, 1], "text": [value, "short"]}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("word", ["7", "a😊😊😊", "ab😊😊😊", "日本語", "Ã©", "½°"])
def test_wide_encodings_are_known_whatever_the_text(write, encoding, word):
    for rows in (1, 2000):
        path = write((f"{word}\n" * rows).encode(encoding))
        assert content(path, format="lines") == {"text": [word] * rows}


def test_text_may_begin_as_bz2_does(write):
    assert content(write("BZh91\nx\n", "ids.txt")) == {"text": ["BZh91", "x"]}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a:b\n1:2\n", {"sep": ":"}, {"a": [1], "b": [2]}),
        ("x,y\na,b\n1,2\n", {"skiprows": 1}, {"a": [1], "b": [2]}),
        ("x,y\na,b\n1,2\n", {"header": 1}, {"a": [1], "b": [2]}),
        ("a,b\n1,2\n1 row\n", {"skipfooter": 1}, {"a": [1], "b": [2]}),
        ("a,b\n1,2\n,\n", {"skip_blank_lines": False}, {"a": [1, None], "b": [2, None]}),
        ("a,b\n1, x\n", {"skipinitialspace": False}, {"a": [1], "b": [" x"]}),
        ("a,b\n1,'x,y'\n", {"quotechar": "'"}, {"a": [1], "b": ["x,y"]}),
        ("a,b\n1,x\\,y\n", {"escapechar": "\\"}, {"a": [1], "b": ["x,y"]}),
        ('a,b\n1,"x"\n', {"quoting": csv.QUOTE_NONE}, {"a": [1], "b": ['"x"']}),
        ("a,b\n1,2\n", {"header": 0, "names": ["x", "y"]}, {"x": [1], "y": [2]}),
        ("a,b\n1,2\n", {"format": "lines"}, {"text": ["a,b", "1,2"]}),
        ("a,b\n1,日本\n".encode("shift-jis"), {"encoding": "shift-jis"}, {"a": [1], "b": ["日本"]}),
    ],
)
def test_every_guess_has_a_keyword(write, text, options, expected):
    assert content(write(text), **options) == expected


def test_repr_shows_what_was_decided(write):
    shown = repr(Table(write(gzip.compress("Title\na; b\n1,5; 2\n".encode("utf-16")))))
    for decision in ("sep=';'", "header=0", "skiprows=1", "decimal=','", "'utf-16'"):
        assert decision in shown


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_what_was_decided_can_be_passed_back(write, spelling):
    path = write(SPELLINGS[spelling])
    table = Table(path)
    keywords = eval(f"dict({repr(table).partition(', ')[2]}")
    assert content(path, **keywords) == content(pickle.loads(pickle.dumps(table))) == EXPECTED


def test_a_name_matches_loosely_only_where_one_column_fits(write):
    path = write("Path,Label,label\na.jpg,1,2\n")
    assert content(path, columns=["label", " PATH "]) == {"label": [2], "Path": ["a.jpg"]}
    with pytest.raises(ValueError, match="could be any of"):
        Table(path, columns=["LABEL"])


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, it was fine.", 'He said "no', "Yes, really, it was."],
        ["one two three", "four five six", "seven eight nine"],
        ["Hello, there", "Goodbye, then"],
        ["a/x.jpg", "a/y.jpg"],
        ["kept\rwhole", "  indented"],
    ],
)
def test_plain_text_is_one_sample_a_line(write, lines):
    assert content(write("\n".join(lines) + "\n\n", "corpus.txt")) == {"text": lines}
