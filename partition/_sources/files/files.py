"""The public face of folders and archives."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from partition._io import Location
from partition._sources.files.catalog import Catalog
from partition._sources.files.listing import list_files
from partition._sources.files.rows import RowReader, in_order
from partition._store.packed_list import position_in
from partition._system.pickles import Stored

Row = dict[str, Any]


class Files(Stored, Sequence[Row], stored_as="Files"):
    """The files of a folder tree, a glob, or zip and tar archives, read only when taken.

    A row is a dict of `path`, `label` and `bytes`. Rows are sorted by path, and hidden files
    are left out. `label` numbers the first folder level as torchvision's `ImageFolder` does,
    and is -1 if there are no folders.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as root:
    ...     for name in ("dog", "cat"):
    ...         pathlib.Path(root, name).mkdir()
    ...         _ = pathlib.Path(root, name, "1.txt").write_text(name.upper())
    ...     files = Files(root)
    ...     files.classes, files[1]
    (['cat', 'dog'], {'path': 'dog/1.txt', 'label': 1, 'bytes': b'DOG'})

    Args:
        path: A folder, glob, archive or URL, or a list of them. It may go on into an archive,
            as in `"data.zip/train"`, and number shards, as in `"train-{000..127}.tar"`.
        classes: The folder that each label stands for, such as another split's `classes`.
            `[]` gives no labels. A last None takes every file, and -1 is the label of those
            in no class.
        keep_last: Whether the last of an archive's members with one name replaces the others,
            as after `tar --update`.
        storage_options: Passed to fsspec for a URL.
    """

    _packed = ("_catalog", "_reader")

    def __init__(
        self,
        path: Location | Sequence[Location],
        *,
        classes: Sequence[str | None] | None = None,
        keep_last: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._unpack({"catalog": list_files(path, storage_options, classes, keep_last)})

    def _pack(self) -> dict[str, object]:
        return {"catalog": self._catalog}

    def _unpack(self, values: dict[str, Any]) -> None:
        self._catalog: Catalog = values["catalog"]
        self._reader = RowReader(self._catalog)

    def _upgrade(self, state: Any) -> None:
        vars(self).update(state)  # its catalog and its reader have upgraded themselves

    @property
    def classes(self) -> list[str]:
        """The folder that each label stands for."""
        return list(self._catalog.classes)

    def __len__(self) -> int:
        return len(self._catalog)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            numbers = range(len(self))[index]
            rows = list(map(self._reader.row, numbers))
            self._catalog.verify(np.asarray(numbers))
            return rows
        number = position_in(len(self), index)
        row = self._reader.row(number)
        self._catalog.container(number).verify(map(self._catalog.member, [number]))
        return row

    def __iter__(self) -> Iterator[Row]:
        return in_order(self._catalog)

    def _content_digest(self) -> str:
        return self._catalog.digest

    def __repr__(self) -> str:
        catalog = self._catalog
        return f"Files({catalog.label!r}, {len(catalog)} files, {len(catalog.classes)} classes)"


def catalog_of(files: Files) -> Catalog:
    return files._catalog
