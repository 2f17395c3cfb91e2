"""Make sense of PreloadedDataset's `source` and `columns`, and refuse what is likely a slip."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import Dataset, IterableDataset

from partition._io import label_of
from partition._order.fold import Fold
from partition._sources.files import Files, FilesSource
from partition._sources.frames import FrameSource
from partition._sources.objects import ArraySource, HuggingFace, Indexed
from partition._sources.source import Fields, ScannedSource, Source, columns_of
from partition._sources.tables import Table
from partition._sources.tables.selection import FORMAT_OF, LAST_RESORT, suffix
from partition._sources.tabular import TableSource
from partition._store.encoding import is_raw
from partition._store.forms import Sample

_MOST_COLUMNS = 16
_COLUMNS = (np.ndarray, torch.Tensor, pd.DataFrame, pd.Series, list, range)
_TABLES = (pd.DataFrame, pa.Table, Table, Files, Dataset)
_ROW = re.compile(r"(row|record|example|sample|line|text)s?|batch")
_OPENS = re.compile(r"(?i)open|read|load|path|file|shard|table|url|csv|parquet|json")


def parse_columns(columns: object) -> Fields | None:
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


def _names(held: object) -> object:
    if isinstance(held, set | frozenset):
        raise TypeError("columns= takes lists. The order of a set differs from rank to rank.")
    if isinstance(held, str) or not isinstance(held, Iterable):
        return held
    return held.tolist() if hasattr(held, "tolist") else list(held)


def parse_source(source: Any, fields: Fields | None, *, is_stored: bool) -> Source:
    """Return the source of the right kind. `is_stored` says that no `load` will see its rows."""
    if is_stored and fields is None and is_raw(source) and source.ndim:
        return ArraySource(source)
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


def takes_any_order(source: Source) -> bool:
    """Whether it scans rows that do not ascend, so that they are stored as the fold has them."""
    return isinstance(source, ArraySource) and source.takes_any_order


def refuse_slips(source: Any, function: Callable[[Sample], Sample] | None) -> None:
    """`function` is the first of the user's to get a row: `load`, or else the transform."""
    if type(source) not in (list, tuple) or not source:
        return
    if _are_columns(source):
        names = ", ".join(["x", "y", "z"][: len(source)]) + ", ..." * (len(source) > 3)
        if type(source) is tuple:
            otherwise = "pass them as a list"
        else:
            otherwise = "pass range(len(source)) and load=source.__getitem__"
        raise ValueError(
            f"The source is a {type(source).__name__} of {len(source)} members with "
            f"{len(source[0])} rows each, which would be {len(source)} samples. To pair their "
            f"rows, pass TensorDataset({names}) or list(zip({names})). If each member is one "
            f"sample, {otherwise}."
        )
    if not _wants_rows(function):
        return
    if _are_paths_of_tables(source):
        raise ValueError(
            f"The source is a list of paths, {label_of(source)}, each of which would be one "
            "sample. For the rows in the files, pass Table(paths). If each file is one sample, "
            "pass a load whose argument is named `path`."
        )
    if all(isinstance(member, _TABLES) for member in _some(source)):
        raise ValueError(
            f"The source is a list of {type(source[0]).__name__} objects, each of which would be "
            "one sample. For their rows, join them with pandas.concat, Table(paths) or "
            "ConcatDataset. If each is one sample, pass a load whose argument is named `table`."
        )


def _some(source: Sequence[object]) -> Sequence[object]:
    return source[:: max(1, len(source) // 64)]


def _are_columns(source: Sequence[Any]) -> bool:
    if not 1 < len(source) <= _MOST_COLUMNS:
        return False
    if not all(isinstance(each, _COLUMNS) and getattr(each, "ndim", 1) for each in source):
        return False
    if len(set(map(len, source))) > 1 or not len(source[0]):
        return False
    # Samples in a list are alike, where features and their labels are not.
    kinds = set(map(_kind_of_rows, source))
    return type(source) is tuple or (len(kinds) > 1 and min(kinds)[0] == 1)


def _kind_of_rows(column: Any) -> tuple[int, bool]:
    """Return the number of axes, and whether the rows are text."""
    if isinstance(column, list | range):
        first = column[0]
        return 1 + getattr(first, "ndim", isinstance(first, list | tuple)), isinstance(first, str)
    return column.ndim, False


def _are_paths_of_tables(source: Sequence[object]) -> bool:
    formats = FORMAT_OF | LAST_RESORT
    return all(
        isinstance(path, str | os.PathLike) and suffix(label_of(path)) in formats
        for path in _some(source)
    )


def _wants_rows(function: Any) -> bool:
    """Whether there is none, or it calls its argument a row and uses no name about files."""
    if function is None:
        return True
    argument = ""
    with suppress(TypeError, ValueError):
        argument = next(iter(inspect.signature(function).parameters), "")
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return bool(_ROW.fullmatch(argument)) and not any(map(_OPENS.search, names))
