"""Which encoding a text file has."""

import codecs
import warnings
from typing import NamedTuple

import numpy as np

UTF8 = "utf-8"
LEGACY = "cp1252"

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, UTF8),
)


def declared(head: bytes, asked: str | None) -> str | None:
    """Return the encoding that the user or the first bytes give away, if they do.

    >>> declared("a,b".encode("utf-16-le"), None), declared(b"a,b", None)
    ('utf-16-le', None)
    """
    if asked is not None:
        return codecs.lookup(asked).name.removesuffix("-sig")
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


class Charset(NamedTuple):
    """What some bytes say about being UTF-8. Lines count from 1, and 0 means none."""

    good: int = 0
    bad: int = 0
    first_bad: int = 0
    first_foreign: int = 0  # not cp1252 either
    first_zero: int = 0

    @classmethod
    def of(cls, data: bytes, size: int | None = None) -> "Charset":
        """Return the evidence in the first `size` bytes."""
        zero = _line(data, data.find(0, 0, size))
        if np.frombuffer(data, np.uint8).max(initial=0) < 128:  # quicker than isascii()
            return cls(first_zero=zero)
        data = data[:size]
        bad = _line(data, _first_error(data, UTF8))
        text = data.decode(errors="replace")
        if not bad:
            return cls(len(data) - len(text), first_zero=zero)
        foreign = _line(data, _first_error(data, LEGACY))
        return cls(len(data) - len(text), text.count("\ufffd"), bad, foreign, zero)

    def then(self, later: "Charset", lines: int) -> "Charset":
        """Add the evidence of bytes that begin `lines` lines further on."""
        pairs = zip(self[2:], later[2:], strict=True)
        firsts = (ours or (theirs and theirs + lines) for ours, theirs in pairs)
        return Charset(self.good + later.good, self.bad + later.bad, *firsts)

    def settle(self, label: str, is_declared: bool) -> bool:
        """Return whether the file is cp1252. Raises if it is neither that nor UTF-8."""
        if self.first_zero:
            raise ValueError(
                f"{label}, line {self.first_zero}: a zero byte, so the file is binary or corrupt. "
                "Copy it again, or pass format= or encoding=."
            )
        if not self.bad:
            return False
        # Text that is mostly valid UTF-8 is damaged UTF-8, and cp1252 would garble all of it.
        if is_declared or self.first_foreign or self.good >= self.bad:
            raise ValueError(
                f"{label}, line {self.first_bad}: bytes that are not UTF-8. "
                "Repair the line, or pass the file's encoding=."
            )
        warnings.warn(
            f"{label} is not UTF-8 (line {self.first_bad}), so it is read as {LEGACY}. "
            "Pass encoding= to confirm or correct that.",
            stacklevel=2,
        )
        return True


def lenient(data: bytes) -> str:
    """Decode a few bytes before the whole file has had its say."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode(LEGACY, "replace")


def _first_error(data: bytes, encoding: str) -> int:
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        return error.start
    return -1


def _line(data: bytes, position: int) -> int:
    return 0 if position < 0 else len(data[: position + 1].splitlines())
