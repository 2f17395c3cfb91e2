"""Which character separates values, judged by the top of the file."""

import csv
import re
from collections import Counter
from dataclasses import replace
from functools import cached_property

from partition._io import brief
from partition._sources.tables import limits
from partition._sources.tables.infer.encoding import lenient
from partition._sources.tables.infer.header import is_numeric
from partition._sources.tables.keywords import SPACES, Keywords, ambiguous, is_long
from partition._sources.tables.text.splitting import RowSpans, first_rows
from partition._sources.tables.text.syntax import Syntax

_MARKS = "\t|;,"  # the rarer in ordinary text, the earlier
_ROWS, _VALUES = 100, 200
_PATH = re.compile(r"\S*(/\S*|\.\w{2,5})")
_PATH_AND_NUMBERS = re.compile(r"[^,]+\.[A-Za-z]\w{1,4}( +-?[\d.]+(,-?[\d.]+)*)* *")


class Reading:
    """The top of a file under one syntax."""

    def __init__(self, head: bytes, is_whole: bool, syntax: Syntax) -> None:
        self.syntax = syntax
        is_long_line = len(head) > 64 * limits.HEAD_BYTES
        self.spans = (first_rows if is_long_line else RowSpans)(head, syntax, is_whole)
        self.widths: list[int] = self.spans.widths()[:1000].tolist()
        counts = Counter(width for width in self.widths if width > 1)
        self.width: int = counts.most_common(1)[0][0] if counts else 1
        self.matches = counts[self.width]
        self.share = self.matches / max(1, len(self.widths))

    @cached_property
    def rows(self) -> list[list[str]]:
        """The first values of the first rows."""
        return [self.spans.values(row, _VALUES) for row in range(min(_ROWS, len(self.spans)))]

    @cached_property
    def columns(self) -> list[tuple[str, ...]]:
        rows = [r for r, width in zip(self.rows, self.widths, strict=False) if width == self.width]
        return list(zip(*rows[len(rows) > 1 :], strict=True))

    @property
    def holds_data(self) -> bool:
        """Whether some column is numbers or paths, which the pieces of sentences are not."""
        return any(is_numeric(c) or all(map(_PATH.fullmatch, c)) for c in self.columns)


def asked_syntax(sep: str, keywords: Keywords) -> Syntax:
    """Return the syntax that the keywords spell, before any guess."""
    return Syntax(
        sep=sep,
        quote=""
        if keywords.quoting == csv.QUOTE_NONE or is_long(sep)
        else keywords.quotechar or '"',
        escape=keywords.escapechar or "",
        padded=bool(keywords.skipinitialspace),
        keep_hollow=keywords.skip_blank_lines is False,
    )


def read_with(sep: str, head: bytes, is_whole: bool, keywords: Keywords) -> Reading:
    """Return the best reading with this separator."""
    syntax = asked_syntax(sep, keywords)
    if keywords.skipinitialspace is None and sep not in (" ", SPACES) and b" " in head:
        sample = head[: limits.HEAD_BYTES]
        bare = RowSpans(sample, replace(syntax, padded=True), is_whole and sample == head)
        pairs = [p for p in zip(sample.splitlines(), bare.data.splitlines(), strict=False) if p[1]]
        syntax = replace(syntax, padded=sum(a != b for a, b in pairs) >= max(1, len(pairs) / 2))
    best = Reading(head, is_whole, syntax)
    if syntax.quote and keywords.quoting is None and (best.spans.quotes.is_open or best.share < 1):
        for other in (replace(syntax, escape="\\"), replace(syntax, quote="")):
            reading = Reading(head, is_whole, other)
            # One more row may be only the last of a truncated file.
            is_longer = len(reading.spans) > 1.1 * len(best.spans) + bool(len(best.spans))
            if reading.share > best.share or (reading.share == best.share and is_longer):
                best = reading
    return best


def best_reading(
    head: bytes, is_whole: bool, keywords: Keywords, label: str, is_table: bool
) -> Reading | None:
    """Return the reading whose rows agree best on their width, or None for one column.

    `is_table` says that the name or a keyword promises a table. Ragged rows are then an error,
    not a reason to read plain lines.
    """
    marks = [mark for mark in _MARKS if mark.encode() in head]
    readings = [read_with(mark, head, is_whole, keywords) for mark in marks]
    readings = [r for r in readings if (_could_be if is_table else _must_be)(r)]
    if ending := [r for r in readings if _ends_lines(r, is_table)]:
        readings = [r for r in readings if r not in ending]
        if not readings:
            return None
    readings = [r for r in readings if r.syntax.sep != keywords.decimal] or [
        r for r in readings if r.widths[0] > 1 and not all(map(str.isdecimal, r.rows[0]))
    ]
    best = max(readings, key=lambda reading: reading.share, default=None)
    if (best is None or best.share < 0.9) and b" " in head:
        spaced = read_with(SPACES, head, is_whole, keywords)
        fits = _agrees(spaced) and spaced.holds_data
        if fits and (best is None or (spaced.share > best.share and best.widths[0] == 1)):
            return spaced
    for other in readings:
        if best and other is not best and other.share == best.share and _is_rival(other, best):
            raise ambiguous(
                f"{label} divides evenly by both {best.syntax.sep!r} and {other.syntax.sep!r}.",
                {f"for {brief(r.rows[0])}": {"sep": r.syntax.sep} for r in (best, other)},
            )
    return best


def lists_numbers(head: bytes) -> bool:
    r"""Whether each line is a path and lists of numbers, whose commas do not separate columns.

    >>> lists_numbers(b"a.jpg 10,20,30,40,1\nb.jpg\n"), lists_numbers(b"a.jpg,10,20\n")
    (True, False)
    """
    lines = [line for line in lenient(head[: limits.HEAD_BYTES]).splitlines() if line]
    whole = lines[: min(_ROWS, max(1, len(lines) - 1))]
    return b"," in head and all(map(_PATH_AND_NUMBERS.fullmatch, whole))


def _could_be(reading: Reading) -> bool:
    if not reading.matches:
        return False
    return reading.widths[0] > 1 or (reading.matches > 1 and reading.share >= 0.4)


def _ends_lines(reading: Reading, is_table: bool) -> bool:
    """Whether a mark is the last character of each line's text, as a statement's `;` is."""
    sep, others = reading.syntax.sep, reading.columns[1:]
    if sep == "\t" or not others or any(map(str.strip, others[-1])):
        return False
    # Kaldi's wav.scp has an id and a command, which may hold further pipes.
    if sep == "|" and all(len(row[0].split()) > 2 for row in reading.rows if len(row) > 1):
        return reading.syntax.padded or len(others) == 1
    return not is_table and not any(text.strip() for column in others for text in column)


def _agrees(reading: Reading) -> bool:
    """Whether nearly all rows have one width, apart from titles above them."""
    if not reading.matches:
        return False
    titles = reading.widths.index(reading.width)
    below = len(reading.widths) - titles
    return titles <= reading.matches - 1 and reading.matches >= 0.9 * below


def _must_be(reading: Reading) -> bool:
    if reading.syntax.sep in "\t|":
        return _agrees(reading) or (reading.widths[:1] == [reading.width] and reading.share > 0.6)
    # In sentences, a space follows a comma or a semicolon.
    is_prose = reading.syntax.padded and not reading.holds_data
    return _agrees(reading) and not is_prose


def _is_rival(other: Reading, best: Reading) -> bool:
    if best.syntax.sep == "\t" or (other.syntax.padded and not best.syntax.padded):
        return False
    has_decimal_commas = any(is_numeric(c) and "," in "".join(c) for c in best.columns)
    return not (other.syntax.sep == "," and has_decimal_commas)
