"""Files that people pass for a table, and what to do with them instead."""

import re

_SAMPLE = "List such files in a CSV, or pass their paths to PreloadedDataset with a load= function."
_UNPACK = "Unpack it, and pass the tables in it."
_CONVERT = "Save it as Parquet, or load it and pass the result to PreloadedDataset."
_SHEET = "Save the sheet as CSV, or pass the frame of pandas.read_excel to PreloadedDataset."

# Text may begin with some of these too, so they count only where there is a zero byte.
_BINARY = (
    (rb".{257}ustar(\0|  \0)", "a tar archive", _UNPACK),
    (rb"\xff\xd8\xff", "a JPEG image", _SAMPLE),
    (rb"\x89PNG", "a PNG image", _SAMPLE),
    (rb"GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}", "an image", _SAMPLE),
    (rb"RIFF|fLaC|OggS|ID3[\x02-\x04]|....ftyp|\x1aE\xdf\xa3", "an audio or video file", _SAMPLE),
    (rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18", "a 7z, RAR or LZ4 archive", _UNPACK),
    (rb"PAR1\x15|ARROW1\0\0|\x93NUMPY", "a compressed Parquet, Arrow or .npy file", _UNPACK),
    (rb"(.{512})?\x89HDF\r\n", "an HDF5 file", f"Open it with h5py or pandas. {_CONVERT}"),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook (.xls) or other Office file", _SHEET),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"ORC|Obj\x01", "an ORC or Avro file", _CONVERT),
    (rb"MATLAB 5", "a MATLAB file", _CONVERT),
    (rb'....\0{4}\{"', "a safetensors file", _CONVERT),
    (rb"\x80[\x02-\x05]", "a pickle", _CONVERT),
)
_ANY = (
    (
        rb"PK\x03\x04.*(xl/|\[Content_Types\]|opendocument)",
        "an Excel (.xlsx) or other Office file",
        _SHEET,
    ),
    (rb"PK\x03\x04.{26}[^\0]*\.npy", "an .npz archive", "Save each array with numpy.save."),
    (rb"PK\x03\x04", "a zip archive", f"{_UNPACK} If torch.save wrote it, pass format='pt'."),
    (rb"%PDF-\d", "a PDF document", _SAMPLE),
    (rb"version https://git-lfs\S+\r?\noid ", "a Git LFS pointer", "Run `git lfs pull`."),
)
_PAGE = (rb"(?i:\s*<(!doctype html|html[ >]))", "a web page", "Download the raw file instead.")


def refuse_other_file(label: str, head: bytes, may_be_prose: bool = True) -> None:
    """Raise if these first bytes are those of a known kind of file that is no table."""
    known = [*(_BINARY if 0 in head else ()), *_ANY, *(() if may_be_prose else [_PAGE])]
    for signature, kind, advice in known:
        if re.match(signature, head, re.DOTALL):
            raise ValueError(f"{label} is {kind}, which Table does not read. {advice}")
