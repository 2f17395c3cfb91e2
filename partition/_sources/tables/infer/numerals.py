"""Count the plain numbers in each column of a chunk, without parsing one.

Each class of character becomes a stream of bits, one for each byte. A marker bit starts at every
cell and is moved along by shifts and additions, all cells at once, as in Parabix. A cell is a
number if its marker arrives at the separator.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._sources.tables.file_reader import Indices
from partition._sources.tables.text.splitting import Syntax

Bits = NDArray[np.uint64]
_PIECE = 1 << 18  # stays in the processor's cache while every class is looked for
_WORD = np.dtype("<u8")


def count_numerals(data: bytes, syntax: Syntax, rows: int, width: int) -> Indices | None:
    r"""Return each column's count of integers, floats and blanks, or None if the rows are unusual.

    A cell that is none of these for sure, such as 007, +1, 1e999 or 17 digits, is not counted.

    >>> count_numerals(b"1,2.5,x\n007,,3e8\n", Syntax(","), 2, 3).tolist()
    [[1, 0, 0], [0, 1, 1], [0, 1, 0]]
    """
    quoting = (syntax.quote + syntax.escape).encode()
    if syntax.padded or syntax.mark in b" 0123456789.eE+-" or any(n in data for n in quoting):
        return None
    ends, feeds, returns, digits, *classes = _classes(data, syntax.mark[0])
    ends = ends | feeds
    below = np.cumsum(_population(ends))
    is_regular = below[-1] == rows * width and _population(feeds).sum() == rows
    has_returns = returns.any()
    if not is_regular or (has_returns and (_next(returns) & ~feeds).any()):
        return None
    stops = _markers(ends, digits, *classes)
    kinds = [(_past(markers, returns) if has_returns else markers) & ends for markers in stops]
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


def _classes(data: bytes, mark: int) -> list[Bits]:
    def equal(byte: int) -> Callable[[Any], Any] | None:
        return (lambda piece: piece == byte) if byte in data else None

    tests = [
        *map(equal, (mark, *b"\n\r")),
        lambda piece: piece - np.uint8(ord("0")) < 10,
        *map(equal, b"0.-+eE"),
    ]
    view, size = np.frombuffer(data, np.uint8), (len(data) // 64 + 1) * 8
    used: list[tuple[Any, list[Any]]] = [(test, []) for test in tests if test]
    for start in range(0, len(view), _PIECE):
        piece = view[start : start + _PIECE]
        for test, parts in used:
            parts.append(np.packbits(test(piece), bitorder="little"))
    nowhere = np.zeros(size, np.uint8)  # shared by the classes that do not occur
    streams = (np.concatenate([*parts, nowhere[(len(view) + 7) // 8 :]]) for _, parts in used)
    return [(next(streams) if test else nowhere).view(_WORD) for test in tests]


def _markers(ends: Bits, digits: Bits, *classes: Bits) -> tuple[Bits, Bits, Bits]:
    """Return where the integer, the float or the nothing that each cell begins with stops."""
    zeros, points, minus, plus, small_e, capital_e = classes
    starts = _next(ends)
    starts[0] |= np.uint64(1)
    first = _past(starts, minus) & digits
    whole = _through(first & ~(zeros & _previous(digits)), digits)
    floats = _through(_next(whole & points), digits)
    if (exponents := (whole | floats) & (small_e | capital_e)).any():
        after = _next(exponents)
        three = digits & _previous(digits & _previous(digits))  # such a power may overflow
        floats |= _through((_next(after & minus) | _past(after, plus) & ~three) & digits, digits)
    runs = digits
    for length in (1, 2, 4, 8):
        runs = runs & _next(runs, length)
    return whole & ~_next(runs), floats, starts  # 16 digits in a row might not fit int64


def _next(bits: Bits, places: int = 1) -> Bits:
    moved = bits << np.uint64(places)
    moved[1:] |= bits[:-1] >> np.uint64(64 - places)
    return moved


def _previous(bits: Bits) -> Bits:
    moved = bits >> np.uint64(1)
    moved[:-1] |= bits[1:] << np.uint64(63)
    return moved


def _past(markers: Bits, optional: Bits) -> Bits:
    """Move the markers that stand on an optional character beyond it."""
    found = markers & optional
    return markers ^ found | _next(found) if found.any() else markers


def _through(markers: Bits, run: Bits) -> Bits:
    """Move each marker to the end of its run. One that would cross a whole word is lost."""
    total = markers + run
    total[1:] += total[:-1] < run[:-1]
    return total & ~run


def _population(bits: Bits) -> Bits:
    """Return the number of ones in each word."""
    if hasattr(np, "bitwise_count"):  # from NumPy 2 on
        return np.asarray(np.bitwise_count(bits), np.uint64)
    ones = 2**64 - 1
    odd, pairs, nibbles, each = (np.uint64(ones // n) for n in (3, 5, 17, 255))
    bits = bits - (bits >> np.uint64(1) & odd)
    bits = (bits & pairs) + (bits >> np.uint64(2) & pairs)
    return np.asarray((bits + (bits >> np.uint64(4)) & nibbles) * each >> np.uint64(56))


def _cells(some: Bits, words: Indices, ends: Bits, below: Bits) -> Indices:
    """Return the numbers of the cells that stop at `some` of the `ends`, in these `words`."""
    some, found = some[words], [np.empty(0, np.uint64)]
    while len(words):
        lower = ~some & some - np.uint64(1)  # the bits under the lowest one
        found.append(below[words] - _population(ends[words] & ~lower))
        some = some & some - np.uint64(1)
        words, some = words[some > 0], some[some > 0]
    return np.concatenate(found).astype(np.int64)
