"""A text file as a stream of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.files import File
from partition._sources.tables.text import charset

_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "zstd": (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda stream: pa.CompressedInputStream(stream, "zstd"),
    ),
}


class Cursor:
    """Reads forwards. Offsets count bytes of the decoded stream."""

    def __init__(self, stream: Any, encoding: str | None, is_seekable: bool) -> None:
        self._stream, self._is_seekable = stream, is_seekable
        recode = encoding not in (None, charset.UTF8)
        self._decoder = codecs.getincrementaldecoder(str(encoding))() if recode else None
        self._decoded = bytearray()
        self._offset = 0

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end."""
        if self._decoder is None:
            data: bytes = self._stream.read(size)
        else:
            while len(self._decoded) < size:
                raw = self._stream.read(1 << 16)
                self._decoded += self._decoder.decode(raw, final=not raw).encode()
                if not raw:
                    break
            data = bytes(self._decoded[:size])
            del self._decoded[:size]
        self._offset += len(data)
        return data

    def skip_to(self, offset: int) -> None:
        if self._is_seekable:
            self._offset = self._stream.seek(offset)
        while self._offset < offset and self.read(min(offset - self._offset, 1 << 20)):
            pass


class Text:
    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self.label = file, file.label
        first = file.read(0, 16)
        found = (name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, first))
        self.compression = next(found, None)
        self._declared: str | None = None
        self._is_legacy = False
        self._declared = charset.declared(self.read(0, 4096), encoding)
        head = self.read(0, 4096)
        self.start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        if len(head) < 4096 and not head[self.start :].strip():
            raise ValueError(f"{file.label} is empty. Write it again, or leave it out.")
        charset.Charset(first_zero=charset.Charset.of(head).first_zero).settle(self.label, True)

    @property
    def encoding(self) -> str:
        return self._declared or (charset.LEGACY if self._is_legacy else charset.UTF8)

    @property
    def is_seekable(self) -> bool:
        """Whether offsets in the stream are offsets in the file."""
        return self.compression is None and self._declared in (None, charset.UTF8)

    @contextmanager
    def open(self, offset: int) -> Iterator[Cursor]:
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(self.file.open())
                if self.compression:
                    stream = stack.enter_context(_COMPRESSIONS[self.compression][1](stream))
                cursor = Cursor(stream, self._declared, self.is_seekable)
                cursor.skip_to(offset)
                yield cursor
        except UnicodeError as error:
            raise ValueError(
                f"{self.label} is not valid {self.encoding}: {error}. If it is truncated, copy "
                "it again; otherwise pass its encoding=."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not self.compression or getattr(error, "errno", None):
                raise
            raise self.file.damaged(self.compression, error) from error

    def read(self, offset: int, size: int) -> bytes:
        with self.open(offset) as cursor:
            return cursor.read(size)

    def chunks(self, offset: int, size: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield the stream from `offset` on, in pieces with their offsets."""
        with self.open(offset) as cursor:
            while data := cursor.read(size or limits.BLOCK_BYTES):
                yield offset, data
                offset += len(data)

    def next_line(self, offset: int) -> int:
        """Return the first offset after `offset` that follows a line feed, or the file's size."""
        for at, data in self.chunks(offset, 1 << 16):
            if (found := data.find(b"\n")) >= 0:
                return at + found + 1
        return self.file.size

    def settle(self, evidence: charset.Charset) -> None:
        """Decide the encoding from the whole file."""
        if not self._is_legacy:
            self._is_legacy = evidence.settle(self.label, self._declared is not None)

    def utf8(self, data: bytes) -> bytes:
        return data.decode(charset.LEGACY).encode() if self._is_legacy else data

    def decisions(self) -> dict[str, Any]:
        compression = {"compression": self.compression} if self.compression else {}
        return {"encoding": self.encoding, **compression}
