import gc
import io
import pickle
import random
import tempfile
import traceback
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

from partition import Files, PreloadedDataset, Table, partition
from support.internals import fill_scratch_disk, live_scratches, shrink, without_unnamed_files
from support.servers import serving
from support.tables import content
from support.trees import TREE, rows_of, tarred, zipped

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")

CSV, COLUMNS = "a,b\n1,2\n", {"a": [1], "b": [2]}
DATA = pd.DataFrame(np.random.default_rng(0).integers(1 << 60, size=(40_000, 4)), columns=[*"abcd"])


@pytest.fixture
def web(monkeypatch):
    shrink(monkeypatch, retry_wait=0)
    with serving() as server:
        yield server


def saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def to_hdf5(file):
    with pytest.importorskip("h5py").File(file, "w") as opened:
        opened.update(DATA.to_dict("series"))


SAVERS = {
    "a.csv": lambda file: DATA.to_csv(file, index=False),
    "a.parquet": lambda file: DATA.to_parquet(file, row_group_size=25_000),
    "a.arrow": DATA.to_feather,
    "a.npz": lambda file: np.savez(file, **DATA),
    "a.pt": lambda file: torch.save({n: torch.tensor(DATA[n]) for n in DATA}, file),
    "a.h5": to_hdf5,
    "a.zip": lambda file: file.write(zipped({"t.csv": DATA.to_csv(index=False)})),
}


@pytest.mark.parametrize("name", SAVERS)
def test_files_are_downloaded_once_in_few_requests(web, name):
    body = saved(SAVERS[name])
    table = Table([web.put(f"{n}/{name}", body) for n in range(3)])
    dataset = PreloadedDataset(table, fold=partition(table, rank=0, world_size=2))
    assert np.array_equal(dataset.column("d"), np.tile(DATA["d"], 3)[dataset.fold.indices])
    assert web.sent <= 3 * len(body)
    assert web.requests.count("HEAD") == 3 * 2  # one to open each, and one to see it unchanged
    assert web.requests.count("GET") <= 3 * 4


def test_parquet_columns_are_downloaded_together_and_only_if_taken(web):
    wide = pd.DataFrame(np.random.default_rng(0).random((150_000, 8))).add_prefix("c")
    body = wide.to_parquet(compression=None, use_dictionary=False)
    url = web.put("a.parquet", body)
    assert Table(url).take(wide.index).equals(wide)
    assert web.requests.count("GET") <= 3
    web.sent = 0
    assert Table(url, columns=["c4"]).take(wide.index).equals(wide[["c4"]])
    assert web.sent < len(body) / 2


def test_a_server_without_ranges_is_read_too(web):
    web.has_ranges = False
    assert Table(web.put("a.parquet", saved(SAVERS["a.parquet"]))).take([7]).equals(DATA[7:8])


@pytest.mark.parametrize("lack", ["folder", "room"])
def test_a_table_streams_without_a_disk_and_past_the_spool(web, monkeypatch, tmp_path, lack):
    shrink(monkeypatch, spool_bytes=5 << 16)
    if lack == "folder":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "none"))
    else:
        fill_scratch_disk(monkeypatch)
    assert Table(web.put("a.csv", saved(SAVERS["a.csv"]))).take(DATA.index).equals(DATA)


def test_downloads_go_with_their_table(web):
    before = live_scratches()
    kept = [PreloadedDataset(web.put(n, saved(SAVERS[n]))) for n in ("a.arrow", "a.parquet")]
    assert (live_scratches(), len(kept[0])) == (before, len(DATA))


def test_arrays_are_read_where_a_copy_needs_a_name(web, monkeypatch, tmp_path):
    without_unnamed_files(monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table = Table(web.put("a.npy", saved(lambda file: np.save(file, [1, 2]))))
    assert (content(table), len(list(tmp_path.iterdir()))) == ({"column_0": [1, 2]}, 1)
    del table
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", [503, 429, "drop"])
def test_a_passing_error_is_retried(web, fault):
    web.fault = lambda *_: fault if len(web.requests) % 5 else None
    state = random.getstate()
    assert content(web.put("a.csv", CSV)) == COLUMNS
    assert random.getstate() == state


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.npz", "a.h5"])
def test_a_lasting_error_is_named(web, name):
    url = web.put(name, saved(SAVERS[name]))
    for good in (0, 1, 2):
        web.requests.clear()
        web.fault = lambda *_, good=good: 503 if len(web.requests) > good else None
        with pytest.raises(ConnectionError, match=f"{name} could not be reached.*HTTP 503"):
            content(url)


def shown(error):
    texts = traceback.format_exception(error)
    while error is not None:
        texts.append(repr(error))
        error = error.__cause__ or error.__context__
    return "".join(texts)


SECRETS = ["s3cr3t-" + kind for kind in ("password", "query", "header", "redirect")]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (403, PermissionError),
        (404, FileNotFoundError),
        (400, OSError),
        (500, ConnectionError),
        ("drop", ConnectionError),
    ],
)
@pytest.mark.parametrize("chain", ["", "zip://a.csv::"])
def test_no_error_shows_a_credential(web, fault, kind, chain):
    url = web.put("a.zip", zipped({"a.csv": CSV})).replace("//", f"//me:{SECRETS[0]}@")
    url, headers = f"{chain}{url}?sig={SECRETS[1]}", {"headers": {"X-Key": SECRETS[2]}}
    target = web.put("b", web.files["/a.zip"]) + f"?token={SECRETS[3]}"
    for taker in (Table, Files):
        for failing in (("HEAD", "GET"), ("GET",)):
            web.fault = lambda method, path, failing=failing: (
                target if path == "/a.zip" else fault if method in failing else None
            )
            with pytest.raises(kind, match=r"127\.0\.0\.1:\d+/a\.zip") as caught:
                taker(url, storage_options={"http": headers} if chain else headers)
            assert "s3cr3t" not in shown(caught.value)


def test_no_repr_row_or_cache_entry_shows_a_credential(web, tmp_path):
    url = web.put("a.zip", zipped({"a.csv": CSV})).replace("//", f"//{SECRETS[0]}@")
    url, options = f"{url}?{SECRETS[1]}", {"headers": {"X-Key": SECRETS[2]}}
    for source in (Table(url, storage_options=options), Files(url, storage_options=options)):
        dataset = PreloadedDataset(source, cache=tmp_path)
        assert "s3cr3t" not in repr((source, dataset, list(dataset)))
    entries = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert entries
    assert not any(b"s3cr3t" in path.read_bytes() + bytes(path) for path in entries)


def test_a_query_with_a_slash_becomes_no_column(web):
    assert content([web.put("k=1/a.csv", CSV) + "?sig=ab/cd"]) == COLUMNS | {"k": [1]}


@pytest.mark.parametrize("take", [PreloadedDataset, content])
def test_a_file_that_changes_between_two_requests_is_an_error(web, take):
    body = saved(SAVERS["a.csv"])
    urls = [web.put("a.csv", body), web.put("b.csv", body)]

    def swap(method, path):
        if web.requests.count("GET") == 2:
            web.put("a.csv", body.replace(b"1", b"2"))

    web.fault = swap
    with pytest.raises(RuntimeError, match=r"a\.csv changed"):
        take(Table(urls))


@pytest.mark.parametrize("name", ["zip", "tar", "tar.gz"])
@pytest.mark.parametrize("how", [{"threads": 3}, {"num_workers": 2}])
def test_files_reads_numbered_shards(web, name, how):
    for n in range(2):
        tree = dict(list(TREE.items())[n::2])
        url = web.put(f"{n}.{name}", zipped(tree) if name == "zip" else tarred(tree, name[4:]))
    files, rows = Files(url.replace(f"1.{name}", f"{{0..1}}.{name}")), rows_of(TREE)
    dataset = PreloadedDataset(files, lambda row: row, **how)
    assert list(dataset) == [rows[row] for row in dataset.fold]
    assert "num_workers" in how or web.sent == sum(map(len, web.files.values()))
    assert list(pickle.loads(pickle.dumps(files))) == rows


def test_only_the_members_taken_are_downloaded_and_a_change_is_seen(web):
    tree = {f"{n:02}": bytes([n]) * 200_000 for n in range(30)}
    files = Files(web.put("a.zip", zipped(tree, zipfile.ZIP_STORED)))
    web.sent, web.requests = 0, []
    assert files[20]["bytes"] == tree["20"]
    assert (web.requests, web.sent < 400_000) == (["GET"], True)
    copy = pickle.loads(pickle.dumps(Files(web.put("a.tar", tarred(tree)))))
    other = dict.fromkeys(tree, b"x" * 200_000)
    web.put("a.zip", zipped(other, zipfile.ZIP_STORED))
    web.put("a.tar", tarred(other))
    for source in (files, copy):
        with pytest.raises(RuntimeError, match="changed"):
            source[10]


def test_a_list_of_urls_is_a_tree(web):
    tree = {"cat/1.jpg": b"1", "dog/1.jpg": b"", "dog/2.jpg": b"22"}
    files = Files([web.put(f"pets/{path}", data) + "?sig=1" for path, data in tree.items()])
    assert "GET" not in web.requests
    assert list(files) == rows_of(tree)


def test_urls_whose_host_is_not_in_the_path(monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    class Azure(MemoryFileSystem):
        protocol, store, pseudo_dirs = "boxes", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            path = path.removeprefix("boxes://").replace("@account.example", "")
            return f"/{path.strip('/')}".rstrip("/")

    fsspec.register_implementation("boxes", Azure, clobber=True)
    Azure().pipe({"/box/t/k=1/a.csv": CSV.encode(), "/box/t/k=2/a.csv": b"a,b\n3,4,5\n"})
    root = "boxes://box@account.example"
    assert content(f"{root}/t/k=1") == COLUMNS
    assert content(f"{root}/t/*1/*.csv") == COLUMNS | {"k": [1]}
    assert Files(f"{root}/t").classes == ["k=1", "k=2"]
    for url in (root, f"{root}/t/"):
        with pytest.raises(ValueError, match=rf"{root}/t/k=2/a\.csv"):
            content(url)
