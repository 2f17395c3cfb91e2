"""Where quoted values and escaped characters lie in a chunk of text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partition._sources.tables.file_reader import Indices

Bytes = NDArray[np.uint8]
NOWHERE: Indices = np.empty(0, np.int64)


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


def find_quotes(view: Bytes, quote: int, escaped: Indices, edges: bytes, padded: bool) -> Quotes:
    """Find the quoted values in whole lines. `edges` are the bytes between values."""
    marks = np.flatnonzero(view == quote)
    if len(escaped):
        marks = marks[~np.isin(marks, escaped)]
    # The text ends with a line end, which index -1 makes the first value's neighbour too.
    before, after = marks - 1, marks + 1
    if padded:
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
