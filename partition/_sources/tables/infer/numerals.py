"""Count the plain numbers in each column of a chunk, without parsing one.

Each class of character becomes a stream of bits, one for each byte. A marker bit starts at every
cell and is moved along by shifts and additions, all cells at once, as in Parabix. A cell is a
number if its marker arrives at the separator.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from partition._sources.tables.file_reader import Indices
from partition._sources.tables.text.splitting import RowSpans
from partition._sources.tables.text.syntax import Bytes

Bits = NDArray[np.uint64]
_PIECE = 1 << 18  # of bytes, whose flags stay in the processor's cache
_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_WORD, _HALF = np.dtype("<u8"), np.uint64(32)


def count_numerals(spans: RowSpans, width: int) -> Indices | None:
    r"""Return each column's count of integers, floats and blanks, or None if the rows are unusual.

    Ragged rows are unusual. A cell that is none of these for sure, such as 007, +1, 1e999 or 17
    digits, is not counted.

    >>> from partition._sources.tables.text.syntax import Syntax
    >>> count_numerals(RowSpans(b"1,2.5,x\n007,,3e8\n", Syntax(","), True), 3).tolist()
    [[1, 0, 0], [0, 1, 1], [0, 1, 0]]
    """
    rows, mark = len(spans), spans.syntax.mark
    if spans.has_quotes or mark in b" 0123456789.eE+-" or not 0 < rows == len(spans.breaks):
        return None
    view = np.frombuffer(spans.data, np.uint8, int(spans.breaks[-1]) + 1)
    marks = _stream(view, lambda piece: piece == mark[0])
    ends = marks | _bits_at(spans.stops, len(marks))
    below, words = np.cumsum(_population(ends)), spans.stops >> 6
    later = ends[words] >> (spans.stops & 63).astype(np.uint64) >> np.uint64(1)
    if ((below[words] - _population(later)).view(np.int64) != np.arange(1, rows + 1) * width).any():
        return None
    starts = _next(marks) | _bits_at(spans.starts, len(marks))
    kinds = _stops(view, starts, ends)
    # Only the rarer kinds are located one by one. The commonest is what they leave.
    kinds.append(ends ^ (kinds[0] | kinds[1] | kinds[2]))
    held = [kind != 0 for kind in kinds]  # NumPy counts and finds booleans many times as fast
    commonest = int(np.argmax(list(map(np.count_nonzero, held))))
    counts = np.zeros((width, len(kinds)), np.int64)
    for number, kind in enumerate(kinds):
        if number != commonest:
            cells = _cells(kind, np.flatnonzero(held[number]), ends, below)
            counts[:, number] = np.bincount(cells % width, minlength=width)
    counts[:, commonest] = rows - counts.sum(axis=1)
    return counts[:, :3]


def _bits_at(places: Indices, words: int) -> Bits:
    """Return the stream that has these ascending places."""
    if (np.diff(places >> 6) > 0).all():
        bits = np.zeros(words, _WORD)
        bits[places >> 6] = np.uint64(1) << (places & 63).astype(np.uint64)
        return bits
    flags = np.zeros(64 * words, bool)
    flags[places] = True
    return np.packbits(flags, bitorder="little").view(_WORD)


def _stream(view: Bytes, test: Callable[[Bytes], NDArray[np.bool_]]) -> Bits:
    """Return the stream of the bytes that pass a test."""
    pieces = (view[start : start + _PIECE] for start in range(0, len(view), _PIECE))
    parts = [np.packbits(test(piece), bitorder="little") for piece in pieces]
    padding = np.zeros((len(view) // 64 + 1) * 8 - (len(view) + 7) // 8, np.uint8)
    return np.concatenate([*parts, padding]).view(_WORD)


def _on(view: Bytes, markers: Bits, letter: str) -> Bits:
    """Return the markers that stand on a letter, of either case. Few need no look at all bytes."""

    def test(piece: Bytes) -> NDArray[np.bool_]:
        return np.asarray((piece | np.uint8(32) if letter.isalpha() else piece) == ord(letter))

    is_held = markers != 0
    if np.count_nonzero(is_held) > len(markers) // 4:
        return markers & _stream(view, test)
    words, whole = np.flatnonzero(is_held[:-1]), len(view) // 64 * 64
    lines = np.append(view[:whole].reshape(-1, 64).take(words, axis=0), view[whole:])
    found, words = np.zeros_like(markers), np.append(words, -1)
    found[words] = markers[words] & _stream(lines, test)
    return found


def _stops(view: Bytes, starts: Bits, ends: Bits) -> list[Bits]:
    """Return the ends of the cells that are an integer, a float, and nothing."""
    digits = _stream(view, lambda piece: piece - np.uint8(ord("0")) < 10)
    others = ~(digits | ends)
    first = (starts | _next(_on(view, starts & others, "-"))) & digits
    has_more = _previous(digits)
    whole = _through(first ^ _on(view, first & has_more, "0"), digits)
    points = _on(view, whole & others, ".")
    floats = _through(_next(points), digits)
    if (exponents := _on(view, (whole ^ points | floats) & others, "e")).any():
        after = _next(exponents)
        signs, three = after & others, has_more & _previous(has_more)  # such a power may overflow
        up = (after | _next(_on(view, signs, "+"))) & ~three
        floats |= _through((_next(_on(view, signs, "-")) | up) & digits, digits)
    return [_short(whole & ends, digits), floats & ends, starts & ends]


def _short(stops: Bits, digits: Bits) -> Bits:
    """Return the stops that do not follow 16 digits, which might not fit int64."""
    words = np.flatnonzero(stops != 0)
    # Each half of a word, with the 32 bits before it. The stream's last word ends in no digit.
    runs = np.stack([digits[words] << _HALF | digits[words - 1] >> _HALF, digits[words]])
    for length in (1, 2, 4, 8):
        runs &= runs << np.uint64(length)
    runs = runs << np.uint64(1) >> _HALF
    stops[words] &= ~(runs[0] | runs[1] << _HALF)
    return stops


def _next(bits: Bits, places: int = 1) -> Bits:
    moved = bits << np.uint64(places)
    moved[1:] |= bits[:-1] >> np.uint64(64 - places)
    return moved


def _previous(bits: Bits) -> Bits:
    moved = bits >> np.uint64(1)
    moved[:-1] |= bits[1:] << np.uint64(63)
    return moved


def _through(markers: Bits, run: Bits) -> Bits:
    """Move each marker to the end of its run. One that would cross a whole word is lost."""
    total = markers + run
    total[1:] += total[:-1] < run[:-1]
    return total & ~run


def _population(bits: Bits) -> Bits:
    """Return the number of ones in each word."""
    if hasattr(np, "bitwise_count"):  # from NumPy 2 on
        return np.asarray(np.bitwise_count(bits), np.uint64)
    by_byte = _ONES.take(bits.view(np.uint8)).view(np.uint64)
    return np.asarray(by_byte * np.uint64(0x0101010101010101) >> np.uint64(56))


def _cells(some: Bits, words: Indices, ends: Bits, below: Bits) -> Indices:
    """Return the numbers of the cells that stop at `some` of the `ends`, in these `words`."""
    some, found = some[words], [np.empty(0, np.uint64)]
    while len(words):
        lower = ~some & some - np.uint64(1)  # the bits under the lowest one
        found.append(below[words] - _population(ends[words] & ~lower))
        some = some & some - np.uint64(1)
        words, some = words[some > 0], some[some > 0]
    return np.concatenate(found).astype(np.int64)
