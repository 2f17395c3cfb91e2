"""Whether a row holds names, judged against the rows below it."""

import re
from collections.abc import Callable, Sequence
from itertools import filterfalse, pairwise

from partition._sources.tables.infer.spellings import MISSING

SURE = 2  # a score this far from 0 is not a guess

_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?|(?i:[-+]?inf|true|false)")
_is_missing = frozenset(MISSING).__contains__
_NAME = re.compile(r"[^\W\d][\w ()%/.-]{0,39}")
_USUAL_NAME = re.compile(
    r"(?i)(.*[ _-])?(id|idx|index|key|name|(file|image|img)?_?(path|name)?|url|uri|audio|wav|video"
    r"|mask|label|class|category|target|source|src|tgt|split|text|sentence|caption|prompt|title"
    r"|question|answer|input|output|response|transcript(ion)?|description|speaker|date|value"
    r"|type|tag|x|y)s?[ _]?\d?"
)
_TRAITS: tuple[Callable[[str], object], ...] = (
    re.compile(r"\d").search,
    re.compile(r"[/\\]").search,
    re.compile(r"\.\w{2,5}$").search,
)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip()))


def is_numeric(column: Sequence[str]) -> bool:
    present = list(filterfalse(_is_missing, map(str.strip, column)))
    return sum(map(bool, map(_NUMBER.fullmatch, present))) > 0.6 * len(present)


def traits(column: Sequence[str]) -> list[Callable[[str], object]]:
    """Return the tests that all of a column's values pass, such as being a number or a path."""
    present = [text for text in column if text.strip() not in MISSING]
    return [trait for trait in (is_number, *_TRAITS) if present and all(map(trait, present))]


def header_score(row: Sequence[str], body: Sequence[Sequence[str]]) -> int:
    """Return a score that is positive for names and negative for data.

    >>> body = [["x.jpg", "1"]]
    >>> header_score(["a", "b"], body) > 0, header_score(["y.jpg", "2"], body) > 0
    (True, False)
    """
    cells = [text.strip() for text in row]
    columns = [[r[n].strip() for r in body if n < len(r)] for n in range(len(cells))]
    score, numbers = 0, []
    for cell, column in zip(cells, columns, strict=True):
        if is_number(cell) and (not column or is_numeric(column)):
            numbers.append((cell, column))
        elif cell not in MISSING:
            score += 2 * SURE if is_numeric(column) else _text_score(cell, column)
    if not cells[0] and columns[0][:2] in (["0"], ["0", "1"]):  # pandas' index
        score += 2 * SURE
    if not body and not numbers:
        score += SURE
    return score + _numbers_score(numbers)


def _numbers_score(numbers: list[tuple[str, list[str]]]) -> int:
    """Numbers are data, unless they count up, as years or pandas' default names do."""
    if not numbers:
        return 0
    values = [int(cell) for cell, _ in numbers if cell.isdecimal() and len(cell) < 10]
    if len(values) == len(numbers) > 1 and all(b == a + 1 for a, b in pairwise(values)):
        if all(column and not any(map(str.isdecimal, column)) for _, column in numbers):
            return SURE
        return 0 if len(values) > 3 or 1900 < values[0] < 2100 else -1 if len(values) > 2 else -SURE
    return -SURE - len(numbers)


def _text_score(cell: str, column: list[str]) -> int:
    column = [text for text in column if text]
    if cell in column:
        return -SURE
    if _USUAL_NAME.fullmatch(cell) and not any(map(_USUAL_NAME.fullmatch, column)):
        return SURE if len(cell.split()) < 3 else 0
    shared = [trait for trait in _TRAITS if column and all(map(trait, column))]
    if shared:
        return -SURE if all(trait(cell) for trait in shared) else SURE
    if not _NAME.fullmatch(cell) or len(cell.split()) > 4:
        return -1 if len(cell) < 20 else -SURE
    is_prose = sum(len(text.split(None, 3)) > 3 for text in column) > len(column) / 2
    # In a column of few labels, the first would most likely come again.
    is_labels = len(column) >= 20 and len(set(column)) <= len(column) / 5
    return int((is_prose and " " not in cell) or is_labels)
