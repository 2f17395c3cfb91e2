"""Rows of delimited text as Arrow columns."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from partition._sources.tables.arrow_types import count_infinite, is_plain
from partition._sources.tables.infer.spellings import ANY_NAN, FALSE, MISSING, TRUE, Notation
from partition._sources.tables.text.excerpts import Excerpt
from partition._sources.tables.text.splitting import RowSpans
from partition._sources.tables.text.syntax import Syntax

# Arrow reads -nan as NaN anyway, and would follow each negative number into its list of nulls.
_NULLS = [text for text in MISSING if not text.startswith("-")]
_BLOCK_BYTES = 1 << 19
_BLOCK_ROWS = 256


def parse(
    excerpt: Excerpt,
    syntax: Syntax,
    width: int,
    types: Mapping[int, pa.DataType],
    missing: Sequence[str],
) -> list[pa.Array]:
    """Return the columns at these positions.

    Raises ArrowInvalid for an infinity: only its text tells whether it is an overflow.
    """
    data, names = excerpt.data, [str(position) for position in types]
    # Arrow drops a byte order mark from the row that happens to come first.
    guard = int(data[:3].to_pybytes() == b"\xef\xbb\xbf")
    table = csv.read_csv(
        pa.py_buffer(b"\n" + data.to_pybytes()) if guard else data,
        csv.ReadOptions(
            use_threads=False,
            block_size=_block_size(excerpt),
            skip_rows=guard,
            column_names=list(map(str, range(width))),
        ),
        csv.ParseOptions(
            delimiter=syntax.mark.decode(),
            quote_char=(excerpt.has_quotes and syntax.quote) or False,
            escape_char=syntax.escape or False,
            newlines_in_values=excerpt.has_quotes,
            ignore_empty_lines=False,
        ),
        csv.ConvertOptions(
            check_utf8=False,
            include_columns=names,
            column_types=dict(zip(names, types.values(), strict=True)),
            null_values=[*_NULLS, *missing],
            true_values=[*TRUE, "1"],
            false_values=[*FALSE, "0"],
        ),
    )
    if len(table) != excerpt.rows:
        raise pa.ArrowInvalid(f"{len(table)} rows were parsed where {excerpt.rows} were counted")
    columns = [column.chunk(0) for column in table.combine_chunks().columns]
    if any(pa.types.is_floating(column.type) and count_infinite(column) for column in columns):
        raise pa.ArrowInvalid("a value is infinite")
    return columns


def _block_size(excerpt: Excerpt) -> int:
    """Arrow goes through a block once for each column, so it should stay in the CPU's cache."""
    whole = len(excerpt.data) + 16
    if excerpt.has_quotes:  # on a block's edge, a quoted CRLF would lose its LF
        return whole
    return min(whole, max(_BLOCK_BYTES, _BLOCK_ROWS * excerpt.longest))


def has_codes(spans: RowSpans) -> bool:
    """Whether a value may begin like 007 or 0x1F, which Arrow would take for numbers."""
    view = np.frombuffer(spans.data, np.uint8)
    step, mark = 1 << 18, ord(spans.syntax.mark)  # pieces that stay in the processor's cache
    if view[0] == ord("0") and view[1] >= ord("0") and view[1] != mark:
        return True
    for start in range(0, len(view) - 2, step):
        piece = view[start : start + step + 2]
        before = piece[:-2]
        opens = before < ord(".") if mark < ord(".") else (before < ord(".")) | (before == mark)
        found = start + np.flatnonzero(opens & (piece[1:-1] == ord("0")) & (piece[2:] >= ord("0")))
        is_signed = (view[found] == ord("-")) | (view[found] == ord("+"))
        is_exponent = is_signed & ((view[found - 1] | 32) == ord("e"))
        if (~is_exponent & (view[found + 2] != mark)).any():
            return True
    return False


def convert(
    cells: pa.Array, kind: pa.DataType, notation: Notation, missing: Sequence[str]
) -> pa.Array:
    """Return text as another type. Raises ArrowInvalid rather than change a value."""
    is_text = pa.types.is_large_string(kind) or pa.types.is_large_binary(kind)
    if not is_text:
        cells, missing = pc.ascii_trim_whitespace(cells), [*MISSING, *missing]
    if missing:
        is_missing = pc.is_in(cells, pa.array(missing, cells.type))
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            is_missing = pc.or_(is_missing, pc.match_substring_regex(cells, f"^[-+]?{ANY_NAN}$"))
        cells = pc.if_else(is_missing, pa.scalar(None, cells.type), cells)
    if not is_plain(kind):
        return cells.cast(kind)
    cells = pc.ascii_ltrim(notation.plain(cells), "+")
    if pa.types.is_integer(kind):
        cells = pc.replace_substring_regex(cells, r"\.0*$", "")
    values = cells.cast(pa.float32()).cast(kind) if kind == pa.float16() else cells.cast(kind)
    infinite = pa.types.is_floating(kind) and count_infinite(values)
    if infinite and infinite > pc.match_substring(cells, "inf", ignore_case=True).true_count:
        raise pa.ArrowInvalid("a value is too large for its type")
    return values


def first_unconvertible(
    cells: pa.Array, kind: pa.DataType, notation: Notation, missing: Sequence[str]
) -> int:
    """Return the first position at which `convert` fails."""
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(cells[low:middle], kind, notation, missing)
            low = middle
        except pa.ArrowException:
            high = middle
    return low
