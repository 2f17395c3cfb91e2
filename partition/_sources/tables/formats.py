"""Which reader a file gets: by `format=`, else by its first bytes, else by its name."""

from collections.abc import Sequence
from dataclasses import replace

from partition._io import File, compression_of
from partition._sources.tables.binary.arrays import Npy, Pt
from partition._sources.tables.binary.arrow_files import Ipc, Parquet
from partition._sources.tables.binary.hdf5 import Hdf5
from partition._sources.tables.binary.npz import Npz
from partition._sources.tables.file_reader import FileReader
from partition._sources.tables.infer.dialect import detect
from partition._sources.tables.infer.json_layout import json_format, refuse_document
from partition._sources.tables.infer.other_files import WORKBOOK, refuse, refuse_other_file
from partition._sources.tables.keywords import Keywords
from partition._sources.tables.listing import table_in
from partition._sources.tables.selection import FORMAT_OF, LAST_RESORT, suffix
from partition._sources.tables.text.chunk_reader import Lines
from partition._sources.tables.text.delimited import Delimited
from partition._sources.tables.text.json_readers import JsonDocument, JsonLines
from partition._sources.tables.text.stream import Text

_MAGIC = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "npy",
    b"\x89HDF\r\n\x1a\n": "hdf5",
}
_KEYWORDS = {
    "lines": {"header", "names", "skiprows", "skipfooter", "skip_blank_lines", "encoding"},
    "jsonl": {"encoding", "raw"},
    "json": {"encoding", "orient", "record_path", "raw"},
    "parquet": {"raw"},
    "arrow": {"raw"},
    "pt": {"record_path"},
    "hdf5": {"record_path"},
}
_KEYWORDS["csv"] = set(vars(Keywords())) - {"orient", "record_path", "raw"}


def open_reader(
    file: File, keywords: Keywords, columns: Sequence[str] | None, expected: Sequence[str]
) -> FileReader:
    """Return a reader that has looked at the start of the file, or at its footer.

    `expected` are names that its columns should have, which tell a header from a sample.
    """
    first, named = file.read(0, 4096), FORMAT_OF.get(suffix(file.label))
    found = next((kind for magic, kind in _MAGIC.items() if first.startswith(magic)), None)
    kind = keywords.format or found or named
    if first.startswith(b"PK\3\4") and keywords.format != "pt" and named != "pt":
        refuse(file.label, first, WORKBOOK)
        if member := table_in(file, keywords.format, keywords.keep_last):
            return open_reader(member, keywords, columns, expected)
        kind = found = "npz"
    elif kind is None and 0 in first and LAST_RESORT.get(suffix(file.label)) == "hdf5":
        kind = "hdf5"  # its mark may follow a block of the user's own
    keywords = replace(keywords, keep_last=False)  # which says nothing about the format
    if not found and kind != "hdf5" and not (kind == "pt" and first.startswith((b"PK", b"\x80"))):
        refuse_other_file(file.label, first, may_be_prose=kind == "lines")
    if kind in ("parquet", "arrow", "npy", "npz", "pt", "hdf5") and compression_of(first):
        raise ValueError(f"{file.label} is a compressed file, and only text is read so. Unpack it.")
    reader: FileReader
    if kind == "parquet":
        reader = Parquet(file)
    elif kind == "arrow":
        reader = Ipc(file)
    elif kind == "npy":
        reader = Npy(file, columns)
    elif kind == "pt":
        reader = Pt(file, columns, keywords.record_path)
    elif kind == "npz":
        reader = Npz(file, columns)
    elif kind == "hdf5":
        reader = Hdf5(file, columns, keywords.record_path)
    else:
        reader = _text_reader(Text(file, keywords.encoding), kind, keywords, expected)
    for keyword in keywords.given().keys() - _KEYWORDS.get(reader.format, set()) - {"format"}:
        raise ValueError(
            f"{file.label} reads as {reader.format}, to which {keyword}= does not apply. "
            "Leave it out, or pass format=."
        )
    return reader


def _text_reader(
    text: Text, kind: str | None, keywords: Keywords, expected: Sequence[str]
) -> FileReader:
    if keywords.format is None and keywords.sep is None and kind != "jsonl":
        kind = json_format(text, kind, keywords) or kind
    elif keywords.format is None and kind == "jsonl":
        refuse_document(text)
    if kind == "jsonl":
        return JsonLines(text)
    if kind == "json":
        return JsonDocument(text, keywords)
    if keywords.format != "lines":
        asked = keywords.given().keys() - _KEYWORDS["lines"]
        dialect = detect(text, keywords, kind == "csv" or bool(asked), expected)
        if dialect is not None:
            return Delimited(text, dialect, keywords)
    return Lines(text, keywords)
