"""Which encoding a text file has, where it is not UTF-8."""

import codecs
import math
import re

from charset_normalizer import from_bytes

from partition._sources.tables.keywords import ambiguous

UTF8 = "utf-8"
WESTERN = "cp1252"

_LETTER = "[À-ÖØ-öø-ÿ]"
# What other scripts and alphabets look like when they are read as cp1252.
_GARBLED = re.compile(
    "|".join(
        [
            "[\ufffd\u201aƒ\u02c6\u02dc†‡¤¨¯\u00b8ðÐýÝþÞŸšŠžŽ]",  # rare in Western text
            f"{_LETTER}{{3}}",
            rf"\b{_LETTER}{{2}}\b|\b(?![àáåéèíóöøÀÉÈØ]){_LETTER}\b",  # no ASCII letter
            f"{_LETTER}[¡-ª¬®¶¹¼-¿]|[¤-¨¬¶¹³¼-¾]{_LETTER}",
            "[a-z][¡-¬®-³¶¹-¿„][a-z]|[³¹¾£][a-z]{2}",  # a sign among letters
            "[ìù][a-z]|õ[a-df-z]",
        ]
    )
)
_WORD = re.compile(r"[^\0-@|]+")


def count_words(data: bytes) -> tuple[int, int]:
    """Return how many words of cp1252 text are not ASCII, and how many of those look garbled.

    >>> count_words("café für 5€".encode("cp1252")), count_words("мир да".encode("cp1251"))
    ((3, 0), (2, 2))
    """
    words = [word for word in _WORD.findall(data.decode(WESTERN, "replace")) if not word.isascii()]
    return len(words), sum(bool(_GARBLED.search(word)) for word in words)


def is_western(words: int, garbled: int) -> bool:
    return garbled <= words / 10


def unknown_encoding(where: str, sample: bytes) -> ValueError:
    """Return the error for text that is neither UTF-8 nor Western, given its first odd bytes."""
    other = from_bytes(sample, cp_exclusion=[WESTERN]).best()
    name = "cp1251" if re.search(rb"[\xc0-\xff]{3}", sample) else "cp1250"
    if other and len(sample) > 200:  # it cannot judge a few words
        name = other.encoding
    shown = {e: sample.decode(e, "replace").splitlines()[0][:40] for e in (WESTERN, name)}
    return ambiguous(
        f"{where}: the text is not UTF-8, and its encoding could be these or another.",
        {f"for {text!r}": {"encoding": encoding} for encoding, text in shown.items()},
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
