"""CSV and its relatives."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap

import numpy as np
import pyarrow as pa

from partition._io import brief
from partition._sources.tables import limits
from partition._sources.tables.arrow_types import is_plain
from partition._sources.tables.file_reader import Indices, RecordBatches
from partition._sources.tables.infer.column_types import NUMERALS, CellCounts, TextColumn, TypeScan
from partition._sources.tables.infer.dialect import Dialect
from partition._sources.tables.infer.encoding import lenient
from partition._sources.tables.infer.numerals import count_numerals
from partition._sources.tables.infer.quoting import choose_quoting
from partition._sources.tables.infer.spellings import Kind, Notation
from partition._sources.tables.infer.totals import is_totals, may_be_totals
from partition._sources.tables.keywords import SPACES, AskedType, Keywords, Layout, ambiguous
from partition._sources.tables.text.chunk_reader import ChunkReader
from partition._sources.tables.text.excerpts import Excerpt, joined
from partition._sources.tables.text.indexing import (
    BROKEN,
    RAGGED,
    TOO_LONG,
    UNENDED,
    Fault,
    RowIndex,
    TextChunk,
    below,
    footer_start,
    lines_below,
)
from partition._sources.tables.text.parsing import convert, first_unconvertible, has_codes, parse
from partition._sources.tables.text.splitting import RowSpans
from partition._sources.tables.text.stream import Text


class Delimited(ChunkReader):
    format = "csv"

    def __init__(self, text: Text, dialect: Dialect, keywords: Keywords) -> None:
        stop = footer_start(text, dialect.start, keywords.skipfooter)
        super().__init__(text, dialect.syntax, dialect.start, dialect.lines, stop)
        self.dialect, self._keywords, self._shape = dialect, keywords, dialect.shape
        self._positions = {name: position for position, name in enumerate(dialect.names)}
        self._width = dialect.shape.width
        self._missing = keywords.na_values or ()
        self._notation = None
        if keywords.has_marks:
            decimal = keywords.decimal or ("," if keywords.thousands == "." else dialect.decimal)
            self._notation = Notation(decimal, keywords.thousands or "")
        self._numerals = np.zeros((self._width, 3), np.int64)  # that the row index has counted
        self.cells: dict[str, CellCounts] = {}
        self.notations: dict[str, Notation] = {}

    def names(self) -> list[str]:
        if self._shape.tail:
            self.count()  # the last columns are dropped only if they are empty throughout
        return self.dialect.names[: self._width]

    def top_names(self) -> list[str]:
        return self.dialect.names[: self._shape.width - self._shape.tail]

    def _judge(self, index: RowIndex) -> RowIndex:
        width, tail = self._shape
        syntax, index = choose_quoting(
            self.text, self._assumed, index, self.whole_index, self._keywords, width
        )
        if index.fault:
            raise self._error(index.fault, width)
        without_tail = index.first.get("without tail")
        if without_tail and 0 < self.dialect.header_width < width:
            raise self._error(Fault(without_tail, RAGGED, width), width - tail)
        self._numerals[:] = index.numerals
        self.syntax, self._width = syntax, width if without_tail else width - tail
        return index

    def _check_last_row(self, line: int, start: bytes) -> None:
        if self._keywords.skipfooter is not None or self._shape.width == 1:
            return
        if not may_be_totals(lenient(start), self.syntax.mark.decode()):
            return
        last = self._chunks[-1]
        with self.text.open(0) as stream:
            spans = RowSpans(self._read(stream, last), self.syntax, True)
        row = spans.values(len(spans) - 1)[: self._width]
        decimal = self._notation.decimal if self._notation else self.dialect.decimal
        if is_totals(row, self._texts, decimal):
            lines = lines_below(self.text, below(self.text, last.offset, line - 1 - last.lines))
            raise ambiguous(
                f"{self.file.label}, line {line}: the last row ({brief(row)}) looks like totals.",
                {"if it is a sample": {"skipfooter": 0}, "to leave it out": {"skipfooter": lines}},
            )

    def _texts(self, positions: list[int]) -> Iterator[list[pa.Array]]:
        for _, data in self.read_share(0, self.file.size):
            excerpt = Excerpt.of(RowSpans(data, self.syntax, True))
            yield self._parse(excerpt, dict.fromkeys(positions, pa.string()))

    def _error(self, fault: Fault, width: int) -> ValueError:
        where, sep = f"{self.file.label}, line {fault.line}", self.syntax.sep.replace(SPACES, " ")
        if fault.kind == TOO_LONG:
            return limits.row_too_long(where)
        if fault.kind == UNENDED:
            return ValueError(
                f"{where}: the last row ends in {self.syntax.escape!r}, which says that it goes "
                "on. If the file is truncated, copy it again; otherwise leave out escapechar=."
            )
        limits.check_width(fault.width, where)
        if fault.kind != RAGGED:
            found = (
                "text after a closing quote"
                if fault.kind == BROKEN
                else "a quote that never closes"
            )
            return ValueError(
                f"{where}: {found}. If the file is truncated, copy it again. Otherwise double "
                "the quotes inside values, or pass quoting=csv.QUOTE_NONE to read them as text."
            )
        model = "the header" if self.dialect.header_width == width else "the first row"
        fix = f"If a value holds {sep!r}, put it in quotes."
        if sep == "," and width == 1:
            fix += " If that is a decimal comma, pass decimal=','."
        if fault.width < width:
            fix = "If the file is truncated, copy it again; skipfooter= leaves out last lines."
        return ValueError(
            f"{where}: {fault.width} fields where {model} has {width}. {fix} For other layouts "
            "pass sep=, skiprows= or format='lines'."
        )

    def expect_types(self, is_untyped: Callable[[str], bool]) -> None:
        """Hear which columns' types will likely be asked for, before the rows are counted."""
        if not (self._missing or self._notation or self.dialect.has_points_in_doubt):
            self._untyped = [n for name, n in self._positions.items() if is_untyped(name)]

    def infer_types(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self.cells]:
            self._learn_types(unknown)

    def scan_types(self, start: int, stop: int, names: Sequence[str]) -> list[CellCounts]:
        if not names:
            return []
        positions = np.array([self._positions[name] for name in names], np.int64)
        commas = self.dialect.has_points_in_doubt
        found = TypeScan(self.file.label, len(positions), self._missing, self._notation, commas)
        for chunk, data in self.read_share(start, stop, lambda each: each.others(positions).size):
            spans = RowSpans(data, self.syntax, True)
            rest = chunk.others(positions)
            if found.takes_numerals and not chunk.plain:
                counts = count_numerals(spans, self._shape.width)
                rest = rest if counts is None else found.add_numerals(counts[positions], chunk.rows)
            if not len(rest):
                continue
            plain = found.plain_types()
            types = {positions.item(n): plain[n] for n in rest.tolist()}
            if any(map(is_plain, types.values())) and has_codes(spans):
                types = dict.fromkeys(types, pa.string())
            excerpt = Excerpt.of(spans)
            columns = self._parse(excerpt, types)
            if found.hides_long(rest, columns):
                columns = self._parse(excerpt, dict.fromkeys(types, pa.string()))
            found.add(rest, columns, partial(_line, chunk, spans))
        return found.cell_counts()

    def accept_types(self, found: list[list[CellCounts]], names: Sequence[str]) -> None:
        for name, *parts in zip(names, *found, strict=True):
            self.cells[name] = sum(parts, CellCounts())
            self.cells[name].counts[NUMERALS] += self._numerals[self._positions[name]]

    def field(self, name: str) -> pa.Field:
        return self.settle([self], name, AskedType())

    def first_text(self, name: str) -> tuple[str, int, str] | None:
        firsts = self.cells.get(name, CellCounts()).firsts
        return min(
            [first for kind, first in firsts.items() if kind < Kind.INT] or firsts.values(),
            default=None,
        )

    @classmethod
    def settle(cls, readers: Sequence["Delimited"], name: str, asked: AskedType) -> pa.Field:
        cells = sum((reader.cells[name] for reader in readers), CellCounts())
        column = TextColumn(name, cells, readers[0].dialect, asked)
        field, notation = column.settle(readers[0].notations.get(name))
        for reader in readers:
            reader.notations[name] = notation
        return field

    def _parse(self, excerpt: Excerpt, types: dict[int, pa.DataType]) -> list[pa.Array]:
        """Return columns of the types asked for, or all as text if one of them does not parse."""
        how = excerpt, self.syntax, self._shape.width
        if any(map(is_plain, types.values())):
            with suppress(pa.ArrowException):
                return parse(*how, types, self._missing)
        try:
            return parse(*how, dict.fromkeys(types, pa.string()), self._missing)
        except pa.ArrowInvalid as error:
            raise self.file.damaged("delimited text", error) from error

    def _notation_of(self, schema: pa.Schema) -> list[Notation]:
        if self._notation is None and self.dialect.has_points_in_doubt:
            # `dtype=` spares the type scan, but here only that tells which columns have commas.
            unknown = [f for f in schema if is_plain(f.type) and f.name not in self.notations]
            self.infer_types([field.name for field in unknown])
            for field in unknown:
                self.settle([self], field.name, AskedType(field.type))
        return [self._notation or self.notations.get(name, Notation()) for name in schema.names]

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        fields, notations = list(schema), self._notation_of(schema)
        types = {
            self._positions[f.name]: f.type if _is_direct(f.type, notation) else pa.string()
            for f, notation in zip(fields, notations, strict=True)
        }
        done = 0
        for excerpt in joined(starmap(self._excerpt, self.read_rows(rows)), self._shape.width):
            columns = self._parse(excerpt, types)
            for n, field in enumerate(fields):
                if columns[n].type != pa.string():
                    continue
                how = field.type, notations[n], self._missing
                try:
                    columns[n] = convert(columns[n], *how)
                except pa.ArrowException:
                    row = first_unconvertible(columns[n], *how)
                    raise ValueError(
                        f"{self.file.label}, line {self._line_of(rows[done + row])}: column "
                        f"{field.name!r} holds {columns[n][row].as_py()[:60]!r}, which does not "
                        f"fit {field.type}. Change dtype=, or pass na_values=, decimal= or "
                        "thousands=."
                    ) from None
            done += excerpt.rows
            del excerpt  # before the next chunk is read
            yield pa.RecordBatch.from_arrays(columns, schema=schema)

    def _excerpt(self, chunk: TextChunk, data: bytes, rows: Indices) -> Excerpt:
        return Excerpt.of(RowSpans(data, self.syntax, True), rows)

    def _line_of(self, row: int) -> int:
        ((chunk, data, local),) = self.read_rows(np.array([row]))
        return _line(chunk, RowSpans(data, self.syntax, True), local[0])

    def layout(self) -> Layout:
        # The marks in numbers may differ by column, so no keyword holds them.
        usual = {"skiprows": 0, "skipinitialspace": False, "escapechar": ""}
        decided = usual | {"skipfooter": self._keywords.skipfooter or 0} | self.decisions()
        return {name: value for name, value in decided.items() if name not in Notation._fields}

    def decisions(self) -> Layout:
        decided, syntax, dialect = super().decisions(), self.syntax, self.dialect
        decided |= {"sep": syntax.sep, "header": 0 if dialect.header_width else None}
        decided["quoting"] = csv.QUOTE_MINIMAL if syntax.quote else csv.QUOTE_NONE
        notations = [self._notation] if self._notation else list(self.notations.values())
        unusual = {
            "skiprows": dialect.skiprows,
            "skipinitialspace": syntax.padded,
            "escapechar": syntax.escape,
            "decimal": max(
                [dialect.decimal, *(n.decimal for n in notations)], key=",".__eq__
            ).strip("."),
            "thousands": max((n.thousands[:1] for n in notations), default=""),
        }
        return decided | {keyword: value for keyword, value in unusual.items() if value}


def _is_direct(kind: pa.DataType, notation: Notation) -> bool:
    return is_plain(kind) and kind != pa.float16() and notation == Notation()


def _line(chunk: TextChunk, spans: RowSpans, row: int) -> int:
    return chunk.lines + spans.lines_before(spans.starts[row]) + 1
