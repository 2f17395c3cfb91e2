"""List a source's files once, leave out those that are no samples, and sort the rest."""

import os
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partition._io import Folder, Location, brief, label_of, locations
from partition._io.archives import Archive
from partition._io.containers import Address, Container
from partition._io.folders import DiskFolder
from partition._sources.file_names import is_label_file, is_media, is_note
from partition._sources.files.catalog import Catalog, Numbers, decoded, encoded
from partition._sources.files.discovery import (
    Discovery,
    Listed,
    below_common_folder,
    is_archive,
    own_name,
    root_of,
)
from partition._sources.files.labels import MOST_STRAYS, NO_CLASS, Labelling

_WIDTH = len(Address._fields)
_SAMPLES = 1000  # whose kinds a stray file's is compared with


def list_files(
    path: Location | Sequence[Location],
    storage: Mapping[str, object] | None,
    classes: object,
    keep_last: bool,
) -> Catalog:
    typed = locations(path, "Files")
    labelling = Labelling.parse(classes, label_of(path), len(typed) > 1)
    discovery = Discovery(typed, storage, keep_last)
    found = _FoundFiles()
    for listed in discovery:
        found.add(listed)
    if not found.owners:
        raise FileNotFoundError(f"No files were found at {labelling.source}. Check the path.")
    is_packed = all(isinstance(each, Archive) for each in found.containers) and not any(found.bases)
    names, by_folder = labelling.classify(
        found.folders, discovery.folders, is_packed and not discovery.looks_inside
    )
    labels = np.array(by_folder, np.int32)[np.asarray(found.folder_numbers)]
    if names and not labelling.takes_all and not any(found.folders):
        # The folders or archives that were given may themselves be the classes.
        numbers = {name: number for number, name in enumerate(names)}
        by_owner = [numbers.get(own_name(each), NO_CLASS) for each in found.containers]
        labels = np.array(by_owner, np.int32)[np.asarray(found.owners)]
    is_kept = _samples_among(found, labelling, labels == NO_CLASS, bool(names))
    catalog = found.sorted(labelling.source, names, labels, is_kept)
    labelling.check_names(catalog)
    catalog.verify_archives()
    return catalog


class _FoundFiles:
    """The files in the order of the listing, with no object for each."""

    def __init__(self) -> None:
        self.containers: list[Container] = []
        self.bases: list[str] = []
        self.folders: dict[str, int] = {}
        self.text = bytearray()
        self.ends = array("q", [0])
        self.owners = array("I")
        self.folder_numbers = array("I")
        self.addresses = array("Q")
        self.notes: list[int] = []
        self.label_files: list[int] = []
        self.unopened: list[int] = []  # the archives among a folder's files

    def add(self, listed: Listed) -> None:
        container, members, base = listed
        has_addresses = not isinstance(container, DiskFolder)
        is_folder = isinstance(container, Folder)
        if has_addresses:
            self._fill_addresses()
        for name, address in members:
            folder, _, own = (base + name).rpartition("/")
            if is_note(own):
                self.notes.append(len(self.owners))
            elif not folder and is_label_file(own):
                self.label_files.append(len(self.owners))
            elif is_folder and is_archive(own):
                self.unopened.append(len(self.owners))
            if has_addresses:
                self.addresses.extend(address)
            self.text += encoded(base + name)
            self.ends.append(len(self.text))
            self.owners.append(len(self.containers))
            self.folder_numbers.append(self.folders.setdefault(folder, len(self.folders)))
        self.containers.append(container)
        self.bases.append(base)

    def _fill_addresses(self) -> None:
        self.addresses.frombytes(bytes(8 * (_WIDTH * len(self.owners) - len(self.addresses))))

    def paths(self, rows: Sequence[int] | Numbers) -> list[str]:
        return [decoded(self.text[self.ends[row] : self.ends[row + 1]]) for row in rows]

    def are_media(self, rows: Numbers) -> bool:
        return len(rows) > 0 and all(is_media(self.paths([row])[0]) for row in rows)

    def repeated(self) -> list[str]:
        """Return the paths of the files that several folders or globs have found."""
        roots = list(map(root_of, self.containers))
        if not any(b.startswith(a) for a, b in pairwise(sorted(filter(None, roots)))):
            return []

        def place(row: int) -> str:
            owner = self.owners[row]
            return f"{roots[owner] or owner}{self.paths([row])[0][len(self.bases[owner]) :]}"

        # Hashes first, since a set of all places would be many times the size of the catalog.
        hashes = np.fromiter(map(hash, map(place, range(len(self.owners)))), np.int64)
        values, counts = np.unique(hashes, return_counts=True)
        rows = np.flatnonzero(np.isin(hashes, values[counts > 1])).tolist()
        times = Counter(map(place, rows))
        return sorted(self.paths([row for row in rows if times[place(row)] > 1]))

    def sorted(self, label: str, classes: list[str], labels: Numbers, is_kept: Numbers) -> Catalog:
        owners = np.asarray(self.owners)
        buffers = [None, pa.py_buffer(self.ends), pa.py_buffer(self.text)]
        paths = pa.Array.from_buffers(pa.large_binary(), len(owners), buffers)
        order = pc.sort_indices(paths).to_numpy()
        order = order[is_kept[order]]
        paths = paths.take(order)
        prefixes = []
        if len(self.containers) > 1 and pc.any(pc.equal(paths[1:], paths[:-1])).as_py():
            # Containers share a path, so each one's name goes before its own.
            places = [each.label.replace(os.sep, "/").rstrip("/") for each in self.containers]
            prefixes = [f"{name}/" for name in below_common_folder(places)]
            by_name = sorted(range(len(places)), key=lambda n: prefixes[n].split("/"))
            again = np.argsort(np.argsort(by_name)[owners[order]], kind="stable")
            order = order[again]
            paths = paths.take(again)
        ends = _narrow(np.frombuffer(paths.buffers()[1], np.int64, len(order) + 1))
        text = paths.buffers()[2][: int(ends[-1])].to_pybytes()
        del paths
        pa.default_memory_pool().release_unused()
        addresses = []
        if self.addresses:
            self._fill_addresses()
            columns = np.asarray(self.addresses).reshape(-1, _WIDTH).T
            addresses = [_narrow(column[order]) for column in columns]
        return Catalog(
            label=label,
            classes=classes,
            containers=self.containers,
            bases=self.bases,
            prefixes=prefixes,
            text=text,
            ends=ends,
            owners=_narrow(owners[order]),
            labels=labels[order],
            addresses=addresses,
        )


def _samples_among(
    found: _FoundFiles, labelling: Labelling, is_stray: Numbers, has_classes: bool
) -> Numbers:
    """Return which files are samples, or raise where one may or may not be."""
    is_kept = np.ones(len(is_stray), bool)
    if labelling.takes_all:
        return is_kept
    if repeated := found.repeated():
        raise ValueError(
            f"{labelling.source} names {repeated[0]!r} more than once, so it would be read twice. "
            "Pass folders and globs that do not overlap."
        )
    if len(found.notes) < len(is_kept):
        is_kept[found.notes] = ~is_stray[found.notes]
    # Among pictures these describe the samples. Among other files they may be samples.
    doubted = [row for row in found.notes if is_kept[row]]
    if doubted := doubted + ([] if has_classes else found.label_files):
        is_other = is_kept & (is_stray != has_classes)
        is_other[doubted] = False
        is_kept[doubted] = not found.are_media(np.flatnonzero(is_other))
    strays = np.flatnonzero(is_stray & is_kept)
    if has_classes and len(strays):
        samples = np.flatnonzero(~is_stray)
        samples = samples[:: len(samples) // _SAMPLES + 1]
        shown = sorted(found.paths(strays[:MOST_STRAYS]))
        labelling.require_skippable(shown, len(strays), found.paths(samples))
        is_kept[strays] = False
    if archives := sorted(found.paths([row for row in found.unopened if is_kept[row]])):
        raise ValueError(
            f"{labelling.source} holds other files beside the archives {brief(archives)}. To "
            "choose, pass a glob such as '*.tar' or '*/*.jpg'. To have each archive as one row, "
            "unopened, end classes= in None."
        )
    return is_kept


def _narrow(numbers: Numbers) -> Numbers:
    return numbers.astype(np.min_scalar_type(numbers.max()))
