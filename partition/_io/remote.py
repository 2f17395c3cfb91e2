"""Remote: a URL with its credentials. Every request about it, or what is below it, is made here."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, partial
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any, TypeVar

import fsspec

from partition._io.archives import repeated
from partition._io.credentials import QUERY, scrubbed, split_link, storable, without_secrets
from partition._io.failures import explained, retried
from partition._io.file import Stamp, changed
from partition._io.folders import Child
from partition._io.record import Record
from partition._io.spool import Spool

T = TypeVar("T")

_CHANGE_MARKS = (
    *("etag", "generation", "md5hash", "content-md5", "digest", "sha", "blob_id"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "updated", "created"),
)
# Their packages retry, and list a whole tree in one run of requests that is whole or fails.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "hf"}
# Their listings give a file the same marks as a look at that file alone does.
_LIST_ALIKE = {"s3", "hf", "zip"}


def split_url(url: str) -> tuple[str, str, str]:
    """Return what precedes the path that a URL or a chain of them names, that, and what follows.

    >>> split_url("simplecache::zip://*.csv::https://host/a.zip")
    ('simplecache::zip://', '*.csv', '::https://host/a.zip')
    """
    links = url.split("::")
    at = 0
    while at + 1 < len(links) and links[at].removesuffix("://").endswith("cache"):
        at += 1
    head, path, query = split_link(links[at])
    return "::".join([*links[:at], head]), path, "::".join([query, *links[at + 1 :]])


def is_web(url: str) -> bool:
    return split_url(url)[0].rpartition("::")[2].startswith(("http://", "https://"))


@dataclass
class _Session:
    """One thread's connection."""

    system: Any
    path: str
    # The file last read. One in an archive can only be continued, not entered in the middle.
    open_path: str | None = None
    stream: Any = None


@cache
def _restart_in_forks() -> None:
    """Older versions of fsspec have a fork wait for ever for its parent's thread."""
    from fsspec.asyn import reset_lock

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset_lock)


@dataclass(eq=False, repr=False)
class Remote(Record, stored_as="Remote"):
    """A file is named by its path from the URL on, and the URL's own by the empty name."""

    url: str
    storage: dict[str, Any]
    spool: Spool
    withheld: tuple[str, ...] = ()  # the credentials that a pickle has left out

    def __post_init__(self) -> None:
        self._sessions: dict[tuple[int, int], _Session] = {}

    def _pack(self) -> dict[str, object]:
        if get_spawning_popen() is not None:
            return super()._pack()
        url, storage, withheld = storable(self.url, self.storage)
        lacking = tuple(sorted(withheld.union(self.withheld)))
        return {"url": url, "storage": storage, "spool": self.spool, "withheld": lacking}

    def __deepcopy__(self, memo: object) -> "Remote":
        return self

    def url_of(self, name: str) -> str:
        if not name:
            return self.url
        head, path, tail = split_url(self.url)
        return head + (path.rstrip("/") + "/" if path else "") + name + tail

    def label_of(self, name: str) -> str:
        return without_secrets(self.url_of(name))

    def _session(self) -> _Session:
        key = os.getpid(), threading.get_ident()
        if key not in self._sessions:
            if QUERY in self.withheld:
                raise PermissionError(
                    f"{self.url} had a query, which a pickle does not keep, since it may be a "
                    "secret. Without it the URL could give other data. Open the full URL anew."
                )
            _restart_in_forks()
            options = _uncompressed(self.url, self.storage)
            connect = partial(fsspec.core.url_to_fs, self.url, **options)
            self._sessions[key] = _Session(*self._explaining("", partial(retried, connect)))
        return self._sessions[key]

    @cached_property
    def _protocols(self) -> set[str]:
        protocol = self._session().system.protocol
        return {protocol} if isinstance(protocol, str) else set(protocol)

    @cached_property
    def _repeated(self) -> set[str]:
        """The names that an archive holds twice, of which fsspec shows only the last."""
        system = self._session().system
        names = Counter(system.zip.namelist() if "zip" in self._protocols else ())
        names.update(system.tar.getnames() if "tar" in self._protocols else ())
        return {name for name, count in names.items() if count > 1}

    @property
    def is_object_store(self) -> bool:
        return bool(self._protocols & _OBJECT_STORES)

    @property
    def lists_alike(self) -> bool:
        return bool(self._protocols & _LIST_ALIKE)

    def _explaining(self, name: str, work: Callable[[], T]) -> T:
        try:
            return work()
        except MemoryError:
            raise
        except Exception as error:
            scrub = partial(scrubbed, url=self.url, storage=self.storage)
            note = (
                f" This source came from a pickle, which lacks {', '.join(self.withheld)}. Put "
                "the credentials in the environment, or make the source anew."
            )
            failure = explained(error, self.label_of(name), scrub, note if self.withheld else "")
        raise failure  # out here it has no context, in which the URL would show

    def _request(self, name: str, work: Callable[[Any, str], T], is_listing: bool = False) -> T:
        """Return what `work` gives for the file system and the path that it knows `name` by."""
        session = self._session()
        path = session.path
        if name:
            path = f"{path.rstrip('/')}/{name}" if path else name
        once = partial(work, session.system, path)
        # s3fs leaves a listing out of its own retries.
        retries = is_listing or not self.is_object_store
        return self._explaining(name, partial(retried, once) if retries else once)

    def forget(self) -> None:
        """Have the next look ask the server."""
        self._session().system.invalidate_cache()

    def reconnect(self) -> None:
        """Also have an archive in a chain of URLs opened anew."""
        self._sessions.pop((os.getpid(), threading.get_ident()), None)
        self.forget()

    def look(self, name: str) -> Stamp | None:
        """Return a file's stamp, or None for a folder."""
        info = self._request(name, lambda system, path: system.info(path))
        return None if info["type"] == "directory" else self._stamp(name, info)

    def children(self, below: str, at_any_depth: bool) -> list[Child]:
        """Return what is in a folder, by path from there on."""

        def work(system: Any, path: str) -> list[tuple[str, Any]]:
            if at_any_depth:
                infos = system.find(path, detail=True).items()
            else:
                infos = [(info["name"], info) for info in system.ls(path, detail=True)]
            if not infos and "ftp" in self._protocols and path not in system.dircache:
                raise ConnectionError("the folder could not be listed")  # which fsspec hides
            # Some file systems spell the folder's own path otherwise than they were asked.
            depth = len(path.strip("/").split("/")) if path.strip("/") else 0
            return [("/".join(found.lstrip("/").split("/")[depth:]), info) for found, info in infos]

        children: list[Child] = []
        for name, info in self._request(below.rstrip("/"), work, is_listing=True):
            if not name:  # the folder itself
                continue
            if name.endswith("/") or info.get("type") == "directory":
                stamp = None
            elif info.get("type") == "file":
                stamp = self._stamp(below + name, info)
            else:  # a link
                stamp = self.look(below + name)
            children.append((name.rstrip("/"), stamp is None, stamp))
        return children

    def _stamp(self, name: str, info: Mapping[str, Any]) -> Stamp:
        info = {key.lower(): value for key, value in info.items()}
        if info.get("name") in self._repeated:
            raise repeated(self.label_of(""), info["name"])
        if info.get("size") is None:
            raise ValueError(
                f"The server does not give the size of {self.label_of(name)}. Download it first."
            )
        if isinstance(time := info.get("lastmodified"), datetime):
            # Some S3 servers list milliseconds, which a HEAD request cannot give.
            info["lastmodified"] = time.replace(microsecond=0)
        marks = tuple(str(info[key]) for key in _CHANGE_MARKS if info.get(key))
        if not marks and "crc" in info:
            marks = (f"crc {info['crc']}",)
        return Stamp(int(info["size"]), marks)

    def whole(self, name: str, size: int) -> bytes:
        """Return a file in one request, which asks for a byte more to see whether it has grown."""
        if not size:  # of which no range can be asked
            return b""
        data: bytes = self._request(
            name, lambda system, path: system.cat_file(path, start=0, end=size + 1)
        )
        if len(data) != size:
            raise changed(self.label_of(name))
        return data

    def span(self, name: str, start: int, stop: int, size: int) -> bytes | None:
        """Return a range of a file's bytes, or None if the server gives only whole files."""
        data: bytes | None = self._request(name, partial(self._span, start, stop, size))
        return data

    def _span(self, start: int, stop: int, size: int, system: Any, path: str) -> Any:
        if self.url.startswith("http"):
            try:
                with system.open(path, size=size, block_size=1, cache_type="none") as stream:
                    stream.seek(start)
                    return stream.read(stop - start)
            except ValueError as error:
                if "range requests" in str(error):
                    return None
                raise
        if system.async_impl:
            return system.cat_file(path, start=start, end=stop)
        session = self._session()
        if session.open_path != path:
            # fsspec's default reads up to 50 MiB ahead, which is more than a rank may want in all.
            session.stream = system.open(path, "rb", block_size=1 << 16)
        session.open_path = None  # a stream that fails is not used again
        session.stream.seek(start)
        data = session.stream.read(stop - start)
        session.open_path = path
        return data

    def download(self, name: str, size: int, consume: Callable[[IO[bytes]], None]) -> None:
        """Give `consume` a stream from the first byte on, and another if that one breaks."""

        def work(system: Any, path: str) -> None:
            with system.open(path, size=size, block_size=0) as stream:
                consume(stream)

        self._request(name, work)


# What multiprocessing sends to a worker is never stored, so it keeps the credentials.
ForkingPickler.register(Remote, lambda remote: (Remote, tuple(Record._pack(remote).values())))


def _uncompressed(url: str, storage: Mapping[str, Any]) -> dict[str, object]:
    """Return options that ask for plain bytes: a range would count the compressed ones."""
    options = dict(storage)
    for position, link in enumerate(url.split("::")):
        scheme = link.partition("://")[0]
        if scheme in ("http", "https"):
            own = options
            if position or (scheme in options and "headers" not in options):
                own = options[scheme] = dict(options.get(scheme, {}))
            own["headers"] = {"Accept-Encoding": "identity", **(own.get("headers") or {})}
    return options
