"""How text marks its rows and values, and where quotes and escapes suspend those marks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.keywords import SPACES, is_long

Bytes = NDArray[np.uint8]
NOWHERE: Indices = np.empty(0, np.int64)
_RUN = 256  # pairs of marks
_MOST_PLACES = 1 << 16  # that are looked up at a time, for which each takes 17 bytes
_UNIT = b"\x1f"  # ASCII's own separator


@dataclass(frozen=True)
class Syntax:
    """How rows and values are marked. The defaults describe plain lines, without blank ones."""

    sep: str = ""
    quote: str = ""
    escape: str = ""
    padded: bool = False
    cr_ends_line: bool = True
    keep_hollow: bool = False  # rows of bare separators and spaces
    keep_empty: bool = False
    trims_end: bool = False  # of both kinds of row
    joins_returns: bool = False  # CR CR LF is one line end, also where empty rows are kept

    @property
    def mark(self) -> bytes:
        """The separator, once a `RowSpans` has reduced it to one byte."""
        return b" " if self.sep == SPACES else _UNIT if is_long(self.sep) else self.sep.encode()


class Quotes(NamedTuple):
    """Quoted values run from `opens` to `closes`. The last one may not close."""

    opens: Indices = NOWHERE
    closes: Indices = NOWHERE
    escaped: Indices = NOWHERE
    bare: int = 0  # quotes in the middle of an unquoted value
    doubled: int = 0
    is_broken: bool = False  # the last value goes on after its closing quote

    @property
    def is_open(self) -> bool:
        return len(self.opens) > len(self.closes)

    def outside(self, positions: Indices) -> Indices:
        """Return the positions at which a character keeps its meaning as syntax."""
        if len(self.opens) and len(positions) > _MOST_PLACES:
            parts = np.array_split(positions, len(positions) // _MOST_PLACES + 1)
            return np.concatenate(list(map(self.outside, parts)))
        if len(self.opens):
            positions = positions[
                np.searchsorted(self.opens, positions) == np.searchsorted(self.closes, positions)
            ]
        return positions[~np.isin(positions, self.escaped)] if len(self.escaped) else positions


def among(characters: bytes) -> NDArray[np.bool_]:
    """Return a table that says for each byte whether it is one of these."""
    table = np.zeros(256, bool)
    table[list(characters)] = True
    return table


def escaped_by(view: Bytes, escape: int) -> Indices:
    r"""Return the positions that follow an escape character which is not itself escaped.

    >>> escaped_by(np.frombuffer(rb'\\\"', np.uint8), ord("\\")).tolist()
    [1, 3]
    """
    marks = np.flatnonzero(view == escape)
    run_starts = np.maximum.accumulate(np.where(np.diff(marks, prepend=-2) > 1, marks, 0))
    return np.asarray(marks[(marks - run_starts) % 2 == 0] + 1)


def find_quotes(data: bytes, size: int, syntax: Syntax) -> Quotes:
    """Find the quoted values in the first `size` bytes, which are whole lines."""
    whole = Quotes()
    for _, _, more in quotes_by_piece(data, size, syntax):
        whole = Quotes(
            np.append(whole.opens, more.opens[whole.is_open :]),
            np.append(whole.closes, more.closes),
            np.append(whole.escaped, more.escaped),
            whole.bare + more.bare,
            whole.doubled + more.doubled,
            more.is_broken,
        )
    return whole


def quotes_by_piece(data: bytes, size: int, syntax: Syntax) -> Iterator[tuple[int, int, Quotes]]:
    """Yield the start, stop and quotes of each piece. Finding one takes some 40 bytes."""
    # A piece ends on a byte whose meaning does not hang on its neighbours.
    special = re.escape(f"\0{syntax.quote}{syntax.escape}{' ' * syntax.padded}")
    plain = re.compile(f"(?<![\0{re.escape(syntax.escape)}])[^{special}]".encode())
    quote = syntax.quote.encode()
    marks = quote + syntax.escape.encode()
    start, before = 0, b""
    while start < size:
        gap = _long_run(data, start + limits.BLOCK_BYTES, size, marks)
        last = plain.search(data, gap.stop, size)
        stop = last.end() if last else size
        quotes = Quotes()
        is_open = len(before) > 1
        pairs = data.count(2 * quote, start, stop) if is_open else 0
        if is_open and not syntax.escape and 2 * pairs == data.count(quote, start, stop):
            quotes = Quotes(opens=np.array([start - 2]), doubled=pairs)
        elif is_open or any(data.find(mark, start, stop) >= 0 for mark in marks):
            text = memoryview(data)[:stop]
            piece = b"".join([before, text[start : gap.start], text[gap.stop :], b"\n"])
            quotes = _find(np.frombuffer(piece, np.uint8), syntax)
            for places in (quotes.opens, quotes.closes, quotes.escaped):
                places += start - len(before)
                places[places >= gap.start] += len(gap)
        yield start, stop, quotes
        if quotes.is_broken:
            return
        start = stop
        before = quote * quotes.is_open + data[stop - 1 : stop]


def _long_run(data: bytes, start: int, size: int, marks: bytes) -> range:
    """Return the middle of a run of two marks in turn, without which the rest means the same."""
    pair = data[start : start + 2]
    run = pair * _RUN
    stop = start
    while pair and not pair.strip(marks) and data.startswith(run * 3, stop, size):
        stop += len(run)
    return range(start + len(run), stop + len(run)) if stop > start else range(start, start)


def _find(view: Bytes, syntax: Syntax) -> Quotes:
    escaped = escaped_by(view, ord(syntax.escape)) if syntax.escape else NOWHERE
    marks = np.flatnonzero(view == ord(syntax.quote)) if syntax.quote else NOWHERE
    edges = b"\r\n" + (b" \t" if syntax.sep == SPACES else syntax.mark)
    if len(escaped):
        marks = marks[~np.isin(marks, escaped)]
    # The text ends with a line end, which index -1 makes the first value's neighbour too.
    before, after = marks - 1, marks + 1
    if syntax.padded and syntax.mark != b" ":
        solid = np.flatnonzero(view != ord(" "))
        places = np.searchsorted(solid, marks)
        before, after = solid[places - 1], solid[places + 1]
    may_open, may_close = among(edges)[view[before]], among(edges)[view[after]]
    if len(escaped):
        may_open &= ~np.isin(before, escaped)
    follows, precedes = np.diff(marks, prepend=-2) == 1, np.diff(marks, append=-2) == 1
    if (may_open | follows)[0::2].all() and (may_close | precedes)[1::2].all():
        opens, closes = marks[0::2][~follows[0::2]], marks[1::2][~precedes[1::2]]
        return Quotes(opens, closes, escaped, 0, int(precedes[1::2].sum()))
    if not may_open.any():
        return Quotes(escaped=escaped, bare=len(marks))
    return _walk(marks, may_open.tobytes(), may_close.tobytes(), precedes.tobytes(), escaped)


def _walk(
    marks: Indices, may_open: bytes, may_close: bytes, precedes: bytes, escaped: Indices
) -> Quotes:
    """Follow the quotes one by one, where they do not simply alternate."""
    opens: list[int] = []
    closes: list[int] = []
    at = bare = doubled = 0
    while at < len(marks):
        if not may_open[at]:
            at, bare = at + 1, bare + 1
            continue
        opens.append(at)
        at += 1
        while at < len(marks) and precedes[at]:
            at, doubled = at + 2, doubled + 1
        if at == len(marks) or not may_close[at]:
            break
        closes.append(at)
        at += 1
    return Quotes(marks[opens], marks[closes], escaped, bare, doubled, at < len(marks))
