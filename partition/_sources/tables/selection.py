"""Which of the files in a folder or under a glob are the table, and what to say of the others."""

import glob
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch

from partition._sources.tables.names import brief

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
# In a folder, these are the table only where nothing else is.
LAST_RESORT = {".npz": "npz", ".zip": "zip", **dict.fromkeys((".h5", ".hdf5", ".hdf"), "hdf5")}
_MEDIA = re.compile(
    r"(?i).*\.(jpe?g|png|gif|bmp|tiff?|webp|p[bgp]m|dcm|wav|flac|mp[34]|ogg|opus|avi|mkv|webm)"
)
_WRAPPERS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".snappy")
_MAY_HOLD_ROWS = {*FORMAT_OF, *LAST_RESORT, ".xlsx", ".xls", ".orc", ".avro", ".dat", ".data"}

_NEVER_DATA = re.compile(
    r"(?i:readme(\.\w+)?|.*\.(md|crc)|.*\$folder\$)|LICEN[CS]E(\.\w+)?"
    r"|dataset_(infos?|dict)\.json|\..*"
)
# Most likely not data, but left out in silence only where the table has another format.
_NOTES = re.compile(
    r"(?i:(licen[cs]e|notice|changelog|citation|manifest|success)([-_]\w+|\.txt|\.rst)?"
    r"|readme[-_]\w+(\.txt)?)|LICEN[CS]E[-_]\w+\.txt|state\.json|_.*"
)
# What Hugging Face's `map` leaves beside the rows that it has read.
_MAPPED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)(?![a-z])")
_VERSIONED = {
    "a Delta Lake": ("_delta_log", ""),
    "a Hudi": (".hoodie", ""),
    "an Iceberg": ("metadata", "*.metadata.json*"),
    "a Paimon": ("snapshot", "snapshot-*"),
}


def suffix(path: str) -> str:
    """Return the extension in lower case, looking past that of a compressor.

    >>> suffix("data/META.CSV.gz")
    '.csv'
    """
    return os.path.splitext(_unwrapped(path))[1].lower()


def _unwrapped(path: str) -> str:
    stem, last = os.path.splitext(path)
    return stem if last.lower() in _WRAPPERS else path


def select(below: Mapping[str, list[str]], label: str, any_format: bool) -> list[str]:
    """Return the table's paths in order, given each path's steps below the folder.

    `any_format` says that the user has not chosen the files by their extension.
    """
    _refuse_versioned(list(below.values()), label)
    shown = {
        path: "/".join(steps)
        for path, steps in sorted(below.items(), key=lambda item: "/".join(item[1]))
        if not _NEVER_DATA.fullmatch(steps[-1])
        and not any(step.startswith((".", "_")) and "=" not in step for step in steps[:-1])
    }
    notes = {path for path in shown if _NOTES.fullmatch(below[path][-1])}
    mapped = {path for path in shown if _MAPPED.fullmatch(below[path][-1])}
    notes |= mapped if len(mapped | notes) < len(shown) else set()
    paths = [path for path in shown if path not in notes]
    if any_format:
        paths = _of_one_format(paths, label, FORMAT_OF) or _of_one_format(paths, label, LAST_RESORT)
    media = [name for name in shown.values() if _MEDIA.fullmatch(name)] if any_format else []
    if media and not any(suffix(path) in FORMAT_OF for path in paths):
        paths = [path for path in paths if suffix(path) not in LAST_RESORT]
    if not paths:
        names = list(shown.values())
        hint = (
            f"It holds {brief(names[:3])}{' and more' * (len(names) > 3)}. To have one sample a "
            f"file, use partition.Files({label!r}); to read tables, pass a list."
        )
        raise FileNotFoundError(
            f"No data files were found at {label}. {hint if shown else 'Check the path.'}"
        )
    if len(media) > len(paths) and all(suffix(path) in ("", ".txt") for path in paths):
        warnings.warn(
            f"{label} is read as the text in {brief([shown[path] for path in paths[:3]])}, without "
            f"{brief(media[:3])} and the like. To have one sample a file, use partition.Files.",
            stacklevel=2,
        )

    kept, suffixes = set(paths), set(map(suffix, paths)) - {""}
    left = [
        name
        for path, name in shown.items()
        if path not in kept and suffix(path) in (suffixes if path in notes else _MAY_HOLD_ROWS)
    ]
    if left:
        _warn(f"{label} is read without {brief(left)}.")
    if twice := [shown[path] for path in paths if path != _unwrapped(path) in kept]:
        _warn(f"{label} holds {brief(twice)} also unpacked, and both copies are read.")
    is_dict = any(steps == ["dataset_dict.json"] for steps in below.values())
    splits = sorted({below[p][0] if is_dict else _split_of(below[p]) for p in paths} - {""})
    if len(splits) > 1:
        _warn(f"{label} holds the splits {brief(splits)}, which are read as one table.")
    return paths


def is_note(name: str) -> bool:
    """Whether a file of this name describes the data beside it, as a README does."""
    return bool(_NEVER_DATA.fullmatch(name) or _NOTES.fullmatch(name))


def is_split(name: str) -> bool:
    return bool(_SPLIT.fullmatch(name.lower().rstrip("0123456789")))


def _warn(finding: str) -> None:
    warnings.warn(f"{finding} To choose, pass a narrower glob or a list of files.", stacklevel=3)


def _split_of(steps: Sequence[str]) -> str:
    """Return the split that a path names. A `split=train` folder becomes a column instead."""
    found = _SPLIT.search("/".join(step for step in steps if "=" not in step).lower())
    shard = _SHARD.match(steps[-1])
    return shard[1] if shard and (not found or found[0] in shard[1]) else found[0] if found else ""


def _of_one_format(paths: list[str], label: str, format_of: Mapping[str, str]) -> list[str]:
    """Leave out what is plainly not part of the table, and refuse to choose between tables."""
    formats = {path: format_of.get(suffix(path)) for path in paths}
    kinds = {kind for kind in formats.values() if kind}
    if kinds - {"json", "lines"}:
        kinds -= {"json", "lines"}
    if len(kinds) > 1:
        one, other = (next(p for p in paths if formats[p] == k) for k in sorted(kinds)[:2])
        raise ValueError(
            f"{label} holds files of several formats, such as {one} and {other}. "
            f"Choose with a glob, such as '*{suffix(one)}'."
        )
    # Hive and Athena write shards with no extension, and `split` ends them in a number.
    return [
        path
        for path in paths
        if formats[path] in kinds or not suffix(path)[1:2].isalpha() or _is_shard(path, kinds)
    ]


def _is_shard(path: str, kinds: set[str]) -> bool:
    is_numbered = bool(re.search(r"\d", os.path.basename(path)))
    return "jsonl" in kinds and suffix(path) == ".json" and is_numbered


def _refuse_versioned(paths: Sequence[list[str]], label: str) -> None:
    for kind, (folder, pattern) in _VERSIONED.items():
        if any(folder in steps[:-1] and fnmatch(steps[-1], pattern or "*") for steps in paths):
            raise ValueError(
                f"{label} is {kind} table, whose folder also keeps deleted and replaced rows. "
                "Pass the list of its current files."
            )


def warn_if_in_versioned(folder: str, label: str) -> None:
    """Warn if a local folder is a table that keeps old versions, or holds some of one's data."""
    folder = os.path.abspath(folder)
    while True:
        for kind, marks in _VERSIONED.items():
            if glob.glob(os.path.join(glob.escape(folder), *marks)):
                warnings.warn(
                    f"{label} lies in {kind} table, so it may hold deleted and replaced rows. "
                    "Pass the list of its current files.",
                    stacklevel=2,
                )
        folder, step = os.path.split(folder)
        if step != "data" and "=" not in step:
            return
