"""The public face of the readers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal

import numpy as np
import pandas as pd

from partition._io import Location, brief, label_of
from partition._order.fold import Fold
from partition._order.held import mark_taken
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.frames import columns_of_lists, may_have_lists, take
from partition._sources.tables.keywords import Keywords, TableOptions
from partition._sources.tables.listing import find
from partition._sources.tables.table_reader import TableReader
from partition._store.list_array import with_lists
from partition._system.pickles import Stored


class Table(Stored, stored_as="Table"):
    r"""The rows of a file, folder, glob, URL or list of files, read only when taken.

    Names, types and the row count are decided by the whole source, so every rank gets the same.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "meta.csv")
    ...     _ = path.write_text("path,label\na.jpg,0\nb.jpg,1\nc.jpg,0\n")
    ...     Table(path).take([2, 0])
        path  label
    2  c.jpg      0
    0  a.jpg      0

    Args:
        path: Delimited text, plain lines, JSON, JSON Lines, Parquet, Arrow, `.npy`, `.npz`,
            `.pt` or HDF5; or a zip that holds one of these.
        columns: The columns to keep, in this order.
        dtype: A type for each named column, or one for all, as in pandas.
        format: One of csv, lines, jsonl, json, parquet, arrow, npy, npz, pt and hdf5.
        sep: The separator, such as `"::"`, or `r"\s+"` for runs of spaces and tabs.
        header: 0 if the first row holds names, None if it is data.
        names: Names for the columns of delimited text or plain lines.
        skiprows: The number of lines above the table.
        skipfooter: The number of lines below the table.
        skip_blank_lines: True leaves out rows of bare separators, and the empty lines of a file
            with one column. False keeps also those at the end of the file.
        skipinitialspace: Whether spaces around unquoted values are padding.
        quoting: `csv.QUOTE_NONE` if quotes are plain characters, else `csv.QUOTE_MINIMAL`.
        quotechar: The quote, if it is not `"`.
        escapechar: The character that escapes a quote, or `""` for none.
        decimal: The decimal mark.
        thousands: The mark between groups of digits, or `""` for none.
        na_values: More spellings of a missing value.
        encoding: The text encoding.
        orient: "index" if a JSON object has one row a key, "records" for an array.
        record_path: The key under which a JSON object, a `.pt` file or an HDF5 file keeps its
            rows. In the last two, `"a/b"` goes down two levels.
        storage_options: Passed to fsspec for a URL.
        raw: Give JSON, Parquet and Arrow rows as `json.loads` or Arrow's `to_pylist` would.
        keep_last: Whether the last of a zip's members with one name replaces the others.
    """

    _packed = ("_reader",)

    def __init__(
        self,
        path: Location | Sequence[Location],
        *,
        columns: Sequence[str] | None = None,
        dtype: Any = None,
        format: str | None = None,
        sep: str | None = None,
        header: int | Literal["infer"] | None = "infer",
        names: Sequence[str] | None = None,
        skiprows: int | None = None,
        skipfooter: int | None = None,
        skip_blank_lines: bool | None = None,
        skipinitialspace: bool | None = None,
        quoting: int | None = None,
        quotechar: str | None = None,
        escapechar: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        na_values: Sequence[str] | None = None,
        encoding: str | None = None,
        orient: str | None = None,
        record_path: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        raw: bool = False,
        keep_last: bool = False,
    ) -> None:
        given = locals()
        keywords = {field.name: given[field.name] for field in fields(Keywords)}
        keywords |= {name: _texts(name, keywords[name]) for name in ("names", "na_values")}
        keywords["raw"] = bool(raw)
        request = TableOptions.of(_texts("columns", columns), dtype, keywords)
        if request.columns == []:
            raise ValueError("columns= is empty. Name at least one column, or pass None for all.")
        if raw and dtype is not None:
            raise ValueError(
                "raw=True keeps the file's own values, so dtype= cannot apply. Pass one."
            )
        self._reader = TableReader(find(path, storage_options), label_of(path), request)
        self._reader.check()

    def __len__(self) -> int:
        return self._reader.count()

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return list(self._reader.names)

    def take(self, rows: Any) -> pd.DataFrame:
        """Return a Fold's rows, or these row numbers, in their order and with their repeats."""
        taken = take(self._reader, _row_numbers(rows, len(self), self._reader.label))
        if may_have_lists(self._reader):
            names = columns_of_lists(self._reader, list(taken.columns))
            with_lists([(name,) for name in names], taken)
        if isinstance(rows, Fold):
            mark_taken(taken, rows)
        return taken

    def _content_digest(self) -> str:
        return self._reader.content_digest()

    def _pack(self) -> dict[str, object]:
        if get_spawning_popen() is not None:  # a worker should not count the rows again
            return {"reader": self._reader}
        return self._reader.packed()

    def _unpack(self, values: dict[str, Any]) -> None:
        if "reader" in values:
            self._reader = values["reader"]
            return
        kind = TableReader
        if values["defaults"] != TableReader.defaults:
            from partition._legacy.tables import reader_class

            kind = reader_class(values["defaults"])
        request = TableOptions.of(**values["request"])
        self._reader = kind(values["files"], values["label"], request, values["layouts"])

    def _upgrade(self, state: Any) -> None:
        from partition._legacy.tables import upgraded

        vars(self).update(upgraded(state))

    def __repr__(self) -> str:
        try:
            decided = "".join(f", {k}={v!r}" for k, v in self._reader.decisions().items())
            return f"Table({self._reader.label!r}{decided}, columns=[{brief(self._reader.names)}])"
        except (ValueError, OSError, RuntimeError) as error:
            return f"Table({self._reader.label!r}, unreadable: {error})"


def reader_of(table: Table) -> TableReader:
    return table._reader


def _texts(keyword: str, values: object) -> tuple[str, ...] | None:
    if values is None:
        return None
    if isinstance(values, Mapping):
        raise ValueError(f"{keyword}= of a Table takes a list, not a dict.")
    if isinstance(values, str) or not isinstance(values, Iterable):
        return (str(values),)
    # A set's order differs from one process to the next.
    texts = map(str, values)
    return tuple(sorted(texts) if isinstance(values, (set, frozenset)) else texts)


def _row_numbers(rows: object, total: int, label: str) -> Indices:
    if isinstance(rows, Fold):
        if rows.total != total:
            raise ValueError(
                f"The fold was made for {rows.total} rows, but {label} has {total}. "
                "Make it with partition(table)."
            )
        rows = rows.indices
    if isinstance(rows, range):
        rows = np.arange(rows.start, rows.stop, rows.step)
    elif isinstance(rows, Iterable) and not hasattr(rows, "__array__"):
        rows = list(rows)
    numbers = np.asarray(rows)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise ValueError(
            f"take needs a Fold or a flat list of row numbers, not {numbers.dtype} values of shape "
            f"{numbers.shape}. For one row pass [row], and for a mask numpy.flatnonzero(mask)."
        )
    outside = numbers[(numbers < 0) | (numbers >= total)]
    if len(outside):
        raise ValueError(
            f"Row {outside[0]} is out of range: {label} has {total} rows, numbered from 0."
        )
    return numbers.astype(np.int64)
