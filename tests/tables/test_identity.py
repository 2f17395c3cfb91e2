import functools
import hashlib
import http.server
import threading

import pytest

from partition import Table
from support.internals import released_identity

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
    tables = [Table(url + query) for query in ("", "?v=secret1", "?v=secret2")]
    assert len(set(map(released_identity, tables))) == 3
    assert all(repr(table).startswith(f"Table({url!r},") for table in tables)
    released = repr(([(url, 8, tables[0]._reader._files[0].marks, {})], None, [], None, {}))
    assert released_identity(tables[0]) == hashlib.sha256(released.encode()).hexdigest()
