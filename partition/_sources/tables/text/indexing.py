"""The pass that counts a file's rows, checks their shape, and notes where its chunks lie."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.infer.encoding import count_uses, sample_at
from partition._sources.tables.infer.numerals import count_numerals
from partition._sources.tables.text.splitting import RowSpans, first_rows, without_blank_end
from partition._sources.tables.text.stream import Text, line_of
from partition._sources.tables.text.syntax import Syntax, among
from partition._system.pages import keep_heap

UNCLOSED, BROKEN, TOO_LONG, RAGGED = "unclosed", "broken", "too long", "ragged"
UNENDED = "unended"  # the last line's end is escaped


class TextChunk(NamedTuple):
    """Whole rows that can be read on their own, and the number of lines above them."""

    offset: int
    size: int
    rows: int
    lines: int
    # A bit for each column that is all plain numbers and blanks here, if those were counted.
    plain: bytes = b""

    def others(self, columns: Indices) -> Indices:
        """Return which of these columns are not known to be plain."""
        if not self.plain:
            return np.arange(len(columns))
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.plain, np.uint8))[columns] == 0)


class Fault(NamedTuple):
    line: int
    kind: str
    width: int = 0


class Shape(NamedTuple):
    """What every row should look like. A width of 0 allows any."""

    width: int = 0
    tail: int = 0  # how many of the last values are expected to be empty


@dataclass
class RowIndex:
    """What a stretch of text holds, up to its first fault. Lines count from 1."""

    lines: int = 0
    chunks: list[TextChunk] = field(default_factory=list)
    # Counts of quoted values, bare and doubled quotes, escapes that no writer would need, and
    # bytes beyond ASCII that are valid or invalid as UTF-8, and what `count_uses` finds.
    seen: Counter[str] = field(default_factory=Counter)
    # The first line with a quoted break, a zero, an invalid or a foreign byte, or no tail.
    first: dict[str, int] = field(default_factory=dict)
    foreign: bytes = b""  # the text from just before the first foreign byte on
    last_row: tuple[int, bytes] = (0, b"")  # its line and its start
    fault: Fault | None = None
    # Each column's integers, floats and blanks, in the chunks where it is plain.
    numerals: Indices | int = 0

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def extend(self, later: "RowIndex") -> "RowIndex":
        """Add the stretch that follows this one."""
        above = self.lines
        self.chunks += [chunk._replace(lines=chunk.lines + above) for chunk in later.chunks]
        self.seen += later.seen
        self.numerals = self.numerals + later.numerals
        self.first = {what: line + above for what, line in later.first.items()} | self.first
        self.foreign = self.foreign or later.foreign
        if later.last_row[0]:
            self.last_row = later.last_row[0] + above, later.last_row[1]
        if later.fault and not self.fault:
            self.fault = later.fault._replace(line=later.fault.line + above)
        self.lines += later.lines
        return self

    def note_bytes(self, data: bytes, size: int) -> None:
        """Note where the first `size` bytes of this stretch are not UTF-8 text."""
        if (zero := data.find(0, 0, size)) >= 0:
            self.first["zero"] = line_of(data, zero)
        if np.frombuffer(data, np.uint8).max(initial=0) < 128:  # quicker than isascii()
            return
        try:
            text = data[:size].decode()
        except UnicodeDecodeError as error:
            text = data[:size].decode(errors="replace")
            self.first["invalid"] = line_of(data, error.start)
            uses, place = count_uses(data[:size])
            self.seen += uses
            if place is not None:
                self.first["foreign"] = line_of(data, place)
                self.foreign = sample_at(data[:size], place)
            self.seen["invalid"] = text.count("\ufffd")
        self.seen["valid"] = size - len(text)


def chunks_of(
    text: Text, syntax: Syntax, start: int, stop: int | None
) -> Iterator[tuple[int, RowSpans | None]]:
    """Yield chunks of whole rows with their offsets. None stands for a row past the limit."""
    with text.open(start) as stream:
        data = b""
        size = min(limits.BLOCK_BYTES, 2 * limits.BATCH_ROWS)
        is_last = False
        while True:
            if not is_last and len(data) < size:
                wanted = size if stop is None else min(size, stop - start)
                data += stream.read(max(0, wanted - len(data)))
                is_last = len(data) < size
            # Blank lines wait until it is known that a row follows them.
            known = without_blank_end(data, syntax, is_last) if syntax.trims_end else data
            if is_last and not known:
                return
            spans = first_rows(known, syntax, is_last)
            if spans.size:
                data = known = data[spans.size :]
                yield start, spans
                start += spans.size
                size = min(limits.BLOCK_BYTES, limits.BATCH_ROWS * spans.size // len(spans.breaks))
            elif len(data) > limits.MAX_ROW_BYTES:
                yield start, None
                return
            else:  # growing by a factor keeps the cost of a long row linear
                size = min(len(data) * 3 // 2 + 1, limits.MAX_ROW_BYTES + 1)
                del known, spans  # which would keep the shorter data alive


def build_index(
    text: Text, syntax: Syntax, shape: Shape, start: int, stop: int | None, untyped: Sequence[int]
) -> RowIndex:
    """While one of the `untyped` columns holds plain numbers, count those for the type scan."""
    keep_heap(8 * limits.BLOCK_BYTES)  # from one chunk to the next
    index = RowIndex()
    masks: dict[bytes, bytes] = {}  # mostly alike, and long for a wide table
    for offset, spans in chunks_of(text, syntax, start, stop):
        counts = count_numerals(spans, shape.width) if spans and untyped else None
        if index.extend(_of_chunk(offset, spans, shape, is_even=counts is not None)).fault:
            break
        if counts is not None:
            is_plain = counts.sum(axis=1) == index.chunks[-1].rows
            index.numerals = index.numerals + counts * is_plain[:, None]
            mask = np.packbits(is_plain).tobytes()
            index.chunks[-1] = index.chunks[-1]._replace(plain=masks.setdefault(mask, mask))
            untyped = untyped if is_plain[untyped].any() else ()
    return index


def _of_chunk(offset: int, spans: RowSpans | None, shape: Shape, is_even: bool) -> RowIndex:
    if spans is None:
        return RowIndex(fault=Fault(1, TOO_LONG))

    def line(position: int) -> int:
        return spans.lines_before(position) + 1

    quotes, syntax = spans.quotes, spans.syntax
    index = RowIndex(len(spans.breaks), [TextChunk(offset, spans.size, len(spans), 0)])
    index.note_bytes(spans.data, int(spans.breaks[-1]) + 1)
    index.seen.update(quoted=len(quotes.closes), bare=quotes.bare, doubled=quotes.doubled)
    if len(spans):
        start, stop = spans.starts[-1], spans.stops[-1]
        index.last_row = line(start), spans.data[start : min(stop, start + 200)]
    if len(quotes.escaped):
        usual = among((syntax.quote + syntax.escape).encode() + syntax.mark)
        targets = np.frombuffer(spans.data, np.uint8)[quotes.escaped]
        index.seen["needless"] = int((~usual[targets]).sum())
    if len(quotes.opens) and len(breaks := spans.quoted_breaks):
        index.first["quoted break"] = line(breaks[0])
    if shape.width and not is_even and (row := spans.first_ragged(shape.width)) is not None:
        index.fault = Fault(line(spans.starts[row]), RAGGED, int(spans.widths()[row]))
    elif quotes.is_open:
        index.fault = Fault(line(quotes.opens[-1]), BROKEN if quotes.is_broken else UNCLOSED)
    elif len(quotes.escaped) and quotes.escaped[-1] == spans.breaks[-1]:
        index.fault = Fault(line(spans.breaks[-1]), UNENDED)
    elif shape.tail and (row := spans.first_without_tail(shape.tail)) is not None:
        index.first["without tail"] = line(spans.starts[row])
    return index


def _plain_chunks(text: Text, start: int) -> Iterator[tuple[int, RowSpans]]:
    for offset, spans in chunks_of(text, Syntax(), start, None):
        if spans is None:
            raise limits.row_too_long(text.label)
        yield offset, spans


def below(text: Text, start: int, lines: int) -> int:
    """Return the offset `lines` lines below `start`."""
    if not lines:
        return start
    for offset, spans in _plain_chunks(text, start):
        if lines <= len(spans.breaks):
            return offset + min(int(spans.breaks[lines - 1]) + 1, spans.size)
        lines -= len(spans.breaks)
    raise ValueError(f"{text.label} has fewer lines than there are to skip. Lower skiprows=.")


def lines_below(text: Text, start: int) -> int:
    """Count the lines from `start` on, as `skipfooter=` does."""
    return sum(len(spans) for _, spans in _plain_chunks(text, start))


def footer_start(text: Text, start: int, lines: int | None) -> int | None:
    """Return the offset of the last `lines` lines that are not blank, or None for no footer."""
    if not lines:
        return None
    last = deque([start], maxlen=lines)
    for offset, spans in _plain_chunks(text, start):
        last.extend((offset + spans.starts[-lines:]).tolist())
    return last[0]
