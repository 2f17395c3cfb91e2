"""Whether a row holds names, judged against the rows below it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import filterfalse, pairwise

from partition._sources.tables.infer.spellings import MISSING, SPACED

SURE = 2  # a score this far from 0 is not a guess
_MANY = 20  # rows, below which the first may well differ from all others by chance

_NUMBER = re.compile(
    rf"[-+]?(\d[\d.,]*|[.,]\d+|{SPACED}(,\d+)?)([eE][-+]?\d+)?|(?i:[-+]?inf|true|false)"
)
_is_missing = frozenset(MISSING).__contains__
_NAME = re.compile(r"[^\W\d][\w ()%/.-]{0,39}")
_USUAL_NAME = re.compile(
    r"(?i)(?=.*[a-z])(.*[ _-])?"
    r"(id|idx|index|key|name|(file|image|img)?_?(path|name)?|url|uri|audio|wav|video"
    r"|mask|label|class|category|target|source|src|tgt|split|text|sentence|caption|prompt|title"
    r"|question|answer|input|output|response|transcript(ion)?|description|speaker|date|value"
    r"|review|sentiment|comment|content|summary|document|query|premise|hypothesis|instruction"
    r"|context|completion|translation|word|token|language|country|city|author|user|product|item"
    r"|type|tag|x|y|capital|continent|region|province|currency|nationality|address|email|gender"
    r"|hobby|occupation|profession|department|company|brand|genre|artist|species|breed|colou?r"
    r"|status|topic|subject|intent|entity|relation|lemma|synonym|antonym|singular|plural|term"
    r"|definition|meaning|surname|username|headline|abstract|message|tweet|emotion)s?[ _]?\d?"
)
_LANGUAGE = re.compile(
    r"(?i)en|eng|english|ar|cs|da|de|el|es|fa|fi|fr|he|hi|hu|it|ja|ko|nl|pl|pt|ro|ru|sv|th|tr"
    r"|uk|vi|zh|deu|fra|spa|arabic|chinese|dutch|french|german|hindi|italian|japanese|korean"
    r"|portuguese|russian|spanish"
)
# Over a lone column of words, these say what the words are.
_NAME_OF_WORDS = re.compile(r"(?i).*(name|word|token|tag|language|country|city|author|user)s?")
_TRAITS: tuple[Callable[[str], object], ...] = (
    re.compile(r"\d").search,
    re.compile(r"[/\\]").search,
    re.compile(r"\.\w{2,5}$").search,
)
# What sets names apart from the values below them, if none of those is so.
_NAME_TRAITS: tuple[Callable[[str], object], ...] = (
    lambda text: text[:1].islower(),
    lambda text: text[-1:].isalnum(),
    lambda text: "_" in text,
    str.isascii,
    lambda text: text[:1].isupper(),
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
        if is_number(cell) and (all(map(_is_missing, column)) or is_numeric(column)):
            numbers.append((cell, column))
        elif cell not in MISSING:
            score += 2 * SURE if is_numeric(column) else _text_score(cell, column)
    if any(map(_is_phrase_among_phrases, cells, columns)) and not any(
        map(_is_sure_name, cells, columns)
    ):
        score = min(score, SURE - 1)
    if len(cells) > 1 and _are_default_names(cells, columns):
        return SURE
    if len(cells) == 1 and score == 1 and _NAME_OF_WORDS.fullmatch(cells[0]):
        return SURE
    if _are_languages(cells) and all(_share(_LANGUAGE.fullmatch, each) < 0.3 for each in columns):
        score += 2 * SURE
    if not cells[0] and columns[0][:2] in (["0"], ["0", "1"]):  # pandas' index
        score += 2 * SURE
    if not body and not numbers:
        score += SURE
    return score + _numbers_score(numbers)


def _is_phrase_among_phrases(cell: str, column: Sequence[str]) -> bool:
    """A list of sentences often begins with a short one, such as "Thank you" or "Hello."."""
    is_phrase = cell.endswith((".", "!", "?")) or (" " in cell and not cell.istitle())
    return is_phrase and _is_prose(column)


def _is_prose(column: Sequence[str]) -> bool:
    return _share(lambda text: " " in text, column) > 0.5


def _is_sure_name(cell: str, column: list[str]) -> bool:
    has_a_form = is_numeric(column) or (traits(column) and not _is_prose(column))
    is_telling = has_a_form or _USUAL_NAME.fullmatch(cell)
    return bool(is_telling) and not is_number(cell) and cell not in MISSING


def _are_default_names(row: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Whether it is pandas' 0, 1, ..., of which one stands above text."""
    is_counting = list(row) == list(map(str, range(len(row))))
    return is_counting and any(
        not (any(map(is_number, each)) or all(map(_is_missing, each))) for each in columns
    )


def _are_languages(row: Sequence[str]) -> bool:
    """Whether it names English and other languages, as above translations."""
    has_english = any(text.lower().startswith("en") for text in row)
    return has_english and len(set(row)) > 1 and all(map(_LANGUAGE.fullmatch, row))


def _numbers_score(numbers: list[tuple[str, list[str]]]) -> int:
    """Numbers are data, unless they count up, as years or pandas' default names do."""
    if not numbers:
        return 0
    values = [int(cell) for cell, _ in numbers if cell.isdecimal() and len(cell) < 10]
    if len(values) < len(numbers) or any(b != a + 1 for a, b in pairwise(values)):
        return -SURE - len(numbers)
    if all(column and not any(map(str.isdecimal, column)) for _, column in numbers):
        return SURE if len(values) > 1 else -1 if values == [0] else -SURE - 1
    if len(values) > 3 or (len(values) > 1 and 1900 < values[0] < 2100):
        return 0
    # Ids, and the edges of a graph, go on from 0.
    goes_on = numbers[0][1][:2] in (["0"], ["1"], *([a, b] for a, b in ("00", "01", "11", "12")))
    is_default = values == [0, 1, 2] or (values == [0, 1] and not goes_on)
    return -1 if is_default else -SURE - (len(values) == 1)


def _text_score(cell: str, column: list[str]) -> int:
    column = [text for text in column if text]
    if cell in column:
        return -SURE
    if _USUAL_NAME.fullmatch(cell) and _share(_USUAL_NAME.fullmatch, column) < 0.1:
        if len(cell.split()) > 2:
            return 0
        return 1 if _could_be_next(cell, column) else SURE
    shared = [trait for trait in _TRAITS if column and all(map(trait, column))]
    if shared:
        return -SURE if all(trait(cell) for trait in shared) else SURE
    if not _NAME.fullmatch(cell) or len(cell.split()) > 4:
        return -1 if len(cell) < 20 else -SURE
    hints = sum(bool(trait(cell)) and not any(map(trait, column)) for trait in _NAME_TRAITS)
    if len(column) < _MANY:
        return min(hints, SURE) if len(column) > 1 else 0
    is_above_prose = " " not in cell and _share(lambda text: " " in text, column) > 0.9
    # In a column of few labels, the first would most likely come again.
    is_above_labels = len(set(column)) <= len(column) / 5
    return SURE if hints else is_above_prose + is_above_labels


def _could_be_next(cell: str, column: list[str]) -> bool:
    """Whether values that are new, and written as this one is, are common in the column.

    >>> _could_be_next("text", ["dog", "cat"]), _could_be_next("text", ["dog", "cat"] * 2)
    (True, False)
    """
    style = _style(cell)
    alike = [text for text, n in Counter(column).items() if n == 1 and _style(text) == style]
    # "Great product" begins a list of reviews more often than "product" does.
    return len(alike) > len(column) / (20 if " " in cell else 3)


def _style(text: str) -> list[bool]:
    tests = (*_TRAITS, *_NAME_TRAITS, str.istitle, str.isupper)
    return [" " in text, len(text) > 2, *(bool(test(text[:200])) for test in tests)]


def _share(test: Callable[[str], object], column: Sequence[str]) -> float:
    return sum(bool(test(text[-200:])) for text in column) / max(1, len(column))
