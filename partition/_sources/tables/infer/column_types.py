"""The type of a column of text: its kinds of cell are counted, and the counts decide."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import TEXT
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.infer.dialect import Dialect
from partition._sources.tables.infer.spellings import Kind, Notation, classify
from partition._sources.tables.keywords import AskedType, Layout, ambiguous

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_WORDS = {Kind.WORD, Kind.BOOL}
_LONG = {Kind.LONG, Kind.HUGE}
_WHOLE = {Kind.INT, *_LONG}
_POINTS = {Kind.FLOAT, Kind.GROUPED, Kind.COMMAS_INT}
_GROUPED_COMMAS = {Kind.GROUPED_COMMA, Kind.SPACED_COMMA}
_COMMAS = {Kind.COMMA, Kind.POINTS_INT, *_GROUPED_COMMAS}
_UNCLEAR = {Kind.COMMA_3, Kind.POINT_3}
_NUMBERS = {Kind.GROUPS} | _WHOLE | _POINTS | _COMMAS | _UNCLEAR
_ODD = [*_WORDS, *(kind for kind in Kind if kind > Kind.FLOAT)]
_NOTED = [*_ODD, Kind.CODE, *_LONG]  # whose first cell is remembered
NUMERALS = [Kind.INT, Kind.FLOAT, Kind.BLANK]  # as `count_numerals` gives them
_FEW_WORDS = 3


@dataclasses.dataclass
class CellCounts:
    """One column's count of each Kind, and the file, line and text of the first odd ones.

    Integers in a column that has a float may be counted as floats.
    """

    counts: Indices = dataclasses.field(default_factory=lambda: np.zeros(len(Kind), np.int64))
    firsts: dict[int, tuple[str, int, str]] = dataclasses.field(default_factory=dict)
    words: set[str] = dataclasses.field(default_factory=set)  # all, if they are few

    def __add__(self, later: "CellCounts") -> "CellCounts":
        return CellCounts(
            self.counts + later.counts, later.firsts | self.firsts, self.words | later.words
        )


class TypeScan:
    def __init__(
        self,
        label: str,
        width: int,
        missing: Sequence[str],
        notation: Notation | None,
        commas: bool,
    ) -> None:
        self._label, self._rules = label, (missing, notation, commas)
        self._counts = np.zeros((width, len(Kind)), np.int64)
        self._firsts: list[dict[int, tuple[str, int, str]]] = [{} for _ in range(width)]
        self._words: list[set[str]] = [set() for _ in range(width)]
        # Columns for which Arrow's own number parser is no shortcut.
        self._slow = np.full(width, bool(missing or notation or commas))

    def cell_counts(self) -> list[CellCounts]:
        return list(map(CellCounts, self._counts, self._firsts, self._words))

    def plain_types(self) -> list[pa.DataType]:
        """Return int64 or float64 for each column that holds nothing else so far, else text."""
        numbers = self._counts[:, [Kind.INT, Kind.FLOAT, Kind.LONG]]
        is_plain = (
            ~self._slow & numbers.any(axis=1) & ~self._counts[:, [Kind.CODE, Kind.HUGE]].any(axis=1)
        )
        kinds = (pa.string(), pa.int64(), pa.float64())
        return [kinds[n] for n in (is_plain * (1 + (numbers[:, 1] > 0))).tolist()]

    @property
    def takes_numerals(self) -> bool:
        """Whether some column may still hold nothing but plain numbers."""
        return not self._slow.all()

    def add_numerals(self, counts: Indices, rows: int) -> Indices:
        """Take in a chunk's counts of integers, floats and blanks, where they make up a column.

        Returns the other columns, which need `add`.
        """
        is_whole = ~self._slow & (counts.sum(axis=1) == rows)
        self._counts[:, NUMERALS] += counts * is_whole[:, None]
        return np.flatnonzero(~is_whole)

    def hides_long(self, which: Indices, columns: list[pa.Array]) -> bool:
        """Whether parsed numbers may have been a column's first integer that a float rounds."""
        return any(
            column.type != pa.string() and not known and _largest(column) >= 2**53
            for column, known in zip(columns, self._counts[which, Kind.LONG], strict=True)
        )

    def add(self, which: Indices, columns: list[pa.Array], line_of: Callable[[int], int]) -> None:
        """Take in some columns of a chunk: text, or numbers parsed as `plain_types` says."""
        rows = len(columns[0])
        is_text = np.array([column.type == pa.string() for column in columns])
        parsed, texts = which[~is_text], which[is_text]
        blanks = np.array([column.null_count for column in columns], np.int64)[~is_text]
        has_floats = self._counts[parsed, Kind.FLOAT] > 0
        self._counts[parsed, np.where(has_floats, Kind.FLOAT, Kind.INT)] += rows - blanks
        self._counts[parsed, Kind.BLANK] += blanks
        if not len(texts):
            return
        cells = pa.concat_arrays(list(map(_shortened, compress(columns, is_text))))
        kinds = self._kinds(cells, len(texts))
        slots = kinds + len(Kind) * np.arange(len(texts))[:, None]
        counts = np.bincount(slots.ravel(), minlength=len(texts) * len(Kind)).reshape(
            len(texts), -1
        )
        is_new = (counts[:, _NOTED] > 0) & (self._counts[texts][:, _NOTED] == 0)
        for n, odd in np.argwhere(is_new).tolist():
            row = int(np.argmax(kinds[n] == _NOTED[odd]))
            text = cells[n * rows + row].as_py()[:60]
            self._firsts[texts[n]][_NOTED[odd]] = (self._label, line_of(row), text)
        for n in np.flatnonzero(counts[:, [*_WORDS]].any(axis=1)).tolist():
            if len(known := self._words[texts[n]]) <= _FEW_WORDS:
                words = cells[n * rows : (n + 1) * rows].filter(np.isin(kinds[n], [*_WORDS]))
                first = pc.utf8_slice_codeunits(words, 0, 60).unique()[: _FEW_WORDS + 1]
                known.update(first.to_pylist())
        self._counts[texts] += counts
        self._slow[texts] |= counts[:, _ODD].any(axis=1)

    def _kinds(self, cells: pa.Array, width: int) -> NDArray[np.uint8]:
        # Labels repeat, and looking one up costs less than classifying it again.
        if len(cells.slice(0, 512).unique()) < 256:
            coded = cells.dictionary_encode()
            kinds = classify(coded.dictionary, *self._rules)[coded.indices.to_numpy()]
        else:
            kinds = classify(cells, *self._rules)
        return np.asarray(kinds).reshape(width, -1)


def _shortened(texts: pa.Array) -> pa.Array:
    """Each step of `classify` would copy a very long cell, whose start tells as much."""
    is_long = texts.nbytes > 2 * limits.BLOCK_BYTES
    return pc.utf8_slice_codeunits(texts, 0, limits.HEAD_BYTES) if is_long else texts


def _largest(numbers: pa.Array) -> float:
    return float(np.fmax.reduce(np.abs(numbers.to_numpy(zero_copy_only=False)), initial=0))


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
        kinds = self._kinds
        field = pa.field(self._name, TEXT)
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
        are_few = len(spellings) <= _FEW_WORDS and all(len(w.split()) < 3 for w in spellings)
        are_signs = not any(map(str.isalnum, "".join(spellings)))
        if not (10 * words <= numbers or (are_few and (words - is_top < numbers or are_signs))):
            return
        gaps = [word.strip() for word in (spellings if are_few else [text])]
        readings: dict[str, Layout] = self._as_text | {"for a missing value": {"na_values": gaps}}
        if line <= self._dialect.lines + 3:
            names = self._dialect.names if len(self._dialect.names) <= 20 else [...]
            below = {"skiprows": line, "header": None, "names": names}
            readings["if the lines so far hold units or further names"] = below
        if words == 1 and not is_top:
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
        favours_commas = dialect.decimal == "," or (sep == ";" and Kind.POINT_3 not in kinds)
        both = [commas, points] if favours_commas else [points, commas]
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
