"""Find the rows in a chunk of text, without parsing their values."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from partition._sources.tables.arrow_types import BYTES
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.infer.encoding import lenient
from partition._sources.tables.options import SPACES, is_long
from partition._sources.tables.text.quotes import (
    NOWHERE,
    Bytes,
    Quotes,
    among,
    escaped_by,
    find_quotes,
)

_CR, _LF = b"\r\n"
_PIECE = 5 << 19  # of bytes at a time, which is a little over a chunk
_UNIT = b"\x1f"  # ASCII's own separator
_END_OF_FILE = b"\x1a"  # old Windows programs write it last


@dataclass(frozen=True)
class Syntax:
    """How rows and values are marked. The defaults describe plain lines."""

    sep: str = ""
    quote: str = ""
    escape: str = ""
    padded: bool = False
    cr_ends_line: bool = True
    keep_hollow: bool = False  # rows of bare separators and spaces
    keep_empty: bool = False

    @property
    def mark(self) -> bytes:
        """The separator, once a `Split` has reduced it to one byte."""
        return b" " if self.sep == SPACES else _UNIT if is_long(self.sep) else self.sep.encode()


class Split:
    """The complete rows at the start of some bytes, which begin at a row's start.

    Row i is `data[starts[i]:stops[i]]`. `size` also counts the bytes that `data` has lost:
    padding, and all but one of a long separator.
    """

    def __init__(self, data: bytes, syntax: Syntax, is_last: bool) -> None:
        self.syntax = syntax
        self.size = len(data) if is_last else _whole_lines(data, syntax)
        if is_last and not data.endswith(b"\n"):
            data += b"\n"
        whole = len(data) if is_last else self.size
        if is_long(syntax.sep):
            data = data[:whole].replace(syntax.sep.encode(), _UNIT)
            whole = len(data)
        self._index(data, whole)
        rows_end = int(self._ends[-1]) + 1 if len(self._ends) else 0
        if not is_last and rows_end < whole and not self.quotes.is_broken:
            self.size = rows_end  # the last line ends inside quotes
            self._index(data, self.size)
        if self.size and (syntax.padded or syntax.sep == SPACES):
            data = _unpadded(self._view, self.quotes, syntax)
            self.syntax = replace(syntax, padded=False)
            self._index(data, len(data))
        self._left_out = NOWHERE, NOWHERE
        self.starts, self.stops = self._rows()

    def _index(self, data: bytes, size: int) -> None:
        syntax = self.syntax
        self.data, self._view = data, np.frombuffer(data, np.uint8, size)
        self._has_cr = data.find(_CR, 0, size) >= 0
        self.breaks = _find_rare(self._view, _LF)
        if self._has_cr and syntax.cr_ends_line:
            returns = _find_rare(self._view, _CR)
            alone = returns[self._view.take(returns + 1, mode="clip") != _LF]
            if len(alone):
                self.breaks = np.union1d(self.breaks, alone)
        escaped = escaped_by(self._view, ord(syntax.escape)) if syntax.escape else NOWHERE
        self.quotes = Quotes(escaped=escaped)
        if syntax.quote and data.find(ord(syntax.quote), 0, size) >= 0:
            edges = b"\r\n" + (b" \t" if syntax.sep == SPACES else syntax.mark)
            padded = syntax.padded and syntax.mark != b" "
            self.quotes = find_quotes(self._view, ord(syntax.quote), escaped, edges, padded)
        self._ends = self.quotes.outside(self.breaks)

    def _rows(self) -> tuple[Indices, Indices]:
        view, stops = self._view, self._ends
        starts = np.concatenate([[0], stops + 1])[:-1]
        if self._has_cr:
            stops = stops - ((view[stops - 1] == _CR) & (stops > starts))
        if self.syntax.keep_empty:
            return starts, stops
        keep = stops > starts
        filler = b" \t\r" + _END_OF_FILE + self.syntax.mark
        is_filler = among(filler)
        for row in np.flatnonzero(keep & is_filler[view[starts]] & is_filler[view[stops - 1]]):
            text = self.data[starts[row] : stops[row]]
            is_row = self.syntax.keep_hollow and self.syntax.mark in text
            keep[row] = is_row or bool(text.strip(filler))
        if keep.all():
            return starts, stops
        self._left_out = starts[~keep], stops[~keep]
        return starts[keep], stops[keep]

    def first_hollow(self, width: int) -> int | None:
        """Return where the first row of empty values starts that was left out."""
        starts, stops = self._left_out
        if width > 1 and len(starts):
            low, high = np.searchsorted(self._separators, [starts, stops])
            starts = starts[(high > low) & (self.syntax.mark != b" ")]
        return next(iter(starts[:1].tolist()), None)

    def __len__(self) -> int:
        return len(self.starts)

    def lines_before(self, position: int) -> int:
        return int(np.searchsorted(self.breaks, position))

    @property
    def has_quotes(self) -> bool:
        """Whether some value is quoted or has an escape."""
        return len(self.quotes.opens) + len(self.quotes.escaped) > 0

    @property
    def quoted_breaks(self) -> Indices:
        return np.setdiff1d(self.breaks, self._ends, assume_unique=True)

    @cached_property
    def _separators(self) -> Indices:
        if not self.syntax.sep:
            return NOWHERE
        return self.quotes.outside(np.flatnonzero(self._view == ord(self.syntax.mark)))

    def widths(self) -> Indices:
        """Return the number of values in each row."""
        low, high = np.searchsorted(self._separators, [self.starts, self.stops])
        return np.asarray(high - low + 1)

    def first_ragged(self, width: int) -> int | None:
        """Return the first row that does not have `width` values."""
        if not len(self):
            return None
        if not self.has_quotes:
            # Sums of bytes wrap at 256 but are many times faster, and the total catches the rest.
            marks = (self._view == ord(self.syntax.mark)).view(np.uint8)
            sums = np.add.reduceat(marks, self.starts, dtype=np.uint8)
            total = np.count_nonzero(marks)
            if total == len(self) * (width - 1) and (sums == (width - 1) % 256).all():
                return None
        return next(iter(np.flatnonzero(self.widths() != width).tolist()), None)

    def first_without_tail(self, count: int) -> int | None:
        """Return the first row that does not end in `count` separators."""
        tails = self._view[self.stops[:, None] - 1 - np.arange(count)]
        return next(iter(np.nonzero(tails != ord(self.syntax.mark))[0].tolist()), None)

    def values(self, row: int, most: int | None = None) -> list[str]:
        """Return one row's first values. This is slow, and meant for the top of a file."""
        start, stop, quote = int(self.starts[row]), int(self.stops[row]), self.syntax.quote
        if not self.has_quotes and self.syntax.sep and self.data[start:stop].isascii():
            whole = self.data[start:stop].decode()
            return whole.split(self.syntax.mark.decode(), -1 if most is None else most)[:most]
        low, high = np.searchsorted(self._separators, (start, stop))
        cuts = [start - 1, *self._separators[low:high][:most].tolist(), stop]
        texts = [lenient(self.data[a + 1 : b]) for a, b in pairwise(cuts)]
        return [
            text[1:-1].replace(2 * quote, quote) if quote and text[:1] == quote else text
            for text in texts[:most]
        ]

    def texts(self, rows: Indices) -> pa.Array:
        """Return a copy of some rows as binary values."""
        return _copied(self._view, self.starts[rows], self.stops[rows])

    def gathered(self, rows: Indices) -> pa.Buffer:
        """Return only these rows, with their line ends."""
        if len(rows) == len(self.breaks):
            return pa.py_buffer(self.data)
        starts = self.starts[rows]
        stops = self._ends[np.searchsorted(self._ends, starts)] + 1
        return _copied(self._view, starts, stops).buffers()[2][: (stops - starts).sum()]


def _copied(view: Bytes, starts: Indices, stops: Indices) -> pa.Array:
    """Return a copy of ascending spans, by way of an array that has the gaps between them too."""
    edges = np.column_stack([starts, stops]).ravel()
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(view)]
    return pa.Array.from_buffers(BYTES, len(edges) - 1, buffers).take(np.arange(0, len(edges), 2))


def _find_rare(view: Bytes, byte: int) -> Indices:
    r"""Return where a byte is. Where it is rare, this passes over eight places at a time.

    >>> _find_rare(np.frombuffer(b"a" * 99 + b"\n\n", np.uint8), ord("\n")).tolist()
    [99, 100]
    """
    if len(view) > _PIECE:
        starts = range(0, len(view), _PIECE)
        return np.concatenate([_find_rare(view[at : at + _PIECE], byte) + at for at in starts])
    words = np.empty(len(view) // 8 + 1, np.uint64)
    words[-1] = 0
    np.equal(view, byte, out=words.view(bool)[: len(view)])
    held = np.flatnonzero(words != 0)
    if len(held) > len(words) // 8:
        return np.flatnonzero(words.view(bool))
    within = np.flatnonzero(words[held].view(bool))
    return np.asarray(held[within >> 3] * 8 + (within & 7))


def _whole_lines(data: bytes, syntax: Syntax) -> int:
    end = data.rfind(b"\n")
    if syntax.cr_ends_line:  # a last CR may be half of a CRLF
        end = max(end, data.rfind(b"\r", end + 1, len(data) - 1))
    return end + 1


def _unpadded(view: Bytes, quotes: Quotes, syntax: Syntax) -> bytes:
    """Drop the spaces around values, and reduce a run that separates them to one."""
    blank = view == ord(" ")
    if syntax.sep == SPACES:
        blank |= view == ord("\t")
    starts, stops = np.flatnonzero(np.diff(blank, prepend=False)).reshape(-1, 2).T
    free = np.isin(starts, quotes.outside(starts))
    starts, stops = starts[free], stops[free]
    is_edge = among(b"\r\n" + syntax.mark)
    at_edge = is_edge[view[starts - 1]] | is_edge[view[stops]]
    if syntax.mark == b" ":
        view = view.copy()
        view[starts] = ord(" ")
        starts = starts + ~at_edge
    else:
        starts, stops = starts[at_edge], stops[at_edge]
    steps = np.zeros(len(view), np.int8)
    steps[starts] += 1
    steps[stops] -= 1
    return bytes(view[np.cumsum(steps, dtype=np.int8) == 0])
