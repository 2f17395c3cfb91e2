"""Which reader a file gets: by `format=`, else by its first bytes, else by its name."""

from collections.abc import Sequence

from partition._sources.tables.binary.arrays import Npy, Pt
from partition._sources.tables.binary.ipc import Ipc
from partition._sources.tables.binary.parquet import Parquet
from partition._sources.tables.file_reader import Reader
from partition._sources.tables.files import File
from partition._sources.tables.infer.dialect import detect
from partition._sources.tables.infer.json_layout import json_format
from partition._sources.tables.listing import FORMAT_OF, suffix
from partition._sources.tables.options import Options
from partition._sources.tables.text.delimited import Delimited
from partition._sources.tables.text.json_readers import JsonDocument, JsonLines
from partition._sources.tables.text.lines import Lines
from partition._sources.tables.text.stream import Text

_MAGIC = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "npy",
}
_KEYWORDS = {
    "lines": {"header", "names", "skiprows", "skipfooter", "skip_blank_lines", "encoding"},
    "jsonl": {"encoding"},
    "json": {"encoding", "orient", "record_path"},
}
_KEYWORDS["csv"] = set(vars(Options())) - {"orient", "record_path"}


def open_reader(file: File, options: Options, columns: Sequence[str] | None) -> Reader:
    """Return a reader that has looked at the start of the file, or at its footer."""
    first, named = file.read(0, 8), FORMAT_OF.get(suffix(file.label))
    kind = options.format or next((k for m, k in _MAGIC.items() if first.startswith(m)), named)
    reader: Reader
    if kind == "parquet":
        reader = Parquet(file)
    elif kind == "arrow":
        reader = Ipc(file)
    elif kind == "npy":
        reader = Npy(file, columns)
    elif kind == "pt":
        reader = Pt(file, columns)
    elif first.startswith(b"PK\x03\x04"):
        raise ValueError(
            f"{file.label} is a zip archive, such as .zip, .npz or .xlsx. Unpack it or save it "
            "as CSV. If torch.save wrote it, pass format='pt'."
        )
    else:
        reader = _text_reader(Text(file, options.encoding), kind, options)
    for keyword in options.given().keys() - _KEYWORDS.get(reader.format, set()) - {"format"}:
        raise ValueError(
            f"{file.label} reads as {reader.format}, to which {keyword}= does not apply. "
            "Leave it out, or pass format=."
        )
    return reader


def _text_reader(text: Text, kind: str | None, options: Options) -> Reader:
    if options.format is None and options.sep is None and kind != "jsonl":
        kind = json_format(text, kind, options) or kind
    if kind == "jsonl":
        return JsonLines(text)
    if kind == "json":
        return JsonDocument(text, options)
    if options.format != "lines":
        asked = options.given().keys() - _KEYWORDS["lines"]
        dialect = detect(text, options, is_table=kind == "csv" or bool(asked))
        if dialect is not None:
            return Delimited(text, dialect, options)
    return Lines(text, options)
