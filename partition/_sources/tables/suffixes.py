"""What a file's name says about its format."""

import os

FORMAT_OF = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".txt", ".text"), "lines"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".pt", ".pth"), "pt"),
    ".json": "json",
    ".npy": "npy",
}
_WRAPPERS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".snappy")


def suffix(path: str) -> str:
    """Return the extension in lower case, looking past that of a compressor.

    >>> suffix("data/META.CSV.gz")
    '.csv'
    """
    stem, last = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if last in _WRAPPERS else last
