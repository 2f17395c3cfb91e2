"""Where the rows of one JSON document lie, found without parsing their values."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.infer.encoding import lenient
from partition._sources.tables.text.indexing import TOO_LONG, Fault, RowIndex, TextChunk
from partition._sources.tables.text.stream import Text
from partition._sources.tables.text.syntax import among, escaped_by

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_PIECE = 1 << 20  # finding commas takes up to 40 bytes for each byte
_STRUCTURE = among(b"[]{},")
_MEMBER = re.compile(rb'\s*("(?:[^"\\]|\\.)*")\s*:\s*(?=(.))', re.DOTALL)


def too_deep(label: str) -> ValueError:
    return ValueError(
        f"{label} nests more than {limits.MAX_NESTING} levels deep, which is the limit. "
        "Flatten it, or store such values as text."
    )


class Commas:
    """Finds the commas of one array or object, given its inside a piece at a time."""

    def __init__(self, label: str) -> None:
        self.label, self.depth, self.in_string, self.is_escaped = label, 0, False, False
        self.parts = 0  # the strings, arrays and objects so far

    def find(self, data: bytes) -> tuple[Indices, int | None]:
        """Return the commas, and the closing bracket if it is in this piece."""
        view = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(view == ord('"'))
        if self.is_escaped or b"\\" in data:
            skip = int(self.is_escaped)
            escaped = np.concatenate([np.arange(skip), skip + escaped_by(view[skip:], ord("\\"))])
            quotes = quotes[~np.isin(quotes, escaped)]
            self.is_escaped = len(data) in escaped[-1:]
        marks = np.flatnonzero(_STRUCTURE[view])
        marks = marks[np.searchsorted(quotes, marks) % 2 == self.in_string]
        self.in_string ^= bool(len(quotes) % 2)
        depths = self.depth + np.cumsum(_STEPS[view[marks]], dtype=np.int64)
        self.parts += len(quotes) // 2 + int(np.count_nonzero(_STEPS[view[marks]] > 0))
        if depths.max(initial=0) > limits.MAX_NESTING + 2:
            raise too_deep(self.label)
        self.depth = int(depths[-1]) if len(depths) else self.depth
        end = next(iter(marks[depths < 0][:1].tolist()), None)
        commas = marks[(depths == 0) & (view[marks] == ord(","))]
        return (commas if end is None else commas[commas < end]), end


def commas_in(data: bytes, label: str) -> Indices:
    """Return the commas between the members in a chunk."""
    commas = Commas(label)
    starts = range(0, max(len(data), 1), _PIECE)
    return np.concatenate([at + commas.find(data[at : at + _PIECE])[0] for at in starts])


def check_parts(row: bytes, where: str) -> None:
    """Refuse a row that would take many times its size once it is parsed."""
    commas = Commas(where)
    for at in range(0, len(row), _PIECE):
        commas.find(row[at : at + _PIECE])
        if commas.parts > limits.MAX_JSON_PARTS:
            raise ValueError(
                f"{where}: the row holds more than {limits.MAX_JSON_PARTS:,} strings, arrays and "
                "objects, which is the limit. If a key in it holds the rows, pass format='json' "
                "and record_path=. Otherwise store the data as Parquet."
            )


def _cuts(text: Text, opening: int) -> Iterator[tuple[int, bytes, Indices, int | None]]:
    commas = Commas(text.label)
    for offset, data in text.pieces(opening + 1):
        found, end = commas.find(data)
        yield offset, data, found, end
        if end is not None:
            return
    raise text.file.damaged("JSON", "it ends before its last bracket closes")


def index_members(text: Text, opening: int, is_root: bool) -> RowIndex:
    """Count the members of the array or object whose bracket is at `opening`."""
    index, start = RowIndex(), opening + 1
    pending = bytearray()
    for offset, data, commas, end in _cuts(text, opening):
        pending += data
        cut = end if end is not None else int(commas[-1]) if len(commas) else None
        if cut is None:
            if len(pending) > limits.MAX_ROW_BYTES:
                return index.extend(RowIndex(fault=Fault(1, TOO_LONG)))
            continue
        content = bytes(pending[: offset + cut - start])
        is_empty = end is not None and not index.chunks and not content.strip()
        rows = len(commas) + (end is not None and not is_empty)
        later = RowIndex(content.count(b"\n"), [TextChunk(start, len(content), rows, 0)])
        later.note_bytes(content, len(content))
        index.extend(later)
        del pending[: len(content) + 1]
        start += len(content) + 1
    if is_root and any(data.strip() for _, data in text.pieces(start)):
        raise ValueError(
            f"{text.label}: text follows its last bracket. If it is several JSON values, put each "
            "on one line, as `jq -c .` does, and pass format='jsonl'."
        )
    return index


class Member(NamedTuple):
    key: str
    offset: int
    preview: bytes  # the start of the value, without spaces


def members_of(text: Text, opening: int) -> Iterator[Member]:
    def starts() -> Iterator[int]:
        yield opening + 1
        for offset, _, commas, _ in _cuts(text, opening):
            yield from (offset + commas + 1).tolist()

    for start in starts():
        data = text.read(start, 8192)
        if found := _MEMBER.match(data):
            try:
                key = json.loads(lenient(found[1]))
            except ValueError as error:
                raise text.file.damaged("JSON", error) from None
            yield Member(key, start + found.end(), b"".join(data[found.end() :][:256].split()))
