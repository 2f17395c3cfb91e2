"""Whether a table's last row sums up the others."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_LABEL = re.compile(
    r"(?i)(grand |sub)?(total[es]?|totaal|sum(me|ma|a)?|somme|(ins)?gesamt\w*|average|mean"
    r"|итого|всего|合計|合计|总计)\b"
)
_AMOUNT = re.compile(r"[^\w-]{0,3}-?\d[\d\s.,']*\W{0,3}")
_MOST_COLUMNS = 50


def may_be_totals(start: str, mark: str) -> bool:
    """Whether a row that begins so is worth a pass over the file."""
    return start.startswith(mark) or bool(_LABEL.match(start.lstrip(f' "{mark}')))


def is_totals(
    row: Sequence[str], read: Callable[[list[int]], Iterator[list[pa.Array]]], decimal: str
) -> bool:
    """Whether the last row's numbers show that. A firm may be named Total.

    `read` yields the text of some columns, in batches of all rows.
    """
    cells = [text.strip() for text in row]
    label = _LABEL.match(next(filter(None, cells), ""))
    amounts = [n for n, text in enumerate(cells) if _AMOUNT.fullmatch(text)][:_MOST_COLUMNS]
    gaps = [n for n, text in enumerate(cells) if not text][:_MOST_COLUMNS]
    if not amounts:
        return False
    last = _numbers(pa.array([cells[n] for n in amounts]), decimal)
    sums, counts, blanks = -last, -np.ones(len(amounts)), np.zeros(len(gaps))
    for columns in read(amounts + gaps):
        numbers = np.array([_numbers(column, decimal) for column in columns[: len(amounts)]])
        sums += np.nansum(numbers, axis=1)
        counts += np.isfinite(numbers).sum(axis=1)
        blanks += [pc.equal(column, "").true_count for column in columns[len(amounts) :]]
        if not label and blanks[:1] > 1:
            return False
    telling = ~np.isin(last, [0, 1])
    is_sum = np.isclose(last, sums, rtol=0.005) & telling
    is_mean = np.isclose(last * counts, sums, rtol=0.005) & telling
    fitting = np.count_nonzero(is_sum | is_mean)
    if not label:
        return bool(is_sum.any() and fitting == telling.sum() and counts.max() > 2)
    if re.fullmatch(r"(?i)(grand |sub)\w+:?|\w+:", label.string):  # which is no sample's name
        return True
    is_meant = is_mean if label[2].lower() in ("average", "mean") else is_sum
    return bool((blanks == 1).any() or (is_meant.any() and 2 * fitting >= telling.sum()))


def _numbers(texts: pa.Array, decimal: str) -> NDArray[np.float64]:
    digits = pc.replace_substring_regex(texts, rf"[^\d{re.escape(decimal)}-]", "")
    plain = pc.replace_substring(digits, decimal, ".").to_numpy(zero_copy_only=False)
    return np.asarray(pd.to_numeric(plain, errors="coerce"), float)
