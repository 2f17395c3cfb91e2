"""A text file as a stream of UTF-8, whatever its compression and encoding."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
from xopen import xopen

from partition._io import File, compression_of
from partition._sources.tables import limits
from partition._sources.tables.infer.encoding import UTF8, WESTERN, wide_encoding
from partition._sources.tables.infer.other_files import refuse_other_file


class Text:
    """Offsets count the bytes of the stream, in which any encoding known at the top is UTF-8."""

    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self.label = file, file.label
        self.compression = compression_of(file.read(0, 16))
        self.declared: str | None = None
        # Shows only when the whole file has been seen. It leaves the offsets as they are.
        self.is_western = False
        head = self.read(0, 4096)
        if self.compression:
            refuse_other_file(self.label, head)
        if encoding := encoding or wide_encoding(head):
            self.declared = codecs.lookup(encoding).name.removesuffix("-sig")
            head = self.read(0, 4096)
        self.start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        if len(head) < 4096 and not head[self.start :].strip():
            raise file.empty()
        if 0 in head:
            raise self.zero_byte(line_of(head, head.find(0)))

    @property
    def encoding(self) -> str:
        return self.declared or (WESTERN if self.is_western else UTF8)

    @property
    def is_seekable(self) -> bool:
        """Whether offsets in the stream are offsets in the file."""
        return self.compression is None and self.declared in (None, UTF8)

    @contextmanager
    def open(self, offset: int) -> Iterator["ForwardReader"]:
        with self.file.open() as raw:
            source = (
                xopen(raw, "rb", threads=0, format=self.compression) if self.compression else raw
            )
            with source:
                stream = ForwardReader(self, source)
                stream.skip_to(offset)
                yield stream

    def read(self, offset: int, size: int) -> bytes:
        with self.open(offset) as stream:
            return stream.read(size)

    def pieces(self, offset: int, size: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield the stream from `offset` on, in pieces with their offsets."""
        with self.open(offset) as stream:
            while data := stream.read(size or limits.BLOCK_BYTES):
                yield offset, data
                offset += len(data)

    def next_line(self, offset: int) -> int:
        """Return the first offset after `offset` that follows a line feed, or the file's size."""
        for at, data in self.pieces(offset, 1 << 16):
            if (found := data.find(b"\n")) >= 0:
                return at + found + 1
        return self.file.size

    def zero_byte(self, line: int) -> ValueError:
        return ValueError(
            f"{self.label}, line {line}: a zero byte, so the file is binary or corrupt. "
            "Copy it again, or pass format= or encoding=."
        )


class ForwardReader:
    """An open `Text`, which can skip ahead but not back."""

    def __init__(self, text: Text, source: IO[bytes]) -> None:
        self._text = text
        self._source = source
        if text.declared not in (None, UTF8):
            raw = pa.PythonFile(source, "r")
            self._source = pa.transcoding_input_stream(raw, text.encoding, UTF8)
        self._offset = 0

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end."""
        try:
            data = self._source.read(size)
        except UnicodeError as error:
            raise ValueError(
                f"{self._text.label} is not valid {self._text.encoding}: {error}. If it is "
                "truncated, copy it again; otherwise pass its encoding=."
            ) from None
        except Exception:
            if not self._text.compression:
                raise
            # Each library that xopen may choose has errors of its own.
            with self._text.file.read_as(f".{self._text.compression}", (Exception,)):
                raise
        self._offset += len(data)
        return data

    def skip_to(self, offset: int) -> None:
        if self._text.is_seekable:
            self._offset = self._source.seek(offset)
        while self._offset < offset and self.read(min(offset - self._offset, 1 << 20)):
            pass


def line_of(data: bytes, position: int) -> int:
    """Return the line that a byte is on, counted from 1."""
    return len(data[: position + 1].splitlines())
