"""The pass that counts a file's rows, checks their shape, and notes where its blocks lie."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from partition._sources.tables import limits
from partition._sources.tables.text.charset import Charset
from partition._sources.tables.text.quotes import among
from partition._sources.tables.text.splitting import Split, Syntax
from partition._sources.tables.text.stream import Text

UNCLOSED, BROKEN, TOO_LONG, RAGGED = "unclosed", "broken", "too long", "ragged"


class Block(NamedTuple):
    """Whole rows that can be read on their own, and the number of lines above them."""

    offset: int
    size: int
    rows: int
    lines: int


class Fault(NamedTuple):
    line: int
    kind: str
    width: int = 0


class Shape(NamedTuple):
    """What every row should look like. A width of 0 allows any."""

    width: int = 0
    tail: int = 0  # how many of the last values are expected to be empty


@dataclass
class Census:
    """What a stretch of text holds, up to its first fault. Lines count from 1; 0 means none."""

    lines: int = 0
    blocks: list[Block] = field(default_factory=list)
    charset: Charset = field(default_factory=Charset)
    # Counts of quoted values, bare and doubled quotes, and escapes that no writer would need.
    seen: Counter[str] = field(default_factory=Counter)
    first_quoted_break: int = 0
    first_without_tail: int = 0
    last_row: tuple[int, bytes] = (0, b"")  # its line and its start
    fault: Fault | None = None

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    def extend(self, later: "Census") -> None:
        """Add the stretch that follows this one."""
        above = self.lines
        self.blocks += [block._replace(lines=block.lines + above) for block in later.blocks]
        self.charset = self.charset.then(later.charset, above)
        self.seen += later.seen
        if later.first_quoted_break and not self.first_quoted_break:
            self.first_quoted_break = later.first_quoted_break + above
        if later.first_without_tail and not self.first_without_tail:
            self.first_without_tail = later.first_without_tail + above
        if later.last_row[0]:
            self.last_row = later.last_row[0] + above, later.last_row[1]
        if later.fault and not self.fault:
            self.fault = later.fault._replace(line=later.fault.line + above)
        self.lines += later.lines


def splits(
    text: Text, syntax: Syntax, start: int, stop: int | None
) -> Iterator[tuple[int, Split | None]]:
    """Yield blocks of whole rows with their offsets. None stands for a row past the limit."""
    with text.open(start) as cursor:
        data, size = b"", limits.BLOCK_BYTES
        while True:
            wanted = size if stop is None else max(0, min(size, stop - start - len(data)))
            more = cursor.read(wanted)
            data, is_last = data + more, len(more) < size
            if not data:
                return
            split = Split(data, syntax, is_last)
            if split.size:
                yield start, split
                start, data, size = start + split.size, data[split.size :], limits.BLOCK_BYTES
            elif len(data) > limits.MAX_ROW_BYTES:
                yield start, None
                return
            else:  # doubling keeps the cost of a long row linear
                size = min(len(data), limits.MAX_ROW_BYTES + 1 - len(data))


def take_census(text: Text, syntax: Syntax, shape: Shape, start: int, stop: int | None) -> Census:
    # glibc returns freed memory to the system, to be faulted in again for the next block, until
    # it has once seen a larger piece freed. This one is never touched.
    np.empty(8 * limits.BLOCK_BYTES, np.uint8)
    census = Census()
    for offset, split in splits(text, syntax, start, stop):
        if split is None:
            census.extend(Census(fault=Fault(1, TOO_LONG)))
        else:
            census.extend(_of_block(offset, split, shape))
        if census.fault:
            break
    return census


def _of_block(offset: int, split: Split, shape: Shape) -> Census:
    def line(position: int) -> int:
        return split.lines_before(position) + 1

    quotes, syntax = split.quotes, split.syntax
    census = Census(len(split.breaks), [Block(offset, split.size, len(split), 0)])
    whole = split.breaks[-1] + 1
    census.charset = Charset.of(split.data, whole)
    census.seen.update(quoted=len(quotes.closes), bare=quotes.bare, doubled=quotes.doubled)
    if len(split):
        start, stop = split.starts[-1], split.stops[-1]
        census.last_row = line(start), split.data[start : min(stop, start + 200)]
    if len(quotes.escaped):
        usual = among((syntax.quote + syntax.escape).encode() + syntax.mark)
        targets = np.frombuffer(split.data, np.uint8)[quotes.escaped]
        census.seen["needless"] = int((~usual[targets]).sum())
    if len(quotes.opens) and len(breaks := split.quoted_breaks):
        census.first_quoted_break = line(breaks[0])
    if shape.width and (row := split.first_ragged(shape.width)) is not None:
        census.fault = Fault(line(split.starts[row]), RAGGED, int(split.widths()[row]))
    elif quotes.is_open:
        census.fault = Fault(line(quotes.opens[-1]), BROKEN if quotes.is_broken else UNCLOSED)
    elif shape.tail and (row := split.first_without_tail(shape.tail)) is not None:
        census.first_without_tail = line(split.starts[row])
    return census


def _plain_splits(text: Text, start: int) -> Iterator[tuple[int, Split]]:
    for offset, split in splits(text, Syntax(), start, None):
        if split is None:
            raise limits.row_too_long(text.label)
        yield offset, split


def below(text: Text, start: int, lines: int) -> int:
    """Return the offset `lines` lines below `start`."""
    if not lines:
        return start
    for offset, split in _plain_splits(text, start):
        if lines <= len(split.breaks):
            return offset + min(int(split.breaks[lines - 1]) + 1, split.size)
        lines -= len(split.breaks)
    raise ValueError(f"{text.label} has fewer lines than there are to skip. Lower skiprows=.")


def footer_start(text: Text, start: int, lines: int | None) -> int | None:
    """Return the offset of the last `lines` lines that are not blank, or None for no footer."""
    if not lines:
        return None
    last = deque([start], maxlen=lines)
    for offset, split in _plain_splits(text, start):
        last.extend((offset + split.starts[-lines:]).tolist())
    return last[0]
