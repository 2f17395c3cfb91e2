"""Which encoding a text file has, where it is not UTF-8."""

import codecs
import math
import re
from collections import Counter

import numpy as np
from charset_normalizer import from_bytes

from partition._sources.tables.keywords import ambiguous

UTF8 = "utf-8"
WESTERN = "cp1252"

_LETTER = "[À-ÖØ-öø-ÿ]"
_VOWEL = "[aeiouyáéíóú]"
_AROUND = 200  # bytes
_GOLDEN = 0.618034
_EACH = 16  # places at which a byte is looked at
# What a byte beyond ASCII may be when it is read as cp1252. The first that matches there decides.
_USES = {
    "undefined": ["\ufffd"],
    "phrase": [  # a Western word of one letter, among other words
        r"(?<!\w)[àåéèøÀÉÈØ] [\w\"'(«“]|(?<=[a-z][ '\u2019])[éè](?![\w-])|(?<=-)à-",
    ],
    "alone": [  # a word without an ASCII letter, as in Cyrillic and Greek
        rf"(?<![a-zA-Z0-9])(?<![a-zA-Z0-9]{_LETTER}){_LETTER}+(?![a-zA-Z0-9À-ÿ])",
    ],
    "nordic": [r"(?i:(?<=\w)ð|[ýþ])"],  # or else Turkish, Romanian, Croatian or Baltic
    "eastern": [  # where no Western language has it, but cp1250 or cp1254 has a letter
        r"(?<=[a-z])[¹¿]|(?<=[a-z]{2})(?<![cdkm]m|ft|in|yd)³|[³¹¾ºª][a-z]{2}|³[aeouyóê¹]",
        r"¿(?!.*\?)|£[aeouóê][a-z]",
        rf"(?i:ð|[ìù][a-z]|õ[a-df-z]|ã[b-df-hj-lprt-v]|ñ(?!{_VOWEL})|œ(?![uidstn])",
        rf"(?<={_VOWEL})æ(?![a-z])|ê[dgkz]|(?<=[ijkw])ê(?!n)|(?<=[csr]z)ê",
        rf"è{_VOWEL}|èk|(?<=[aeáéí])[èò]|(?<!\w)è(?![mrsv])[a-z]|ò[aeouák]",
        r"ø([áíìou]|ej)|(?<=[pt])øi|(?<=[aeiouáéí])ø)",
    ],
    "rare": [  # as in the code pages of DOS, the Mac and East Asia
        "[\u201aƒ\u02c6\u02dc†‡¤¨¯\u00b8ŸšŠžŽ]",
        f"{_LETTER}{{3}}|{_LETTER}[¡-ª¬®¶¹¼-¿]|[¤-¨¬¶¹³¼-¾]{_LETTER}",
        "(?<=[a-z])[¡-¬®-³¶¹-¿„][a-z]",
    ],
    "western": ["(?i:[àãåæèêìïñòõøùûœ])|[¡£¿]"],  # which cp1250 lacks
    "letter": [_LETTER],
    "sign": ["."],
}
_USE = {use: re.compile("|".join(ways)) for use, ways in _USES.items()}
_FOREIGN = ("undefined", "alone", "nordic", "eastern", "rare")
# No word of those other languages has such a vowel beside the bytes of ð or þ.
_ACUTE = "[íóúéÍÓÚÉ](?![aeiouâçîû])"
_ICELANDIC = re.compile(
    f"{_ACUTE}[a-z]{{0,8}}[ðþ]|(?:[a-zA-Z]ð|[þÞ])[a-z]{{0,8}}{_ACUTE}".encode(WESTERN)
)


def count_uses(data: bytes) -> tuple[Counter[str], int | None]:
    """Return about how often bytes have each of the `_USES`, and where one looks foreign.

    >>> count_uses("café à 5€".encode("cp1252")), count_uses("a я".encode("cp1251"))
    ((Counter({'sign': 1, 'phrase': 1, 'letter': 1}), None), (Counter({'alone': 1}), 2))
    """
    counts = np.bincount(np.frombuffer(data.translate(None, bytes(range(128))), np.uint8))
    uses = Counter[str]()
    foreign = []
    for byte in np.flatnonzero(counts).tolist():
        places = [data.find(byte)]
        if counts[byte] <= _EACH:
            while (place := data.find(byte, places[-1] + 1)) >= 0:
                places.append(place)
        else:  # not at even steps, which could meet the same word each time
            starts = (np.arange(1, _EACH) * _GOLDEN % 1 * len(data)).astype(int).tolist()
            places += [place for start in starts if (place := data.find(byte, start)) >= 0]
        for place in places:
            start = max(0, place - 2)
            text = data[start : place + _AROUND].decode(WESTERN, "replace")
            use = next(use for use, ways in _USE.items() if ways.match(text, place - start))
            uses[use] += counts.item(byte) // len(places)
            if use in _FOREIGN:
                foreign.append(place)
    if uses["nordic"] and _ICELANDIC.search(data):
        uses["icelandic"] = 1
    return uses, min(foreign, default=None)


def is_western(uses: Counter[str]) -> bool:
    """Odd uses are outweighed only by bytes that the other encoding would garble in turn."""
    icelandic = uses["nordic"] if uses["icelandic"] else 0
    return (
        not uses["undefined"]
        and uses["alone"] <= uses["western"] + uses["letter"] + icelandic
        and uses["eastern"] + uses["nordic"] - icelandic <= uses["western"] / 10
        and uses["rare"] <= sum(uses[use] for use in _USES) / 10
    )


def sample_at(data: bytes, place: int) -> bytes:
    """Return the text from just before a byte on."""
    start = max(data.rfind(b"\n", 0, place) + 1, place - 20)
    return data[start : start + (16 << 10)]


def unknown_encoding(where: str, sample: bytes) -> ValueError:
    """Return the error for text that is neither UTF-8 nor Western, given its first odd bytes."""
    uses, _ = count_uses(sample)
    is_turkish = re.search(b"[\xdd\xde\xf0\xfd\xfe]", sample)
    name = "cp1254" if is_turkish and not re.search(b"[\xba\xe3\xe8]", sample) else "cp1250"
    if uses["alone"] > uses["eastern"] + uses["nordic"] or re.search(rb"[\xc0-\xff]{4}", sample):
        name = "cp1251"
    other = from_bytes(sample, cp_exclusion=[WESTERN]).best()
    guessed = [other.encoding] if other else []
    # It cannot judge a few words.
    names = [WESTERN, *guessed] if guessed and uses.total() > 100 else [WESTERN, name, *guessed]
    shown: dict[str, str] = {}
    for each in names:
        shown.setdefault(sample.decode(each, "replace").splitlines()[0][:40], each)
    return ambiguous(
        f"{where}: the text is not UTF-8, and its encoding could be these or another.",
        {f"for {text!r}": {"encoding": encoding} for text, encoding in shown.items()},
    )


def wide_encoding(head: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 that a file begins in, if it does.

    >>> wide_encoding("a,b".encode("utf-16-be"))
    'utf-16-be'
    """
    # Nearly any two bytes are UTF-16, so without a byte order mark it takes zeros to suggest it.
    unmarked = ["utf-16-le", "utf-16-be"] if head.count(0) > len(head) / 16 else []
    # The sample may end in half of a surrogate pair, so none is left in it.
    sample = re.sub(rb"[\xd8-\xdf]", b"N", head[: len(head) // 2 * 2])
    # Paths and numbers look like a mess to a judge of prose, so no reading is too messy.
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=["utf-16", "utf-32", *unmarked])
    # In the wrong byte order, separators and digits become plausible Chinese.
    best = max(matches, key=lambda match: sum(map(str.isascii, str(match))), default=None)
    return None if best is None else codecs.lookup(best.encoding).name


def lenient(data: bytes) -> str:
    """Decode a few bytes before the whole file has had its say."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode(WESTERN, "replace")
