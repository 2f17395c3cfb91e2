"""Make sense of PreloadedDataset's `source` and `columns`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import pandas as pd
from torch.utils.data import IterableDataset

from partition._order.fold import Fold
from partition._sources.files import Files, FilesSource
from partition._sources.frames import FrameSource
from partition._sources.objects import Array, HuggingFace, Indexed
from partition._sources.source import Fields, ScannedSource, Source, columns_of
from partition._sources.tables import Table
from partition._sources.tabular import TableSource
from partition._store.encoding import is_raw


def parse_columns(columns: Any) -> Fields | None:
    """Return each field of a sample, with its column or its list of columns.

    >>> parse_columns(["a"]), parse_columns({"x": ("a", "b")})
    ({'a': 'a'}, {'x': ['a', 'b']})
    """
    if columns is None:
        return None
    if not isinstance(columns, Mapping):
        names = _names(columns)
        columns = {name: name for name in (names if isinstance(names, list) else [names])}
    fields = {key: _names(held) for key, held in columns.items()}
    if not fields or [] in fields.values():
        raise ValueError(f"columns={columns!r} leaves a sample or a field empty. Name a column.")
    return fields


def _names(held: Any) -> Any:
    if isinstance(held, set | frozenset):
        raise TypeError("columns= takes lists. The order of a set differs from rank to rank.")
    if isinstance(held, str) or not isinstance(held, Iterable):
        return held
    return held.tolist() if hasattr(held, "tolist") else list(held)


def parse_source(source: Any, fields: Fields | None, *, is_stored: bool) -> Source:
    """Return the source of the right kind. `is_stored` says that no `load` will see its rows."""
    if is_stored and fields is None and is_raw(source) and source.ndim:
        return Array(source)
    if isinstance(source, str | os.PathLike):
        source = Table(source, columns=None if fields is None else columns_of(fields))
    if isinstance(source, Table):
        return TableSource(source, fields)
    if type(source) is Files:  # a subclass may give other rows
        return FilesSource(source, fields)
    if isinstance(source, pd.DataFrame):
        return FrameSource(source, fields)
    if isinstance(source, pd.Series | pd.Index):
        return Indexed(source.tolist(), fields)  # by position, whatever the index says
    is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if isinstance(source, Mapping | IterableDataset | Fold) or not is_indexed:
        hint = (
            "Pick one split or key of it." if isinstance(source, Mapping) else "Make a list of it."
        )
        raise TypeError(
            "source must be a path, Table, Files, DataFrame, sequence or map-style Dataset, whose "
            f"rows can be reached by number, not a {type(source).__name__}. {hint}"
        )
    is_hugging_face = hasattr(source, "_fingerprint") and hasattr(source, "select_columns")
    return (HuggingFace if is_hugging_face else Indexed)(source, fields)


def is_scanned(source: Source) -> TypeGuard[ScannedSource]:
    return source.is_plain if isinstance(source, FrameSource) else hasattr(source, "scan")
