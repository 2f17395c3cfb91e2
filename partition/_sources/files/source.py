"""Files as a source."""

from typing import Any

from partition._order.shuffles import Index
from partition._sources.files.catalog import Catalog
from partition._sources.files.reader import Reader
from partition._sources.source import Blocks, Fields, Source, Unread, columns_of, select


class FilesSource(Source):
    """Rows are fetched one by one, so threads and workers share the reading too."""

    def __init__(self, catalog: Catalog, fields: Fields | None) -> None:
        self._catalog, self._fields, self._reader = catalog, fields, Reader(catalog)
        self._needs_bytes = fields is None or "bytes" in columns_of(fields)

    def __len__(self) -> int:
        return len(self._catalog)

    def expect(self, rows: Index) -> None:
        if self._needs_bytes:
            self._reader.expect(rows)

    def fetch(self, row: int) -> Any:
        if self._needs_bytes:
            return select(self._reader.row(row), self._fields)
        path, label = self._catalog.path(row), self._catalog.labels.item(row)
        return select({"path": path, "label": label, "bytes": None}, self._fields)

    def read(self, rows: Index) -> Blocks:
        self.expect(rows)
        for first in range(0, len(rows), 4096):
            yield Unread(self.fetch, rows[first : first + 4096])

    def sampled_identity(self) -> str:
        return self._catalog.digest

    def identity(self) -> Any:
        return self._catalog.cache_identity()
