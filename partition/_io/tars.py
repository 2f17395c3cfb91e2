"""Tar archives, plain or compressed."""

import posixpath
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, Any

from xopen import xopen

from partition._io.archives import Archive, repeated, unpacked_path
from partition._io.containers import Address, Member
from partition._io.file import File

_PIECE = 1 << 20
_MOST_LINKS = 40
_HAS_CRC = 1  # as a method


class _Forward:
    """A tar's bytes, which tarfile reads from the first to the last."""

    def __init__(self, file: File, source: IO[bytes], compression: str | None) -> None:
        self._file = file
        self._source = source
        self._compression = compression
        self._offset = 0
        self.last = b""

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


@dataclass(eq=False, repr=False)
class Tar(Archive, stored_as="Tar"):
    compression: str | None = None
    inflated_size: int = 0

    @contextmanager
    def _open(self, reads_ahead: bool = True) -> Iterator[_Forward]:
        kind = self.compression
        with (
            self.file.read_as("a tar archive", (tarfile.TarError,)),
            self.file.open(reads_ahead) as raw,
            xopen(raw, "rb", threads=0, format=kind) if kind else nullcontext(raw) as source,
        ):
            yield _Forward(self.file, source, kind)

    def has_mark(self) -> bool:
        with self._open() as stream:
            return stream.take(512)[257:262] == b"ustar"

    def _directory(self, is_once: Callable[[str], object]) -> dict[str, Address | None]:
        found: dict[str, Address | None] = {}
        links: dict[str, str] = {}
        with self._open() as stream:
            archive: Any = tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
            while (info := archive.next()) is not None:
                archive.members.clear()
                path = unpacked_path(info.name)
                links.pop(path, None)
                if info.issym():
                    target = posixpath.join(posixpath.dirname(path), info.linkname)
                    links[path] = unpacked_path(target)
                elif info.isdir():
                    found[path] = None
                elif info.islnk() or info.isreg():
                    if info.islnk():  # as tar writes a file that it is given twice
                        address = found.get(unpacked_path(info.linkname)) or self._dangling()
                    else:
                        address = self._address(path, info, stream)
                    if found.get(path) not in (None, address) and is_once(path):
                        raise repeated(self.label, path)
                    found[path] = address
            _require_end(stream)
            self.inflated_size = stream.tell() if self.compression else 0
        for path, target in links.items():
            for _ in range(_MOST_LINKS):
                target = links.get(target, target)
            found[path] = found.get(target) or self._dangling()
        return found

    def _dangling(self) -> Address:
        return self._unreadable("is a link to something that is no file of the archive")

    def _address(self, path: str, info: tarfile.TarInfo, stream: _Forward) -> Address:
        if info.size < 0:
            raise tarfile.ReadError(f"{path} has a negative size")
        if info.issparse():
            return self._unreadable("is a sparse file")
        address = Address(info.size, info.offset_data)
        if self.compression and (name := self._chosen(path)):
            self._require_readable(name, address)  # passing over it would inflate it
        # A tar has no checksums. One taken now shows a later change at no cost in requests.
        if not self.file.is_local and info.size <= _PIECE:
            return address._replace(crc=zlib.crc32(stream.take(info.size)), method=_HAS_CRC)
        return address

    def read(self, name: str, address: Address) -> bytes:
        [data] = self.read_each([(name, address)])
        return data

    def read_each(self, members: Iterable[Member]) -> Generator[bytes, None, None]:
        last = None
        data = b""
        is_sure = True
        with self.file.unchanged(), self._open(reads_ahead=bool(self.compression)) as stream:
            for name, address in members:
                self._require_readable(name, address)
                if address != last:  # links share their target's bytes
                    stream.seek(address.offset)
                    has_crc = address.method == _HAS_CRC
                    data = self._verified(name, address, stream.take(address.size), has_crc)
                    last = address
                    is_sure &= has_crc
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
