import os
import pickle
import tarfile
import zipfile

import pyarrow as pa
import pytest

from partition import Files, PreloadedDataset, Table
from support.servers import serving
from support.trees import JUNK, TREE, rows_of, tarred, unpacked, zipped

ROWS = rows_of(TREE)
PACKED = {
    "stored.zip": lambda tree: zipped(tree, zipfile.ZIP_STORED),
    "deflated.ZIP": zipped,
    "bzip2.zip": lambda tree: zipped(tree, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda tree: zipped(tree, zipfile.ZIP_LZMA),
    "backslashes.zip": lambda tree: zipped({k.replace("/", "\\"): v for k, v in tree.items()}),
    "a.tar": tarred,
    "dotted.tar": lambda tree: tarred({f"./{k}": v for k, v in tree.items()}),
    "a.tgz": lambda tree: tarred(tree, "gz"),
    "a.tar.bz2": lambda tree: tarred(tree, "bz2"),
    "a.tar.xz": lambda tree: tarred(tree, "xz"),
    "a.tar.zst": lambda tree: pa.compress(tarred(tree), "zstd", asbytes=True),
    "download": lambda tree: tarred(tree, "gz"),
    "not-compressed.tar.gz": tarred,
}


def paths(source):
    return [row["path"] for row in Files(source)]


@pytest.mark.parametrize("name", [*PACKED, "folder"])
def test_a_tree_gives_the_same_rows_however_it_is_kept(write, tmp_path, name):
    tree = TREE | JUNK
    path = write(PACKED[name](tree), name) if name in PACKED else unpacked(tmp_path / name, tree)
    files = Files(path)
    assert files.classes == ["cat", "cat-2", "dog", "Émeu"]
    assert list(files) == ROWS == [files[n] for n in range(-len(ROWS), 0)]
    assert pickle.loads(pickle.dumps(files))[::-3] == ROWS[::-3]
    with pytest.raises(IndexError):
        files[len(ROWS)]
    chosen = [row for row in ROWS if row["path"].endswith(("old/2.bin", "old/3.bin"))]
    assert list(Files(f"{path}/*/old/[23].bin" if "." in name else path)) == (
        chosen if "." in name else ROWS
    )


@pytest.mark.parametrize(
    "pattern", ["*/*.bin", "**/1?.bin", "c*/**/[!3].bin", "*/old", "**", "[cd]*/old/*"]
)
def test_a_glob_matches_what_pathlib_does(tmp_path, monkeypatch, pattern):
    root = unpacked(tmp_path / "data[1]", TREE)
    found = {p for match in root.glob(pattern) for p in [match, *match.rglob("*")] if p.is_file()}
    expected = [p.relative_to(root).as_posix() for p in sorted(found, key=lambda p: p.parts)]
    assert paths(f"{root}/{pattern}") == expected
    monkeypatch.chdir(root)
    files = Files(pattern)
    monkeypatch.chdir(tmp_path)
    assert [row["path"] for row in files] == expected


def test_an_empty_class_keeps_its_number(write, tmp_path):
    root = unpacked(tmp_path / "t", {"a/1.jpg": b"1", "c/1.jpg": b"2"})
    (root / "b").mkdir()
    packed = write(zipped({"a/1.jpg": b"1", "b/": b"", "c/1.jpg": b"2"}), "t.zip")
    for source in (root, f"{root}/*/*.jpg", packed, f"{packed}/*/*.jpg"):
        assert [row["label"] for row in Files(source)] == [0, 2]


def test_the_folder_that_an_archive_was_made_of_is_no_class(write):
    path = write(tarred({f"pets/{k}": v for k, v in TREE.items()}, "gz"), "pets.tar.gz")
    assert list(Files(path)) == [row | {"path": f"pets/{row['path']}"} for row in ROWS]
    assert list(Files(path / "pets")) == ROWS


def test_shards_read_as_one_tree(write, tmp_path):
    items = list(TREE.items())
    shards = [write(tarred(dict(items[n::3]), "gz"), f"s/part-0{n}.tgz") for n in range(3)]
    write("about", "s/README.md")
    folder = tmp_path / "s"
    for source in (folder, folder / "*.tgz", folder / "part-{00..02}.tgz", shards[::-1]):
        assert list(Files(source)) == ROWS
    write("{}", "s/part-00_stats.json")
    write("{}", "s/sizes.json")
    assert list(Files(folder)) == ROWS
    write("x", "s/photo.jpg")
    with pytest.raises(ValueError, match=r"beside the archives 'part-00\.tgz'.*glob"):
        Files(folder)
    assert len(Files(folder, classes=[None])) == 7
    with pytest.raises(FileNotFoundError, match=r"part-03\.tgz"):
        Files(folder / "part-{00..03}.tgz")


def test_shards_that_repeat_a_name_are_kept_apart(write):
    shards = [write(tarred({"0.jpg": b"%d" % n, "0.cls": b""}), f"{n}.tar") for n in (1, 0)]
    assert paths(shards) == ["0.tar/0.cls", "0.tar/0.jpg", "1.tar/0.cls", "1.tar/0.jpg"]
    assert [row["bytes"] for row in Files(shards)] == [b"", b"0", b"", b"1"]


def test_a_list_of_files_or_folders(tmp_path, write):
    root = unpacked(tmp_path / "t", TREE)
    assert list(Files([root / path for path in TREE])) == ROWS
    assert list(Files(root / "cat/2.bin")) == [
        {"path": "2.bin", "label": -1, "bytes": TREE["cat/2.bin"]}
    ]
    more = {"ant/1.bin": b"a", "fox/1.bin": b"f"}
    for other in (unpacked(tmp_path / "u", more), write(zipped(more), "u.zip")):
        assert list(Files([root, other])) == list(Files([other, root])) == rows_of(TREE | more)


@pytest.mark.parametrize("compression", ["", "gz"])
def test_links_in_a_tar_give_their_targets(write, compression):
    links = {"b/hard": (tarfile.LNKTYPE, "a/1"), "b/soft": (tarfile.SYMTYPE, "../a/1")}
    tree = {"a/1": b"one"} | links | {"c/out": (tarfile.SYMTYPE, "../../outside")}
    files = Files(write(tarred(tree, compression), "a.tar"))
    dataset = PreloadedDataset(files, max_errors=1)
    assert [row["bytes"] for row in dataset] == [b"one"] * 3
    assert "c/out is a link" in dataset.errors["error"][0]


def test_links_and_odd_names_in_a_folder(tmp_path, linux):
    odd = os.fsdecode(b"a/caf\xe9\n.bin")
    unpacked(tmp_path, {odd: b"1"})
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    (tmp_path / "a/gone").symlink_to(tmp_path / "none")
    os.mkfifo(tmp_path / "a/pipe")
    files = Files(tmp_path)
    assert (len(files), files[0]["path"], files[2]["bytes"]) == (4, odd, b"1")
    with pytest.raises(FileNotFoundError, match="a/gone"):
        files[1]


def test_nothing_found_is_an_error(tmp_path, write):
    for source in (tmp_path, tmp_path / "none", tmp_path / "*.jpg", tmp_path / "none/*.jpg"):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            Files(source)
    with pytest.raises(FileNotFoundError, match=r"a\.zip/cow"):
        Files(write(zipped(TREE), "a.zip") / "cow")


@pytest.mark.parametrize("taker", [Table, PreloadedDataset])
def test_images_given_as_a_table_are_sent_to_files(tmp_path, write, taker):
    images = dict.fromkeys(["cat/1.jpg", "dog/1.jpg"], b"\xff\xd8\xff\xe0\0\x10JFIF\0")
    root = unpacked(tmp_path / "t", images)
    for source in (root, f"{root}/*/*.jpg", write(zipped(images), "a.zip"), write(tarred(images))):
        with pytest.raises((FileNotFoundError, ValueError), match=r"partition\.Files"):
            taker(source)


def test_what_the_web_cannot_do_is_refused_with_what_it_can():
    pytest.importorskip("aiohttp")
    with serving() as web:
        page = "<!DOCTYPE HTML><html><a href='1.jpg'>1.jpg</a></html>"
        folder = web.put("cat/", page)
        for source in (folder, f"{folder}*.jpg"):
            with pytest.raises((ValueError, FileNotFoundError), match="list of the files' own"):
                Files(source)
        assert len(Files(web.put("page.html", page))) == 1
        web.has_ranges = False
        url = "zip://a.csv::" + web.put("a.zip", zipped({"a.csv": "a,b\n1,2\n", "b.csv": "c\n"}))
        with pytest.raises(ValueError, match="'::simplecache::http' in place of '::http'"):
            Table(url)
        assert len(Table(url.replace("::http", "::simplecache::http"))) == 1
