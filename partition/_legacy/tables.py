"""Tables, as earlier releases pickled them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from partition._legacy.stand_in import StandIn
from partition._sources.tables import Table, TableReader


class _Rows(StandIn):
    def arguments(self) -> dict[str, Any]:
        """Return what makes the same Table."""
        old: Any = vars(self)
        files = [file for file, _ in old["_entries"]]
        dtype = {name: _dtype(*wanted) for name, wanted in old["_dtype"].items()}
        return dict(vars(old["_options"])) | {
            "path": [file.path for file in files],
            "columns": old["_columns"],
            "dtype": _dtype(*old["_one_dtype"]) if old["_one_dtype"] else dtype or None,
            "storage_options": files[0].storage,
        }


def _dtype(arrow: Any, pandas: Any) -> Any:
    return arrow if pandas is None else pandas


NAMES: dict[str, Any] = {
    "_sources.tables.binary.read_ahead.ReadAhead": StandIn,
    "_sources.tables.binary.read_ahead._Sweep": StandIn,
    "_tables.dtypes.Wanted": StandIn,
    "_tables.options.Options": StandIn,
    "_tables.rows.Rows": _Rows,
    "_tables.table.Table": Table,
    "_tables.binary.arrays._Arrays": StandIn,
    "_tables.binary.arrays.Npy": StandIn,
    "_tables.binary.arrays.Pt": StandIn,
    "_tables.binary.ipc.Ipc": StandIn,
    "_tables.binary.parquet.Parquet": StandIn,
    "_tables.text.census.Block": StandIn,
    "_tables.text.census.Fault": StandIn,
    "_tables.text.census.Shape": StandIn,
    "_tables.text.census.Census": StandIn,
    "_tables.text.delimited.Delimited": StandIn,
    "_tables.text.dialect.Dialect": StandIn,
    "_tables.text.json_readers._Column": StandIn,
    "_tables.text.json_readers._Json": StandIn,
    "_tables.text.json_readers.JsonLines": StandIn,
    "_tables.text.json_readers.JsonDocument": StandIn,
    "_tables.text.lines.Lines": StandIn,
    "_tables.text.spellings.Kind": StandIn,
    "_tables.text.spellings.Notation": StandIn,
    "_tables.text.splitting.Syntax": StandIn,
    "_tables.text.splitting.Split": StandIn,
    "_tables.text.stream.Cursor": StandIn,
    "_tables.text.stream.Text": StandIn,
    "_tables.text.survey.Evidence": StandIn,
    "_tables.text.survey.Survey": StandIn,
}


def released_readers(reader: TableReader) -> Iterator[TableReader]:
    """Yield the readers under whose identities a release may have stored the same rows."""
    yield reader


def reads_alike(reader: TableReader, released: TableReader) -> bool:
    """Whether a release gave the rows and values that `reader` gives. It may read the files."""
    return reader is released
