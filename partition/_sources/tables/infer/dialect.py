"""How a delimited file is laid out: its separator, its titles, its names and its first row."""

import re
import warnings
from dataclasses import dataclass, replace

from partition._sources.tables import limits
from partition._sources.tables.infer.header import SURE, header_score, is_number, is_numeric
from partition._sources.tables.infer.separators import (
    Reading,
    asked_syntax,
    best_reading,
    read_with,
)
from partition._sources.tables.infer.spellings import has_decimal_commas
from partition._sources.tables.names import brief, distinct, numbered
from partition._sources.tables.options import SPACES, Options, is_long
from partition._sources.tables.text.row_index import Shape, below
from partition._sources.tables.text.splitting import Syntax
from partition._sources.tables.text.stream import Text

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
    decimal: str


def detect(text: Text, options: Options, is_table: bool) -> Dialect | None:
    """Return the file's dialect, or None if it is plain lines."""
    lines = options.skiprows or 0
    start, sep = below(text, text.start, lines), options.sep
    if found := _SEP_LINE.match(text.read(start, 4096)):
        start, lines, sep = start + found.end(), lines + 1, sep or found[1].decode("latin-1")
    head, is_whole = _head(text, start)
    if sep is not None and is_long(sep) and sep.encode() not in head:
        raise ValueError(
            f"{text.label} has no {sep!r} in its first lines. Pass the very characters between "
            r"values as sep=; the only pattern that it takes is r'\s+'."
        )
    if sep is not None:
        reading = read_with(sep, head, is_whole, options)
    elif best := best_reading(head, is_whole, options, text.label, is_table):
        reading = best
    else:
        reading = read_with(";" if options.decimal == "," else ",", head, is_whole, options)
        if not is_table and (reading.matches or not all(is_number(r[0]) for r in reading.rows)):
            return None
    if len(reading.split) <= (options.header if isinstance(options.header, int) else 0):
        raise ValueError(f"{text.label} has no complete row. Check the file, and skiprows=.")

    limits.check_width(max(reading.widths), text.label)
    top, has_header = _top(reading, options, text.label)
    first = top + has_header
    shape, names = _names(reading, top, has_header, options, text.label)
    split = reading.split
    above = (
        split.lines_before(split.stops[top]) + 1
        if has_header
        else split.lines_before(split.starts[top])
    )
    # Only the whole file decides about quotes and escapes.
    syntax = replace(
        asked_syntax(reading.syntax.sep, options),
        padded=reading.syntax.padded,
        keep_empty=options.skip_blank_lines is False and shape.width == 1,
    )
    body = [row for row in reading.rows[first:] if len(row) == len(reading.rows[-1])]
    commas = syntax.sep != "," and any(map(has_decimal_commas, zip(*body, strict=True)))
    return Dialect(
        syntax=syntax,
        shape=shape,
        names=names,
        header_width=reading.widths[top] if has_header else 0,
        skiprows=lines + split.lines_before(split.starts[top]),
        start=below(text, start, above),
        lines=lines + above,
        decimal=options.decimal or ("," if commas and options.thousands != "," else "."),
    )


def _head(text: Text, start: int) -> tuple[bytes, bool]:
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


def _top(reading: Reading, options: Options, label: str) -> tuple[int, bool]:
    """Return the first row of the table, and whether it is a header."""
    if isinstance(options.header, int):
        is_exact = options.header > 0 or options.skiprows is not None
        return options.header if is_exact else _titles(reading), True
    top = 0 if options.skiprows is not None else _titles(reading)
    if options.header is None:
        return top if _are_comments(reading.rows[:top]) else 0, False
    row, body = reading.rows[top], reading.rows[top + 1 :]
    if _is_short_header(reading, top) or (options.names and list(options.names) == row):
        return top, True
    score = header_score(row, body)
    has_header = score > 0 or (score == 0 and not options.names)
    if abs(score) < SURE and not (options.names and score <= 0):
        warnings.warn(
            f"{label}: the first row ({brief(row)}) could be names or data, and is read as "
            f"{'names' if has_header else 'data'}. Pass header=0 for names, header=None for data.",
            stacklevel=2,
        )
    return top, has_header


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
    named = _filled(reading.split.values(top))
    if named <= widths[0] and _filled(reading.split.values(top + 1)) <= named:
        return named > 1 and header_score(row, body) >= 0
    return _has_row_names(reading, top) and header_score(row, [r[1:] for r in body]) >= SURE


def _has_row_names(reading: Reading, top: int) -> bool:
    body, split = reading.rows[top + 1 :], reading.split
    is_r_style = reading.syntax.sep in ("\t", " ", SPACES) or split.data[split.starts[top]] == 34
    is_one_short = set(reading.widths[top + 1 :]) == {reading.widths[top] + 1}
    return is_r_style and is_one_short and len({row[0] for row in body}) == len(body) > 1


def _names(
    reading: Reading, top: int, has_header: bool, options: Options, label: str
) -> tuple[Shape, list[str]]:
    """Return the shape of a row of data, and a name for each of its values."""
    first, header = top + has_header, reading.split.values(top)
    width = len(header)
    if has_header and _is_short_header(reading, top):
        width = reading.widths[first]
        if _filled(reading.split.values(first)) > _filled(header):
            header = ["", *header]
    if has_header and header[0].startswith("# ") and is_numeric([r[0] for r in reading.rows[1:]]):
        header[0] = header[0][2:]
    used = max(_filled(header), len(options.names or ()), 1)
    if used < width:
        sample = range(first, min(len(reading.rows), first + 20))
        used = max([used, *(_filled(reading.split.values(row)) for row in sample)])
    names = distinct([*header, *[""] * width][:width]) if has_header else numbered(width)
    if options.names:
        if not used <= len(options.names) <= width:
            raise ValueError(
                f"names= has {len(options.names)} names, but the rows of {label} have "
                f"{min(used, width)} values. Name every column, and choose with columns=."
            )
        names[: len(options.names)] = options.names
    return Shape(width, max(0, width - used)), names
