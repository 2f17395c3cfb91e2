"""What the text readers share: a list of chunks, of which only the needed ones are read."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, takewhile
from typing import Any, TypeVar

import pyarrow as pa

from partition._io import File
from partition._sources.tables import limits
from partition._sources.tables.arrow_types import TEXT
from partition._sources.tables.file_reader import FileReader, Indices, RecordBatches, by_group
from partition._sources.tables.infer.encoding import WESTERN, is_western, lenient, unknown_encoding
from partition._sources.tables.keywords import Keywords, Layout
from partition._sources.tables.text.indexing import (
    RowIndex,
    Shape,
    TextChunk,
    below,
    build_index,
    footer_start,
)
from partition._sources.tables.text.splitting import RowSpans, without_blank_end
from partition._sources.tables.text.stream import ForwardReader, Text
from partition._sources.tables.text.syntax import Syntax

AllGather = Callable[[Any], list[Any]]
_Result = TypeVar("_Result")


class ChunkReader(FileReader):
    """Rows lie from `start`, which is `lines` lines down, to `stop` or the end.

    There are two passes over the whole file: one indexes the rows, and one scans the types.
    Each has a step that reads a range of bytes and changes nothing, and a step that takes in the
    results of all ranges. One rank alone and many together therefore run the same code.
    """

    _is_divisible = True

    def __init__(
        self, text: Text, syntax: Syntax, start: int, lines: int = 0, stop: int | None = None
    ) -> None:
        self.file, self.text, self.syntax = text.file, text, syntax
        self._assumed = syntax  # ranks that count together start alike, whatever each knows
        self._start, self._lines, self._stop = start, lines, stop
        self._shape = Shape()
        self._untyped: list[int] = []
        self._chunks: list[TextChunk] = []
        self._count: int | None = None

    def count(self) -> int:
        if self._count is None:
            with self.file.unchanged():
                index = self.index_range(0, self.file.size)
            self.accept_indexes([index])
        return self._count or 0

    def index_range(self, start: int, stop: int) -> RowIndex:
        """Index the rows that begin in a range of the file's bytes."""
        if not (self.text.is_seekable and self._is_divisible):
            return self._index(self._assumed, self._start, self._stop) if start == 0 else RowIndex()
        end = self.file.size if self._stop is None else self._stop
        start, stop = (self.text.next_line(at) if at else 0 for at in (start, stop))
        start = max(start, self._start)
        stop = min(stop, end)
        syntax = self._assumed
        if syntax.trims_end and stop < end:
            rest = takewhile(lambda piece: piece[0] < end, self.text.pieces(stop, 1 << 16))
            # A long separator may lie across the edge of two pieces.
            pieces = (data[: end - at].strip(syntax.sep.encode()) for at, data in rest)
            goes_on = any(without_blank_end(piece, syntax) for piece in pieces)
            syntax = replace(syntax, trims_end=not goes_on)
        return self._index(syntax, start, stop)

    def _index(self, syntax: Syntax, start: int, stop: int | None) -> RowIndex:
        return build_index(self.text, syntax, self._shape, start, stop, self._untyped)

    def whole_index(self, syntax: Syntax) -> RowIndex:
        with self.file.unchanged():
            return RowIndex(self._lines).extend(self._index(syntax, self._start, self._stop))

    def accept_indexes(self, found: list[RowIndex]) -> None:
        """Take in `index_range` of consecutive ranges that cover the file."""
        index = reduce(RowIndex.extend, found, RowIndex(self._lines))
        if index.fault and len(found) > 1:
            # A range may have begun inside quotes. If none has a fault, none did.
            index = self.whole_index(self._assumed)
        index = self._judge(index)
        self._settle_encoding(index)
        self._chunks = [chunk for chunk in index.chunks if chunk.rows]
        self._check_last_row(*index.last_row)
        self._count = index.rows

    def _judge(self, index: RowIndex) -> RowIndex:
        """Return the index to go by, or raise its fault."""
        if index.fault:
            raise limits.row_too_long(f"{self.file.label}, line {index.fault.line}")
        return index

    def _check_last_row(self, line: int, start: bytes) -> None:
        """Raise if the last row, which begins so, may be no sample."""

    def _settle_encoding(self, index: RowIndex) -> None:
        text, line = self.text, index.first.get("invalid")
        if "zero" in index.first:
            raise text.zero_byte(index.first["zero"])
        if not line:
            return
        # Text that is mostly valid UTF-8 is damaged UTF-8, and cp1252 would garble all of it.
        seen = index.seen
        if text.declared or text.start or seen["valid"] >= seen["invalid"]:
            raise ValueError(
                f"{text.label}, line {line}: bytes that are not UTF-8. "
                "Repair the line, or pass the file's encoding=."
            )
        if not is_western(seen):
            raise unknown_encoding(f"{text.label}, line {index.first['foreign']}", index.foreign)
        text.is_western = True

    def _learn_types(self, names: Sequence[str]) -> None:
        self.count()
        with self.file.unchanged():
            found = self.scan_types(0, self.file.size, names)
        self.accept_types([found], names)

    def scan_types(self, start: int, stop: int, names: Sequence[str]) -> object:
        """Gather evidence of types from a range of the file's bytes."""

    def accept_types(self, found: list[Any], names: Sequence[str]) -> None:
        """Take in `scan_types` of consecutive ranges that cover the file."""

    def _read(self, stream: ForwardReader, chunk: TextChunk) -> bytes:
        stream.skip_to(chunk.offset)
        data = stream.read(chunk.size)
        return data.decode(WESTERN).encode() if self.text.is_western else data

    def read_share(
        self, start: int, stop: int, is_needed: Callable[[TextChunk], object] | None = None
    ) -> Iterator[tuple[TextChunk, bytes]]:
        """Yield the part of the needed chunks that this range is of the file."""
        chunks = list(filter(is_needed, self._chunks))
        low, high = (len(chunks) * at // self.file.size for at in (start, stop))
        with self.text.open(0) as stream:
            for chunk in chunks[low:high]:
                yield chunk, self._read(stream, chunk)

    def read_rows(self, rows: Indices) -> Generator[tuple[TextChunk, bytes, Indices], None, None]:
        """Yield the chunks that hold these sorted rows, and the rows' numbers in each."""
        self.count()
        groups = by_group(rows, [chunk.rows for chunk in self._chunks])
        with self.text.open(0) as stream:
            for number, local in groups:
                chunk = self._chunks[number]
                yield chunk, self._read(stream, chunk), local

    @property
    def is_settled(self) -> bool:
        return self._count is not None

    def decisions(self) -> Layout:
        self.count()
        return {"format": self.format, "encoding": self.text.encoding}


def line_syntax(text: Text, skip_blank_lines: bool | None = True) -> Syntax:
    """Return the syntax of plain lines. Among line feeds, a lone CR is part of the text."""
    has_feeds = b"\n" in text.read(text.start, limits.HEAD_BYTES)
    return Syntax(
        cr_ends_line=not has_feeds,
        keep_empty=not skip_blank_lines,
        trims_end=skip_blank_lines is None,
        joins_returns=skip_blank_lines is None,
    )


class Lines(ChunkReader):
    format = "lines"

    def __init__(self, text: Text, keywords: Keywords) -> None:
        lines, name = keywords.skiprows or 0, "text"
        start = below(text, text.start, lines)
        if isinstance(keywords.header, int):
            top = below(text, start, keywords.header)
            start, lines = below(text, top, 1), lines + keywords.header + 1
            name = lenient(text.read(top, start - top)).strip()
        if keywords.names and len(keywords.names) > 1:
            raise ValueError(
                f"{text.label} reads as plain lines, which are one column, but names= has "
                f"{len(keywords.names)}. Pass the sep= that divides them."
            )
        self._name = keywords.names[0] if keywords.names else name
        syntax = line_syntax(text, keywords.skip_blank_lines)
        super().__init__(text, syntax, start, lines, footer_start(text, start, keywords.skipfooter))

    def names(self) -> list[str]:
        return [self._name]

    def field(self, name: str) -> pa.Field:
        return pa.field(name, TEXT)

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        for _, data, local in self.read_rows(rows):
            texts = RowSpans(data, self.syntax, True).texts(local)
            yield pa.RecordBatch.from_arrays([texts.view(TEXT)], names=[self._name])


def share(
    files: Sequence[File],
    work: Callable[[int, int, int], _Result],
    part: int,
    parts: int,
    all_gather: AllGather,
) -> dict[int, list[_Result]]:
    """Run `work(file, start, stop)` on this part of the files' bytes, laid end to end.

    Calls `all_gather` exactly once, and returns the results of all parts by file, in order.
    """
    total, mine = sum(file.size for file in files), []
    low, high = total * part // parts, total * (part + 1) // parts
    for number, file in enumerate(files):
        start, stop = max(low, 0), min(high, file.size)
        if start < stop:
            with file.unchanged():
                mine.append((number, work(number, start, stop)))
        low, high = low - file.size, high - file.size
    results = defaultdict(list)
    for number, result in chain.from_iterable(all_gather(mine)):
        results[number].append(result)
    return results
