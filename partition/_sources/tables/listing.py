"""Which files a path, folder, glob, URL or list stands for, and in what order."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from urllib.parse import unquote

from partition import _io
from partition._io import File, Folder, Location, brief, label_of
from partition._io.credentials import is_url
from partition._io.finding import spelled_out
from partition._io.patterns import is_hidden, steps_of
from partition._io.remote import split_url
from partition._io.zips import ZipMember, members_by_path, name_of, obstacle, open_zip
from partition._sources.file_names import is_aside
from partition._sources.tables.selection import FORMAT_OF, LAST_RESORT, select, suffix

_INTO_ARCHIVE = re.compile(
    r"(?i)(?!.*::)(?P<archive>.*?\.((?P<zip>zip)|tgz|tar(\.\w+)?))/(?P<members>.+)"
)


def find(path: Location | Sequence[Location], storage: Mapping[str, object] | None) -> list[File]:
    """Return the files: a list in its own order, a folder or a glob sorted by path."""
    typed = spelled_out(_io.locations(path, "Table"))
    files: list[File] = []
    matched: list[File] = []
    for location, found in zip(typed, _found(typed, storage), strict=True):
        if isinstance(found, Folder):
            chosen = _in_folder(found, label_of(location))
            files += chosen
            matched += chosen
            continue
        if len(typed) > 1 or not isinstance(path, str | os.PathLike):
            folders = steps_of(split_url(found.label)[1] if is_url(location) else found.label)[:-1]
            found.hive = _hive([*takewhile(lambda step: "=" in step, reversed(folders))][::-1])
        files.append(found)
    for file in files:
        if file.size == 0:
            raise file.empty()
    if len(typed) > 1 and matched:
        _refuse_overlap(files, matched)
    return files


def _found(typed: list[str], storage: Mapping[str, object] | None) -> list[File | Folder]:
    try:
        return list(_io.find(typed, storage))
    except (FileNotFoundError, NotADirectoryError):
        inside = _INTO_ARCHIVE.fullmatch(label_of(typed[0]))
        if not inside or os.path.isdir(inside["archive"]):
            raise
    raise FileNotFoundError(
        f"{inside[0]} does not exist. For tables inside an archive, pass "
        f"'{'zip' if inside['zip'] else 'tar'}://{inside['members']}::{inside['archive']}'."
    )


def _refuse_overlap(files: list[File], matched: list[File]) -> None:
    """A file that is named twice is meant twice, but not one that a folder or glob also finds."""

    def place(file: File) -> str:
        return os.path.abspath(file.path) if file.is_local else file.path

    times = Counter(map(place, files))
    for file in matched:
        if times[place(file)] > 1:
            raise ValueError(
                f"The list names {file.label} more than once, so its rows would be read twice. "
                "Pass folders and globs that do not overlap, or a list of files."
            )


def _in_folder(folder: Folder, label: str) -> list[File]:
    stamps = dict(folder.walk())
    files = []
    for name in select(folder, sorted(stamps), label):
        file = folder.file(name, stamps[name])
        file.hive = _hive(name.split("/")[:-1])
        files.append(file)
    return files


def _hive(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }


def table_in(file: File, format: str | None, keep_last: bool) -> File | None:
    """Return the one table in a zip, or None if it is an `.npz` file."""
    with open_zip(file) as archive:
        members = members_by_path(
            archive, file.label, lambda path: not keep_last and _is_data(path)
        )
    names = [
        path
        for path, member in members.items()
        if not name_of(member).endswith("/") and not any(map(is_hidden, path.split("/")))
    ]
    is_npz = all(name.endswith(".npy") for name in names) and suffix(file.label) != ".zip"
    if names and is_npz and format in (None, "npz"):
        return None
    if any(name.endswith("/data.pkl") for name in names):
        raise ValueError(f"{file.label} is a zip archive that torch.save wrote. Pass format='pt'.")
    data = list(filter(_is_data, names))
    if len(data) != 1 or isinstance(file, ZipMember):
        if format == "npz" and data:
            return None
        tables = [name for name in data if suffix(name) in FORMAT_OF | LAST_RESORT]
        choice = f"pass 'zip://{tables[0]}::{file.label}', or a glob so" if tables else "unpack it"
        raise ValueError(
            f"{file.label} is a zip archive that holds {brief(data)}, not one table. To choose "
            f"a table, {choice}. To have one sample a member, pass it to partition.Files."
        )
    member = members[data[0]]
    label = f"{file.label}/{data[0]}"
    if reason := obstacle(member):
        raise ValueError(f"{label} {reason}. Unpack it first.")
    table = ZipMember(
        label=label,
        size=member.file_size,
        marks=file.marks,
        hive=file.hive,
        archive=file,
        member=member.filename,
    )
    if not table.size:
        raise table.empty()
    return table


def _is_data(path: str) -> bool:
    steps = path.split("/")
    return not is_aside(steps[-1]) and not any(map(is_hidden, steps))
