"""A remote listing is whole, and a remote file is the one that was listed."""

import ftplib
import uuid

import fsspec
import pytest
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from partition import Files, PreloadedDataset, Table
from support.internals import shrink
from support.servers import serving
from support.tables import content
from support.trees import rows_of, zipped

CSV = b"a,b\n1,2\n"
TREE = {f"{kind}/{number}.csv": CSV for kind in "abc" for number in range(7)}


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    shrink(monkeypatch, retry_wait=0)


@pytest.fixture
def root():
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").pipe({f"{url}/{path}": data for path, data in TREE.items()})
    return url


@pytest.mark.parametrize("taker", [Table, Files])
@pytest.mark.parametrize("glob", ["", "/*/*.csv", "/**/*.csv"])
def test_a_folder_that_fails_to_list_is_tried_again_and_never_left_out(
    root, monkeypatch, taker, glob
):
    faults, ls = [], MemoryFileSystem.ls

    def failing(system, path, **options):
        if path.endswith("/b") and faults:
            raise faults.pop()
        return ls(system, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", failing)
    faults[:] = [TimeoutError()] * 2
    assert len(taker(root + glob)) == len(TREE)
    for fault, kind in [(TimeoutError(), ConnectionError), (PermissionError(), PermissionError)]:
        faults[:] = [fault] * 20
        with pytest.raises(kind, match=f"{root}/b "):
            taker(root + glob)


def test_a_failure_that_fsspec_takes_for_an_empty_ftp_folder_is_an_error(monkeypatch):
    class Server:
        is_busy = False

        def mlsd(self, path):
            if path.strip("/") == "t/b" and self.is_busy:
                raise ftplib.error_temp("425 Can't open data connection")
            folders = {"": ["t"], "t": ["a", "b", "empty"]}.get(path.strip("/"), [])
            files = ["1.jpg"] * path.endswith(("/a", "/b"))
            return [(name, {"type": "dir"}) for name in folders] + [
                (name, {"type": "file", "size": 1}) for name in files
            ]

        def close(self):
            pass

    monkeypatch.setattr(FTPFileSystem, "_connect", lambda system: setattr(system, "ftp", Server()))
    url, options = "ftp://127.0.0.1/t", {"skip_instance_cache": True}
    assert len(Files(url, storage_options=options)) == 2
    Server.is_busy = True
    with pytest.raises(ConnectionError, match="t/b could not be reached"):
        Files(url, storage_options=options)


@pytest.mark.parametrize(
    "read",
    [
        list,
        lambda files: files[8],
        lambda files: files[7:9],
        PreloadedDataset,
        lambda files: PreloadedDataset(files, dict, threads=2),
    ],
)
def test_a_member_that_changes_and_keeps_its_size_is_an_error(root, read):
    files = Files(root)
    read(files)
    fsspec.filesystem("memory").pipe(f"{root}/b/1.csv", CSV.upper())
    with pytest.raises(RuntimeError, match=r"b/1\.csv changed"):
        read(files)
    assert files[0] == rows_of(TREE)[0]


def test_urls_that_differ_only_in_their_query_are_all_rows_and_are_watched():
    pytest.importorskip("aiohttp")
    with serving() as web:
        files = Files([web.put("get", CSV) + f"?id={number}" for number in range(3)])
        assert [row["bytes"] for row in files] == [CSV] * 3
        web.put("get", CSV.upper())
        with pytest.raises(RuntimeError, match="get changed"):
            files[1]


def test_a_server_that_would_compress_a_range_is_read():
    pytest.importorskip("aiohttp")
    with serving() as web:
        web.compresses = True
        web.key = "1"
        headers = {"headers": {"X-Key": "1"}}
        packed = web.put("a.zip", zipped({"a.csv": CSV}))
        urls = [web.put(name, CSV) for name in ("a.csv", "b.csv")]
        assert [row["bytes"] for row in Files(urls, storage_options=headers)] == [CSV] * 2
        for url, options in [(urls[0], headers), (f"zip://a.csv::{packed}", {"http": headers})]:
            assert content(url, storage_options=options) == {"a": [1], "b": [2]}


def test_a_zip_in_a_chain_of_urls_that_is_replaced_is_an_error(write):
    table = Table(f"zip://a.csv::{write(zipped({'a.csv': CSV}), 'a.zip')}")
    assert len(table.take([0])) == 1
    write(zipped({"a.csv": CSV.replace(b"1", b"7")}), "a.zip")
    with pytest.raises(RuntimeError, match="changed"):
        table.take([0])
