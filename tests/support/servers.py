"""A web server on loopback that counts its requests, and fails when it is told to."""

import contextlib
import gzip
import hashlib
import http.server
import re
import threading


class Web(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.requests, self.sent = {}, [], 0
        self.has_ranges = True
        self.compresses = False
        self.key = None  # which the header X-Key must give
        self.fault = lambda method, path: None  # returns a status, "drop", or a URL to go to

    def put(self, name, body):
        self.files[f"/{name}"] = body.encode() if isinstance(body, str) else body
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def handle_error(self, request, address):
        pass  # a client may hang up


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.requests.append(self.command)
        fault, body = server.fault(self.command, path), server.files.get(path)
        if isinstance(fault, str) and fault != "drop":
            self.send_response(302)
            self.send_header("Location", fault)
            return self.end_headers()
        if server.key not in (None, self.headers["X-Key"]):
            return self.send_error(403)
        if isinstance(fault, int) or body is None:
            return self.send_error(fault or 404)
        span = server.has_ranges and re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if span else 200)
        self.send_header("ETag", hashlib.md5(body).hexdigest())
        if server.compresses and "gzip" in self.headers["Accept-Encoding"]:
            self.send_header("Content-Encoding", "gzip")
            body = gzip.compress(body)
        body = body[int(span[1]) : int(span[2]) + 1] if span else body
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if fault else body)

    do_HEAD = do_GET


@contextlib.contextmanager
def serving():
    with Web() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
