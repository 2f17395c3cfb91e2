"""What a name says of a file: that it describes the data, or which split it belongs to."""

import os
import re
from collections.abc import Callable, Collection, Iterable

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
    r"(?<![a-z])(?:[xy]|public|private)?"
    r"(train(?:ing|val|dev)?|trn|minival|val(?:id(?:ation|ate)?)?|dev(?:el(?:op(?:ment)?)?|test)?"
    r"|eval(?:uation|uate)?|test(?:ing|dev|[abs])?|tst|t10k|h[oe]ld[-_ ]?out|calibration"
    r"|unlabell?ed|unsup(?:ervised)?|entra[iî]nement|entrenamiento|treino|teste|prueba"
    r"|validaci[oó]n|训练|验证|测试)"
    r"(?:set|data(?:set)?|split|files?|list|images?|imgs?|[xy])?(?![a-z])"
)
# These name a split even where the other files name none.
_HELD_OUT = re.compile(
    r"(?i)(^|/)(data(set)?[-_.])?(test|val|validation|holdout)([-_]?(set|data|batch))?[-_\d]*"
    r"(\.[^/]*|/|$)"
)
# These name splits only together: `tr` and `te` are languages too.
_SETS_OF_SPLITS = ({"tr", "va", "cv", "te", "tt"}, {"query", "gallery"})
_SPLIT_COLUMN = re.compile(rf"(?i)=train|split={_SPLIT.pattern}")
_NUMBERED = re.compile(r"(?:^|/)(\w*?[a-z])[\d_]*-\d{5}-of-\d{5}[^/]*$")
# The folders of a sample's parts.
_INPUTS = re.compile(
    r"(?i)(.*[-_ ]|jpeg|png)?(images?|imgs?|rgb|frames|audio|wavs?|inputs?)[\d_]*(tr)?"
)
_TARGETS = re.compile(
    r"(?i)mask|(.*[-_ ])?(labels?|masks|ann(s|os?|ots?|otations?)?|targets?|gts?|depths?"
    r"|ground[-_ ]?truths?|seg(s|mentation\w*)?|trimaps|captions|transcript(ion)?s)[\d_]*(tr)?"
)
MOST_OTHERS = 20  # among more names than this, "test" is a word like any other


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


def names_targets(folder: str) -> bool:
    return bool(_TARGETS.fullmatch(folder))


def parts_among(folders: Collection[str]) -> list[str]:
    """Return a folder of inputs and one of their targets, if there are both.

    >>> parts_among(["images", "masks"]), parts_among(["mask", "no_mask"])
    (['images', 'masks'], [])
    """
    inputs = sorted(filter(_INPUTS.fullmatch, folders))
    targets = sorted(filter(names_targets, folders))
    return [inputs[0], targets[0]] if inputs and targets and len(folders) <= MOST_OTHERS else []


def names_split(name: str) -> bool:
    return bool(_split_words(name, has_column=False))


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
    tops = {path.lower().partition("/")[0].partition(".")[0]: path for path in paths}
    if len(tops) > 1 and any(names.issuperset(tops) for names in _SETS_OF_SPLITS):
        return list(tops.values())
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
    if len(others) > max(MOST_OTHERS, 2 * (len(paths) - len(others))):
        return []
    if len(named) > 1 or (named and others and not shared and _is_held_out(named[0], paths)):
        return list(first.values())
    return []


def _is_held_out(path: str, paths: list[str]) -> bool:
    """Whether it is `test.csv` or the like, or `news_test.csv` beside `news.csv`."""
    plain = re.sub(r"(?i)[-_.](test|val|valid|validation|dev|holdout)(?=\.[^/]*$)", "", path)
    return bool(_HELD_OUT.search(path)) or (plain != path and plain in paths)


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
