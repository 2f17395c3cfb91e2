"""What `dtype=` asks for, in Arrow's terms."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from partition._sources.tables.arrow_types import BYTES, TEXT, has_no_nan, normalise


class Wanted(NamedTuple):
    """One column's requested type."""

    # None where the file's own type stays, as for "category".
    arrow: pa.DataType | None
    # The dtype that a frame gets on top of the Arrow type, if it is one of pandas' own.
    pandas: Any = None

    @property
    def refuses_missing(self) -> bool:
        return self.pandas is None and self.arrow is not None and has_no_nan(self.arrow)

    @property
    def settles(self) -> bool:
        """Whether the field is known without a look at the values."""
        return self.arrow is not None and (self.refuses_missing or not has_no_nan(self.arrow))


def wanted(spec: Any) -> Wanted:
    """Translate anything that pandas takes as a dtype, an Arrow type or a torch dtype.

    >>> wanted("float32").arrow, wanted(str).arrow
    (DataType(float), DataType(large_string))
    """
    if isinstance(spec, pa.DataType):
        return Wanted(normalise(spec))
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if spec is str or (isinstance(spec, str) and spec == "str"):
        return Wanted(TEXT)
    try:
        dtype = pd.api.types.pandas_dtype(spec)
        if isinstance(dtype, pd.CategoricalDtype):
            return Wanted(None, dtype)
        if isinstance(dtype, pd.StringDtype):
            return Wanted(TEXT, dtype)
        if isinstance(dtype, pd.ArrowDtype):
            return Wanted(normalise(dtype.pyarrow_dtype), dtype)
        if isinstance(dtype, pd.DatetimeTZDtype):
            return Wanted(pa.timestamp(dtype.unit, str(dtype.tz)))
        if not isinstance(dtype, np.dtype):
            return Wanted(pa.from_numpy_dtype(getattr(dtype, "numpy_dtype", None)), dtype)
        if dtype.kind == "O":
            return Wanted(None, dtype)
        return Wanted({"U": TEXT, "S": BYTES}.get(dtype.kind) or pa.from_numpy_dtype(dtype))
    except (TypeError, ValueError, pa.ArrowException):
        raise ValueError(
            f"dtype {spec!r} is not a type that a column can have. "
            "Pass one such as 'float32', 'int64', 'Int64', 'bool' or str."
        ) from None
