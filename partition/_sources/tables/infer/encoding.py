"""Which encoding a text file has, where it is not UTF-8."""

import codecs
import math
import re
from collections.abc import Sequence

from charset_normalizer import from_bytes

UTF8 = "utf-8"
LEGACY = "cp1252"


def choose_encoding(sample: bytes, candidates: Sequence[str]) -> str | None:
    """Return the candidate that reads these bytes, if one does.

    >>> choose_encoding("a,b".encode("utf-16-be"), ["utf-16-le", "utf-16-be"])
    'utf-16-be'
    """
    # The sample may end in half of a surrogate pair, so none is left in it.
    sample = re.sub(rb"[\xd8-\xdf]", b"N", sample)
    # Paths and numbers look like a mess to a judge of prose, so no reading is too messy.
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=list(candidates))
    # In the wrong byte order, separators and digits become plausible Chinese.
    best = max(matches, key=lambda match: sum(map(str.isascii, str(match))), default=None)
    return None if best is None else codecs.lookup(best.encoding).name


def wide_encoding(head: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 that a file begins in, if it does."""
    # Nearly any two bytes are UTF-16, so without a byte order mark it takes zeros to suggest it.
    unmarked = ["utf-16-le", "utf-16-be"] if head.count(0) > len(head) / 16 else []
    return choose_encoding(head[: len(head) // 2 * 2], ["utf-16", "utf-32", *unmarked])


def lenient(data: bytes) -> str:
    """Decode a few bytes before the whole file has had its say."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode(LEGACY, "replace")
