"""Whether a file is JSON, and where it keeps its rows."""

import json
import re
from itertools import islice

from partition._io import brief
from partition._sources.tables import limits
from partition._sources.tables.keywords import Keywords, ambiguous
from partition._sources.tables.text.json_outline import members_of
from partition._sources.tables.text.stream import Text

_FEW_KEYS = 64


def json_format(text: Text, named: str | None, keywords: Keywords) -> str | None:
    """Tell JSON Lines from one document. Either hides behind `.json`, and behind no name."""
    if keywords.orient or keywords.record_path:
        return "json"
    start = b"".join(text.read(text.start, limits.HEAD_BYTES).lstrip()[:256].split())
    if named != "json" and not start.startswith((b'{"', b'[{"')):
        return None
    line, rest = _first_line(text)
    try:
        value = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return "json" if named in ("json", None) else None
    if rest.strip():
        return "jsonl"
    return "json" if named == "json" or isinstance(value, list) else "jsonl"


def _first_line(text: Text) -> tuple[bytes, bytes]:
    """Return the first line, or the start of a very long one, and some of what follows it."""
    size = limits.HEAD_BYTES
    head = text.read(text.start, size).lstrip()
    while b"\n" not in head.rstrip() and len(head) > size // 2 and size < limits.BLOCK_BYTES * 4:
        size *= 4
        head = text.read(text.start, size).lstrip()
    line, _, rest = head.partition(b"\n" if b"\n" in head else b"\r")
    return line.rstrip(), rest


def refuse_document(text: Text) -> None:
    """Raise if a file that is named as JSON Lines is plainly something else."""
    line, rest = _first_line(text)
    if rest.strip():
        is_document = line.endswith((b"[", b"{")) or (line[:1] in b"[{" and line.endswith(b","))
    else:
        is_document = bool(re.match(rb"\[\s*\{", line))
    if is_document:
        raise ValueError(
            f"{text.label} is named as JSON Lines, but begins as one JSON "
            f"{'array' if line.startswith(b'[') else 'object'}. Pass format='json' if that holds "
            "the rows, or format='jsonl' if each line is one row."
        )


def find_rows(text: Text, keywords: Keywords) -> tuple[int, str | None]:
    """Return the offset of the bracket that holds the rows, and its key unless it is the root."""
    label = text.label
    offset, data = next(chunk for chunk in text.pieces(text.start, 1 << 16) if chunk[1].strip())
    root, bracket = offset + len(data) - len(data.lstrip()), data.lstrip()[:1]
    if bracket not in b"[{":
        raise text.file.damaged("JSON", "it is neither an array nor an object")
    if keywords.record_path is not None:
        for member in members_of(text, root) if bracket == b"{" else ():
            if member.key == keywords.record_path and member.preview[:1] in (b"[", b"{"):
                return member.offset, member.key
        raise ValueError(
            f"{label} has no array or object under {keywords.record_path!r}. Check record_path=."
        )
    if bracket == b"[" or keywords.orient == "index":
        return root, None
    members = list(islice(members_of(text, root), _FEW_KEYS + 1))
    keys = [member.key for member in members]
    arrays = [member for member in members if member.preview.startswith(b"[{")]
    # Paths and ids hold digits, dots or slashes. The keys of a wrapper or of columns are words.
    are_words = 0 < len(keys) <= _FEW_KEYS and not all(re.search(r"[\d./\\]", key) for key in keys)
    is_list = [member.preview.startswith(b"[") for member in members]
    if are_words and len(arrays) == 1 == sum(is_list):
        return arrays[0].offset, arrays[0].key
    is_by_column = bool(members) and all(m.preview.startswith(b'{"0":') for m in members)
    objects = [member for member in members if member.preview.startswith(b"{")]
    # Rows are alike, so an object beside a name or a version is a wrapper's content.
    is_uneven = 0 < len(objects) < sum(not m.preview.startswith(b"null") for m in members)
    if is_by_column or (are_words and (any(is_list) or is_uneven)) or keywords.orient == "records":
        raise ValueError(
            f"{label} is an object with the keys {brief(keys)}. If each is a column, or pandas "
            "wrote it, pass the frame of pandas.read_json to PreloadedDataset. If one holds the "
            "rows, pass it as record_path=. If each key is a row, pass orient='index'."
        )
    first_keys = [member.preview.partition(b'":')[0] for member in objects]
    if are_words and 0 < len(first_keys) == len(set(first_keys)):
        raise ambiguous(
            f"{label} is an object with the keys {brief(keys)}.",
            {
                "if each key is a row": {"orient": "index"},
                "if that key holds the rows": {"record_path": objects[-1].key},
            },
        )
    return root, None
