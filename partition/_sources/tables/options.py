"""The keywords that override guesses, checked once."""

import codecs
import csv
from dataclasses import dataclass, fields
from typing import Any

FORMATS = ("csv", "lines", "jsonl", "json", "parquet", "arrow", "npy", "npz", "pt", "hdf5")
SPACES = r"\s+"


@dataclass(frozen=True)
class Options:
    """What the user said about the format. None means "work it out", except for `header`."""

    format: str | None = None
    sep: str | None = None
    header: int | str | None = "infer"
    names: tuple[str, ...] | None = None
    skiprows: int | None = None
    skipfooter: int | None = None
    skip_blank_lines: bool | None = None
    skipinitialspace: bool | None = None
    quoting: int | None = None
    quotechar: str | None = None
    escapechar: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    na_values: tuple[str, ...] | None = None
    encoding: str | None = None
    orient: str | None = None
    record_path: str | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        self._require("format", self.format in FORMATS, f"one of {', '.join(FORMATS)}")
        is_text = isinstance(self.sep, str) and bool(self.sep) and all(map(_is_mark, self.sep))
        self._require("sep", is_text, r"ASCII text such as ',' or '::', or r'\s+'")
        if is_text and is_long(self.sep or ""):
            why = "it only with a sep= of one character"
            self._require("quoting", self.quoting == csv.QUOTE_NONE, why)
            for name in ("quotechar", "escapechar"):
                self._require(name, not getattr(self, name), why)
        self._require("header", self.header == "infer" or _is_count(self.header), "0 or None")
        for name in ("skiprows", "skipfooter"):
            self._require(name, _is_count(getattr(self, name)), "a number of lines")
        for name in ("quotechar", "decimal"):
            self._require(name, _is_mark(getattr(self, name)), "one ASCII character")
        for name in ("escapechar", "thousands"):
            value = getattr(self, name)
            self._require(name, value == "" or _is_mark(value), "one character, or '' for none")
        self._require("thousands", self.thousands != self.decimal, "another mark than decimal=")
        self._require("quotechar", self.quotechar != self.sep, "another mark than sep=")
        self._require(
            "quoting",
            _is_count(self.quoting) and self.quoting in range(csv.QUOTE_NONE + 1),
            "csv.QUOTE_MINIMAL or csv.QUOTE_NONE",
        )
        self._require("orient", self.orient in ("records", "index"), "'records' or 'index'")
        self._require("encoding", _is_codec(self.encoding), "a codec's name, such as 'utf-8'")
        names = self.names or ()
        self._require("names", 0 < len(names) == len(set(names)), "a list of distinct names")

    def _require(self, name: str, valid: bool, wanted: str) -> None:
        value = getattr(self, name)
        if value is not None and not valid:
            raise ValueError(f"{name}={value!r} is not valid. Pass {wanted}.")

    def given(self) -> dict[str, Any]:
        """Return the keywords that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}


def is_long(sep: str) -> bool:
    """Whether a separator is several characters. As in pandas, quotes are then plain text."""
    return len(sep) > 1 and sep != SPACES


def _is_mark(value: object) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isascii() and value not in "\r\n"


def _is_count(value: object) -> bool:
    # False equals 0, so `header=False` would mean the opposite of what it says.
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _is_codec(name: object) -> bool:
    try:
        return isinstance(name, str) and bool(codecs.lookup(name))
    except LookupError:
        return False
