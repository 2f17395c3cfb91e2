"""Files as a source."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from partition._sources.files.files import Files, catalog_of
from partition._sources.files.rows import RowReader
from partition._sources.source import Fields, columns_of, select
from partition._store.spans import Index


class FilesSource:
    """Rows are fetched one by one, so threads and workers share the reading too."""

    is_thread_safe = True

    def __init__(self, files: Files, fields: Fields | None) -> None:
        self.data = files
        self.fields = fields
        self._catalog = catalog_of(files)
        self._reader = RowReader(self._catalog)
        self._needs_bytes = fields is None or "bytes" in columns_of(fields)

    def __len__(self) -> int:
        return len(self._catalog)

    def __getitem__(self, row: int) -> Any:
        if self._needs_bytes:
            return select(self._reader.row(row), self.fields)
        label = self._catalog.labels.item(row)
        return select({"path": self._catalog.path(row), "label": label, "bytes": None}, self.fields)

    def expect(self, rows: Index) -> None:
        """Inflate these rows in one pass over each compressed tar, for any later fetches."""
        if self._needs_bytes:
            self._reader.expect(rows)

    @contextmanager
    def fetching(self, rows: Index) -> Iterator[None]:
        self.expect(rows)
        yield
        if self._needs_bytes:
            self._catalog.verify(rows)
