"""Zip and tar archives. A member is read by its offset, so no handle is shared."""

import bz2
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from xopen import xopen

from partition._sources.files.folders import marks_of
from partition._sources.files.parts import Entry, Part
from partition._sources.files.patterns import Pattern, fixed_steps
from partition._sources.tables.files import File
from partition._sources.tables.text.stream import compression_of
from partition._sources.tables.zipped import (
    ZIP_ERRORS,
    data_offset,
    is_hidden,
    name_crc,
    name_of,
    obstacle,
    open_zip,
)

MAX_MEMBER_BYTES = 1 << 30
SUFFIX = r"(?i:\.(?:zip|tar|tgz|tbz2?|txz|tzst|tar\.(?:gz|bz2|xz|zstd?)))"
_PIECE = 1 << 20
_MOST_LINKS = 40
_UNREADABLE, _HAS_CRC = 255, 1  # methods


def is_archive(name: str) -> bool:
    return bool(re.search(SUFFIX + "$", name))


def is_readable(entry: Entry) -> bool:
    return entry.method != _UNREADABLE and max(entry.size, entry.stored) <= MAX_MEMBER_BYTES


def open_archive(file: File, inside: list[str], base: str) -> "Archive | None":
    """Return the archive, or None for another file. `inside` are steps that choose members."""
    with file.unchanged():
        head, is_named = file.read(0, 512), is_archive(file.label)
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            return Zip(file, inside, base)
        if head.startswith(b"version https://git-lfs"):
            raise ValueError(f"{file.label} is a Git LFS pointer. Run `git lfs pull`.")
        if is_named and file.label.lower().endswith(".zip"):
            return Zip(file, inside, base)
        tar = Tar(file, inside, base, compression_of(head))
        return tar if is_named or tar.head()[257:262] == b"ustar" else None


class Archive(Part):
    def __init__(self, file: File, inside: list[str], base: str) -> None:
        self.file, self.label, self.base = file, file.label, base
        fixed = fixed_steps(inside)
        self._root, self._pattern = "/".join([*fixed, ""]), Pattern(inside[len(fixed) :])
        self._obstacles: list[str] = []

    @abstractmethod
    def _members(self) -> dict[str, Entry | None]:
        """Return the entry of each path, or None for a folder. The last of a name counts."""

    def _unreadable(self, reason: str) -> Entry:
        if reason not in self._obstacles:
            self._obstacles.append(reason)
        return Entry(offset=self._obstacles.index(reason), method=_UNREADABLE)

    def _chosen(self, name: str, is_folder: bool = False) -> str | None:
        """Return a member's path among the rows, if it is one."""
        if name + "/" == self._root and not is_folder:
            return posixpath.basename(name)
        path = name[len(self._root) :]
        steps = path.split("/")
        if not name.startswith(self._root) or not path or any(map(is_hidden, steps)):
            return None
        return path if is_folder or self._pattern.matches(path) else None

    def entries(self, folders: set[str]) -> Iterator[tuple[str, Entry]]:
        with self.file.unchanged():
            members = self._members()
        for name, entry in members.items():
            folder = self._chosen(name if entry is None else posixpath.dirname(name), True)
            if folder and self._pattern.admits(folder.partition("/")[0], 0):
                folders.add(self.base + folder)
            if entry is not None and (path := self._chosen(name)):
                yield path, entry

    def _require_readable(self, path: str, entry: Entry) -> None:
        if entry.method == _UNREADABLE:
            reason = self._obstacles[entry.offset]
            raise ValueError(f"{self.label}: {path} {reason}. Unpack the archive first.")
        if (size := max(entry.size, entry.stored)) > MAX_MEMBER_BYTES:
            raise ValueError(
                f"{self.label}: {path} has {size:,} bytes, and the limit for a member is "
                f"{MAX_MEMBER_BYTES:,}. Unpack the archive, or leave it out with a glob."
            )

    def _verified(self, path: str, entry: Entry, data: bytes, has_crc: bool) -> bytes:
        if len(data) != entry.size:
            raise self.file.damaged("an archive", f"{path} has another size than its header says")
        if has_crc and zlib.crc32(data) != entry.crc:
            raise self.file.damaged("an archive", f"the checksum of {path} is wrong")
        return data

    def state(self, paths: Iterable[str]) -> Iterator[Any]:
        yield self.file.path, self._root, marks_of(self.file.seen, self.label)


def _normal(name: str) -> str:
    """Return a member's path as unpacking would have it."""
    return posixpath.normpath("/" + name).lstrip("/")


class Zip(Archive):
    def _members(self) -> dict[str, Entry | None]:
        members: dict[str, Entry | None] = {}
        with open_zip(self.file) as archive:
            for info in archive.infolist():
                name, reason = name_of(info), obstacle(info)
                sizes = info.file_size, info.header_offset, info.compress_size
                entry = Entry(*sizes, info.CRC, info.compress_type, name_crc(info))
                entry = self._unreadable(reason) if reason else entry
                members[_normal(name)] = None if name.endswith("/") else entry
        return members

    def read(self, path: str, entry: Entry) -> bytes:
        self._require_readable(path, entry)
        file = self.file
        with file.unchanged(), file.read_as(f"a zip archive, at {path}", ZIP_ERRORS):
            with file.open(reads_ahead=False) as stream:
                if file.blob is not None:  # one request for the header and the bytes
                    file.blob.prefetch(entry.offset, entry.offset + entry.stored + 1024)
                stream.seek(data_offset(stream, entry.offset, entry.name_crc))
                data = stream.read(entry.stored)
            return self._verified(path, entry, _inflated(data, entry), has_crc=True)


def _inflated(data: bytes, entry: Entry) -> bytes:
    """Stop one byte past the declared size. zipfile sets no bound for bzip2 and LZMA."""
    if entry.method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-15).decompress(data, entry.size + 1)
    if entry.method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(data, entry.size + 1)
    if entry.method == zipfile.ZIP_LZMA:  # an .lzma file, but for a version and the size
        alone = data[4:9] + b"\xff" * 8 + data[9:]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(alone, entry.size)
    return data


class _Forward:
    """A tar's bytes, which tarfile reads from the first to the last."""

    def __init__(self, file: File, source: IO[bytes], compression: str | None) -> None:
        self._file, self._source, self._compression = file, source, compression
        self._offset, self.last = 0, b""

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int) -> None:
        if offset < self._offset:
            raise tarfile.ReadError("a header leads backwards")
        if not self._compression:
            self._offset = self._source.seek(offset)
        while self._offset < offset and self.take(min(offset - self._offset, _PIECE)):
            pass

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 16 * _PIECE:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        self.last = self.take(size)
        return self.last

    def take(self, size: int) -> bytes:
        # Each library that xopen may choose has errors of its own.
        kind = self._compression
        with self._file.read_as(f"a .tar.{kind} archive", (Exception,)) if kind else nullcontext():
            data = self._source.read(size)
        self._offset += len(data)
        return data


class Tar(Archive):
    def __init__(self, file: File, inside: list[str], base: str, compression: str | None) -> None:
        super().__init__(file, inside, base)
        self._compression, self.is_forward_only = compression, compression is not None

    @contextmanager
    def _open(self, reads_ahead: bool = True) -> Iterator[_Forward]:
        file, kind = self.file, self._compression
        with (
            file.read_as("a tar archive", (tarfile.TarError,)),
            file.open(reads_ahead) as raw,
            xopen(raw, "rb", threads=0, format=kind) if kind else nullcontext(raw) as source,
        ):
            yield _Forward(file, source, kind)

    def head(self) -> bytes:
        with self._open() as stream:
            return stream.take(512)

    def _members(self) -> dict[str, Entry | None]:
        members: dict[str, Entry | None] = {}
        links: dict[str, str] = {}
        with self._open() as stream:
            archive: Any = tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
            while (info := archive.next()) is not None:
                archive.members.clear()
                name = _normal(info.name)
                links.pop(name, None)
                if info.issym():
                    links[name] = _normal(posixpath.join(posixpath.dirname(name), info.linkname))
                elif info.islnk():
                    members[name] = members.get(_normal(info.linkname)) or self._dangling()
                elif info.isdir() or info.isreg():
                    members[name] = None if info.isdir() else self._entry(name, info, stream)
            _require_end(stream)
            self.inflated_size = stream.tell()
        for name, target in links.items():
            for _ in range(_MOST_LINKS):
                target = links.get(target, target)
            members[name] = members.get(target) or self._dangling()
        return members

    def _dangling(self) -> Entry:
        return self._unreadable("is a link to something that is no file of the archive")

    def _entry(self, name: str, info: tarfile.TarInfo, stream: _Forward) -> Entry:
        if info.size < 0:
            raise tarfile.ReadError(f"{name} has a negative size")
        if info.issparse():
            return self._unreadable("is a sparse file")
        entry = Entry(info.size, info.offset_data)
        if self.is_forward_only and (path := self._chosen(name)):
            self._require_readable(path, entry)  # passing over it would inflate it
        # A tar has no checksums. One taken now shows a later change at no cost in requests.
        if not self.file.is_local and info.size <= _PIECE:
            return entry._replace(crc=zlib.crc32(stream.take(info.size)), method=_HAS_CRC)
        return entry

    def read(self, path: str, entry: Entry) -> bytes:
        [data] = self.read_each([(path, entry)])
        return data

    def read_each(self, wanted: Iterable[tuple[str, Entry]]) -> Generator[bytes, None, None]:
        last, data, is_sure = None, b"", True
        with self.file.unchanged(), self._open(reads_ahead=self.is_forward_only) as stream:
            for path, entry in wanted:
                self._require_readable(path, entry)
                if entry != last:  # links share their target's bytes
                    stream.seek(entry.offset)
                    has_crc = entry.method == _HAS_CRC
                    data = self._verified(path, entry, stream.take(entry.size), has_crc)
                    last, is_sure = entry, is_sure and has_crc
                yield data
        if not (is_sure or self.file.is_local):
            self.file.verify()


def _require_end(stream: _Forward) -> None:
    """tarfile takes a header that is cut short or damaged for the end of the archive."""
    if stream.last != bytes(512):
        is_cut = len(stream.last) < 512
        raise tarfile.ReadError(
            f"{'it breaks off' if is_cut else 'a header is damaged'} at byte {stream.tell():,}"
        )
    while data := stream.take(_PIECE):  # which also has the compressor's checksum compared
        if data.strip(b"\0"):
            raise tarfile.ReadError("more follows its end, as when archives are joined with cat")
