"""Which folders and archives a path, glob, URL or list stands for."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from posixpath import basename, dirname
from typing import NamedTuple

from partition._io import File, Folder, compression_of, find
from partition._io.archives import Archive
from partition._io.containers import Address, Container, Member
from partition._io.credentials import is_url, without_secrets
from partition._io.failures import NO_LISTINGS
from partition._io.finding import disk_path, is_on_disk, spelled_out
from partition._io.folders import DiskFolder
from partition._io.patterns import in_any_case, spells_out_case, steps_of
from partition._io.remote_files import NamedUrl, RemoteFile
from partition._io.tars import Tar
from partition._io.zips import Zip
from partition._sources.file_names import (
    CHOOSE,
    is_aside,
    is_metadata,
    refuse_copies,
    refuse_splits,
    splits_among,
)

_ARCHIVES = (
    *(".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
    *(".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.zstd"),
)
_INTO_ARCHIVE = re.compile(rf"(?i)({'|'.join(map(re.escape, _ARCHIVES))})(?=[/\\])")
_ZIPS_IN_THE_MAKING = (".npz", ".pt", ".pth", ".xlsx", ".docx", ".pptx", ".epub")
# What the tools that write shards put beside them.
_SIDECAR = re.compile(r"(?i)[^.]*|.*\.(json|idx|index|txt|csv|tsv|parquet|ya?ml|sha\d*|md5|log)")
_MOST_OWN_SIDECARS = 4  # that belong to no one shard
_WEB_PAGE = re.compile(rb"(?i)\s*<(!doctype html|html)")


class Listed(NamedTuple):
    container: Container
    members: Iterable[Member]
    base: str = ""  # what goes before its members' paths: the folder in which an archive lies


class Discovery:
    """An iterable of all that is listed. One's members must be gone through before the next."""

    def __init__(
        self, typed: Sequence[str], storage: Mapping[str, object] | None, keep_last: bool
    ) -> None:
        self._locations = list(dict.fromkeys(spelled_out(typed)))
        self._storage = storage
        self._keep_last = keep_last
        self.folders: set[str] = set()  # also those that hold no file
        self.looks_inside = False  # whether a path goes on into an archive

    def __iter__(self) -> Iterator[Listed]:
        outers, insides = zip(*map(_split, self._locations), strict=True)
        if not spells_out_case(self._locations):
            insides = tuple(map(in_any_case, insides))
        self.looks_inside = any(insides)
        named: list[tuple[File, list[str]]] = []
        for found, inside in zip(find(outers, self._storage), insides, strict=True):
            if isinstance(found, File):
                named.append((found, inside))
            else:
                yield from self._folder(found, inside)
        yield from self._named(named)

    def _folder(self, folder: Folder, inside: list[str]) -> Iterator[Listed]:
        """Yield the archives in a folder of shards, and any other folder as it is."""
        walk = folder.walk()
        seen = {}
        shards = []
        for path, stamp in walk:
            seen[path] = stamp
            if not (is_archive(path) or _is_sidecar(basename(path))):
                break
        else:
            shards = _shards(list(seen), folder.label)
        for path in shards:
            archive = _open_archive(folder.file(path, seen[path]), inside)
            assert archive is not None
            yield self._archive(archive, path)
        if not shards:
            found = chain(seen.items(), walk)
            yield Listed(folder, ((path, folder.address(stamp)) for path, stamp in found))
            self.folders |= folder.entered - {""}
        folder.entered = set()

    def _archive(self, archive: Archive, path: str) -> Listed:
        base = path[: path.rfind("/") + 1]
        folders: set[str] = set()

        def members() -> Iterator[Member]:
            yield from archive.members(folders, self._keep_last)
            self.folders.update(base + folder for folder in folders)

        return Listed(archive, members(), base)

    def _named(self, named: list[tuple[File, list[str]]]) -> Iterator[Listed]:
        """Yield what was named file by file. Paths begin below the folder that all are in."""
        paths = below_common_folder([_place(file) for file, _ in named])
        on_disk: dict[str, File] = {}
        urls = []
        for (file, inside), path in zip(named, paths, strict=True):
            # Looking into each of many files would read them before they are taken.
            may_be_archive = is_archive(file.label) or (
                len(named) == 1 and not file.label.lower().endswith(_ZIPS_IN_THE_MAKING)
            )
            if may_be_archive and (archive := _open_archive(file, inside)):
                yield self._archive(archive, path)
            elif isinstance(file, RemoteFile):
                urls.append(Listed(NamedUrl(file), [(path, Address(file.size))]))
            else:
                on_disk[path] = file
        if on_disk:
            path, file = next(iter(on_disk.items()))
            folder = DiskFolder.at(_place(file).removesuffix(path))
            yield Listed(folder, ((path, Address()) for path in on_disk))
        yield from urls


def root_of(container: Container) -> str | None:
    """Return where the members' paths begin, with a last slash, or None for a lone URL."""
    if isinstance(container, Archive):
        return "/".join([container.file.path, *container.root_steps(), ""])
    return container.real("").rstrip("/") + "/" if isinstance(container, Folder) else None


def own_name(container: Container) -> str:
    """Return the name of the folder that was given, or of the archive without its extension."""
    if isinstance(container, Archive):
        return basename("/".join([_stem(_place(container.file)), *container.root_steps()]))
    if isinstance(container, DiskFolder):  # by the link's name, if it is one
        return os.path.basename(os.path.abspath(container.root))
    return basename(without_secrets(root_of(container) or "").rstrip("/"))


def is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVES)


def _is_sidecar(name: str) -> bool:
    return bool(_SIDECAR.fullmatch(name)) or is_aside(name)


def _shards(paths: list[str], label: str) -> list[str]:
    """Return the archives, if the other files only describe them."""
    if not (shards := sorted(filter(is_archive, paths))):
        return []
    stems = set(map(_stem, shards))
    folders = {"", *map(dirname, shards)}
    others = [
        path
        for path in paths
        if not is_aside(basename(path))
        and stems.isdisjoint(path[: mark.start()] for mark in re.finditer(r"[._-]", path))
    ]
    may_be_samples = len(others) > _MOST_OWN_SIDECARS or any(
        not is_metadata(path)
        and (dirname(path) not in folders or os.path.splitext(path)[1].lower() in ("", ".txt"))
        for path in others
    )
    if may_be_samples:
        return []
    refuse_copies(shards, _stem, label)
    refuse_splits(splits_among(shards), label, CHOOSE)
    return shards


def _stem(archive: str) -> str:
    return _INTO_ARCHIVE.split(archive + "/")[0]


def _open_archive(file: File, inside: list[str]) -> Archive | None:
    """Return the archive, or None for another file."""
    with file.unchanged():
        head = file.read(0, 512)
        if head.startswith(b"version https://git-lfs"):
            raise ValueError(f"{file.label} is a Git LFS pointer. Run `git lfs pull`.")
        if head.startswith((b"7z\xbc\xaf", b"Rar!\x1a\x07")):
            raise ValueError(f"{file.label} is a 7z or RAR archive. Unpack it first.")
        is_page = file.label.startswith(("http://", "https://")) and _WEB_PAGE.match(head)
        if is_page and not file.label.lower().endswith((".html", ".htm")):
            raise ValueError(f"{file.label} is a web page. {NO_LISTINGS}")
        if head.startswith((b"PK\3\4", b"PK\5\6")) or file.label.lower().endswith(".zip"):
            return Zip(file, inside)
        tar = Tar(file, inside, compression=compression_of(head))
        return tar if is_archive(file.label) or tar.has_mark() else None


def below_common_folder(places: list[str]) -> list[str]:
    """Return each path without the folders that all begin with.

    >>> below_common_folder(["/data/cat/1.jpg", "/data/cow/1.jpg"])
    ['cat/1.jpg', 'cow/1.jpg']
    """
    start = os.path.commonprefix(places).rfind("/") + 1  # noqa: RUF071
    return [place[start:] for place in places]


def _place(file: File) -> str:
    if file.is_local:
        return os.path.abspath(file.path).replace(os.sep, "/")
    return file.label.partition("::")[0] if file.label.startswith(("zip:", "tar:")) else file.label


def _split(location: str) -> tuple[str, list[str]]:
    """Part a path that goes on into an archive.

    >>> _split("https://host/a.zip/train/*/*.jpg?key=1")
    ('https://host/a.zip?key=1', ['train', '*', '*.jpg'])
    """
    if is_on_disk(location) or "::" in location:
        return location, []
    is_web = location.startswith(("http://", "https://"))
    path, mark, query = location.partition("?") if is_web else (location, "", "")
    start = path.find("/", path.index("://") + 3) if is_url(location) else 0  # past the host
    for found in _INTO_ARCHIVE.finditer(path, max(start, 0)):
        outer = path[: found.end()]
        if is_url(outer) or not os.path.isdir(disk_path(outer)):
            return outer + mark + query, steps_of(path[found.end() :])
    return location, []
