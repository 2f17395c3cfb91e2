"""What the user asks of a table, and how to ask the user what a file leaves open."""

import codecs
import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._sources.tables.arrow_types import BYTES, TEXT, has_no_nan, normalise

FORMATS = ("csv", "lines", "jsonl", "json", "parquet", "arrow", "npy", "npz", "pt", "hdf5")
Layout = dict[str, Any]  # keywords of Table, with their values
SPACES = r"\s+"


@dataclass(frozen=True)
class Keywords:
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
    keep_last: bool = False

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

    @property
    def has_marks(self) -> bool:
        """Whether the user has said how numbers are written."""
        return self.decimal is not None or self.thousands is not None

    def given(self) -> Layout:
        """Return the keywords that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}


class AmbiguousError(ValueError):
    """A file has several readings."""

    likeliest: Layout  # the keywords of one


def ambiguous(finding: str, readings: Mapping[str, Layout]) -> AmbiguousError:
    """Return the error, given the keywords for each case, with the likeliest first.

    >>> print(ambiguous("Odd.", {"for names": {"header": 0}, "for data": {"header": None}}))
    Odd. Pass Table(..., header=0) for names, or Table(..., header=None) for data.
    """
    choices = [
        f"Table(..., {', '.join(map(_spelled, keywords.items()))}) {case}"
        for case, keywords in readings.items()
    ]
    error = AmbiguousError(f"{finding} Pass {', or '.join(choices)}.")
    error.likeliest = next(iter(readings.values()))
    return error


def _spelled(keyword: tuple[str, object]) -> str:
    name, value = keyword
    if name == "quoting":
        return f"quoting=csv.QUOTE_{'NONE' if value == csv.QUOTE_NONE else 'MINIMAL'}"
    return f"{name}={value!r}"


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


class AskedType(NamedTuple):
    """One column's requested type."""

    # None where the file's own type stays, as for "category".
    arrow: pa.DataType | None = None
    # The dtype that a frame gets on top of the Arrow type, if it is one of pandas' own.
    pandas: Any = None

    @property
    def spec(self) -> object:
        """What to pass as `dtype=` for this."""
        return self.arrow if self.pandas is None else self.pandas

    @property
    def refuses_missing(self) -> bool:
        return self.pandas is None and self.arrow is not None and has_no_nan(self.arrow)

    @property
    def settles(self) -> bool:
        """Whether the field is known without a look at the values."""
        return self.arrow is not None and (self.refuses_missing or not has_no_nan(self.arrow))


def asked_type(spec: object) -> AskedType:
    """Translate anything that pandas takes as a dtype, an Arrow type or a torch dtype.

    >>> asked_type("float32").arrow, asked_type(str).arrow
    (DataType(float), DataType(large_string))
    """
    if isinstance(spec, pa.DataType):
        return AskedType(normalise(spec))
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if spec is str or (isinstance(spec, str) and spec == "str"):
        return AskedType(TEXT)
    try:
        dtype = pd.api.types.pandas_dtype(spec)
        if isinstance(dtype, pd.CategoricalDtype):
            return AskedType(None, dtype)
        if isinstance(dtype, pd.StringDtype):
            return AskedType(TEXT, dtype)
        if isinstance(dtype, pd.ArrowDtype):
            return AskedType(normalise(dtype.pyarrow_dtype), dtype)
        if isinstance(dtype, pd.DatetimeTZDtype):
            return AskedType(pa.timestamp(dtype.unit, str(dtype.tz)))
        if not isinstance(dtype, np.dtype):
            return AskedType(pa.from_numpy_dtype(getattr(dtype, "numpy_dtype", None)), dtype)
        if dtype.kind == "O":
            return AskedType(None, dtype)
        return AskedType({"U": TEXT, "S": BYTES}.get(dtype.kind) or pa.from_numpy_dtype(dtype))
    except (TypeError, ValueError, pa.ArrowException):
        raise ValueError(
            f"dtype {spec!r} is not a type that a column can have. "
            "Pass one such as 'float32', 'int64', 'Int64', 'bool' or str."
        ) from None


class TableOptions(NamedTuple):
    """All that the user asks of the files. The type under the name None is for every column."""

    columns: list[str] | None
    dtypes: dict[str | None, AskedType]
    keywords: Keywords

    @classmethod
    def of(
        cls, columns: Sequence[str] | None, dtype: Any, keywords: Mapping[str, Any]
    ) -> "TableOptions":
        """Take `dtype` as `Table` does."""
        if not (isinstance(dtype, Mapping) or hasattr(dtype, "to_dict")):
            dtype = {} if dtype is None else {None: dtype}
        dtypes = {name: asked_type(spec) for name, spec in dtype.items()}
        return cls(None if columns is None else list(columns), dtypes, Keywords(**keywords))

    @property
    def named_dtypes(self) -> dict[str, AskedType]:
        return {name: asked for name, asked in self.dtypes.items() if name is not None}

    def arguments(self) -> dict[str, Any]:
        """Return what `of` makes the same request from."""
        dtype = {name: asked.spec for name, asked in self.dtypes.items()}
        return {"columns": self.columns, "dtype": dtype, "keywords": self.keywords.given()}
