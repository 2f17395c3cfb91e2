"""Find the rows in a chunk of text, without parsing their values."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise

import numpy as np
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import BYTES
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.infer.encoding import lenient
from partition._sources.tables.keywords import SPACES, is_long
from partition._sources.tables.text.syntax import (
    Bytes,
    Quotes,
    Syntax,
    among,
    find_quotes,
    quotes_by_piece,
)

_CR, _LF = b"\r\n"
_PIECE = 5 << 19  # of bytes at a time, which is a little over a chunk
_BLANK = b" \t\r\n\x1a"  # old Windows programs end a file with the last of these


class RowSpans:
    """The complete rows at the start of some bytes, which begin at a row's start.

    Row i is `data[starts[i]:stops[i]]`. `size` also counts the bytes that `data` has lost:
    padding, and all but one of a long separator.
    """

    def __init__(self, data: bytes, syntax: Syntax, is_last: bool) -> None:
        self.syntax = syntax
        self.size = len(data) if is_last else _whole_lines(data, syntax)
        self._has_added_end = is_last and not data.endswith(b"\n")
        if self._has_added_end:
            data += b"\n"
        whole = len(data) if is_last else self.size
        if is_long(syntax.sep):
            data = data[:whole].replace(syntax.sep.encode(), syntax.mark)
            whole = len(data)
        self._index(data, whole)
        rows_end = int(self._ends[-1]) + 1 if len(self._ends) else 0
        if not is_last and rows_end < whole and not self.quotes.is_broken:
            self.size = rows_end  # the last line ends inside quotes
            self._index(data, self.size)
        if self.size and (syntax.padded or syntax.sep == SPACES):
            # An end that CR LF follows stays, since the three may be one.
            after = self._view.take(self._ends[:, None] + np.arange(1, 3), mode="clip")
            view = self._with_feeds(self._ends[(after != [_CR, _LF]).any(axis=1)])
            data = _unpadded(view, self.quotes, syntax)
            self.syntax = replace(syntax, padded=False)
            self._index(data, len(data))
        self.starts, self.stops = self._rows()

    def _index(self, data: bytes, size: int) -> None:
        syntax = self.syntax
        self.data, self._view = data, np.frombuffer(data, np.uint8, size)
        self._has_cr = data.find(_CR, 0, size) >= 0
        self.breaks = _find_rare(self._view, _LF)
        if self._has_cr and syntax.cr_ends_line and self._has_lone_cr():
            returns = _find_rare(self._view, _CR)
            alone = returns[self._view.take(returns + 1, mode="clip") != _LF]
            self.breaks = np.union1d(self.breaks, alone)
        self.quotes = find_quotes(data, size, syntax)
        self._ends = self.quotes.outside(self.breaks)

    def _has_lone_cr(self) -> bool:
        paired = np.count_nonzero(self._view.take(self.breaks - 1, mode="clip") == _CR)
        return bool(paired < np.count_nonzero(self._view == _CR))

    def _with_feeds(self, ends: Indices) -> Bytes:
        """Return the bytes with LF at these ends, for use before some bytes are left out.

        A lone CR that came to stand before a blank row's LF would make one end of the two.
        """
        if not (self._has_cr and (self._view[ends] == _CR).any()):
            return self._view
        view = self._view.copy()
        view[ends] = _LF
        return view

    def _rows(self) -> tuple[Indices, Indices]:
        view, stops = self._view, self._ends
        starts = np.concatenate([[0], stops + 1])[:-1]
        if self._has_cr:
            stops = stops - ((view[stops - 1] == _CR) & (stops > starts))
        keep = stops > starts
        if self.syntax.keep_empty:
            # On Windows, Python's csv module ends a line with CR CR LF unless it is told not to.
            is_half = (view[starts - 1] == _CR) & (view.take(starts + 1, mode="clip") == _LF)
            if self._has_added_end:
                is_half &= starts + 2 < len(view)
            keep |= ~(is_half & (view[starts] == _CR) & (starts > 0) & self.syntax.joins_returns)
            return starts[keep], stops[keep]
        filler = _BLANK + self.syntax.mark
        is_filler = among(filler)
        for row in np.flatnonzero(keep & is_filler[view[starts]] & is_filler[view[stops - 1]]):
            text = self.data[starts[row] : stops[row]]
            is_row = self.syntax.keep_hollow and self.syntax.mark in text
            keep[row] = is_row or bool(text.strip(filler))
        return starts[keep], stops[keep]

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
        return np.delete(self.breaks, np.searchsorted(self.breaks, self._ends))

    def _separators(self, start: int, stop: int) -> Iterator[Indices]:
        """Yield where they are, a piece at a time, since one row may hold millions."""
        for at in range(start, stop, _PIECE) if self.syntax.sep else ():
            piece = self._view[at : min(at + _PIECE, stop)]
            yield self.quotes.outside(at + np.flatnonzero(piece == ord(self.syntax.mark)))

    def widths(self) -> Indices:
        """Return the number of values in each row."""
        widths = np.ones(len(self), np.int64)
        for separators in self._separators(0, len(self._view)):
            low, high = np.searchsorted(separators, [self.starts, self.stops])
            widths += high - low
        return widths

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
        text = self.data[start:stop]
        marks = (quote + self.syntax.escape).encode()
        if self.syntax.sep and text.isascii() and not any(mark in text for mark in marks):
            whole = text.decode()
            return whole.split(self.syntax.mark.decode(), -1 if most is None else most)[:most]
        cuts = [start - 1, *islice(chain.from_iterable(self._separators(start, stop)), most), stop]
        texts = [lenient(self.data[a + 1 : b]) for a, b in islice(pairwise(cuts), most)]
        return [
            text[1:-1].replace(2 * quote, quote) if quote and text[:1] == quote else text
            for text in texts
        ]

    def texts(self, rows: Indices) -> pa.Array:
        """Return a copy of some rows as binary values."""
        return _copied(self._view, self.starts[rows], self.stops[rows])

    def gathered(self, rows: Indices) -> pa.Buffer:
        """Return only these rows, with their line ends."""
        view = self._with_feeds(self._ends)
        if len(rows) == len(self.breaks):
            return pa.py_buffer(view)
        starts = self.starts[rows]
        stops = self._ends[np.searchsorted(self._ends, starts)] + 1
        if np.array_equal(starts[1:], stops[:-1]):
            return pa.py_buffer(view[starts[0] : stops[-1]])
        return _copied(view, starts, stops).buffers()[2][: (stops - starts).sum()]


def first_rows(data: bytes, syntax: Syntax, is_last: bool) -> RowSpans:
    """Split some bytes or, if they are many, only as far as it takes to end a long first row.

    A row with too many values is cut short, and still has too many.
    """
    if len(data) <= 2 * limits.BLOCK_BYTES:
        return RowSpans(data, syntax, is_last)
    view = np.frombuffer(data, np.uint8)
    is_break = among(b"\r\n" if syntax.cr_ends_line else b"\n")
    width = 1
    may_end = is_last or b"\n" in data or b"\r" in data
    for start, stop, quotes in quotes_by_piece(data, len(data), syntax) if may_end else ():
        if quotes.is_open and quotes.opens[-1] < start and not quotes.is_broken:
            continue  # all of it is inside one value
        piece = view[start:stop]
        ends = quotes.outside(start + np.flatnonzero(is_break[piece]))
        # A long row is a chunk of its own, so that taking it needs no copy.
        for end in (ends[:1] if start else ends[-1:]).tolist():
            if (size := _line_end(data, end, syntax)) < len(data) - 1 or data[size - 1] == _LF:
                return RowSpans(data[:size], syntax, True)
            return RowSpans(data, syntax, is_last)
        if quotes.is_broken:
            return RowSpans(data[:stop], syntax, True)
        is_mark = among(b" \t" if syntax.sep == SPACES else syntax.mark)[piece]
        if syntax.sep == SPACES:
            is_mark[1:] &= ~is_mark[:-1]
        separators = quotes.outside(start + np.flatnonzero(is_mark))
        width += len(separators)
        if width > 2 * limits.MAX_COLUMNS:
            return RowSpans(data[: separators[-1]], syntax, True)
    return RowSpans(data if is_last else b"", syntax, is_last)


def without_blank_end(data: bytes, syntax: Syntax, is_last: bool = True) -> bytes:
    r"""Return the lines up to the last that holds more than spaces and separators.

    >>> without_blank_end(b"1,\n,\n2,\r\n , \n\n", Syntax(","))
    b'1,\n,\n2,\r\n'
    """
    sep = syntax.sep.encode()
    text = data
    if is_long(syntax.sep):
        text = data if is_last else data.rstrip(sep)  # which may have been cut in two
        text = text.replace(sep, b" " * len(sep))
    filled = len(text)
    while filled and text[filled - 1] in _BLANK + syntax.mark:  # a whole copy could be large
        start = max(0, filled - limits.HEAD_BYTES)
        filled = start + len(text[start:filled].rstrip(_BLANK + syntax.mark))
    if syntax.escape and data.endswith(escape := syntax.escape.encode(), 0, filled):
        filled += (filled - len(data[:filled].rstrip(escape))) % 2  # what it escapes is no blank
    return data[: _line_end(data, filled, syntax)] if filled else b""


def _line_end(data: bytes, position: int, syntax: Syntax) -> int:
    """Return where the line that goes on at a position has ended."""
    end = data.find(b"\n", position) + 1 or len(data)
    first = data.find(b"\r", position, end) if syntax.cr_ends_line else -1
    is_alone = first >= 0 and not data.startswith((b"\r\n", b"\r\r\n"), first)
    return first + 1 if is_alone else end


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
    if syntax.cr_ends_line:  # the last CRs may belong to an LF that is still to come
        end = max(end, data.rfind(b"\r", end + 1, max(len(data) - 2, 0)))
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
