"""What a path, folder, glob or URL stands for."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from partition._io.credentials import is_url, without_secrets
from partition._io.file import DiskFile, File
from partition._io.folders import DiskFolder, Folder
from partition._io.patterns import fixed_steps, in_any_case, spells_out_case, steps_of
from partition._io.remote import Remote, is_web, split_url
from partition._io.remote_files import RemoteFile, RemoteFolder, verify_remote
from partition._io.spool import Spool

Location = str | os.PathLike[str]
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_SHARDS = 1_000_000


def locations(path: Location | Sequence[Location], taker: str) -> list[str]:
    paths = [path] if isinstance(path, (str, os.PathLike)) else path
    if not (isinstance(paths, Sequence) and all(isinstance(p, (str, os.PathLike)) for p in paths)):
        hint = " Put it in sorted(), for one order." if isinstance(path, Iterator | set) else ""
        raise ValueError(
            f"{taker} takes a path, a URL or a list of them, not {type(path).__name__}.{hint}"
        )
    if not paths:
        raise ValueError("The list of files is empty. Pass at least one path.")
    return list(map(os.fsdecode, paths))


def label_of(path: Location | Sequence[Location]) -> str:
    """Return what messages call the source."""
    if not isinstance(path, (str, os.PathLike)):
        return label_of(path[0]) + (f" (and {len(path) - 1} more)" if len(path) > 1 else "")
    text = os.fsdecode(path)
    return without_secrets(text) if is_url(text) else text


def disk_path(location: str) -> str:
    return os.path.expanduser(location.removeprefix("file://"))


def is_on_disk(location: str) -> bool:
    return not is_url(location) and os.path.lexists(disk_path(location))


def spelled_out(typed: Sequence[str]) -> list[str]:
    return [each for one in typed for each in ([one] if is_on_disk(one) else _numbered(one))]


def _numbered(location: str) -> list[str]:
    """Return the locations that a range in WebDataset's notation stands for.

    >>> _numbered("train-{08..10}.tar")
    ['train-08.tar', 'train-09.tar', 'train-10.tar']
    """
    if not (found := _RANGE.search(location)):
        return [location]
    numbers = range(int(found[1]), int(found[2]) + 1)
    tails = _numbered(location[found.end() :])
    if not 0 < len(numbers) * len(tails) <= _MOST_SHARDS:
        raise ValueError(
            f"The range {found[0]} must rise, and name at most {_MOST_SHARDS:,} files."
        )
    head = location[: found.start()]
    return [f"{head}{number:0{len(found[1])}}{tail}" for number in numbers for tail in tails]


def find(typed: Sequence[str], storage: Mapping[str, object] | None) -> Iterator[File | Folder]:
    """Yield the file or the folder that each location names. A name that exists is no glob."""
    spool = Spool()
    remote = {url: remote_root(url, dict(storage or {}), spool) for url in typed if is_url(url)}
    for root in remote.values():
        root.remote.forget()  # first, since one answer may serve several
    any_case = not spells_out_case(typed)
    for location in typed:
        if location in remote:
            yield _behind_url(remote[location], any_case)
        else:
            yield _on_disk(location, any_case)


def _split_glob(path: str) -> tuple[str, str]:
    """Return the folders before the first wildcard, and the rest.

    >>> _split_glob("data/train/*/a.csv"), _split_glob("data/a.csv")
    (('data/train/', '*/a.csv'), ('data/a.csv', ''))
    """
    steps = path.replace(os.sep, "/").split("/")
    cut = sum(len(step) + 1 for step in fixed_steps(steps))
    return path[:cut], path[cut:]


def _on_disk(location: str, any_case: bool) -> File | Folder:
    path = disk_path(location)
    root, glob = _split_glob(path)
    if os.path.isdir(path):
        return DiskFolder.at(path)
    if os.path.lexists(path) or not glob:
        return DiskFile.at(path, path)
    if not os.path.isdir(root or "."):
        raise FileNotFoundError(f"{root} does not exist, so {location} matches nothing.")
    fixed, steps = _glob_steps(DiskFolder.at(root), glob, any_case)
    return _matching(DiskFolder.at(root + fixed), steps)


def remote_root(url: str, storage: dict[str, Any], spool: Spool) -> RemoteFolder:
    """Return the part of a URL before any wildcard, whatever it names. This makes no request."""
    head, path, tail = split_url(url)
    root, glob = (path, "") if is_web(url) else _split_glob(path)
    remote = Remote(head + root + tail if glob else url, storage, spool)
    return RemoteFolder(label=without_secrets(url), root="", glob=[], remote=remote, typed=glob)


def _behind_url(root: RemoteFolder, any_case: bool) -> File | Folder:
    if not root.typed:
        return _named(root)
    if "*" not in root.typed:
        with suppress(FileNotFoundError):
            return _named(replace(root, root=root.typed.rstrip("/") + "/"))
    fixed, steps = _glob_steps(root, root.typed, any_case)
    return _matching(replace(root, root=fixed), steps)


def _named(folder: RemoteFolder) -> File | Folder:
    remote = folder.remote
    name = folder.root.rstrip("/")
    # The extension only decides which question is asked first.
    has_extension = bool(os.path.splitext(folder.label)[1])
    if remote.is_object_store and not has_extension and folder.holds_anything():
        return folder
    stamp = remote.look(name)
    # Some tools mark a folder with an empty object of its name.
    if stamp is None or (remote.is_object_store and not stamp.size and folder.holds_anything()):
        return folder
    return RemoteFile.of(remote, name, stamp)


def _glob_steps(folder: Folder, glob: str, any_case: bool) -> tuple[str, list[str]]:
    """Return the leading folders that exist with their brackets, and the steps to match below."""
    steps = steps_of(glob) + ["*"] * glob.endswith(("/", os.sep))
    fixed = ""
    while len(steps) > 1 and "*" not in steps[0] and folder.has_folder(fixed + steps[0]):
        fixed += steps.pop(0) + "/"
    return fixed, in_any_case(steps) if any_case else steps


def _matching(folder: Folder, steps: list[str]) -> Folder:
    """Brackets that match nothing are part of a name."""
    literal = [re.sub(r"\[(?![a-z][A-Z]\])", "[[]", step) for step in steps]
    is_glob = literal == steps or folder.has_match("", steps)
    return replace(folder, glob=steps if is_glob else literal)


def verify_all(files: Iterable[File]) -> None:
    """Raise if any is not what it was."""
    remote = []
    for file in files:
        if isinstance(file.outermost, RemoteFile):
            remote.append(file.outermost)
        else:
            file.verify()
    verify_remote(remote)
