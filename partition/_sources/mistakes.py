"""Sources that are valid as they stand, but are more often a slip."""

import inspect
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch

from partition._sources.tables.listing import label_of
from partition._sources.tables.selection import FORMAT_OF, LAST_RESORT, suffix

_MOST_COLUMNS = 16
# A file of another format, such as .npy or .txt, is as likely to be one sample.
_OF_MANY_ROWS = {"csv", "jsonl", "parquet", "arrow"}
_OPENS = re.compile(r"(?i)open|read|load|path|file|shard|table|url|csv|parquet|json")


def refuse_slips(source: Any, load: Callable[[Any], Any] | None, flatten: bool) -> None:
    if flatten or type(source) not in (list, tuple) or not source:
        return
    if _are_columns(source):
        names = ", ".join(["x", "y", "z"][: len(source)]) + ", ..." * (len(source) > 3)
        message = (
            f"The source is a tuple of {len(source)} arrays of {len(source[0])} rows each, so it "
            f"is taken as {len(source)} samples. To pair their rows, pass TensorDataset({names}) "
            f"or list(zip({names})). If each array is one sample, pass a list."
        )
    elif _are_tables(source, load):
        message = (
            f"The source is a list of paths, {label_of(source)}, so each path is taken as one "
            "sample. For the rows in the files, pass Table(paths). If load opens each file, "
            "name its argument `path`."
        )
    else:
        return
    warnings.warn(message, stacklevel=6)


def _are_columns(source: Any) -> bool:
    kinds = (np.ndarray, torch.Tensor, pd.DataFrame, pd.Series)
    return (
        type(source) is tuple
        and 1 < len(source) <= _MOST_COLUMNS
        and all(isinstance(array, kinds) and array.ndim for array in source)
        and len(set(map(len, source))) == 1
    )


def _are_tables(source: Any, load: Callable[[Any], Any] | None) -> bool:
    formats = FORMAT_OF | LAST_RESORT
    for path in source[:: max(1, len(source) // 64)]:
        if not isinstance(path, str | os.PathLike):
            return False
        kind = formats.get(suffix(label_of(path)))
        if kind is None or (load is not None and kind not in _OF_MANY_ROWS):
            return False
    return not _opens_files(load)


def _opens_files(load: Any) -> bool:
    """Whether the name of its argument, or a name that it uses, speaks of files."""
    if load is None:
        return False
    names = list(getattr(getattr(load, "__code__", None), "co_names", ()))
    with suppress(TypeError, ValueError):
        names += list(inspect.signature(load).parameters)[:1]
    own = getattr(load, "__name__", type(load).__name__)
    return any(map(_OPENS.search, [*names, "" if own == "load" else own]))
