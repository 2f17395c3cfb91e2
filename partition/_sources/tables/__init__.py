"""Rows out of files: `Table`, and one reader a format."""

from partition._sources.tables.cells import cells
from partition._sources.tables.table import Table, reader_of
from partition._sources.tables.table_reader import TableReader

__all__ = ["Table", "TableReader", "cells", "reader_of"]
