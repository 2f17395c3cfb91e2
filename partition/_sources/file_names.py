"""What a name says of a file: that it describes the data, or which split it belongs to."""

import os
import re
from collections.abc import Callable, Iterable

from partition._io import brief

CHOOSE = "To choose, pass a narrower glob or a list of files."
_NOTES = frozenset(
    stem + extension
    for stem in ("readme", "license", "licence", "_success")
    for extension in ("", ".md", ".txt", ".rst")
)
_LABEL_FILES = frozenset(
    stem + extension
    for stem in ("metadata", "labels", "annotations", "classes", "captions")
    for extension in (".csv", ".tsv", ".json", ".jsonl", ".txt", ".parquet")
)
_NEVER_DATA = re.compile(r"(?i:.*\.(md|crc)|.*\$folder\$)|dataset_(infos?|dict)\.json")
# Most likely not data, but in doubt where the table has the same extension.
_UNLIKELY_DATA = re.compile(
    r"(?i:(licen[cs]e|notice|changelog|citation|manifest|success)([-_]\w+|\.txt|\.rst)?"
    r"|readme(\.\w+|[-_]\w+(\.txt)?))|LICEN[CS]E(\.\w+|[-_]\w+\.txt)|state\.json|_.*"
)
_METADATA = re.compile(
    r"(?<![a-z])(meta(data)?|infos?|config|stat(e|s|istics)|schema|features|columns|class(es)?"
    r"|(class|label)_?(names|map)|categories|labels|names|vocab(ulary)?|tokenizer|index|sizes"
    r"|manifest|summary|description|notes?|croissant|datapackage|checksums?|(sha\d*|md5)(sums?)?"
    r"|requirements|sources?|version|changelog|citation|dict)(?![a-z])"
)
_MEDIA = re.compile(
    r"(?i).*\.(jpe?g|png|gif|bmp|tiff?|webp|p[bgp]m|dcm|wav|flac|mp[34]|ogg|opus|avi|mkv|webm)"
)
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|trn|val(?:id(?:ation)?)?|dev|eval(?:uation)?|test(?:ing)?|tst"
    r"|h[oe]ld[-_ ]?out)(?:set|data)?(?![a-z])"
)
# These name a split even where the other files name none.
_HELD_OUT = re.compile(r"(?i)(^|/)(test|val|validation|holdout)(\.[^/]*|/|$)")
_SPLIT_COLUMN = re.compile(rf"(?i)=train|split={_SPLIT.pattern}")
_NUMBERED = re.compile(r"(?:^|/)(\w*?[a-z])[\d_]*-\d{5}-of-\d{5}[^/]*$")
_MOST_OTHERS = 20  # among more names than this, "test" is a word like any other


def is_note(name: str) -> bool:
    """Whether it is a README or the like."""
    return name.lower() in _NOTES


def is_label_file(name: str) -> bool:
    return name in _LABEL_FILES


def is_aside(name: str) -> bool:
    """Whether a file of this name most likely describes the data beside it."""
    return bool(is_never_data(name) or _UNLIKELY_DATA.fullmatch(name))


def is_never_data(name: str) -> bool:
    return is_note(name) or bool(_NEVER_DATA.fullmatch(name))


def is_metadata(name: str) -> bool:
    return bool(_METADATA.search(name.lower()))


def is_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch(name))


def refuse_copies(paths: Iterable[str], stem_of: Callable[[str], str], label: str) -> None:
    stems: dict[str, str] = {}
    for path in paths:
        if (first := stems.setdefault(stem_of(path), path)) != path:
            raise ValueError(
                f"{label} holds both {first!r} and {path!r}, so its rows would be read twice. "
                + CHOOSE
            )


def refuse_splits(splits: list[str], label: str, remedy: str) -> None:
    if len(splits) > 1:
        raise ValueError(
            f"{label} holds several splits, such as {brief(list(filter(None, splits)))}, and a "
            f"model would be trained on them all. {remedy}"
        )


def splits_among(paths: Iterable[str]) -> list[str]:
    """Return one path of each split if there are several, or else none.

    >>> splits_among(["train/0.csv", "train/1.csv", "val/0.csv"]), splits_among(["bus", "train"])
    (['train/0.csv', 'val/0.csv'], [])
    """
    paths = sorted(paths)
    has_column = any(map(_SPLIT_COLUMN.search, paths))
    words = {path: _split_words(path, has_column) for path in paths}
    shared = len(os.path.commonprefix(list(words.values())))  # noqa: RUF071
    first: dict[str, str] = {}
    others = set()
    for path, own in words.items():
        first.setdefault("".join(own[shared : shared + 1]), path)
        if len(own) == shared:
            others.add(re.sub(r"\d", "", path))
    named = [path for split, path in first.items() if split]
    if len(others) > max(_MOST_OTHERS, 2 * (len(paths) - len(others))):
        return []
    if len(named) > 1 or (named and others and not shared and _HELD_OUT.search(named[0])):
        return list(first.values())
    return []


def _split_words(path: str, has_column: bool) -> list[str]:
    words = []
    for step in re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower().split("/"):
        key, is_column, value = step.rpartition("=")
        if key == "split" and has_column:
            words.append(value)
        elif has_column or not is_column:  # but not `group=test` beside `group=control`
            words += _SPLIT.findall(value)
    numbered = _NUMBERED.search(path)
    if numbered and not _SPLIT.search(numbered[1]):  # Hugging Face's splits may have any name
        words.append(numbered[1])
    return words
