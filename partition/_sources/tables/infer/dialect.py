"""How a delimited file is laid out: its separator, its titles, its names and its first row."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from partition._io import brief
from partition._sources.tables import limits
from partition._sources.tables.infer.encoding import (
    count_uses,
    is_western,
    sample_at,
    unknown_encoding,
)
from partition._sources.tables.infer.header import SURE, header_score, is_number, is_numeric
from partition._sources.tables.infer.separators import (
    Reading,
    asked_syntax,
    best_reading,
    lists_numbers,
    read_with,
)
from partition._sources.tables.infer.spellings import (
    has_decimal_commas,
    has_only_groups,
    shown_decimal,
)
from partition._sources.tables.keywords import SPACES, Keywords, Layout, ambiguous, is_long
from partition._sources.tables.names import distinct, numbered
from partition._sources.tables.text.indexing import Shape, below
from partition._sources.tables.text.stream import Text
from partition._sources.tables.text.syntax import Syntax

_SEP_LINE = re.compile(rb'"?sep=([^\r\n])"?\1*(\r\n|\r|\n)', re.IGNORECASE)
_COMMENT = re.compile(r"#(\s|#)")
_MOST_TITLES = 50


@dataclass(frozen=True)
class Dialect:
    syntax: Syntax
    shape: Shape
    names: list[str]  # one for each value of a row, the empty ones at its end included
    header_width: int  # 0 without a header
    skiprows: int
    start: int  # the offset of the first row of data
    lines: int  # and the number of lines above it
    decimal: str  # the mark that the top of the file suggests
    shown_decimal: str  # and that it leaves no doubt about, if any
    has_points_in_doubt: bool  # as in 1.234


def detect(
    text: Text, keywords: Keywords, is_table: bool, expected: Collection[str]
) -> Dialect | None:
    """Return the file's dialect, or None if it is plain lines. `expected` names columns."""
    lines = keywords.skiprows or 0
    start, sep = below(text, text.start, lines), keywords.sep
    if found := _SEP_LINE.match(text.read(start, 4096)):
        start, lines, sep = start + found.end(), lines + 1, sep or found[1].decode("latin-1")
    head, is_whole = head_of(text, start)
    if sep is not None and is_long(sep) and sep.encode() not in head:
        raise ValueError(
            f"{text.label} has no {sep!r} in its first lines. Pass the very characters between "
            r"values as sep=; the only pattern that it takes is r'\s+'."
        )
    if sep is not None:
        reading = read_with(sep, head, is_whole, keywords)
    elif best := best_reading(head, is_whole, keywords, text.label, is_table):
        reading = best
        if (best.syntax.sep == "," or best.share < 1) and lists_numbers(head):
            if not is_table:
                return None
            raise ambiguous(
                f"{text.label} has a space between each path and its lists of numbers.",
                {
                    f"for {brief(best.rows[0])}": {"sep": best.syntax.sep},
                    "for whole lines": {"format": "lines"},
                },
            )
    else:
        reading = read_with(";" if keywords.decimal == "," else ",", head, is_whole, keywords)
        if not is_table and (reading.matches or not all(is_number(r[0]) for r in reading.rows)):
            _refuse_double_colons(head, is_whole, keywords, text.label)
            return None
    if len(reading.spans) <= (keywords.header if isinstance(keywords.header, int) else 0):
        raise ValueError(f"{text.label} has no complete row. Check the file, and skiprows=.")

    limits.check_width(max(reading.widths), text.label)
    top, has_header = _top(reading, keywords, text.label, expected)
    shape, names = _names(reading, top, has_header, keywords, text.label)
    spans = reading.spans
    titles = spans.lines_before(spans.starts[top]) if top or has_header else 0
    above = spans.lines_before(spans.stops[top]) + 1 if has_header else titles
    joins_returns = keywords.skip_blank_lines is None
    above += has_header and joins_returns and spans.data.startswith(b"\r\r\n", spans.stops[top])
    if has_header and not keywords.names:
        _check_encoding(text, spans.data[spans.starts[top] : spans.stops[top]], head)
    # Only the whole file decides about quotes and escapes.
    syntax = replace(
        asked_syntax(reading.syntax.sep, keywords),
        padded=reading.syntax.padded,
        keep_hollow=not keywords.skip_blank_lines,
        keep_empty=not keywords.skip_blank_lines and shape.width == 1,
        trims_end=keywords.skip_blank_lines is None,
        joins_returns=joins_returns,
    )
    body = [row for row in reading.rows[top + has_header :] if len(row) == len(reading.rows[-1])]
    columns = list(zip(*body, strict=True))
    commas = syntax.sep != "," and any(map(has_decimal_commas, columns))
    decimal = keywords.decimal or ("," if commas and keywords.thousands != "," else ".")
    shown = "" if keywords.has_marks else shown_decimal(columns, syntax.sep)
    may_group = syntax.sep == ";" and not shown and any(map(has_only_groups, columns))
    return Dialect(
        syntax=syntax,
        shape=shape,
        names=names,
        header_width=reading.widths[top] if has_header else 0,
        skiprows=lines + titles,
        start=below(text, start, above),
        lines=lines + above,
        decimal=decimal,
        shown_decimal=shown,
        has_points_in_doubt=decimal == "," or may_group,
    )


def _refuse_double_colons(head: bytes, is_whole: bool, keywords: Keywords, label: str) -> None:
    if b"::" in head and (reading := read_with("::", head, is_whole, keywords)).share == 1:
        readings: dict[str, Layout] = {
            "for whole lines": {"format": "lines"},
            f"for {brief(reading.rows[0])}": {"sep": "::"},
        }
        if reading.holds_data:
            raise ambiguous(f"{label} divides evenly by '::'.", readings)


def _check_encoding(text: Text, header: bytes, head: bytes) -> None:
    """The names are given out before the rows are read, and may be the only words."""
    if header.decode(errors="ignore").encode() == header:
        return
    uses, place = count_uses(head)
    if not is_western(uses):
        raise unknown_encoding(text.label, sample_at(head, place or 0))


def head_of(text: Text, start: int) -> tuple[bytes, bool]:
    """Return enough of the top to hold a few lines, and whether that is all there is."""
    size = limits.HEAD_BYTES
    while True:
        head = text.read(start, size)
        lines = max(head.count(b"\n"), head.count(b"\r"))
        if len(head) < size or lines >= (10 if size < limits.BLOCK_BYTES else 1):
            return head, len(head) < size
        if size > limits.MAX_ROW_BYTES:
            raise limits.row_too_long(f"{text.label}, line 1")
        size = min(4 * size, limits.MAX_ROW_BYTES + 1)


def _filled(row: list[str]) -> int:
    """Return the length of a row without the empty values at its end."""
    return max((n + 1 for n, text in enumerate(row) if text.strip()), default=0)


def _top(
    reading: Reading, keywords: Keywords, label: str, expected: Collection[str]
) -> tuple[int, bool]:
    """Return the first row of the table, and whether it is a header."""
    if isinstance(keywords.header, int):
        is_exact = keywords.header > 0 or keywords.skiprows is not None
        return keywords.header if is_exact else _titles(reading), True
    top = 0 if keywords.skiprows is not None else _titles(reading)
    if keywords.header is None:
        return top if _are_comments(reading.rows[:top]) else 0, False
    row, body = reading.rows[top], reading.rows[top + 1 :]
    if _is_short_header(reading, top) or (keywords.names and list(keywords.names) == row):
        return top, True
    score = header_score(row, body)
    if abs(score) >= SURE or (keywords.names and score <= 0):
        return top, score > 0
    asked = {name.strip().casefold() for name in expected}
    for has_header, names in (True, distinct(row)), (False, numbered(len(row))):
        if asked and asked <= {name.casefold() for name in names}:
            return top, has_header
    readings: list[tuple[str, Layout]] = [
        ("if it holds names", {"header": 0}),
        ("if it is a sample", {"header": None}),
    ]
    raise ambiguous(
        f"{label}: the first row ({brief(row)}) could be names or data.",
        dict(readings if score >= 0 else reversed(readings)),
    )


def _are_comments(rows: list[list[str]]) -> bool:
    return all(_COMMENT.match(row[0]) or row == ["#"] for row in rows)


def _titles(reading: Reading) -> int:
    """Count the rows above the table. Apart from comments, they count only above a header."""
    rows, widths, width = reading.rows, reading.widths, reading.width

    def is_comment(n: int) -> bool:
        return _are_comments([rows[n]]) or (rows[n][0] == "#" and reading.syntax.sep == SPACES)

    def could_be_title(n: int) -> bool:
        return widths[n] != width or (width > 1 and _filled(rows[n]) < 2) or is_comment(n)

    tops = range(min(_MOST_TITLES, len(rows)))
    top = next((n for n in tops if not could_be_title(n)), 0)
    if top == 0 or width == 1:
        return 0
    score = header_score(rows[top], rows[top + 1 :])
    if score >= SURE:
        return top
    if _is_short_header(reading, top - 1):
        return top - 1
    if all(map(is_comment, range(top))):
        # numpy.savetxt writes its header as a comment.
        return top - (widths[top - 1] == width and reading.syntax.sep != SPACES)
    return top if score >= 0 and all(widths[n] == 1 for n in range(top)) else 0


def _is_short_header(reading: Reading, top: int) -> bool:
    """Whether a row names the ones below, but for a trailing separator or R's row names."""
    row, body, widths = reading.rows[top], reading.rows[top + 1 :], reading.widths[top + 1 :]
    if not body or len(set(widths[:20])) > 1 or widths[0] == reading.widths[top]:
        return False
    named = _filled(reading.spans.values(top))
    if named <= widths[0] and _filled(reading.spans.values(top + 1)) <= named:
        return named > 1 and header_score(row, body) >= 0
    return _has_row_names(reading, top) and header_score(row, [r[1:] for r in body]) >= SURE


def _has_row_names(reading: Reading, top: int) -> bool:
    body, spans = reading.rows[top + 1 :], reading.spans
    is_r_style = reading.syntax.sep in ("\t", " ", SPACES) or spans.data[spans.starts[top]] == 34
    is_one_short = set(reading.widths[top + 1 :]) == {reading.widths[top] + 1}
    return is_r_style and is_one_short and len({row[0] for row in body}) == len(body) > 1


def _names(
    reading: Reading, top: int, has_header: bool, keywords: Keywords, label: str
) -> tuple[Shape, list[str]]:
    """Return the shape of a row of data, and a name for each of its values."""
    first, header = top + has_header, reading.spans.values(top)
    width = len(header)
    if has_header and _is_short_header(reading, top):
        width = reading.widths[first]
        if _filled(reading.spans.values(first)) > _filled(header):
            header = ["", *header]
    if has_header and header[0].startswith("# ") and is_numeric([r[0] for r in reading.rows[1:]]):
        header[0] = header[0][2:]
    used = max(_filled(header), len(keywords.names or ()), 1)
    if used < width:
        sample = range(first, min(len(reading.rows), first + 20))
        used = max([used, *(_filled(reading.spans.values(row)) for row in sample)])
    names = distinct([*header, *[""] * width][:width]) if has_header else numbered(width)
    if keywords.names:
        if not used <= len(keywords.names) <= width:
            raise ValueError(
                f"names= has {len(keywords.names)} names, but the rows of {label} have "
                f"{min(used, width)} values. Name every column, and choose with columns=."
            )
        names[: len(keywords.names)] = keywords.names
    return Shape(width, max(0, width - used)), names
