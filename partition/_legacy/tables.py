"""Tables as the releases 9c5761a and f174433 read and pickled them.

Those dropped blank lines, and went on with the likeliest reading where a file leaves one open.
"""

from __future__ import annotations

from collections import UserList
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, combinations, islice
from typing import Any

import numpy as np
import pyarrow as pa

from partition._io import File
from partition._legacy.files import released_files
from partition._legacy.stand_in import StandIn
from partition._sources.tables import TableReader
from partition._sources.tables.arrow_types import normalise
from partition._sources.tables.binary.arrow_files import TypedReader
from partition._sources.tables.binary.hdf5 import Hdf5
from partition._sources.tables.binary.npz import Npz
from partition._sources.tables.file_reader import FileReader, side_by_side
from partition._sources.tables.identity import identity
from partition._sources.tables.infer.dialect import head_of
from partition._sources.tables.infer.json_types import MIXED
from partition._sources.tables.infer.separators import best_reading, lists_numbers
from partition._sources.tables.infer.spellings import Kind, Notation
from partition._sources.tables.keywords import (
    AmbiguousError,
    Keywords,
    Layout,
    TableOptions,
    asked_type,
)
from partition._sources.tables.listing import find
from partition._sources.tables.text.chunk_reader import Lines
from partition._sources.tables.text.delimited import Delimited
from partition._sources.tables.text.json_readers import JsonRows

# The keywords by which a user may restore what a release did unasked.
_RESTORING = (
    *("skip_blank_lines", "skipfooter", "header", "sep", "quoting"),
    *("encoding", "orient", "decimal", "thousands", "keep_last"),
)
_MOST_REQUESTS = 64


class ReleasedReader(TableReader):
    """Reads with the defaults of the releases."""

    defaults = 1

    def identity(self) -> str:
        """Return what the first release's cache keys held."""
        return identity(self._files, self._request)

    def _open(self, file: File, layout: Layout, expected: Sequence[str]) -> FileReader:
        layout = layout | {"keep_last": True}
        while True:
            try:
                reader = super()._open(file, layout, expected)
                more = _former_keywords(reader, replace(self._request.keywords, **layout))
                if not more:
                    reader.count()
                    break
            except AmbiguousError as error:
                if layout | (more := dict(error.likeliest)) == layout:
                    raise
            layout = layout | more
        if isinstance(reader, TypedReader):
            reader.types = {field.name: normalise(field.type) for field in reader.schema}
        return reader

    def _field(self, name: str) -> pa.Field:
        if self.asked_of(name).arrow is None and (former := self._former_type(name)):
            self._asked[name] = asked_type(former)._replace(pandas=self.asked_of(name).pandas)
        try:
            return super()._field(name)
        except AmbiguousError as error:
            if isinstance(self._first, Delimited) and "dtype" not in error.likeliest:
                self._first.notations[name] = Notation(**error.likeliest)
            else:
                self._asked[name] = asked_type(error.likeliest["dtype"][name])
            return self._field(name)

    def _former_type(self, name: str) -> type | None:
        """Return the type of a column that now has another without being ambiguous."""
        if isinstance(self._first, Hdf5) and name in self._first.fixed_text:
            return bytes
        cells = [r.cells.get(name) for r in self._readers if isinstance(r, Delimited)]
        if any(each and each.counts[[Kind.GROUPS, Kind.SPACED_COMMA]].any() for each in cells):
            return str
        holders = [r for r in self._readers if isinstance(r, JsonRows) and name in r.names()]
        return str if holders and JsonRows.form_in(holders, name) == MIXED else None


def _former_keywords(reader: FileReader, keywords: Keywords) -> Layout:
    if isinstance(reader, Lines) and keywords.format is None:
        head, is_whole = head_of(reader.text, reader.text.start)
        if lists_numbers(head) and (best := best_reading(head, is_whole, keywords, "", False)):
            return {"sep": best.syntax.sep}
    if isinstance(reader, Lines | Delimited) and keywords.skip_blank_lines is None:
        return {"skip_blank_lines": True}
    return {}


def reader_class(defaults: int) -> type[TableReader]:
    if defaults != ReleasedReader.defaults:
        raise ValueError("This Table was pickled by a later release. Upgrade torch-partition.")
    return ReleasedReader


def upgraded(state: dict[str, Any]) -> dict[str, object]:
    """Return the attributes of a Table that a release pickled. No file is opened."""
    state = dict(state)
    old = vars(state.pop("_rows" if "_rows" in state else "_reader"))
    files = released_files(old["_files"]) if "_files" in old else _FoundLater(old["_entries"])
    layouts: list[Layout] = [{} for _ in old.get("_files") or old["_entries"]]
    for layout, reader in zip(layouts, old.get("_readers", [old["_first"]]), strict=False):
        if dialect := vars(reader).get("dialect"):
            layout["sep"] = vars(dialect.syntax)["sep"]
            layout["header"] = 0 if dialect.header_width else None
            layout["skiprows"] = dialect.skiprows
    dtype = {name: _spec(*asked) for name, asked in old["_dtype"].items()}
    if old["_one_dtype"]:
        dtype[None] = _spec(*old["_one_dtype"])
    request = TableOptions.of(old["_columns"], dtype, vars(old["_options"]))
    return state | {"_reader": ReleasedReader(files, old["label"], request, layouts)}


class _FoundLater(UserList[File]):
    """The first release's files are looked for on first use: they may not be here."""

    def __init__(self, entries: list[StandIn]) -> None:
        self._old = [vars(file) for file, _ in entries]

    @cached_property
    def data(self) -> list[File]:  # type: ignore[override]
        return find([file["path"] for file in self._old], self._old[0]["storage"])


def _spec(arrow: object, pandas: object) -> object:
    return arrow if pandas is None else pandas


def released_readers(reader: TableReader) -> Iterator[ReleasedReader]:
    """Yield the readers under whose identities a release may have stored the same rows.

    The first has the same request. The others lack keywords that may only restore a default.
    """
    request = reader._request
    given = request.keywords.given()
    optional: list[tuple[str, str | None]] = [("keyword", k) for k in _RESTORING if k in given]
    optional += [("dtype", name) for name, asked in request.dtypes.items() if asked.pandas is None]
    fewer = chain.from_iterable(combinations(optional, n) for n in range(1, len(optional)))
    for left_out in dict.fromkeys([(), tuple(optional), *islice(fewer, _MOST_REQUESTS)]):
        keywords = {k: value for k, value in given.items() if ("keyword", k) not in left_out}
        dtypes = {k: asked for k, asked in request.dtypes.items() if ("dtype", k) not in left_out}
        former = TableOptions(request.columns, dtypes, Keywords(**keywords))
        yield ReleasedReader(reader._files, reader.label, former)


def reads_alike(reader: TableReader, released: TableReader, names: Sequence[str] = ()) -> bool:
    """Whether a release gave the rows that `reader` gives, and the same values in these columns.

    No names mean all. This takes the passes over the files that come before a load.
    """
    try:
        layouts = [
            [(each.count(), each.layout()) for each in table._readers]
            for table in (reader, released)
        ]
        if layouts[0] != layouts[1] or reader.raw:
            return layouts[0] == layouts[1]
        names = reader.resolve(names) if names else reader.names
        if reader.schema(names) != released.schema(names) or _had_garbled_names(reader._first):
            return False
        now, then = (table._request.keywords for table in (reader, released))
        if (now.decimal, now.thousands) == (then.decimal, then.thousands):
            return True
        scans = [table.scan(np.arange(reader.count()), names) for table in (reader, released)]
        return all(new.to_pandas().equals(old.to_pandas()) for new, old in side_by_side(scans))
    except ValueError:  # the load will say so, if it is in a column that it needs
        return False


def _had_garbled_names(reader: FileReader) -> bool:
    if not isinstance(reader, Npz):
        return False
    return any(max(array.field or " ") > "\xff" for array in reader._arrays.values())
