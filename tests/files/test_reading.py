import os
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile
from functools import partial

import pytest
from torch.utils.data import DataLoader, Subset

from partition import Files, PreloadedDataset, partition
from support.internals import intercept, live_scratches, shrink
from support.ranks import failure, on_ranks
from support.trees import TREE, rows_of, tarred, unpacked, zipped

ROWS = rows_of(TREE)


@pytest.fixture(params=["folder", "a.zip", "a.tar", "a.tar.gz"])
def save(request, tmp_path, write):
    def save(tree, name=request.param):
        if name == "folder":
            shutil.rmtree(tmp_path / name, ignore_errors=True)
            return unpacked(tmp_path / name, tree)
        return write(zipped(tree) if name == "a.zip" else tarred(tree, name[6:]), name)

    return save


@pytest.mark.parametrize("how", [{}, {"threads": 4}, {"num_workers": 2}])
def test_a_fold_is_its_rows_whoever_reads_them(save, how):
    files = Files(save(TREE))
    fold = partition(files, rank=1, world_size=3)
    expected = [ROWS[row] for row in fold]
    assert list(PreloadedDataset(files, lambda row: row, fold=fold, **how)) == expected
    subset = PreloadedDataset(Subset(files, list(fold)), **how)
    assert list(subset) == [expected[row] for row in subset.fold]


def test_forked_workers_share_a_files_that_has_been_read(save):
    files = Files(save(TREE))
    assert files[::-1] == ROWS[::-1]
    assert list(DataLoader(files, batch_size=None, num_workers=2)) == ROWS


def test_only_the_rows_and_columns_taken_are_read(tmp_path):
    files = Files(unpacked(tmp_path, TREE))
    fold = partition(files, rank=0, world_size=4)
    for row in set(range(len(ROWS))) - set(fold):
        (tmp_path / ROWS[row]["path"]).unlink()
    assert list(PreloadedDataset(files, fold=fold)) == [ROWS[row] for row in fold]
    labels = PreloadedDataset(files, columns=["label"], shared=True).array("label")
    assert labels.tolist() == [row["label"] for row in ROWS]


def test_a_compressed_tar_is_inflated_a_few_times_in_any_order(write, monkeypatch):
    rng = random.Random(0)
    tree = {f"{n % 3}/{rng.random()}": rng.randbytes(2000) for n in range(400)}
    files, rows = Files(write(tarred(tree, "gz"), "a.tgz")), rows_of(tree)
    inflated = []
    intercept(monkeypatch, "inflate", lambda take, s, n: inflated.append(n) or take(s, n))
    fold = partition(files)
    preloaded = partial(PreloadedDataset, files, fold=fold)
    for passes, read in [
        (1, lambda: list(preloaded(dict))),
        (1, lambda: list(preloaded(threads=3))),
        (1, lambda: list(preloaded(by_column, batched=True))),
        (1, lambda: list(map(list(files).__getitem__, fold))),
        (3, lambda: list(map(files.__getitem__, fold))),
    ]:
        inflated.clear()
        assert read() == [rows[row] for row in fold]
        assert sum(inflated) <= passes * len(tarred(tree))


def by_column(rows):
    return {key: [row[key] for row in rows] for key in rows[0]}


def test_a_dataset_keeps_nothing_of_what_it_inflated(write):
    files, before = Files(write(tarred(TREE, "gz"), "a.tgz")), live_scratches()
    dataset = PreloadedDataset(files)
    assert (len(dataset), live_scratches()) == (len(ROWS), before)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.xz"])
def test_a_truncated_archive_is_named(write, name):
    whole = zipped(TREE) if name == "a.zip" else tarred(TREE, name[6:])
    end = len(whole.rstrip(b"\0")) if name == "a.tar" else len(whole)
    for size in [*range(0, end, 512), *range(1, end, end // 7), end - 1]:
        with pytest.raises(ValueError, match=f"{name} cannot be read.*truncated"):
            Files(write(whole[:size], name))


def test_damage_is_not_taken_for_the_end_or_for_data(write):
    whole = tarred({"a": b"1", "b": b"2"})
    for data, message in [(whole[:1024] + b"x" + whole[1025:], "damaged"), (whole * 2, "cat")]:
        with pytest.raises(ValueError, match=rf"a\.tar cannot.*{message}"):
            Files(write(data, "a.tar"))
    data = zipped({"a": b"first", "b": b"other"}, zipfile.ZIP_STORED).replace(b"first", b"wrong")
    files = Files(write(data, "a.zip"))
    assert files[1]["bytes"] == b"other"
    with pytest.raises(ValueError, match=r"a\.zip.*checksum of a "):
        files[0]


def test_a_damaged_directory_loses_no_member_and_changes_no_label(write):
    whole = zipped({"cat/1": b"1", "dog/1": b"2"})
    first = whole.index(b"PK\1\2")
    for place, byte in ((first + 33, b"\1"), (first + 46, b"r")):  # a comment's length, a name
        with pytest.raises(ValueError, match=r"a\.zip cannot be read"):
            list(Files(write(whole[:place] + byte + whole[place + 1 :], "a.zip")))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_a_member_past_the_limit_is_refused(write, monkeypatch, name):
    shrink(monkeypatch, member_bytes=1000)
    tree = {"big.bin": bytes(1001), "fits.txt": bytes(1000)}
    path = write(zipped(tree) if name == "a.zip" else tarred(tree, name[6:]), name)
    with pytest.raises(ValueError, match=r"big\.bin has 1,001 bytes.*limit.*1,000"):
        Files(path)[0]
    assert [row["bytes"] for row in Files(path / "*.txt")] == [bytes(1000)]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_larger_than_its_header_says_is_not_inflated(write, method):
    data = bytearray(zipped({"a": bytes(24 << 20)}, method))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 10)
    files = Files(write(bytes(data), "a.zip"))
    tracemalloc.start()
    message = failure(files.__getitem__, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "a.zip cannot be read" in message
    assert peak < 12 << 20  # LZMA's dictionary has 8 MiB


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_an_archive_that_is_replaced_is_an_error(write, name):
    def packed(tree):
        return zipped(tree) if name == "a.zip" else tarred(tree, name[6:])

    files = Files(path := write(packed({"a": b"1"}), name))
    write(packed({"a": b"2"}), name)
    os.utime(path, (0, 0))
    with pytest.raises(RuntimeError, match=f"{name} changed"):
        files[0]


class Counting:
    calls = 0

    def __call__(self, row):
        Counting.calls += 1
        return row


def test_the_cache_sees_a_changed_added_or_removed_file(save, tmp_path):
    def cached(path):
        Counting.calls = 0
        options = {"cache": tmp_path / "cache", "cache_key": "v1", "shared": True, "freeze": True}
        return list(PreloadedDataset(Files(path), Counting(), **options)), Counting.calls

    changed = TREE | {"dog/2.bin": TREE["dog/2.bin"].upper()}
    for tree in (TREE, changed, changed | {"dog/new": b""}, dict(list(TREE.items())[1:])):
        path = save(tree)
        assert cached(path) == (rows_of(tree), len(tree))
        assert cached(path) == (rows_of(tree), 0)


def test_a_catalog_takes_little_more_than_its_paths(write):
    tree = {f"class{n % 10}/{n:08}.jpg": b"" for n in range(5000)}
    files = Files(write(zipped(tree), "a.zip"))
    assert len(pickle.dumps(files)) < len(tree) * (19 + 28)


def _on_a_rank(rank, roots, other):
    files = Files(roots[rank])
    whole = list(PreloadedDataset(files, shared="job").array("label"))
    kept = PreloadedDataset(files, lambda row: [row] * bool(row["bytes"]), flatten=True)
    message = failure(PreloadedDataset, Files([roots[0], other][rank]), shared="job")
    return whole, dict(zip(kept.fold, kept, strict=True)), message


def test_ranks_agree_whatever_their_roots_but_not_about_other_files(tmp_path, write):
    roots = [unpacked(tmp_path / "here", TREE), write(tarred(TREE, "gz"), "there.tgz")]
    other = unpacked(tmp_path / "other", {k.replace("10", "11"): v for k, v in TREE.items()})
    results = on_ranks(2, _on_a_rank, roots, other)
    assert results[0][1] | results[1][1] == dict(enumerate(row for row in ROWS if row["bytes"]))
    for labels, _, message in results:
        assert labels == [row["label"] for row in ROWS]
        assert "source" in message
