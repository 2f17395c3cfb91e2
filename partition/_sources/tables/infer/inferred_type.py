"""A text column's type, given what all of its cells look like."""

import re
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import pyarrow as pa

from partition._sources.tables.arrow_types import TEXT
from partition._sources.tables.infer.spellings import Kind, Notation
from partition._sources.tables.infer.type_scan import Evidence

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_POINTS = {Kind.FLOAT, Kind.GROUPED, Kind.COMMAS_INT}
_COMMAS = {Kind.COMMA, Kind.GROUPED_COMMA, Kind.POINTS_INT}
_UNCLEAR = {Kind.COMMA_3, Kind.POINT_3}
_NUMBERS = {Kind.INT, Kind.HUGE} | _POINTS | _COMMAS | _UNCLEAR


class InferredType(NamedTuple):
    type: pa.DataType
    has_missing: bool = True
    notation: Notation = Notation()
    doubt: str = ""  # what to warn about


def infer_type(name: str, evidence: Evidence, sep: str, decimal: str) -> InferredType:
    """Return a column's type. `decimal` is the mark that the top of the file suggests."""
    counts = evidence.counts
    kinds = set(compress(Kind, counts.tolist()))
    present = kinds - {Kind.BLANK, Kind.ABSENT}
    has_missing = present != kinds

    def doubt(among: set[Kind], outcome: str) -> str:
        label, line, text = min(evidence.firsts[k] for k in among & kinds if k in evidence.firsts)
        return f"{label}, line {line}: column {name!r} holds {text!r}, {outcome}"

    if not present:
        return InferredType(TEXT if Kind.ABSENT in kinds else pa.float64())
    if present == {Kind.BOOL}:
        return InferredType(pa.bool_(), has_missing)
    if Kind.CODE in present or not present & _NUMBERS:
        return InferredType(TEXT)
    if present - _NUMBERS:
        if counts[list(_NUMBERS)].sum() < counts[[Kind.WORD, Kind.BOOL]].sum():
            return InferredType(TEXT)
        outcome = (
            "so it is read as text although most of it is numbers. Pass na_values=, skipfooter= "
            "or skiprows= to leave that out, or dtype=str to confirm text."
        )
        return InferredType(TEXT, doubt=doubt({Kind.WORD, Kind.BOOL}, outcome))
    if present <= {Kind.INT, Kind.HUGE}:
        return InferredType(TEXT) if Kind.HUGE in present else InferredType(pa.int64(), has_missing)
    if present <= {Kind.INT, Kind.HUGE, Kind.FLOAT, Kind.POINT_3} and Kind.FLOAT in present:
        return InferredType(pa.float64())

    marks = _COMMAS | _UNCLEAR | _POINTS
    settle = "Pass decimal= or thousands= to settle it, or dtype=str for text."
    # In a comma-separated file, "3,17" is as likely a list of labels as a number.
    if present & _COMMAS and (present & _POINTS or sep == ","):
        return InferredType(TEXT, doubt=doubt(_COMMAS, f"so it is read as text. {settle}"))
    if present & _POINTS:
        has_commas, is_sure = False, True
    elif present & _COMMAS:
        has_commas, is_sure = True, sep == ";"
    else:
        has_commas, is_sure = (
            decimal == "," or sep == ";",
            decimal == "," and Kind.POINT_3 not in present,
        )
    notation = Notation(",", ".") if has_commas else Notation(".", ",")
    grouping = Kind.POINT_3 if has_commas else Kind.COMMA_3
    is_whole = present <= {Kind.INT, Kind.COMMAS_INT, Kind.POINTS_INT, grouping}
    outcome = f"which is read with {notation.decimal!r} as the decimal mark. {settle}"
    kind = pa.int64() if is_whole else pa.float64()
    return InferredType(kind, has_missing, notation, "" if is_sure else doubt(marks, outcome))


def hive_type(values: Sequence[str | None]) -> pa.DataType:
    """Return int64 if every `name=value` folder spells a plain integer, else text.

    >>> str(hive_type(["1", None])), str(hive_type(["1", "02"]))
    ('int64', 'large_string')
    """
    integers = all(value is None or _INTEGER.fullmatch(value) for value in values)
    return pa.int64() if integers else TEXT
