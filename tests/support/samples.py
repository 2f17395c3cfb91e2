"""Samples of many kinds, made of classes that any rank can import."""

from collections import OrderedDict, UserDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch


class Pair(NamedTuple):
    x: Any
    y: Any


@dataclass
class Record:
    x: Any
    y: Any


@dataclass(frozen=True, slots=True)
class Frozen:
    x: Any
    y: Any


class Encoded(UserDict):
    """Like a tokenizer's output: a mapping with an attribute."""

    def __init__(self, data=None, note=None):
        super().__init__(data)
        self.note = note


def _x(n):
    return torch.full((3,), n / 2)


KINDS = {
    "namedtuple": lambda n: Pair(_x(n), n),
    "dataclass": lambda n: Record(_x(n), n),
    "frozen dataclass": lambda n: Frozen(_x(n), f"{n}"),
    "list of tensors": lambda n: [_x(n), torch.tensor(n)],
    "list of numbers": lambda n: [n, -n, 2**40],
    "ordered": lambda n: OrderedDict(b=_x(n), a=n),
    "mapping": lambda n: Encoded({"ids": [n, 1], "x": _x(n)}, note=n),
    "long tuple": lambda n: tuple(range(n, n + 100)),
    "ragged": lambda n: {"x": np.arange(n % 5), "ids": list(range(n % 7)), "t": [f"{n}"] * (n % 3)},
    "nullable": lambda n: {"n": n if n % 3 else None},
}


def tokens(row):
    """Return a sample whose length is 1 to 23, and whose values show its row."""
    return {"id": row, "name": f"row {row}", "ids": np.full(row * row % 23 + 1, row, np.int32)}
