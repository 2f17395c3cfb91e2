"""Decide, from the whole file, whether quotes are syntax or plain characters."""

import csv
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from partition._sources.tables.infer.header import traits
from partition._sources.tables.infer.spellings import MISSING
from partition._sources.tables.keywords import Keywords, ambiguous
from partition._sources.tables.text.indexing import RAGGED, TOO_LONG, RowIndex
from partition._sources.tables.text.splitting import RowSpans
from partition._sources.tables.text.stream import Text
from partition._sources.tables.text.syntax import Syntax

_SAMPLE = 200


def choose_quoting(
    text: Text,
    syntax: Syntax,
    index: RowIndex,
    recount: Callable[[Syntax], RowIndex],
    keywords: Keywords,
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
    if fault and fault.kind != TOO_LONG and keywords.escapechar is None:
        escaping = replace(syntax, escape="\\")
        escaped = recount(escaping)
        if not escaped.fault and not escaped.seen["needless"]:
            return escaping, escaped
    # Stray quotes do not wrap a value in nearly every row. A writer does.
    is_habit = seen["quoted"] >= max(2, 0.9 * index.rows)
    if is_habit or keywords.quoting is not None or keywords.quotechar is not None:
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
    readings = [
        (f"for {plain.rows} rows with quotes as plain characters", {"quoting": csv.QUOTE_NONE}),
        (f"for {index.rows} rows with line breaks in values", {"quoting": csv.QUOTE_MINIMAL}),
    ]
    raise ambiguous(
        f"{text.label}, line {index.first['quoted break']}: a quote closes on a later line.",
        # With one column any line is a valid row, so that they all are proves nothing.
        dict(readings if width > 1 else reversed(readings)),
    )


def _lines_spoil_types(text: Text, syntax: Syntax, index: RowIndex) -> bool:
    """Whether the lines of quoted values, as rows, would put words among numbers or paths.

    The rows that a stray quote swallows are like all others.
    """
    chunk = [chunk for chunk in index.chunks if chunk.lines < index.first["quoted break"]][-1]
    data = text.read(chunk.offset, chunk.size)
    quoted, plain = RowSpans(data, syntax, True), RowSpans(data, replace(syntax, quote=""), True)
    broken = np.unique(np.searchsorted(quoted.stops, quoted.quoted_breaks))[:_SAMPLE]
    # Padding may move a row, but not to another line.
    lines = np.searchsorted(plain.breaks, plain.starts)
    broken_lines = np.searchsorted(quoted.breaks, [quoted.starts[broken], quoted.stops[broken]])
    rows = [row for a, b in broken_lines.T for row in range(*np.searchsorted(lines, (a, b + 1)))][
        :_SAMPLE
    ]
    sample = [quoted.values(row) for row in range(min(len(quoted), _SAMPLE))]
    tests = [traits(column) for column in zip(*sample, strict=True)]

    def is_odd(row: int) -> bool:
        cells = zip(plain.values(row), tests, strict=True)
        return any(not test(cell) for cell, own in cells for test in own if cell not in MISSING)

    added = sum(not np.isin(lines[row], broken_lines[0]) for row in rows)
    return sum(map(is_odd, rows)) > added / 2
