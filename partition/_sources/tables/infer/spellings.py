"""What a cell's text can be: a number in some notation, a missing value, a code or a word."""

import math
import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

NANS = ("nan", "NaN", "NAN", "-nan", "-NaN")
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N", *NANS)
# What Arrow's parser takes for NaN. It is missing among numbers, whichever of us meets the cell.
ANY_NAN = r"(?i:nan(\(\w*\))?)"
TRUE, FALSE = ("True", "true", "TRUE"), ("False", "false", "FALSE")
_SPACES = " \xa0\u202f"  # spreadsheets group digits with the two that do not break a line


class Kind(IntEnum):
    WORD = 0
    BLANK = 1  # empty, or NaN
    ABSENT = 2  # such as NA, which is a word unless its neighbours are numbers
    BOOL = 3
    CODE = 4  # 007, 0x1F, 1,2,3, or 12E345, which no float holds
    INT = 5
    LONG = 6  # an integer beyond float64's 53 bits
    HUGE = 7  # and beyond int64
    FLOAT = 8
    POINT_3 = 9  # 1.234, in a file with decimal commas
    COMMA_3 = 10  # 1,234
    COMMA = 11  # 1,5
    GROUPED = 12  # 1,234.5
    GROUPED_COMMA = 13  # 1.234,5
    COMMAS_INT = 14  # 1,234,567
    POINTS_INT = 15  # 1.234.567
    SPACED_COMMA = 16  # 1 234,5
    GROUPS = 17  # 1 234, or groups by another mark than the user's


class Notation(NamedTuple):
    decimal: str = "."
    thousands: str = ""  # any of these

    def plain(self, cells: pa.Array) -> pa.Array:
        """Rewrite numbers the way that Arrow reads them."""
        for mark in self.thousands.replace(" ", _SPACES):
            cells = pc.replace_substring(cells, mark, "")
        if self.decimal != ".":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), self.decimal, ".")
        return cells


_EXPONENT, _GROUP = r"([eE][-+]?\d+)?", r"[1-9]\d{0,2}"
_COMMA = rf"\d+,\d+{_EXPONENT}"
SPACED = rf"{_GROUP}([{_SPACES}]\d{{3}})+"
_GROUPS = rf"{_GROUP}([{_SPACES},?]\d{{3}})+"  # `Notation.plain` turns a point into ?
# The first that matches decides.
_PATTERNS = (
    (Kind.CODE, r"0\d[\d.]*([eE][-+]?\d+)?|0[xX][0-9a-fA-F]+"),
    (Kind.INT, r"\d{1,15}|[1-8]\d{15}"),
    (Kind.HUGE, r"\d+"),
    (Kind.POINT_3, rf"{_GROUP}\.\d{{3}}"),
    (Kind.FLOAT, rf"(\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf|infinity)"),
    (Kind.ABSENT, ANY_NAN),
    (Kind.COMMA_3, rf"{_GROUP},\d{{3}}"),
    (Kind.COMMA, _COMMA),
    (Kind.COMMAS_INT, rf"{_GROUP}(,\d{{3}})+"),
    (Kind.POINTS_INT, rf"{_GROUP}(\.\d{{3}})+"),
    (Kind.GROUPED, rf"{_GROUP}(,\d{{3}})+(\.\d+)?"),
    (Kind.GROUPED_COMMA, rf"{_GROUP}(\.\d{{3}})+(,\d+)?"),
    (Kind.SPACED_COMMA, rf"{SPACED},\d+"),
    (Kind.GROUPS, rf"{_GROUPS}(\.\d+)?"),
    (Kind.CODE, r"\d+(,\d+){2,}"),
)
_MAY_OVERFLOW = r"[eE]\+?\d{3}|\d{200}"
_NUMBER_LIKE = (
    rf"^[-+]?([\d.][\d.,eE+-]*|{_GROUPS}([.,]\d+)?|0[xX][0-9a-fA-F]+|(?i:inf|infinity)|{ANY_NAN})$"
)


def classify(
    cells: pa.Array, missing: Sequence[str], notation: Notation | None, commas: bool
) -> NDArray[np.uint8]:
    """Return the Kind of each cell.

    `notation` is the user's, and rules out the others. `commas` says that the file may
    have decimal commas.

    >>> [Kind(k).name for k in classify(pa.array(["7", "007", "NA", "1,5"]), (), None, False)]
    ['INT', 'CODE', 'ABSENT', 'COMMA']
    """
    cells = pc.ascii_trim_whitespace(cells)
    kinds = np.zeros(len(cells), np.uint8)
    for kind, words in (
        (Kind.BOOL, TRUE + FALSE),
        (Kind.ABSENT, MISSING),
        (Kind.BLANK, ("", *NANS, *missing)),
    ):
        kinds[_mask(pc.is_in(cells, pa.array(words, cells.type)))] = kind
    cells = notation.plain(cells) if notation else cells
    places = np.flatnonzero(_mask(pc.match_substring_regex(cells, _NUMBER_LIKE)) & (kinds == 0))
    if not len(places):
        return kinds
    for kind, pattern in _PATTERNS:
        if not len(places):
            break
        if (notation and Kind.FLOAT < kind < Kind.GROUPS) or (kind == Kind.POINT_3 and not commas):
            continue
        found = _mask(pc.match_substring_regex(cells.take(places), f"^[-+]?({pattern})$"))
        kinds[places[found]] = kind
        places = places[~found]
    long = np.flatnonzero(kinds == Kind.HUGE)
    kinds[long] = list(map(_integer_kind, cells.take(long).to_pylist()))
    numbers = np.flatnonzero((kinds == Kind.FLOAT) | (kinds == Kind.HUGE))
    large = numbers[_mask(pc.match_substring_regex(cells.take(numbers), _MAY_OVERFLOW))]
    for place, text in zip(large, cells.take(large).to_pylist(), strict=True):
        if math.isinf(float(text)):
            kinds[place] = Kind.CODE if text.isalnum() else Kind.WORD
    return kinds


def has_decimal_commas(column: Sequence[str]) -> bool:
    """Whether these cells are numbers, of which some can only have a decimal comma."""
    if "," not in "".join(column):
        return False
    cells = [text.strip().lstrip("+-") for text in column if text.strip() not in MISSING]
    number = rf"\d+|{_COMMA}|{_GROUP}([.{_SPACES}]\d{{3}})+(,\d+)?"
    return all(re.fullmatch(number, text) for text in cells) and any(
        "," in text and not re.fullmatch(rf"{_GROUP},\d{{3}}", text) for text in cells
    )


def has_only_groups(column: Sequence[str]) -> bool:
    """Whether some of these cells have a point, and each of those could group thousands."""
    pointed = [text.strip().lstrip("+-") for text in column if "." in text]
    return bool(pointed) and all(re.fullmatch(rf"{_GROUP}(\.\d{{3}})+", text) for text in pointed)


def shown_decimal(columns: Sequence[Sequence[str]], sep: str) -> str:
    """Return the decimal mark that some column leaves no doubt about, or "".

    With tabs, `3,17` may be a list of labels, but `3,07` is not.
    """
    commas = [text.strip() for column in filter(has_decimal_commas, columns) for text in column]
    if commas:
        is_sure = sep == ";" or any(re.search(r",0\d|[^\d,].*,|,\d+[eE]", text) for text in commas)
        return "," if is_sure else ""
    points = re.compile(rf"[-+]?(\d+\.(\d\d?|\d{{4,}})|0\.\d+|{_GROUP}(,\d{{3}})+\.\d+)").fullmatch
    return "." if any(points(text.strip()) for column in columns for text in column) else ""


def _integer_kind(text: str) -> Kind:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
        return Kind.HUGE
    return Kind.INT if abs(int(text)) <= 2**53 else Kind.LONG


def _mask(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.to_numpy(zero_copy_only=False))
