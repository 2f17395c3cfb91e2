"""The files of one table, seen as one run of rows with one schema."""

from collections.abc import Callable, Container, Generator, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from partition._io import File, brief, verify_all
from partition._sources.tables import limits
from partition._sources.tables.arrow_types import TEXT, conform, has_no_nan, unify, with_element
from partition._sources.tables.file_reader import (
    FileReader,
    Indices,
    RawRows,
    RecordBatches,
    as_record,
    by_group,
)
from partition._sources.tables.formats import open_reader
from partition._sources.tables.identity import content_digest, identity, signature
from partition._sources.tables.infer.column_types import hive_type
from partition._sources.tables.keywords import AskedType, Layout, TableOptions
from partition._sources.tables.names import match
from partition._sources.tables.text.chunk_reader import AllGather, ChunkReader, share
from partition._sources.tables.text.delimited import Delimited
from partition._sources.tables.text.indexing import RowIndex
from partition._system.stamps import LocalFile

_Batch = TypeVar("_Batch", bound=Sized)


class TableReader:
    """What a `Table` reads through. Whole-file passes happen on first need, once."""

    # Goes up when the same keywords may give other rows or values. Pickles and cache keys hold it.
    defaults: ClassVar[int] = 2

    def __init__(
        self,
        files: Sequence[File],
        label: str,
        request: TableOptions,
        layouts: list[Layout] | None = None,
    ) -> None:
        """Opens no file. `layouts` are each file's keywords as they were settled before."""
        self._files = files
        self.label = label
        self._request = request
        self._layouts = layouts or [{}] * len(files)
        self._columns = request.columns
        self._dtype = request.named_dtypes
        self.raw = request.keywords.raw
        self._fields: dict[str, pa.Field] = {}

    def check(self) -> None:
        """Raise what the top of the first file shows to be wrong."""
        if not self._first.finds_names_late and len(self._files) == 1:
            self._real([*self.names, *self._dtype])

    def packed(self) -> dict[str, object]:
        """Return what makes the same reader, with all that has been settled, as plain values."""
        layouts = list(self._layouts)
        for number, reader in enumerate(vars(self).get("_readers", ())):
            if reader.is_settled:
                layouts[number] = layouts[number] | reader.layout()
        return {
            "defaults": self.defaults,
            "files": list(self._files),
            "label": self.label,
            "request": self._request.arguments(),
            "layouts": layouts,
        }

    def _open(self, file: File, layout: Layout, expected: Sequence[str]) -> FileReader:
        keywords = replace(self._request.keywords, **layout)
        with file.unchanged():
            return open_reader(file, keywords, self._columns, expected)

    @cached_property
    def _first(self) -> FileReader:
        return self._open(self._files[0], self._layouts[0], [*(self._columns or ()), *self._dtype])

    @cached_property
    def _readers(self) -> list[FileReader]:
        readers = [self._first]
        for file, layout in islice(zip(self._files, self._layouts, strict=True), 1, None):
            readers.append(self._open(file, layout, self._first.top_names()))
        for reader in readers[1:]:
            if reader.format != self._first.format:
                raise ValueError(
                    f"{self._first.file.label} reads as {self._first.format} but "
                    f"{reader.file.label} as {reader.format}. Pass files of one format, or format=."
                )
        return readers

    @cached_property
    def _all_names(self) -> list[str]:
        filled = [reader for reader in self._readers if reader.names()]
        for reader in filled[1:]:
            ours, theirs = filled[0].names(), reader.names()
            # In a text file other names more likely mean a missing header than a new column.
            clash = set(ours) != set(theirs) if reader.format == "csv" else not {*ours} & {*theirs}
            if clash:
                raise ValueError(
                    f"{filled[0].file.label} has the columns {brief(ours)} but "
                    f"{reader.file.label} has {brief(theirs)}. Pass files of one table."
                )
        names = [name for reader in filled for name in reader.names()]
        names = list(dict.fromkeys([*names, *(key for file in self._files for key in file.hive)]))
        limits.check_width(len(names), self.label)
        return names

    def _real(self, asked: Sequence[str]) -> list[str]:
        if not asked or {*self._first.early_names(), *self._files[0].hive}.issuperset(asked):
            return list(asked)
        return match(asked, self._all_names, self.label)

    @cached_property
    def names(self) -> list[str]:
        """The column names, after `columns=`."""
        if self._columns is None:
            return self._all_names
        return list(dict.fromkeys(self._real(self._columns)))

    def resolve(self, names: Sequence[str]) -> list[str]:
        """Return the real names of columns as the user spelled them."""
        return self._real(names) if self._columns is None else match(names, self.names, self.label)

    @cached_property
    def _asked(self) -> dict[str, AskedType]:
        return dict(zip(self._real(list(self._dtype)), self._dtype.values(), strict=True))

    def asked_of(self, name: str) -> AskedType:
        """Return what `dtype=` asks of a column."""
        want = self._asked.get(name, self._request.dtypes.get(None)) or AskedType()
        if want.pandas == np.dtype(object) and self._first.format == "csv":
            return AskedType(TEXT, want.pandas)
        return want

    def _is_settled(self, name: str) -> bool:
        # Elsewhere the column may hold lists, of which `dtype=` names only the element.
        return self._first.format == "csv" and self.asked_of(name).settles

    @cached_property
    def _sizes(self) -> Indices:
        return np.array([reader.count() for reader in self._readers], np.int64)

    def count(self) -> int:
        """Return the number of rows."""
        return int(self._sizes.sum())

    @cached_property
    def _held(self) -> list[frozenset[str]]:
        """The names in each file. Files that agree share one set."""
        self._all_names  # noqa: B018 - raises where the files do not belong together
        sets: dict[frozenset[str], frozenset[str]] = {}
        return [sets.setdefault(key := frozenset(r.names()), key) for r in self._readers]

    def schema(self, names: Sequence[str]) -> pa.Schema:
        """Return the types of these columns, as the whole source and `dtype=` decide them."""
        new = [name for name in dict.fromkeys(names) if name not in self._fields]
        unsettled = [name for name in new if not self._is_settled(name)]
        for reader, held in zip(self._readers, self._held, strict=True):
            reader.infer_types([name for name in unsettled if name in held])
        for name in new:
            self._fields[name] = self._field(name)
        pa.default_memory_pool().release_unused()
        return pa.schema([self._fields[name] for name in names])

    def _field(self, name: str) -> pa.Field:
        want = self.asked_of(name)
        if self._is_settled(name):
            return pa.field(name, want.arrow, not want.refuses_missing)
        holders = [r for r, held in zip(self._readers, self._held, strict=True) if name in held]
        found = []
        if holders and want.arrow is not None and self._first.format != "csv":
            for reader in holders:
                field = reader.field(name)
                kind = field.type if pa.types.is_null(field.type) else want.arrow
                found.append((reader.file.label, field.with_type(with_element(field.type, kind))))
        elif holders:
            field = self._first.settle(holders, name, want)
            found.append((holders[0].file.label, field.with_type(want.arrow or field.type)))
        values = [
            file.hive.get(name)
            for file, held, size in zip(self._files, self._held, self._sizes, strict=True)
            if name not in held and (size or not holders)
        ]
        if not holders:
            found.append((self.label, pa.field(name, want.arrow or hive_type(values), False)))
        field = unify(name, found)
        if pa.types.is_null(field.type) and want.arrow is not None:
            field = field.with_type(want.arrow)
        if not has_no_nan(field.type):
            return field.with_nullable(True)
        return field.with_nullable((field.nullable or None in values) and not want.refuses_missing)

    def why_text(self, name: str) -> str:
        """Return, for a message, where a cell has made a column text."""
        found = next(filter(None, (reader.first_text(name) for reader in self._readers)), None)
        return " ({}, line {}: {!r})".format(*found) if found else ""

    def scan(self, rows: Indices, names: Sequence[str]) -> RecordBatches:
        """Yield exactly these sorted, distinct rows, in small batches of `schema(names)`."""
        return self._read(rows, partial(self._scan_file, self.schema(names)))

    def records(self, rows: Indices, names: Sequence[str] | None) -> RawRows:
        """Yield these sorted, distinct rows in short lists, as `json.loads` or `to_pylist` would.

        `names` are real names, or None for all that `columns=` leaves. A row has only those that
        its record has, and those that its folders spell.
        """
        if names is None and self._columns is not None:
            names = self.names
        if not self._first.finds_names_late:
            self._held  # noqa: B018 - raises where the files do not belong together
        keys = {key for file in self._files for key in file.hive if names is None or key in names}
        kinds = {key: hive_type([file.hive.get(key) for file in self._files]) for key in keys}

        def read(number: int, local: Indices) -> RawRows:
            reader = self._readers[number]
            hive = reader.file.hive
            spelled = {k: pa.scalar(hive[k]).cast(kinds[k]).as_py() for k in hive if k in keys}
            for found in reader.records(local, names):
                # The second union leaves a record's own keys first.
                yield [r | spelled | r for r in map(as_record, found)] if spelled else found

        return self._read(rows, read)

    def _read(
        self, rows: Indices, read: Callable[[int, Indices], Generator[_Batch, None, None]]
    ) -> Generator[_Batch, None, None]:
        """Yield `read` of each file's number and rows, while the files are whole and unchanged."""
        total = self.count()
        if len(rows) and (rows[0] < 0 or rows[-1] >= total or (rows[1:] <= rows[:-1]).any()):
            raise ValueError(f"Rows of {self.label} must be sorted, distinct and below {total}.")
        self._verify_local()
        left = len(rows)
        used = set()
        try:
            for number, local in by_group(rows, self._sizes):
                used.add(number)
                file = self._files[number]
                later = left - len(local)
                with file.unchanged(), closing(read(number, local)) as batches:
                    for batch in batches:
                        # The caller may stop at its last row, so no check can wait for the end.
                        left -= len(batch)
                        if file.is_local:
                            file.verify()
                        if left <= 0:
                            self._confirm(used)
                        yield batch
                    if left != later:
                        raise file.damaged(self._first.format, "it has fewer rows than it declares")
        finally:
            # Arrow's pool keeps freed pages, which would triple the resident size.
            pa.default_memory_pool().release_unused()

    def _verify_local(self) -> None:
        verify_all(file for file in self._files if file.is_local)

    def _confirm(self, used: Container[int] = ()) -> None:
        """Check the remote files with these numbers, and all from which bytes have come."""
        verify_all(
            file
            for number, file in enumerate(self._files)
            if not file.is_local and (file.is_unconfirmed or number in used)
        )

    def _scan_file(self, schema: pa.Schema, number: int, rows: Indices) -> RecordBatches:
        reader = self._readers[number]
        own = pa.schema([field for field in schema if field.name in self._held[number]])
        source = reader.scan(rows, own) if len(own) else _blanks(len(rows))
        strict = [position for position, field in enumerate(schema) if not field.nullable]
        for batch in source:
            batch = _conformed(reader.file, batch, schema)
            for position in strict:
                if batch.column(position).null_count:
                    row = rows[batch.column(position).is_null().index(True).as_py()]
                    raise ValueError(
                        f"{reader.file.label}, row {row}: column {schema.names[position]!r} "
                        "has a missing value. Pass a dtype that allows it, such as 'Int64'. Rows "
                        "count from 0, without a header."
                    )
            rows = rows[len(batch) :]
            yield from _small(batch)

    def expect_types(self, names: Sequence[str] | None) -> None:
        """Let the count of rows gather what it can of these columns' types, to spare a pass.

        Real names may need that count, so this goes by the user's. A miss costs only time.
        """
        asked = frozenset(self._columns or () if names is None else names)

        def is_untyped(name: str) -> bool:
            want = self._dtype.get(name, self._request.dtypes.get(None))
            return (not asked or name in asked) and not (want and want.settles)

        for reader in self._readers:
            if isinstance(reader, Delimited):
                reader.expect_types(is_untyped)

    def cooperate(
        self, part: int, parts: int, all_gather: AllGather, names: Sequence[str] | None
    ) -> None:
        """Do the whole-file passes together, each rank reading about 1/parts of the bytes.

        Every rank calls this. Earlier passes are not reused, since other ranks may lack them.
        """
        readers = [reader for reader in self._readers if isinstance(reader, ChunkReader)]
        if not readers:
            return

        def unsettled(number: int) -> list[str]:
            if self._first.finds_names_late:
                return []
            asked = self.names if names is None else self.resolve(names)
            held = self._held[number]
            return [n for n in dict.fromkeys(asked) if n in held and not self._is_settled(n)]

        def index(number: int, start: int, stop: int) -> RowIndex:
            return readers[number].index_range(start, stop)

        def scan_types(number: int, start: int, stop: int) -> object:
            return readers[number].scan_types(start, stop, unsettled(number))

        files = [reader.file for reader in readers]
        for number, indexes in share(files, index, part, parts, all_gather).items():
            readers[number].accept_indexes(indexes)
        if not self.raw:
            for number, found in share(files, scan_types, part, parts, all_gather).items():
                readers[number].accept_types(found, unsettled(number))
        self._confirm()

    def cache_identity(self) -> object:
        """Return what decides the values, with the local files as they are, for the cache."""
        places = [(LocalFile.at(f.path) if f.is_local else None, f.hive) for f in self._files]
        self._verify_local()
        facts = places, identity([f for f in self._files if not f.is_local], self._request)
        return facts if self.defaults == 1 else (*facts, self.defaults)

    def signature(self) -> str:
        """Return a short digest that is the same for a copy of the files elsewhere."""
        return signature(self._files)

    def content_digest(self) -> str:
        """Return the same for ranks to compare, with every byte of a small table in it."""
        return content_digest(self._files)

    def request(self) -> object:
        """Return what the user asked of the files, which decides the values as much as they do."""
        return identity([], self._request), self.defaults

    def decisions(self) -> Layout:
        """Return the first file's format and dialect, under the keywords that override them."""
        return self._first.decisions() | ({"raw": True} if self.raw else {})


def _conformed(file: File, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return a batch in the table's types, with its folders' values and nulls for what it lacks."""
    if batch.schema.types == schema.types and batch.schema.names == schema.names:
        return batch
    found = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for field in schema:
        array = found.get(field.name)
        if array is None:
            array = pa.repeat(pa.scalar(file.hive.get(field.name)), len(batch))
        try:
            arrays.append(conform(array, field.type))
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(
                f"{file.label}: column {field.name!r} cannot be read as {field.type}: "
                f"{error}. Pass a dtype that holds its values."
            ) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema) if arrays else batch


def _blanks(rows: int) -> RecordBatches:
    """Yield rows of a file that has none of the columns asked for."""
    for start in range(0, rows, 1 << 16):
        yield pa.record_batch({"": pa.nulls(min(1 << 16, rows - start))}).select([])


def _small(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    large = batch.get_total_buffer_size() > 2 * limits.BATCH_BYTES
    if large and len(batch) > 1 and batch.nbytes > 2 * limits.BATCH_BYTES:
        yield from _small(batch.slice(0, len(batch) // 2))
        yield from _small(batch.slice(len(batch) // 2))
    elif len(batch):
        yield batch
