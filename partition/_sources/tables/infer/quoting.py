"""Decide, from the whole file, whether quotes are syntax or plain characters."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from partition._sources.tables.infer.header import traits
from partition._sources.tables.infer.spellings import MISSING
from partition._sources.tables.options import Options
from partition._sources.tables.text.row_index import RAGGED, RowIndex
from partition._sources.tables.text.splitting import Split, Syntax
from partition._sources.tables.text.stream import Text

_SAMPLE = 200


def choose_quoting(
    text: Text,
    syntax: Syntax,
    index: RowIndex,
    recount: Callable[[Syntax], RowIndex],
    options: Options,
    width: int,
) -> tuple[Syntax, RowIndex]:
    """Return the syntax that fits best, given the `index` with quotes as syntax.

    If none fits, the index returned has the fault to report.
    """
    seen, fault = index.seen, index.fault
    if not syntax.quote or not (fault or seen["bare"] or "quoted break" in index.first):
        return syntax, index
    if not seen["quoted"] and (fault is None or fault.kind == RAGGED):
        return syntax, index  # no value begins with a quote, so both readings are the same
    if fault and options.escapechar is None:
        escaping = replace(syntax, escape="\\")
        escaped = recount(escaping)
        if not escaped.fault and not escaped.seen["needless"]:
            return escaping, escaped
    if options.quoting is not None or options.quotechar is not None:
        return syntax, index
    # Stray quotes do not wrap a value in nearly every row. A writer does.
    is_habit = seen["quoted"] >= max(2, 0.9 * index.rows)
    if is_habit:
        return syntax, index
    literal = replace(syntax, quote="")
    plain = recount(literal)
    if plain.fault:
        return (literal, plain) if fault and plain.fault.line > fault.line else (syntax, index)
    # A writer that quotes would have escaped the quotes that stand bare inside values.
    if fault or seen["bare"]:
        return literal, plain
    if (seen["doubled"] and seen["quoted"] > 1) or _lines_spoil_types(text, syntax, index):
        return syntax, index
    warnings.warn(
        f"{text.label}, line {index.first['quoted break']}: a quote that closes on a later line. "
        f"The file has {index.rows} rows if quotes are syntax and {plain.rows} if they are plain "
        f"characters; it is read as {index.rows if width == 1 else plain.rows}. "
        "Pass quoting=csv.QUOTE_MINIMAL or quoting=csv.QUOTE_NONE to settle it.",
        stacklevel=2,
    )
    # With one column any line is a valid row, so that they all are proves nothing.
    return (syntax, index) if width == 1 else (literal, plain)


def _lines_spoil_types(text: Text, syntax: Syntax, index: RowIndex) -> bool:
    """Whether the lines of quoted values, as rows, would put words among numbers or paths.

    The rows that a stray quote swallows are like all others.
    """
    chunk = [chunk for chunk in index.chunks if chunk.lines < index.first["quoted break"]][-1]
    data = text.read(chunk.offset, chunk.size)
    quoted, plain = Split(data, syntax, True), Split(data, replace(syntax, quote=""), True)
    broken = np.unique(np.searchsorted(quoted.stops, quoted.quoted_breaks))[:_SAMPLE]
    # Padding may move a row, but not to another line.
    lines = np.searchsorted(plain.breaks, plain.starts)
    spans = np.searchsorted(quoted.breaks, [quoted.starts[broken], quoted.stops[broken]])
    rows = [row for a, b in spans.T for row in range(*np.searchsorted(lines, (a, b + 1)))][:_SAMPLE]
    sample = [quoted.values(row) for row in range(min(len(quoted), _SAMPLE))]
    tests = [traits(column) for column in zip(*sample, strict=True)]

    def is_odd(row: int) -> bool:
        cells = zip(plain.values(row), tests, strict=True)
        return any(not test(cell) for cell, own in cells for test in own if cell not in MISSING)

    added = sum(not np.isin(lines[row], spans[0]) for row in rows)
    return sum(map(is_odd, rows)) > added / 2
