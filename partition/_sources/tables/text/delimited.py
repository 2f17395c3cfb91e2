"""CSV and its relatives."""

import csv
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import is_plain
from partition._sources.tables.file_reader import Indices, RecordBatches
from partition._sources.tables.infer.dialect import Dialect
from partition._sources.tables.infer.inferred_type import infer_type
from partition._sources.tables.infer.numerals import count_numerals
from partition._sources.tables.infer.quoting import choose_quoting
from partition._sources.tables.infer.spellings import Kind, Notation
from partition._sources.tables.infer.type_scan import Evidence, TypeScan
from partition._sources.tables.options import SPACES, Options
from partition._sources.tables.text.chunk_reader import ChunkReader
from partition._sources.tables.text.parsing import convert, first_unconvertible, has_codes, parse
from partition._sources.tables.text.row_index import (
    BROKEN,
    RAGGED,
    TOO_LONG,
    Chunk,
    Fault,
    RowIndex,
    footer_start,
)
from partition._sources.tables.text.splitting import Split
from partition._sources.tables.text.stream import Text

_TOTALS = re.compile(
    rb'[\s,;|"]*((?:grand |sub)?totals?|sum|summe|gesamt):?"?( *[\t,;|].*| +)\d', re.I
)


class Delimited(ChunkReader):
    format = "csv"

    def __init__(self, text: Text, dialect: Dialect, options: Options) -> None:
        stop = footer_start(text, dialect.start, options.skipfooter)
        super().__init__(text, dialect.syntax, dialect.start, dialect.lines, stop)
        self.dialect, self._options, self._shape = dialect, options, dialect.shape
        self._positions = {name: position for position, name in enumerate(dialect.names)}
        self._width = dialect.shape.width
        self._missing = options.na_values or ()
        self._notation = None
        if options.decimal or options.thousands is not None:
            decimal = options.decimal or ("," if options.thousands == "." else dialect.decimal)
            self._notation = Notation(decimal, options.thousands or "")
        self._numerals = np.zeros((self._width, 3), np.int64)  # that the row index has counted
        self.evidence: dict[str, Evidence] = {}
        self.notations: dict[str, Notation] = {}

    def names(self) -> list[str]:
        if self._shape.tail:
            self.count()  # the last columns are dropped only if they are empty throughout
        return self.dialect.names[: self._width]

    def _judge(self, index: RowIndex) -> RowIndex:
        width, tail = self._shape
        syntax, index = choose_quoting(
            self.text, self._assumed, index, self.whole_index, self._options, width
        )
        if index.fault:
            raise self._error(index.fault, width)
        without_tail = index.first.get("without tail")
        if without_tail and 0 < self.dialect.header_width < width:
            raise self._error(Fault(without_tail, RAGGED, width), width - tail)
        line, last = index.last_row
        if self._options.skip_blank_lines is None and index.first.get("hollow", line) < line:
            warnings.warn(
                f"{self.file.label}, line {index.first['hollow']}: a row of only empty cells. Such "
                "rows are left out. Pass skip_blank_lines=False to keep them, or True to confirm.",
                stacklevel=2,
            )
        if self._options.skipfooter is None and (totals := _TOTALS.match(last)):
            warnings.warn(
                f"{self.file.label}, line {line}: the last row begins with {totals[1].decode()!r} "
                "and is read as a sample. Pass skipfooter=1 to leave it out, or 0 to keep it.",
                stacklevel=2,
            )
        # Quotes and padding take many times a chunk's size to find.
        self._joins_chunks = not (index.seen["quoted"] or syntax.padded or syntax.sep == SPACES)
        self._numerals[:] = index.numerals
        self.syntax, self._width = syntax, width if without_tail else width - tail
        return index

    def _error(self, fault: Fault, width: int) -> ValueError:
        where, sep = f"{self.file.label}, line {fault.line}", self.syntax.sep.replace(SPACES, " ")
        if fault.kind == TOO_LONG:
            return limits.row_too_long(where)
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
        if fault.width < width:
            fix = "If the file is truncated, copy it again; skipfooter= leaves out last lines."
        return ValueError(
            f"{where}: {fault.width} fields where {model} has {width}. {fix} For other layouts "
            "pass sep=, skiprows= or format='lines'."
        )

    def expect_types(self, is_untyped: Callable[[str], bool]) -> None:
        if not (self._missing or self._notation or self.dialect.decimal == ","):
            self._untyped = [n for name, n in self._positions.items() if is_untyped(name)]

    def infer_types(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self.evidence]:
            self._learn_types(unknown)

    def scan_types(self, start: int, stop: int, names: Sequence[str]) -> list[Evidence]:
        if not names:
            return []
        positions = np.array([self._positions[name] for name in names], np.int64)
        commas = self.dialect.decimal == ","
        found = TypeScan(self.file.label, len(positions), self._missing, self._notation, commas)
        for chunk, data in self.read_share(start, stop, lambda c: c.others(positions).size > 0):
            split, rest = Split(data, self.syntax, True), chunk.others(positions)
            if found.takes_numerals and not chunk.plain:
                counts = count_numerals(split, self._shape.width)
                rest = rest if counts is None else found.add_numerals(counts[positions], chunk.rows)
            if not len(rest):
                continue
            plain = found.plain_types()
            types = {positions.item(n): plain[n] for n in rest.tolist()}
            if any(map(is_plain, types.values())) and has_codes(split):
                types = dict.fromkeys(types, pa.string())
            columns = self._parse(split, np.arange(len(split)), types)
            found.add(rest, columns, partial(_line, chunk, split))
        return found.evidence()

    def accept_types(self, found: list[Any], names: Sequence[str]) -> None:
        for name, *parts in zip(names, *found, strict=True):
            self.evidence[name] = sum(parts, Evidence.of(self._numerals[self._positions[name]]))

    def field(self, name: str) -> pa.Field:
        return self.settle([self], name, quiet=True)

    def first_text(self, name: str) -> tuple[str, int, str] | None:
        firsts = self.evidence.get(name, Evidence()).firsts
        return min(
            [first for kind, first in firsts.items() if kind < Kind.INT] or firsts.values(),
            default=None,
        )

    @classmethod
    def settle(cls, readers: Sequence["Delimited"], name: str, quiet: bool) -> pa.Field:
        evidence = sum((reader.evidence[name] for reader in readers), Evidence())
        inferred = infer_type(name, evidence, readers[0].syntax.sep, readers[0].dialect.decimal)
        if inferred.doubt and not quiet:
            warnings.warn(inferred.doubt, stacklevel=2)
        for reader in readers:
            reader.notations[name] = inferred.notation
        return pa.field(name, inferred.type, inferred.has_missing)

    def _parse(self, split: Split, rows: Indices, types: dict[int, pa.DataType]) -> list[pa.Array]:
        """Return columns of the types asked for, or all as text if one of them does not parse."""
        how = split, rows, self._shape.width
        if any(map(is_plain, types.values())):
            with suppress(pa.ArrowException):
                return parse(*how, types, self._missing)
        try:
            return parse(*how, dict.fromkeys(types, pa.string()), self._missing)
        except pa.ArrowInvalid as error:
            raise self.file.damaged("delimited text", error) from error

    def _notation_of(self, schema: pa.Schema) -> list[Notation]:
        if self._notation is None and self.dialect.decimal != ".":
            # `dtype=` spares the type scan, but here only that tells which columns have commas.
            unknown = [f.name for f in schema if is_plain(f.type) and f.name not in self.notations]
            self.infer_types(unknown)
            for name in unknown:
                self.field(name)
        return [self._notation or self.notations.get(name, Notation()) for name in schema.names]

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        fields, notations = list(schema), self._notation_of(schema)
        types = {
            self._positions[f.name]: f.type if _is_direct(f.type, notation) else pa.string()
            for f, notation in zip(fields, notations, strict=True)
        }
        for chunk, data, local in self.read_rows(rows):
            split = Split(data, self.syntax, True)
            columns = self._parse(split, local, types)
            for n, field in enumerate(fields):
                if columns[n].type != pa.string():
                    continue
                how = field.type, notations[n], self._missing
                try:
                    columns[n] = convert(columns[n], *how)
                except pa.ArrowException:
                    row = first_unconvertible(columns[n], *how)
                    raise ValueError(
                        f"{self.file.label}, line {_line(chunk, split, local[row])}: column "
                        f"{field.name!r} holds {columns[n][row].as_py()[:60]!r}, which does not "
                        f"fit {field.type}. Change dtype=, or pass na_values=, decimal= or "
                        "thousands=."
                    ) from None
            del data, split  # before the next chunk is read
            yield pa.RecordBatch.from_arrays(columns, schema=schema)

    def decisions(self) -> dict[str, Any]:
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
            "thousands": max((n.thousands for n in notations), default=""),
        }
        return decided | {keyword: value for keyword, value in unusual.items() if value}


def _is_direct(kind: pa.DataType, notation: Notation) -> bool:
    return is_plain(kind) and kind != pa.float16() and notation == Notation()


def _line(chunk: Chunk, split: Split, row: int) -> int:
    return chunk.lines + split.lines_before(split.starts[row]) + 1
