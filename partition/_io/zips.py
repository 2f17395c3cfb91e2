"""Zip archives, and a member of one as a file."""

import bz2
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from partition._io.archives import Archive, repeated, unpacked_path
from partition._io.containers import Address
from partition._io.file import File

ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, NotImplementedError, UnicodeDecodeError),
)
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_END_BYTES = 22 + 0xFFFF  # the last record, with the longest comment


@contextmanager
def open_zip(file: File) -> Iterator[zipfile.ZipFile]:
    with (
        file.read_as("a zip archive", ZIP_ERRORS),
        file.open() as stream,
        zipfile.ZipFile(stream) as archive,
    ):
        _require_whole(archive.infolist(), stream)
        yield archive


def _require_whole(members: list[zipfile.ZipInfo], stream: IO[bytes]) -> None:
    """zipfile passes in silence over the members behind a damaged one in the directory."""
    stream.seek(max(0, stream.seek(0, 2) - _END_BYTES))
    tail = stream.read()
    [count] = struct.unpack_from("<H", tail, tail.rfind(b"PK\5\6", 0, len(tail) - 18) + 10)
    if count not in (len(members) & 0xFFFF, 0xFFFF):
        raise zipfile.BadZipFile(f"its directory lists {len(members)} of {count} members")
    if any(member.header_offset < 0 for member in members):
        raise zipfile.BadZipFile("its beginning is missing")


def name_of(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/")  # as PowerShell has written them
    try:  # macOS writes UTF-8 and does not say so
        return name if member.flag_bits & 0x800 else name.encode("cp437").decode()
    except UnicodeError:
        return name


def name_crc(member: zipfile.ZipInfo) -> int:
    encoding = "utf-8" if member.flag_bits & 0x800 else "cp437"
    return zlib.crc32(member.orig_filename.encode(encoding).replace(b"\\", b"/"))


def data_offset(stream: IO[bytes], header_offset: int, name: int) -> int:
    """Return where a member's bytes begin, which only the header before them can tell.

    `name` is its `name_crc`. The directory has no checksum, and a name decides a label.
    """
    stream.seek(header_offset)
    mark, name_size, extra_size = struct.unpack("<4s22xHH", stream.read(30))
    if mark != b"PK\3\4" or zlib.crc32(stream.read(name_size).replace(b"\\", b"/")) != name:
        raise zipfile.BadZipFile("a member is not where the directory says")
    return int(header_offset + 30 + name_size + extra_size)


def obstacle(member: zipfile.ZipInfo) -> str | None:
    """Return why a member cannot be read, if so."""
    if member.flag_bits & 1:
        return "is encrypted"
    if member.external_attr >> 28 == 0o12:
        return "is a symbolic link"
    if member.compress_type not in _METHODS:
        return "is compressed by a method that Python lacks, such as Deflate64"
    return None


def members_by_path(
    archive: zipfile.ZipFile, label: str, matters: Callable[[str], object]
) -> dict[str, zipfile.ZipInfo]:
    """Return the members. Two with one path that `matters` must have the same content."""
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        path = unpacked_path(name_of(member))
        first = members.setdefault(path, member)
        if (first.CRC, first.file_size) != (member.CRC, member.file_size) and matters(path):
            raise repeated(label, path)
        members[path] = member
    return members


@dataclass(eq=False, repr=False, kw_only=True)
class ZipMember(File, stored_as="ZipMember"):
    """It can only be read forwards, and changes when its archive does."""

    archive: File
    member: str

    @property
    def path(self) -> str:
        return self.archive.path

    @property
    def outermost(self) -> File:
        return self.archive

    @property
    def is_unconfirmed(self) -> bool:
        return self.archive.is_unconfirmed

    def verify(self) -> None:
        self.archive.verify()

    @contextmanager
    def open(self, reads_ahead: bool = True) -> Iterator[IO[bytes]]:
        with open_zip(self.archive) as archive, archive.open(self.member) as stream:
            yield stream


@dataclass(eq=False, repr=False)
class Zip(Archive, stored_as="Zip"):
    """zipfile only lists it: to read by its means, each process would hold an object a member."""

    def _directory(self, is_once: Callable[[str], object]) -> dict[str, Address | None]:
        with open_zip(self.file) as archive:
            members = members_by_path(archive, self.label, is_once)
        return {path: self._address(member) for path, member in members.items()}

    def _address(self, member: zipfile.ZipInfo) -> Address | None:
        if name_of(member).endswith("/"):
            return None
        if reason := obstacle(member):
            return self._unreadable(reason)
        sizes = member.file_size, member.header_offset, member.compress_size
        return Address(*sizes, member.CRC, member.compress_type, name_crc(member))

    def read(self, name: str, address: Address) -> bytes:
        self._require_readable(name, address)
        file = self.file
        with file.unchanged(), file.read_as(f"a zip archive, at {name}", ZIP_ERRORS):
            # One request for the header and the bytes.
            file.prefetch(address.offset, address.offset + address.stored + 1024)
            with file.open(reads_ahead=False) as stream:
                stream.seek(data_offset(stream, address.offset, address.name_crc))
                data = stream.read(address.stored)
            return self._verified(name, address, _inflated(data, address), has_crc=True)


def _inflated(data: bytes, address: Address) -> bytes:
    """Stop one byte past the declared size. zipfile sets no bound for bzip2 and LZMA."""
    if address.method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-15).decompress(data, address.size + 1)
    if address.method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(data, address.size + 1)
    if address.method == zipfile.ZIP_LZMA:  # an .lzma file, but for a version and the size
        alone = data[4:9] + b"\xff" * 8 + data[9:]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(alone, address.size)
    return data
