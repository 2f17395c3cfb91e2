"""What the text readers share: a list of blocks, of which only the needed ones are read."""

from collections.abc import Iterable, Iterator
from typing import Any

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices, Reader, by_group
from partition._sources.tables.text.census import Block, Census, Shape, take_census
from partition._sources.tables.text.splitting import Syntax
from partition._sources.tables.text.stream import Text


class BlockReader(Reader):
    """Rows lie from `start`, which is `lines` lines down, to `stop` or the end."""

    shares_passes = True

    def __init__(
        self, text: Text, syntax: Syntax, start: int, lines: int = 0, stop: int | None = None
    ) -> None:
        self.file, self.text, self.syntax = text.file, text, syntax
        self._start, self._lines, self._stop = start, lines, stop
        self._shape = Shape()
        self._blocks: list[Block] = []

    def count_range(self, start: int, stop: int) -> Census:
        if not self.text.is_seekable:
            return self._census(self.syntax, self._start, self._stop) if start == 0 else Census()
        end = self.file.size if self._stop is None else self._stop
        start, stop = (self.text.next_line(at) if at else 0 for at in (start, stop))
        return self._census(self.syntax, max(start, self._start), min(stop, end))

    def _census(self, syntax: Syntax, start: int, stop: int | None) -> Census:
        return take_census(self.text, syntax, self._shape, start, stop)

    def _joined(self, parts: Iterable[Census]) -> Census:
        census = Census(self._lines)
        for part in parts:
            census.extend(part)
        return census

    def whole_census(self, syntax: Syntax) -> Census:
        with self.file.unchanged():
            return self._joined([self._census(syntax, self._start, self._stop)])

    def accept_counts(self, found: list[Any]) -> None:
        census = self._joined(found)
        if census.fault and len(found) > 1:
            # A range may have begun inside quotes. If none has a fault, none did.
            census = self.whole_census(self.syntax)
        census = self._judge(census)
        self.text.settle(census.charset)
        self._blocks = [block for block in census.blocks if block.rows]
        self._count = census.rows

    def _judge(self, census: Census) -> Census:
        """Return the census to go by, or raise its fault."""
        if census.fault:
            raise limits.row_too_long(f"{self.file.label}, line {census.fault.line}")
        return census

    def _read(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, bytes]]:
        with self.text.open(0) as cursor:
            for block in blocks:
                cursor.skip_to(block.offset)
                yield block, self.text.utf8(cursor.read(block.size))

    def read_share(self, start: int, stop: int) -> Iterator[tuple[Block, bytes]]:
        """Yield the part of the blocks that this range is of the file."""
        low, high = (len(self._blocks) * at // self.file.size for at in (start, stop))
        return self._read(self._blocks[low:high])

    def read_rows(self, rows: Indices) -> Iterator[tuple[Block, bytes, Indices]]:
        """Yield the blocks that hold these sorted rows, and the rows' numbers in each."""
        groups = list(by_group(rows, [block.rows for block in self._blocks]))
        read = self._read(self._blocks[number] for number, _ in groups)
        for (block, data), (_, local) in zip(read, groups, strict=True):
            yield block, data, local

    def decisions(self) -> dict[str, Any]:
        self.count()
        return {"format": self.format, **self.text.decisions()}


def line_syntax(text: Text, keep_empty: bool = False) -> Syntax:
    """Return the syntax of plain lines. Among line feeds, a lone CR is part of the text."""
    has_feeds = b"\n" in text.read(text.start, limits.HEAD_BYTES)
    return Syntax(cr_ends_line=not has_feeds, keep_empty=keep_empty)
