"""Files that lie loose in a folder, here or behind a URL."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from partition._sources.files.parts import Entry, Part
from partition._sources.files.patterns import Pattern
from partition._sources.tables.files import File, verify_all
from partition._sources.tables.remote.credentials import without_secrets
from partition._sources.tables.remote.location import Remote, Stat
from partition._sources.tables.remote.spool import Spool
from partition._sources.tables.zipped import is_hidden

_BLANK = Entry()


class LocalFolder(Part):
    """Listing looks at no file, which on a network disk would take a request each."""

    def __init__(self, root: str, pattern: Pattern, names: list[str] | None = None) -> None:
        self.label, self._root = root or ".", os.path.join(os.getcwd(), root)
        self._pattern, self._names = pattern, names

    def entries(self, folders: set[str]) -> Iterable[tuple[str, Entry]]:
        names, self._names = self._names, None
        found = self._walk("", (), folders) if names is None else names
        return ((path, _BLANK) for path in found)

    def _walk(self, below: str, above: tuple[str, ...], folders: set[str]) -> Iterator[str]:
        folder, inner = os.path.join(self._root, below), []
        if (real := os.path.realpath(folder)) in above:  # a link to a folder above it
            return
        if len(above) == 1:
            folders.add(below[:-1])
        # os.walk would pass over an unreadable folder in silence, and its rows with it.
        with os.scandir(folder) as items:
            for item in items:
                if is_hidden(item.name) or not self._pattern.admits(item.name, len(above)):
                    continue
                if item.is_dir():
                    inner.append(f"{below}{item.name}/")
                # A broken link is a row that fails, not one that vanishes.
                elif (item.is_file() or not os.path.exists(item.path)) and self._pattern.matches(
                    path := below + item.name
                ):
                    yield path
        for path in inner:
            yield from self._walk(path, (*above, real), folders)

    def file(self, path: str, spool: Spool) -> File:
        shown = path if self.label == "." else os.path.join(self.label, path)
        found = File.local(os.path.join(self._root, path))
        return File(found.path, found.size, found.marks, shown)

    def read(self, path: str, entry: Entry) -> bytes:
        with open(os.path.join(self._root, path), "rb", buffering=0) as stream:
            before, data = os.fstat(stream.fileno()), stream.read()
            if os.fstat(stream.fileno()).st_mtime_ns != before.st_mtime_ns:
                raise self.file(path, Spool()).changed()
        return data

    def _marks(self, path: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(os.path.join(self._root, path))
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def size(self, path: str, entry: Entry) -> int | None:
        return marks[0] if (marks := self._marks(path)) else None

    def state(self, paths: Iterable[str]) -> Iterator[Any]:
        yield os.path.abspath(self._root)
        yield from map(self._marks, paths)


class RemoteFolder(Part):
    def __init__(self, remote: Remote, root: str, found: Mapping[str, Stat], pattern: Pattern):
        self._remote, self._root, self._pattern = remote, root, pattern
        self.label = without_secrets(
            remote.url_of(root) if remote.kind != "pattern" else remote.url
        )
        # Some file systems begin their paths with a slash, whatever they were asked for.
        slash = "/" if next(iter(found), "").startswith("/") else ""
        self._prefix = slash + f"{root.strip('/')}/".lstrip("/")
        self._found = {path[len(self._prefix) :]: stat for path, stat in found.items()}

    def entries(self, folders: set[str]) -> Iterator[tuple[str, Entry]]:
        if any("/" in path for path in self._found):
            names = self._remote.folders(self._root)
            folders.update(n for n in names if not is_hidden(n) and self._pattern.admits(n, 0))
        for path, stat in self._found.items():
            if not any(map(is_hidden, path.split("/"))):
                yield path, Entry(stat.size)

    def drop_listing(self) -> None:
        """Free the objects that each file has here, and in fsspec's cache."""
        if len(self._found) > 10_000:
            self._remote.forget()
        self._found = {}

    def file(self, path: str, spool: Spool) -> File:
        return File.remote(self._remote, self._prefix + path, self._found[path], spool)

    def read(self, path: str, entry: Entry) -> bytes:
        return self._remote.whole(self._prefix + path, entry.size)

    def state(self, paths: Iterable[str]) -> Iterator[Any]:
        self._remote.forget()
        now = self._remote.listing()
        yield self._remote.url
        for path in paths:
            stat = now.get(self._prefix + path)
            yield stat and marks_of(stat, f"{self.label}: {path}")


class RemoteFiles(Part):
    """Files that each have a URL of their own, and so perhaps credentials of their own."""

    def __init__(self, label: str, files: dict[str, File]) -> None:
        self.label, self._files = label, files

    def entries(self, folders: set[str]) -> Iterable[tuple[str, Entry]]:
        return [(path, Entry(file.size)) for path, file in self._files.items()]

    def read(self, path: str, entry: Entry) -> bytes:
        blob = self._files[path].blob
        assert blob is not None
        return blob.remote.whole(blob.path, blob.size)

    def state(self, paths: Iterable[str]) -> Iterable[Any]:
        verify_all(self._files.values())
        return [(file.path, marks_of(file.seen, file.label)) for file in self._files.values()]


def marks_of(stat: Stat, label: str) -> tuple[int, tuple[str, ...]]:
    if not stat.marks:
        raise ValueError(
            f"{label} has no ETag or time that would show a change, so it cannot be cached. "
            "Download it first."
        )
    return stat.size, stat.marks
