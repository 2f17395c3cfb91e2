"""Where the rows of one JSON document lie, found without parsing their values."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from partition._sources.tables import limits
from partition._sources.tables.file_reader import Indices
from partition._sources.tables.names import brief
from partition._sources.tables.options import Options
from partition._sources.tables.text.census import TOO_LONG, Block, Census, Fault
from partition._sources.tables.text.charset import Charset, lenient
from partition._sources.tables.text.quotes import among, escaped_by
from partition._sources.tables.text.stream import Text

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_STRUCTURE = among(b"[]{},")
_MEMBER = re.compile(rb'\s*("(?:[^"\\]|\\.)*")\s*:\s*(?=(.))', re.DOTALL)
_FEW_KEYS = 64


def too_deep(label: str) -> ValueError:
    return ValueError(
        f"{label} nests more than {limits.MAX_NESTING} levels deep, which is the limit. "
        "Flatten it, or store such values as text."
    )


class Commas:
    """Finds the commas of one array or object, given its inside a piece at a time."""

    def __init__(self, label: str) -> None:
        self.label, self.depth, self.in_string, self.is_escaped = label, 0, False, False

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
        if depths.max(initial=0) > limits.MAX_NESTING + 2:
            raise too_deep(self.label)
        self.depth = int(depths[-1]) if len(depths) else self.depth
        end = next(iter(marks[depths < 0][:1].tolist()), None)
        commas = marks[(depths == 0) & (view[marks] == ord(","))]
        return (commas if end is None else commas[commas < end]), end


def _cuts(text: Text, opening: int) -> Iterator[tuple[int, bytes, Indices, int | None]]:
    commas = Commas(text.label)
    for offset, data in text.chunks(opening + 1):
        found, end = commas.find(data)
        yield offset, data, found, end
        if end is not None:
            return
    raise text.file.damaged("JSON", "it ends before its last bracket closes")


def member_census(text: Text, opening: int, is_root: bool) -> Census:
    """Count the members of the array or object whose bracket is at `opening`."""
    census, start = Census(), opening + 1
    pending = bytearray()
    for offset, data, commas, end in _cuts(text, opening):
        pending += data
        cut = end if end is not None else int(commas[-1]) if len(commas) else None
        if cut is None:
            if len(pending) > limits.MAX_ROW_BYTES:
                census.extend(Census(fault=Fault(1, TOO_LONG)))
                return census
            continue
        content = bytes(pending[: offset + cut - start])
        is_empty = end is not None and not census.blocks and not content.strip()
        rows = len(commas) + (end is not None and not is_empty)
        blocks = [Block(start, len(content), rows, 0)]
        census.extend(Census(content.count(b"\n"), blocks, Charset.of(content)))
        del pending[: len(content) + 1]
        start += len(content) + 1
    if is_root and any(data.strip() for _, data in text.chunks(start)):
        raise text.file.damaged("JSON", "text follows its last bracket (is it format='jsonl'?)")
    return census


class _Member(NamedTuple):
    key: str
    offset: int
    preview: bytes  # the start of the value, without spaces


def _members(text: Text, opening: int) -> Iterator[_Member]:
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
            yield _Member(key, start + found.end(), b"".join(data[found.end() :][:256].split()))


def find_rows(text: Text, options: Options) -> tuple[int, str | None]:
    """Return the offset of the bracket that holds the rows, and its key unless it is the root."""
    label = text.label
    offset, data = next(chunk for chunk in text.chunks(text.start, 1 << 16) if chunk[1].strip())
    root, bracket = offset + len(data) - len(data.lstrip()), data.lstrip()[:1]
    if bracket not in b"[{":
        raise text.file.damaged("JSON", "it is neither an array nor an object")
    if options.record_path is not None:
        for member in _members(text, root) if bracket == b"{" else ():
            if member.key == options.record_path and member.preview[:1] in (b"[", b"{"):
                return member.offset, member.key
        raise ValueError(
            f"{label} has no array or object under {options.record_path!r}. Check record_path=."
        )
    if bracket == b"[" or options.orient == "index":
        return root, None
    members = list(islice(_members(text, root), _FEW_KEYS + 1))
    keys = [member.key for member in members]
    arrays = [member for member in members if member.preview.startswith(b"[{")]
    # Paths and ids hold digits, dots or slashes. The keys of a wrapper or of columns are words.
    are_words = 0 < len(keys) <= _FEW_KEYS and not all(re.search(r"[\d./\\]", key) for key in keys)
    is_list = [member.preview.startswith(b"[") for member in members]
    if are_words and len(arrays) == 1 == sum(is_list):
        return arrays[0].offset, arrays[0].key
    is_by_column = bool(members) and all(m.preview.startswith(b'{"0":') for m in members)
    if is_by_column or (are_words and any(is_list)) or options.orient == "records":
        raise ValueError(
            f"{label} is an object with the keys {brief(keys)}. If each key is a row, pass "
            "orient='index'. If one holds the rows, pass it as record_path=. If each is a "
            "column, write the file again as records."
        )
    return root, None
