"""Source: whatever a dataset's rows come from. It knows no store and no ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from partition._order.shuffles import Index
from partition._store.block import Block
from partition._store.encoding import encode
from partition._store.schema import concatenate

# A sample's field is one column, or a list of columns that becomes a vector.
Fields = dict[Any, Any]
Blocks = Generator[Block, None, None]


class Source(ABC):
    # Whether `read` runs through a file, and so takes only sorted, distinct rows.
    is_sequential = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Index) -> Blocks:
        """Yield these rows in turn, a few at a time."""

    @abstractmethod
    def identity(self) -> Any:
        """Return what changes whenever the content does, or raise Opaque.

        For a kind that the first release had, this is what that release's cache keys held.
        """

    def cache_identity(self) -> Any:
        """Return any value that stands for the content exactly. The cache digests it."""
        return self.identity()

    def sampled_identity(self) -> str | None:
        """Return a digest of some of the content: cheap, and the same on every machine."""
        return None

    def share_passes(self, part: int, parts: int, all_gather: Callable[[Any], list[Any]]) -> None:
        """Do a part of the passes over the whole source, if it needs any."""
        return


@dataclass
class Unread(Block):
    """Rows that are Python objects. Each is fetched when it is asked for, and given as it is."""

    fetch: Callable[[int], Any]
    rows: Index

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Index | slice) -> Unread:
        return Unread(self.fetch, self.rows[rows])

    def pack(self) -> Block:
        return concatenate(list(encode(map(self.fetch, self.rows.tolist()))))

    def sizes(self) -> Index:
        return self.pack().sizes()

    def sample(self, row: int) -> Any:
        return self.fetch(self.rows.item(row))


def select(row: Any, fields: Fields | None) -> Any:
    """Return the fields of a row that is a dict."""
    if fields is None:
        return row
    if not isinstance(row, Mapping):
        raise ValueError(
            f"columns= needs rows that are dicts, and this one is a {type(row).__name__}"
        )
    try:
        return {
            key: np.array([row[name] for name in names]) if isinstance(names, list) else row[names]
            for key, names in fields.items()
        }
    except KeyError as error:
        raise ValueError(f"there is no column {error} among {list(row)}") from None


def columns_of(fields: Fields) -> list[Any]:
    names = (
        name for held in fields.values() for name in (held if isinstance(held, list) else [held])
    )
    return list(dict.fromkeys(names))
