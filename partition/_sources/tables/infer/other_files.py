"""Files that people pass for a table, and what to do with them instead."""

import re

_SAMPLE = "To have one sample a file, pass partition.Files(folder) to PreloadedDataset, with load=."
_UNPACK = "Unpack it, and pass the tables in it."
_MEMBERS = f"{_UNPACK} To have one sample a member, pass it to partition.Files."
_CONVERT = "Save it as Parquet, or load it and pass the result to PreloadedDataset."
_SHEET = "Save the sheet as CSV, or pass the frame of pandas.read_excel to PreloadedDataset."

# Text may begin with some of these too, so they count only where there is a zero byte.
_BINARY = (
    (rb".{257}ustar(\0|  \0)", "a tar archive", _MEMBERS),
    (rb"\xff\xd8\xff", "a JPEG image", _SAMPLE),
    (rb"\x89PNG", "a PNG image", _SAMPLE),
    (rb"GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}", "an image", _SAMPLE),
    (rb"RIFF|fLaC|OggS|ID3[\x02-\x04]|....ftyp|\x1aE\xdf\xa3", "an audio or video file", _SAMPLE),
    (rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18", "a 7z, RAR or LZ4 archive", _UNPACK),
    (rb"PAR1\x15|ARROW1\0\0|\x93NUMPY", "a compressed Parquet, Arrow or .npy file", _UNPACK),
    (rb"\x89HDF\r\n", "a compressed HDF5 file", _UNPACK),
    (rb"MATLAB [57]", "a MATLAB file", _CONVERT),
    (rb".{512}\x89HDF\r\n", "an HDF5 file with a user block", "Pass format='hdf5'."),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook (.xls) or other Office file", _SHEET),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"ORC|Obj\x01", "an ORC or Avro file", _CONVERT),
    (rb'....\0{4}\{"', "a safetensors file", _CONVERT),
    (rb"\x80[\x02-\x05]", "a pickle", _CONVERT),
)
WORKBOOK = (
    rb"PK\x03\x04.{26}(xl/|docProps/|_rels/|\[Content_Types\]|mimetype.*opendocument)",
    "an Excel (.xlsx) or other Office file",
    _SHEET,
)
_ANY = (
    WORKBOOK,
    (rb"PK\x03\x04", "a zip archive inside a compressed file", _UNPACK),
    (rb"%PDF-\d", "a PDF document", _SAMPLE),
    (rb"version https://git-lfs\S+\r?\noid ", "a Git LFS pointer", "Run `git lfs pull`."),
)
_PAGE = (rb"(?i:\s*<(!doctype html|html[ >]))", "a web page", "Download the raw file instead.")


def refuse_other_file(label: str, head: bytes, may_be_prose: bool = True) -> None:
    """Raise if these first bytes are those of a known kind of file that is no table."""
    refuse(label, head, *(_BINARY if 0 in head else ()), *_ANY, *(() if may_be_prose else [_PAGE]))


def refuse(label: str, head: bytes, *known: tuple[bytes, str, str]) -> None:
    for signature, kind, advice in known:
        if re.match(signature, head, re.DOTALL):
            raise ValueError(f"{label} is {kind}, which Table does not read. {advice}")
