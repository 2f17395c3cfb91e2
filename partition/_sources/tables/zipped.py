"""Zip archives: what one holds, and the one table in it as a file."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from partition._sources.tables.files import File
from partition._sources.tables.names import brief
from partition._sources.tables.remote.location import Stat
from partition._sources.tables.selection import FORMAT_OF, LAST_RESORT, is_note, suffix

ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, NotImplementedError, UnicodeDecodeError),
)
METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_END_BYTES = 22 + 0xFFFF  # the last record, with the longest comment
_HIDDEN_NAMES = {"__MACOSX", "Thumbs.db", "desktop.ini"}


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is one that an operating system keeps out of sight."""
    return (name[:1] == "." and name not in (".", "..")) or name in _HIDDEN_NAMES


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
    if member.compress_type not in METHODS:
        return "is compressed by a method that Python lacks, such as Deflate64"
    return None


@dataclass(frozen=True, kw_only=True)
class Zipped(File):
    """A member, with its own `size` and `label`. It changes when its archive does."""

    archive: File = field(repr=False)
    member: str

    @property
    def seen(self) -> Stat:
        return self.archive.seen

    @property
    def is_mappable(self) -> bool:
        return False

    @contextmanager
    def open(self, reads_ahead: bool = True) -> Iterator[IO[bytes]]:
        with open_zip(self.archive) as archive, archive.open(self.member) as stream:
            yield stream


def table_in(file: File, format: str | None) -> Zipped | None:
    """Return the one table in a zip, or None if it is an `.npz` file."""
    with open_zip(file) as archive:
        members = {name_of(member): member for member in archive.infolist()}
    names = [n for n in members if not n.endswith("/") and not any(map(is_hidden, n.split("/")))]
    is_npz = all(name.endswith(".npy") for name in names) and suffix(file.label) != ".zip"
    if names and is_npz and format in (None, "npz"):
        return None
    if any(name.endswith("/data.pkl") for name in names):
        raise ValueError(f"{file.label} is a zip archive that torch.save wrote. Pass format='pt'.")
    data = [name for name in names if not is_note(name.rpartition("/")[2])]
    if len(data) != 1 or isinstance(file, Zipped):
        if format == "npz" and data:
            return None
        tables = [name for name in data if suffix(name) in FORMAT_OF | LAST_RESORT]
        choice = f"pass 'zip://{tables[0]}::{file.label}', or a glob so" if tables else "unpack it"
        raise ValueError(
            f"{file.label} is a zip archive that holds {brief(data)}, not one table. To choose "
            f"a table, {choice}. To have one sample a member, pass it to partition.Files."
        )
    member, label = members[data[0]], f"{file.label}/{data[0]}"
    if reason := obstacle(member):
        raise ValueError(f"{label} {reason}. Unpack it first.")
    place = file.path, member.file_size, file.marks, label, file.blob, file.hive
    zipped = Zipped(*place, archive=file, member=member.filename)
    if not zipped.size:
        raise zipped.empty()
    return zipped
