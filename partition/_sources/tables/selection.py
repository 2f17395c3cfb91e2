"""Which of the files in a folder or under a glob are the table. In doubt, the user is asked."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from posixpath import basename, dirname, splitext

from partition._io import Folder, brief
from partition._io.patterns import in_lower_case
from partition._sources.file_names import (
    CHOOSE,
    is_aside,
    is_media,
    is_metadata,
    is_never_data,
    refuse_copies,
    refuse_splits,
    splits_among,
)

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
_WRAPPERS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".snappy")
_MAY_HOLD_ROWS = {*FORMAT_OF, *LAST_RESORT, ".xlsx", ".xls", ".orc", ".avro", ".dat", ".data"}

# What Hugging Face's `map` leaves beside the rows that it has read.
_MAPPED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(-[0-9a-f]{16})?\.[^/]*")
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".filepart")
# What browsers and file managers add to the name of a second copy.
_COPY = re.compile(r"(?i)( ?\(\d+\)|[ _-]+copy( \(?\d+\)?)?| \d)(?=\.[^/]*$)")
_COMPARED = 1 << 20  # bytes
# Tables that keep old versions, by the folder that marks each and a file in it.
_VERSIONED = {
    "_delta_log": ("a Delta Lake", "*"),
    ".hoodie": ("a Hudi", "*"),
    "metadata": ("an Iceberg", "[v0-9]*.metadata.json*"),
    "snapshot": ("a Paimon", "snapshot-*"),
}


def suffix(path: str) -> str:
    """Return the extension in lower case, looking past that of a compressor.

    >>> suffix("data/META.CSV.gz")
    '.csv'
    """
    return splitext(_unwrapped(path))[1].lower()


def _unwrapped(path: str) -> str:
    stem, last = splitext(path)
    return stem if last.lower() in _WRAPPERS else path


def select(folder: Folder, found: list[str], label: str) -> list[str]:
    """Return the table's files among the sorted paths that a walk of the folder has found."""
    _refuse_versioned(folder, found, label)
    shown = [
        path
        for path in found
        if not is_never_data(basename(path))
        and not any(step[:1] == "_" and "=" not in step for step in path.split("/")[:-1])
    ]
    paths = [path for path in shown if not is_aside(basename(path))]
    paths = [path for path in paths if not _MAPPED.fullmatch(basename(path))] or paths
    has_chosen_extension = folder.glob and suffix(in_lower_case(folder.glob[-1]))
    if not has_chosen_extension:
        paths = _of_one_format(paths, label, FORMAT_OF) or _of_one_format(paths, label, LAST_RESORT)
        paths = _unless_beside_samples(paths, shown, label)
    if not paths:
        hint = (
            f"It holds {brief(shown[:3])}{' and more' * (len(shown) > 3)}. To have one sample a "
            f"file, use partition.Files({label!r}); to read tables, pass a list."
        )
        raise FileNotFoundError(
            f"No data files were found at {label}. {hint if shown else 'Check the path.'}"
        )
    if left := _left_out(paths, shown):
        raise ValueError(
            f"{label} holds {brief(left)} beside {paths[0]!r}, which may be more rows of the same "
            f"table, or not. {CHOOSE}"
        )
    paths = _of_the_last_save(folder, paths, set(found))
    if shards := _of_two_saves(paths):
        raise ValueError(f"{label} holds the shards of two saves: {brief(shards)}. {CHOOSE}")
    refuse_copies(paths, _unwrapped, label)
    originals = _originals(folder, paths)
    refuse_copies(paths, lambda path: originals.get(path, path), label)
    if "dataset_dict.json" in found:
        refuse_splits(sorted({path.partition("/")[0] for path in paths}), label, CHOOSE)
    refuse_splits(splits_among(paths), label, CHOOSE)
    if not folder.glob:
        _require_all_shards(paths, label)
    return paths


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
    return "jsonl" in kinds and suffix(path) == ".json" and bool(re.search(r"\d", basename(path)))


def _unless_beside_samples(paths: list[str], shown: list[str], label: str) -> list[str]:
    """A few text files or a zip among pictures are no table."""
    media = list(filter(is_media, shown))
    if media and not any(suffix(path) in FORMAT_OF for path in paths):
        paths = [path for path in paths if suffix(path) not in LAST_RESORT]
    if 0 < len(paths) < len(media) and all(suffix(path) in ("", ".txt") for path in paths):
        raise ValueError(
            f"{label} holds {brief(paths[:3])} among {brief(media[:3])} and the like. To read the "
            "text, pass its path. To have one sample a file, use partition.Files."
        )
    return paths


def _left_out(paths: list[str], shown: list[str]) -> list[str]:
    """Return the other files that may hold rows of the table."""
    suffixes = set(map(suffix, paths)) - {""}
    is_binary = all(FORMAT_OF.get(own) not in ("csv", "jsonl", "json", "lines") for own in suffixes)
    kept = {*paths, *(splitext(_unwrapped(path))[0] for path in paths)}

    def may_hold_rows(path: str) -> bool:
        name = basename(path)
        # The same table in another form has the same name.
        if path in kept or splitext(_unwrapped(path))[0] in kept or _MAPPED.fullmatch(name):
            return False
        if name.endswith(_UNFINISHED):
            return suffix(splitext(name)[0]) in suffixes
        if is_aside(name):
            return suffix(name) in suffixes and not is_metadata(name)
        if suffix(name) in (".json", ".txt") and suffixes and is_binary:
            return False
        return suffix(name) in _MAY_HOLD_ROWS and not is_metadata(name)

    return list(filter(may_hold_rows, shown))


def _of_the_last_save(folder: Folder, paths: list[str], found: set[str]) -> list[str]:
    """Hugging Face saves beside an earlier save's shards, and lists its own in `state.json`."""
    arrows = defaultdict(list)
    for path in paths:
        if path.endswith(".arrow"):
            arrows[dirname(path)].append(path)
    stale: set[str] = set()
    for parent, own in arrows.items():
        state = posixpath.join(parent, "state.json")
        current = _listed_in(folder, state) if state in found or _of_two_saves(own) else set()
        if not folder.glob and (missing := sorted(current - found)):
            raise FileNotFoundError(
                f"{folder.label} lacks {brief(missing)}, which {state} lists. Copy it again, or "
                "pass a glob to read the other shards."
            )
        if current.intersection(own):
            stale |= set(own) - current
    return [path for path in paths if path not in stale]


def _listed_in(folder: Folder, state: str) -> set[str]:
    with suppress(FileNotFoundError, KeyError, TypeError, ValueError):  # another tool's, or none
        file = folder.file(state)
        shards = json.loads(file.read(0, file.size))["_data_files"]
        return {posixpath.join(dirname(state), shard["filename"]) for shard in shards}
    return set()


def _of_two_saves(paths: list[str]) -> list[str]:
    """Return two shards that cannot be of one series, such as 0 of 3 and 0 of 1."""
    series: dict[str, re.Match[str]] = {}
    numbers: dict[tuple[str, str], str] = {}
    for shard in filter(None, map(_SHARD.fullmatch, paths)):
        first = series.setdefault(shard[1], shard)
        if first[3] != shard[3]:
            return [first[0], shard[0]]
        if (same := numbers.setdefault((shard[1], shard[2]), shard[0])) != shard[0]:
            return [same, shard[0]]
    return []


def _require_all_shards(paths: list[str], label: str) -> None:
    series = defaultdict(set)
    for shard in filter(None, map(_SHARD.fullmatch, map(basename, paths))):
        series[shard[1], int(shard[3])].add(shard[2])
    for (name, count), numbers in series.items():
        if len(numbers) < count:
            raise FileNotFoundError(
                f"{label} holds {len(numbers):,} of the {count:,} shards of {name!r}. Copy it "
                f"again, or end the path in '**/{name}-*' to read those that are there."
            )


def _originals(folder: Folder, paths: list[str]) -> dict[str, str]:
    """Return the file that each link or copy stands for."""
    originals = folder.aliases(paths)
    present = set(paths)
    for path in paths:
        if (plain := _COPY.sub("", path)) != path and plain in present:
            one, other = folder.file(plain), folder.file(path)
            count = min(one.size, _COMPARED)
            if one.size == other.size and one.read(0, count) == other.read(0, count):
                originals[path] = plain
    return originals


def _refuse_versioned(folder: Folder, found: list[str], label: str) -> None:
    marks = [
        (folder, path)
        for path in sorted(folder.entered | folder.passed)
        if basename(path) in _VERSIONED
        and any(name.startswith(posixpath.join(dirname(path), "")) for name in found)
    ]
    # The folder may be some of a table's data.
    while (above := folder.above()) and (above[1] == "data" or "=" in above[1]):
        folder = above[0]
        try:
            marks += [(folder, name) for name in folder.subfolders() if name in _VERSIONED]
        except ConnectionError:
            raise
        except OSError:  # the user has not asked for this folder, and need not have access to it
            break
    for holder, path in marks:
        kind, pattern = _VERSIONED[basename(path)]
        with suppress(PermissionError):
            if holder.has_match(path, [pattern]):
                raise ValueError(
                    f"{label} lies in {kind} table, whose folder also keeps deleted and replaced "
                    "rows. Pass the list of its current files."
                )
