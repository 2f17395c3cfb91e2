"""Count the kinds of cell in each column, a chunk at a time and all columns at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from partition._sources.tables.file_reader import Indices
from partition._sources.tables.infer.spellings import Kind, Notation, classify

_WORDS = [Kind.WORD, Kind.BOOL]
_ODD = [*_WORDS, *(kind for kind in Kind if kind > Kind.FLOAT)]
_NOTED = [*_ODD, Kind.CODE, Kind.LONG, Kind.HUGE]  # whose first cell is remembered
FEW_WORDS = 3
_NUMERALS = [Kind.INT, Kind.FLOAT, Kind.BLANK]


@dataclass
class CellCounts:
    """One column's count of each Kind, and the file, line and text of the first odd ones.

    Integers in a column that has a float may be counted as floats.
    """

    counts: Indices = field(default_factory=lambda: np.zeros(len(Kind), np.int64))
    firsts: dict[int, tuple[str, int, str]] = field(default_factory=dict)
    words: set[str] = field(default_factory=set)  # all, unless there are more than a few

    def __add__(self, later: "CellCounts") -> "CellCounts":
        return CellCounts(
            self.counts + later.counts, later.firsts | self.firsts, self.words | later.words
        )


class TypeScan:
    def __init__(
        self,
        label: str,
        width: int,
        missing: Sequence[str],
        notation: Notation | None,
        commas: bool,
    ) -> None:
        self._label, self._rules = label, (missing, notation, commas)
        self._counts = np.zeros((width, len(Kind)), np.int64)
        self._firsts: list[dict[int, tuple[str, int, str]]] = [{} for _ in range(width)]
        self._words: list[set[str]] = [set() for _ in range(width)]
        # Columns for which Arrow's own number parser is no shortcut.
        self._slow = np.full(width, bool(missing or notation or commas))

    def cell_counts(self) -> list[CellCounts]:
        return list(map(CellCounts, self._counts, self._firsts, self._words))

    def plain_types(self) -> list[pa.DataType]:
        """Return int64 or float64 for each column that holds nothing else so far, else text."""
        numbers = self._counts[:, [Kind.INT, Kind.FLOAT, Kind.LONG]]
        is_plain = (
            ~self._slow & numbers.any(axis=1) & ~self._counts[:, [Kind.CODE, Kind.HUGE]].any(axis=1)
        )
        kinds = (pa.string(), pa.int64(), pa.float64())
        return [kinds[n] for n in (is_plain * (1 + (numbers[:, 1] > 0))).tolist()]

    @property
    def takes_numerals(self) -> bool:
        """Whether some column may still hold nothing but plain numbers."""
        return not self._slow.all()

    def add_numerals(self, counts: Indices, rows: int) -> Indices:
        """Take in a chunk's counts of integers, floats and blanks, where they make up a column.

        Returns the other columns, which need `add`.
        """
        is_whole = ~self._slow & (counts.sum(axis=1) == rows)
        self._counts[:, _NUMERALS] += counts * is_whole[:, None]
        return np.flatnonzero(~is_whole)

    def hides_long(self, which: Indices, columns: list[pa.Array]) -> bool:
        """Whether parsed numbers may have been a column's first integer that a float rounds."""
        return any(
            column.type != pa.string() and not known and _largest(column) >= 2**53
            for column, known in zip(columns, self._counts[which, Kind.LONG], strict=True)
        )

    def add(self, which: Indices, columns: list[pa.Array], line_of: Callable[[int], int]) -> None:
        """Take in some columns of a chunk: text, or numbers parsed as `plain_types` says."""
        rows = len(columns[0])
        is_text = np.array([column.type == pa.string() for column in columns])
        parsed, texts = which[~is_text], which[is_text]
        blanks = np.array([column.null_count for column in columns], np.int64)[~is_text]
        has_floats = self._counts[parsed, Kind.FLOAT] > 0
        self._counts[parsed, np.where(has_floats, Kind.FLOAT, Kind.INT)] += rows - blanks
        self._counts[parsed, Kind.BLANK] += blanks
        if not len(texts):
            return
        cells = pa.concat_arrays(list(compress(columns, is_text)))
        kinds = self._kinds(cells, len(texts))
        slots = kinds + len(Kind) * np.arange(len(texts))[:, None]
        counts = np.bincount(slots.ravel(), minlength=len(texts) * len(Kind)).reshape(
            len(texts), -1
        )
        is_new = (counts[:, _NOTED] > 0) & (self._counts[texts][:, _NOTED] == 0)
        for n, odd in np.argwhere(is_new).tolist():
            row = int(np.argmax(kinds[n] == _NOTED[odd]))
            text = cells[n * rows + row].as_py()[:60]
            self._firsts[texts[n]][_NOTED[odd]] = (self._label, line_of(row), text)
        for n in np.flatnonzero(counts[:, _WORDS].any(axis=1)).tolist():
            if len(known := self._words[texts[n]]) <= FEW_WORDS:
                words = cells[n * rows : (n + 1) * rows].filter(np.isin(kinds[n], _WORDS))
                first = pc.utf8_slice_codeunits(words, 0, 60).unique()[: FEW_WORDS + 1]
                known.update(first.to_pylist())
        self._counts[texts] += counts
        self._slow[texts] |= counts[:, _ODD].any(axis=1)

    def _kinds(self, cells: pa.Array, width: int) -> NDArray[np.uint8]:
        # Labels repeat, and looking one up costs less than classifying it again.
        if len(cells.slice(0, 512).unique()) < 256:
            coded = cells.dictionary_encode()
            kinds = classify(coded.dictionary, *self._rules)[coded.indices.to_numpy()]
        else:
            kinds = classify(cells, *self._rules)
        return np.asarray(kinds).reshape(width, -1)


def _largest(numbers: pa.Array) -> float:
    return float(np.fmax.reduce(np.abs(numbers.to_numpy(zero_copy_only=False)), initial=0))
