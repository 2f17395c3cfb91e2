"""One row a file: `Files`, over folders and the members of archives."""

from partition._sources.files.files import Files, catalog_of
from partition._sources.files.source import FilesSource

__all__ = ["Files", "FilesSource", "catalog_of"]
