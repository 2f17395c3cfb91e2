"""Columns that are spelled in folder names, such as `split=train`."""

import re
from collections.abc import Sequence

import pyarrow as pa

from partition._sources.tables.arrow_types import TEXT

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def hive_type(values: Sequence[str | None]) -> pa.DataType:
    """Return int64 if every folder spells a plain integer, else text.

    >>> str(hive_type(["1", None])), str(hive_type(["1", "02"]))
    ('int64', 'large_string')
    """
    integers = all(value is None or _INTEGER.fullmatch(value) for value in values)
    return pa.int64() if integers else TEXT


def constant(value: str | None, rows: int) -> pa.Array:
    """Return a folder's value once for each row, or nulls for a column that a file lacks."""
    return pa.nulls(rows) if value is None else pa.repeat(pa.scalar(value, TEXT), rows)
