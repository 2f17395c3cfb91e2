import hashlib
import io
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

from partition import Files, PreloadedDataset, Table
from support.data import frame
from support.internals import released_identity, shrink
from support.tables import content
from support.trees import JUNK, TREE, rows_of, tarred

boto3 = pytest.importorskip("boto3")
server = pytest.importorskip("moto.server")
s3fs = pytest.importorskip("s3fs")


@pytest.fixture(scope="module")
def s3():
    moto = server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    url = "http://{}:{}".format(*moto.get_host_and_port())
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
    client.create_bucket(Bucket="data")

    def put(key, body):
        client.put_object(Bucket="data", Key=key, Body=body)
        return f"s3://data/{key}"

    yield put, {"key": "dummy", "secret": "dummy", "endpoint_url": url}
    moto.stop()


def test_files_folders_and_globs_read_as_local_ones_do(s3):
    put, options = s3
    data = frame(40)
    put("t/_SUCCESS", b"")
    put("t/0.parquet", data[:25].to_parquet(index=False))
    put("t/1.parquet", data[25:].to_parquet(index=False))
    for url in (put("a.csv", data.to_csv(index=False)), "s3://data/t", "s3://data/t/*.parquet"):
        assert content(url, storage_options=options) == data.to_dict("list")


def test_mapped_formats(s3):
    put, options = s3
    for name, save in (("a.npy", np.save), ("a.pt", lambda file, x: torch.save(x, file))):
        save(buffer := io.BytesIO(), torch.arange(3))
        assert content(put(name, buffer.getvalue()), storage_options=options) == {
            "column_0": [0, 1, 2]
        }


def test_a_missing_or_replaced_object_is_an_error(s3):
    put, options = s3
    with pytest.raises(FileNotFoundError, match=r"s3://data/none\.csv"):
        Table("s3://data/none.csv", storage_options=options)
    table = Table(put("b.csv", b"a,b\n1,2\n"), storage_options=options)
    assert len(table) == 1
    put("b.csv", b"a,b\n3,4\n")
    with pytest.raises(RuntimeError, match="changed"):
        table.take([0])


def test_compressed_objects(s3):
    put, options = s3
    for codec in ("gzip", "zstd"):
        url = put(f"{codec}.csv", pa.compress(b"a,b\n1,2\n", codec, asbytes=True))
        assert content(url, storage_options=options) == {"a": [1], "b": [2]}


@pytest.fixture
def calls(monkeypatch):
    made, call = [], s3fs.S3FileSystem._call_s3

    def counted(system, method, *arguments, **options):
        made.append(method)
        return call(system, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    return made


@pytest.mark.parametrize("url", ["s3://data/shards", "s3://data/shards/*.arrow"])
def test_shards_take_one_request_each_and_a_listing_before_and_after(s3, calls, url):
    put, options = s3
    for n in range(6):
        frame(5).assign(n=n).to_feather(buffer := io.BytesIO())
        put(f"shards/{n}.arrow", buffer.getvalue())
    dataset = PreloadedDataset(Table(url, storage_options=options))
    assert dataset.column("n").tolist() == [row // 5 for row in dataset.fold]
    assert calls.count("get_object") == 6
    assert len(calls) <= 6 + 2


def test_a_listing_gives_the_key_that_a_look_at_each_file_gave(s3):
    put, options = s3
    urls = [put(f"keys/{n}.csv", b"a,b\n1,2\n") for n in range(2)]
    system = s3fs.S3FileSystem(**options)
    infos = [system.info(url, refresh=True) for url in urls]
    marks = [(info["ETag"], str(info["LastModified"])) for info in infos]
    places = [(url, 8, own, {}) for url, own in zip(urls, marks, strict=True)]
    released = hashlib.sha256(repr((places, None, [], None, {})).encode()).hexdigest()
    for source in ("s3://data/keys", "s3://data/keys/*.csv", urls):
        assert released_identity(Table(source, storage_options=options)) == released


def test_brackets_may_be_part_of_a_key(s3):
    put, options = s3
    put("b/t1.csv", b"a,b\n0,0\n")
    put("b/v[2]/c/t.csv", b"a,b\n1,2\n")
    for url in (put("b/t[1].csv", b"a,b\n1,2\n"), "s3://data/b/v[2]", "s3://data/b/v[2]/*/*.csv"):
        assert content(url, storage_options=options) == {"a": [1], "b": [2]}
    assert content("s3://data/b/t[12].csv", storage_options=options) == {"a": [0], "b": [0]}
    assert Files("s3://data/b/v[2]/*/*.csv", storage_options=options)[0]["path"] == "c/t.csv"


def test_a_shard_that_is_replaced_or_removed_is_an_error(s3):
    put, options = s3
    urls = [put(f"swap/{n}.csv", b"a,b\n1,2\n") for n in range(3)]
    table = Table("s3://data/swap", storage_options=options)
    assert len(table.take([0, 1, 2])) == 3
    put("swap/1.csv", b"a,b\n3,4\n")
    with pytest.raises(RuntimeError, match=r"swap/1\.csv changed"):
        table.take([1, 2])
    s3fs.S3FileSystem(**options).rm_file(urls[0])
    with pytest.raises(FileNotFoundError, match=r"swap/0\.csv was removed"):
        table.take([0])


def test_files_in_a_bucket(s3, calls, tmp_path):
    put, options = s3
    for path, data in (TREE | JUNK).items():
        put(f"tree/{path}", data)
    put("packed/0.tar", tarred(TREE))
    rows = rows_of(TREE)
    assert list(Files("s3://data/tree", storage_options=options)) == rows
    assert len(calls) <= len(rows) + 2
    for url in ("s3://data/tree/**/*.bin", "s3://data/packed/", "s3://data/packed/*.tar"):
        assert Files(url, storage_options=options)[::9] == rows[::9]

    def cached(**how):
        files = Files("s3://data/tree/cat/old", storage_options=options)
        return PreloadedDataset(files, cache=tmp_path, shared=True, **how)[2]["bytes"]

    assert cached(num_workers=2) == TREE["cat/old/2.bin"]
    put("tree/cat/old/2.bin", TREE["cat/old/2.bin"].upper())
    assert cached(threads=2) == TREE["cat/old/2.bin"].upper()
    files = Files("s3://data/tree/cat/old", storage_options=options)
    put("tree/cat/old/2.bin", bytes(1000))
    with pytest.raises(RuntimeError, match=r"old/2\.bin changed"):
        files[2]


def test_keys_typed_into_the_url_do_not_show(s3):
    url = "s3://dummy-id:xq/dummy-key@data/a.csv"
    # Older versions of s3fs refuse the URL itself.
    with pytest.raises(
        (OSError, ValueError), match=r"s3://data/a\.csv could not be read"
    ) as caught:
        Table(url, storage_options=s3[1])
    assert not any(part in str(caught.value) for part in ("dummy", "xq"))
    assert caught.value.__context__ is None


@pytest.mark.parametrize("taker", [Table, Files])
def test_a_prefix_that_fails_to_list_is_tried_again_and_never_left_out(s3, monkeypatch, taker):
    put, options = s3
    for name in "abc":
        put(f"prefixes/{name}/0.csv", b"a,b\n1,2\n")
    faults, listing = [], s3fs.S3FileSystem._lsdir

    async def failing(system, path, *arguments, **keywords):
        if path.endswith("/b") and faults:
            raise faults.pop()
        return await listing(system, path, *arguments, **keywords)

    monkeypatch.setattr(s3fs.S3FileSystem, "_lsdir", failing)
    shrink(monkeypatch, retry_wait=0)
    faults[:] = [TimeoutError()] * 2
    assert (len(taker("s3://data/prefixes/*/*.csv", storage_options=options)), faults) == (3, [])
    faults[:] = [PermissionError("Access Denied")]
    with pytest.raises(PermissionError, match="s3://data/prefixes/b was refused"):
        taker("s3://data/prefixes/*/*.csv", storage_options=options)


def test_an_empty_class_in_a_bucket_keeps_its_number(s3):
    put, options = s3
    for key in ("", "a/1.jpg", "b/", "c/1.jpg"):
        put(f"marked/{key}", b"")
    for url in ("s3://data/marked", "s3://data/marked/*/*.jpg"):
        assert [row["label"] for row in Files(url, storage_options=options)] == [0, 2]


def test_a_restored_source_keeps_its_endpoint_and_uses_the_environment(s3, monkeypatch):
    put, options = s3
    url = put("restored/a.csv", b"a,b\n1,2\n")
    stored = pickle.dumps([taker(url, storage_options=options) for taker in (Table, Files)])
    assert b"dummy" not in stored
    assert options["endpoint_url"].encode() in stored
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
    table, files = pickle.loads(stored)
    assert (content(table), files[0]["bytes"]) == ({"a": [1], "b": [2]}, b"a,b\n1,2\n")
