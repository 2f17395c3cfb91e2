"""Sources that could be taken as they stand, but would give other samples than were meant."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import Dataset

from partition._io import label_of
from partition._sources.files import Files
from partition._sources.tables import Table
from partition._sources.tables.selection import FORMAT_OF, LAST_RESORT, suffix

_MOST_COLUMNS = 16
_COLUMNS = (np.ndarray, torch.Tensor, pd.DataFrame, pd.Series, list, range)
_TABLES = (pd.DataFrame, pa.Table, Table, Files, Dataset)
_ROW = re.compile(r"(row|record|example|sample|line|text)s?|batch")
_OPENS = re.compile(r"(?i)open|read|load|path|file|shard|table|url|csv|parquet|json")


def refuse_slips(source: Any, function: Callable[[Any], Any] | None) -> None:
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


def _some(source: Sequence[Any]) -> Sequence[Any]:
    return source[:: max(1, len(source) // 64)]


def _are_columns(source: Sequence[Any]) -> bool:
    if not 1 < len(source) <= _MOST_COLUMNS:
        return False
    if not all(isinstance(each, _COLUMNS) and getattr(each, "ndim", 1) for each in source):
        return False
    if len(set(map(len, source))) > 1 or not len(source[0]):
        return False
    # Samples in a list are alike, where features and their labels are not.
    return type(source) is tuple or len(set(map(_kind_of_rows, source))) > 1


def _kind_of_rows(column: Any) -> tuple[int, bool]:
    """Return the number of axes, and whether the rows are text."""
    if isinstance(column, list | range):
        first = column[0]
        return 1 + getattr(first, "ndim", isinstance(first, list | tuple)), isinstance(first, str)
    return column.ndim, False


def _are_paths_of_tables(source: Sequence[Any]) -> bool:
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
