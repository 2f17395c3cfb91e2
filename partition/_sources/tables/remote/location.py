"""Remote: a URL as the user gave it. Every request about its files is made here."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from itertools import takewhile
from typing import IO, Any, Literal, NamedTuple, TypeVar

from partition._sources.tables.remote.credentials import scrubbed, without_secrets
from partition._sources.tables.remote.failures import explained, retried

T = TypeVar("T")
Kind = Literal["file", "folder", "pattern"]

WILDCARD = re.compile(r"[*?[]")
_CHANGE_MARKS = (
    *("etag", "generation", "md5hash", "content-md5", "digest", "sha", "blob_id"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "updated", "created"),
)
_RETRY_THEMSELVES = {"s3", "gs", "gcs", "abfs", "hf"}
# Their listings give a file the same marks as a look at that file alone does.
_LIST_ALIKE = {"s3", "hf", "zip"}


class Stat(NamedTuple):
    size: int
    marks: tuple[str, ...]


@dataclass
class _Session:
    system: Any
    # The file last read. One in an archive can only be continued, not entered in the middle.
    path: str | None = None
    stream: Any = None


@cache
def _restart_in_forks() -> None:
    """Older versions of fsspec have a fork wait for ever for its parent's thread."""
    from fsspec.asyn import reset_lock

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset_lock)


class Remote:
    def __init__(self, url: str, storage: Mapping[str, Any] | None) -> None:
        self.url, self.label = url, without_secrets(url)
        self._storage = dict(storage or {})
        self._sessions: dict[tuple[int, int], _Session] = {}
        self.kind: Kind = "file"
        system, path = self._connect()
        self.path: str = path
        protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
        self._is_web = bool(re.match(r"(\w+::)*https?://", url))
        self._retries = not protocols & _RETRY_THEMSELVES
        self.lists_alike = bool(protocols & _LIST_ALIKE)
        self._pattern = self.path
        system.invalidate_cache()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    def _connect(self) -> tuple[Any, str]:
        try:
            import fsspec
        except ImportError:
            raise RuntimeError(
                f"Reading {self.label} needs fsspec. Install it, or the extra `remote`."
            ) from None
        _restart_in_forks()
        connect = partial(fsspec.core.url_to_fs, self.url, **self._storage)
        system, path = self._explaining(partial(retried, connect), self.label)
        self._sessions[os.getpid(), threading.get_ident()] = _Session(system)
        return system, path

    def _explaining(self, work: Callable[[], T], label: str) -> T:
        try:
            return work()
        except MemoryError:
            raise
        except Exception as error:
            failure = explained(error, label, lambda text: scrubbed(text, self.url, self._storage))
        raise failure  # out here it has no context, in which the URL would show

    def _request(self, path: str, work: Callable[[_Session], T]) -> T:
        key = os.getpid(), threading.get_ident()
        if (session := self._sessions.get(key)) is None:
            session = _Session(self._connect()[0])
            self._sessions[key] = session
        once = partial(work, session)
        label = without_secrets(self.url_of(path))
        return self._explaining(partial(retried, once) if self._retries else once, label)

    def forget(self) -> None:
        """Have the next look ask the server."""
        self._connect()[0].invalidate_cache()

    def url_of(self, path: str) -> str:
        """Return a file's URL, rebuilt from the user's: a path may lack the host, or reorder it."""
        if path == self.path:
            return self.url
        links, own = self.url.split("::"), self.path.strip("/")
        at = next(n for n, link in enumerate(links) if link.partition("://")[2] or not own)
        scheme, _, rest = links[at].partition("://")
        typed, steps = rest.rstrip("/").split("/"), own.split("/") if own else []
        pairs = zip(reversed(typed), reversed(steps), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        head = typed[: len(typed) - shared] if rest else []
        tail = path.strip("/").split("/")[len(steps) - shared :]
        links[at] = f"{scheme}://{'/'.join([*head, *tail])}"
        return "::".join(links)

    def discover(self) -> dict[str, Stat]:
        """Settle `kind`, and return the files. A name that exists is no pattern."""
        if self._is_web or "*" not in self.path:
            try:
                return self._file_or_folder()
            except FileNotFoundError:
                if self._is_web or not WILDCARD.search(self.path):
                    raise
        self.kind = "pattern"
        found = self.listing()
        if not found and "[" in self.path:
            self._pattern = self.path.replace("[", "[[]")
            found = self.listing()
        return found

    def _file_or_folder(self) -> dict[str, Stat]:
        # The name only decides which question is asked first.
        info = self._info(self.path) if self._is_web or os.path.splitext(self.path)[1] else None
        if not self._is_web and (info is None or info["type"] == "directory" or not info["size"]):
            with suppress(PermissionError):  # reading may be allowed where listing is not
                if (found := self._tree(self.path)).keys() - {self.path}:
                    self.kind = "folder"
                    return found
        info = info or self._info(self.path)
        if info["type"] == "directory":
            self.kind = "folder"
            return self._tree(self.path)
        return {self.path: self._stat(self.path, info)}

    def listing(self) -> dict[str, Stat]:
        if self.kind == "file":
            return {self.path: self.stat(self.path)}
        if self.kind == "folder":
            return self._tree(self.path)
        found: dict[str, Stat] = {}
        matches = self._request(self.path, lambda s: s.system.glob(self._pattern, detail=True))
        for path, info in matches.items():
            if info["type"] != "directory":
                found |= self._listed({path: info})
            elif not self.path.endswith("**"):  # which has matched the files below too
                found |= self._tree(path)
        return found

    def _tree(self, root: str) -> dict[str, Stat]:
        return self._listed(self._request(root, lambda s: s.system.find(root, detail=True)))

    def _listed(self, infos: Mapping[str, Any]) -> dict[str, Stat]:
        return {
            path: self._stat(path, info) if info.get("type") == "file" else self.stat(path)
            for path, info in infos.items()
            if not path.endswith("/") and info.get("type") != "directory"
        }

    def folders(self, root: str) -> list[str]:
        """Return the names of the folders in `root`, also of empty ones."""
        infos = self._request(root, lambda session: session.system.ls(root, detail=True))
        paths = (info["name"].strip("/") for info in infos if info["type"] == "directory")
        return [path.rpartition("/")[2] for path in paths if path != root.strip("/")]

    def _info(self, path: str) -> Any:
        return self._request(path, lambda session: session.system.info(path))

    def stat(self, path: str) -> Stat:
        return self._stat(path, self._info(path))

    def _stat(self, path: str, info: Mapping[str, Any]) -> Stat:
        info = {key.lower(): value for key, value in info.items()}
        if info.get("size") is None:
            label = without_secrets(self.url_of(path))
            raise ValueError(f"The server does not give the size of {label}. Download it first.")
        if isinstance(time := info.get("lastmodified"), datetime):
            # Some S3 servers list milliseconds, which a HEAD request cannot give.
            info["lastmodified"] = time.replace(microsecond=0)
        marks = tuple(str(info[key]) for key in _CHANGE_MARKS if info.get(key))
        return Stat(int(info["size"]), marks or ((f"crc {info['crc']}",) if "crc" in info else ()))

    def whole(self, path: str, size: int) -> bytes:
        """Return a file in one request, which asks for a byte more to see whether it has grown."""
        if not size:  # of which no range can be asked
            return b""
        data: bytes = self._request(path, lambda s: s.system.cat_file(path, start=0, end=size + 1))
        if len(data) != size:
            raise RuntimeError(
                f"{without_secrets(self.url_of(path))} changed after it was listed. Let the "
                "writer finish, then open it anew."
            )
        return data

    def span(self, path: str, start: int, stop: int, size: int) -> bytes | None:
        """Return a range of a file's bytes, or None if the server gives only whole files."""
        data: bytes | None = self._request(path, partial(self._span, path, start, stop, size))
        return data

    def _span(self, path: str, start: int, stop: int, size: int, session: _Session) -> Any:
        from fsspec.asyn import AsyncFileSystem

        system = session.system
        if self.url.startswith("http"):
            try:
                with system.open(path, size=size, block_size=1, cache_type="none") as stream:
                    stream.seek(start)
                    return stream.read(stop - start)
            except ValueError as error:
                if "range requests" in str(error):
                    return None
                raise
        if isinstance(system, AsyncFileSystem):
            return system.cat_file(path, start=start, end=stop)
        is_open, session.path = session.path == path, None
        if not is_open:
            # fsspec's default reads up to 50 MiB ahead, which is more than a rank may want in all.
            session.stream = system.open(path, "rb", block_size=1 << 16)
        session.stream.seek(start)
        data = session.stream.read(stop - start)
        session.path = path
        return data

    def download(self, path: str, size: int, consume: Callable[[IO[bytes]], None]) -> None:
        """Give `consume` a stream from the first byte on, and another if that one breaks."""

        def work(session: _Session) -> None:
            with session.system.open(path, size=size, block_size=0) as stream:
                consume(stream)

        self._request(path, work)
