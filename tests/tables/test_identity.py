import functools
import hashlib
import http.server
import threading

import pytest

from partition import Table
from partition._legacy.tables import released_readers

pytest.importorskip("aiohttp")
pytest.importorskip("fsspec")


@pytest.fixture
def url(write, tmp_path):
    write("a,b\n1,2\n", "a.csv")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.csv"
        server.shutdown()


def test_a_query_changes_the_identity_and_shows_nowhere(url):
    if "Last-Modified" not in pytest.importorskip("fsspec").filesystem("http").info(url):
        pytest.skip("this fsspec does not report Last-Modified")
    readers = [Table(url + query)._reader for query in ("", "?v=secret1", "?v=secret2")]
    readers = [next(released_readers(reader)) for reader in readers]
    assert len({reader.identity() for reader in readers}) == 3
    assert {reader.label for reader in readers} == {url}
    file = readers[0]._files[0]
    released = repr(([(url, 8, file.marks, {})], None, [], None, {}))
    assert readers[0].identity() == hashlib.sha256(released.encode()).hexdigest()
