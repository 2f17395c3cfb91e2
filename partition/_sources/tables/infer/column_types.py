"""A text column's type, given what all of its cells look like."""

import re
from collections.abc import Sequence
from itertools import compress
from typing import Any

import pyarrow as pa

from partition._sources.tables.arrow_types import TEXT
from partition._sources.tables.infer.cell_counts import FEW_WORDS, CellCounts
from partition._sources.tables.infer.dialect import Dialect
from partition._sources.tables.infer.spellings import Kind, Notation
from partition._sources.tables.keywords import AskedType, ambiguous

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_WORDS = {Kind.WORD, Kind.BOOL}
_LONG = {Kind.LONG, Kind.HUGE}
_WHOLE = {Kind.INT, *_LONG}
_POINTS = {Kind.FLOAT, Kind.GROUPED, Kind.COMMAS_INT}
_GROUPED_COMMAS = {Kind.GROUPED_COMMA, Kind.SPACED_COMMA}
_COMMAS = {Kind.COMMA, Kind.POINTS_INT, *_GROUPED_COMMAS}
_UNCLEAR = {Kind.COMMA_3, Kind.POINT_3}
_NUMBERS = {Kind.GROUPS} | _WHOLE | _POINTS | _COMMAS | _UNCLEAR


class TextColumn:
    """Decides how to read a column, or raises where its cells leave that open."""

    def __init__(self, name: str, cells: CellCounts, dialect: Dialect, asked: AskedType) -> None:
        self._name = name
        self._cells = cells
        self._dialect = dialect
        self._asked = asked
        self._all_kinds = set(compress(Kind, cells.counts.tolist()))
        self._kinds = self._all_kinds - {Kind.BLANK, Kind.ABSENT}
        self._as_text = {"if it is text": {"dtype": {name: "str"}}}

    def settle(self, known: Notation | None) -> tuple[pa.Field, Notation]:
        """Return its type and the marks in its numbers, unless those are `known`."""
        kinds, field = self._kinds, pa.field(self._name, TEXT)
        if not kinds:
            kind = TEXT if Kind.ABSENT in self._all_kinds else pa.float64()
            return field.with_type(kind), Notation()
        field = field.with_nullable(kinds != self._all_kinds)
        if kinds == {Kind.BOOL}:
            return field.with_type(pa.bool_()), Notation()
        if self._is_text():
            return field.with_nullable(True), Notation()
        notation = known or self._notation()
        grouping = Kind.POINT_3 if notation.decimal == "," else Kind.COMMA_3
        if kinds <= {Kind.INT, Kind.LONG, Kind.COMMAS_INT, Kind.POINTS_INT, Kind.GROUPS, grouping}:
            return field.with_type(pa.int64()), notation
        if kinds & _LONG and self._asked.arrow is None:
            raise ambiguous(
                f"{self._first(_LONG)} beside floats, and float64 would round it.",
                {
                    "to round it": {"dtype": {self._name: "float64"}},
                    "if all are whole numbers": {"dtype": {self._name: "Int64"}},
                    **self._as_text,
                },
            )
        return field.with_type(pa.float64()), notation

    def _first_cell(self, among: set[Kind]) -> tuple[str, int, str]:
        return min(first for kind, first in self._cells.firsts.items() if kind in among)

    def _first(self, among: set[Kind]) -> str:
        label, line, text = self._first_cell(among)
        return f"{label}, line {line}: column {self._name!r} holds {text!r}"

    def _is_text(self) -> bool:
        kinds = self._kinds
        if Kind.CODE in kinds or not kinds & _NUMBERS or (kinds <= _WHOLE and Kind.HUGE in kinds):
            return True
        if kinds & _WORDS and self._asked.spec is None:
            self._refuse_stray_words()
        return bool(kinds & _WORDS)

    def _refuse_stray_words(self) -> None:
        """Many different words make a column text, as in ticket numbers. Few may mark gaps."""
        numbers, words = (self._cells.counts[list(kinds)].sum() for kinds in (_NUMBERS, _WORDS))
        spellings = sorted(self._cells.words)
        _, line, text = self._first_cell(_WORDS)
        is_top = line <= self._dialect.lines + 1
        are_few = len(spellings) <= FEW_WORDS and all(len(w.split()) < 3 for w in spellings)
        are_signs = not any(map(str.isalnum, "".join(spellings)))
        if not (10 * words <= numbers or (are_few and (words - is_top < numbers or are_signs))):
            return
        gaps = [word.strip() for word in (spellings if are_few else [text])]
        readings: dict[str, Any] = self._as_text | {"for a missing value": {"na_values": gaps}}
        if is_top:
            names = self._dialect.names if len(self._dialect.names) <= 20 else [...]
            below = {"skiprows": line, "header": None, "names": names}
            readings["if the row holds units or further names"] = below
        elif words == 1:
            readings["if it is in a last line that is no sample"] = {"skipfooter": 1}
        raise ambiguous(f"{self._first(_WORDS)} among numbers.", readings)

    def _notation(self) -> Notation:
        kinds, dialect = self._kinds, self._dialect
        sep, shown = dialect.syntax.sep, dialect.shown_decimal
        points, commas = Notation(".", ","), Notation(",", ".")
        if Kind.GROUPS in kinds or Kind.SPACED_COMMA in kinds:
            commas = Notation(",", " .")
        has_commas = kinds & _COMMAS or (shown == "," and kinds == {Kind.INT, Kind.GROUPS})
        if Kind.GROUPS in kinds and not has_commas:
            mark = re.sub(r"[-+\d]", "", self._first_cell({Kind.GROUPS})[2].strip())[0]
            number = {"if it is one number": {"thousands": mark.strip() or " "}}
            raise ambiguous(f"{self._first({Kind.GROUPS})}.", self._as_text | number)
        if has_commas:
            # In a comma-separated file, "3,17" is as likely a list of labels as a number.
            is_mixed = kinds & _POINTS or sep == ","
            is_number = self._asked.arrow is not None or kinds & _GROUPED_COMMAS
            if not is_mixed and (is_number or sep == ";" or shown == ","):
                return commas
            marks = {"decimal": ","}
            if kinds & (_COMMAS - {Kind.COMMA}):
                marks["thousands"] = commas.thousands[0]
            number = {"if that is a decimal comma": marks}
            readings = self._as_text | number if is_mixed else number | self._as_text
            raise ambiguous(f"{self._first(_COMMAS | {Kind.GROUPS})}.", readings)
        if kinds <= {*_WHOLE, Kind.FLOAT, Kind.POINT_3} and (
            Kind.FLOAT in kinds or kinds <= _WHOLE
        ):
            return Notation()
        if kinds & _POINTS:
            return points
        both = [commas, points] if dialect.decimal == "," or sep == ";" else [points, commas]
        if both[0].decimal == shown and Kind.POINT_3 not in kinds:
            return both[0]
        text = self._first_cell(_UNCLEAR)[2]
        raise ambiguous(
            f"{self._first(_UNCLEAR)}.",
            {f"for {each.plain(pa.array([text]))[0]}": each._asdict() for each in both},
        )


def hive_type(values: Sequence[str | None]) -> pa.DataType:
    """Return int64 if every `name=value` folder spells a plain integer, else text.

    >>> str(hive_type(["1", None])), str(hive_type(["1", "02"]))
    ('int64', 'large_string')
    """
    integers = all(value is None or _INTEGER.fullmatch(value) for value in values)
    return pa.int64() if integers else TEXT
