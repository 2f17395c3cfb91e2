"""Mesh: an all-to-all over gloo that keeps a rank's sockets few.

A gloo group takes a socket for each member. So many ranks stand in a grid, and bytes take two hops:

    0  1  2         From 1 to 8: along 1's row to the column of 8, which is to 2,
    3  4  5         and down that column. The last row takes the ranks that are left over,
    6  7  8  9      here 9, which also belongs to the column of 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol

import numpy as np
import torch

from partition._comm.wire import Bytes, split

MOST_DIRECT = 256  # ranks that all connect to each other


class Work(Protocol):
    def wait(self, timeout: timedelta = ...) -> bool: ...
    def _source_rank(self) -> int: ...


class Gloo(Protocol):
    """What we use of torch's ProcessGroupGloo."""

    def alltoall_base(
        self, received: torch.Tensor, data: torch.Tensor, expected: list[int], sent: list[int], /
    ) -> Work: ...
    def send(self, tensors: list[torch.Tensor], rank: int, tag: int, /) -> Work: ...
    def recv(self, tensors: list[torch.Tensor], rank: int, tag: int, /) -> Work: ...
    def recv_anysource(self, tensors: list[torch.Tensor], tag: int, /) -> Work: ...
    def _set_default_timeout(self, timeout: timedelta, /) -> None: ...


def groups_of(rank: int, size: int) -> list[range]:
    """Return the members of each gloo group that a rank needs: all, or its row and its column.

    >>> groups_of(70, 1024)
    [range(64, 96), range(6, 1024, 32)]
    """
    if size <= MOST_DIRECT:
        return [range(size)]
    width = math.isqrt(size)
    row = next(row for row in _rows(size) if rank in row)
    return [row, range(rank % width, size, width)]


def _rows(size: int) -> list[range]:
    width = math.isqrt(size)
    starts = range(0, size - width + 1, width)
    return list(map(range, starts, [*starts[1:], size]))


class Mesh:
    def __init__(self, rank: int, size: int, groups: Sequence[Gloo]) -> None:
        self._size = size
        self._groups = groups
        self._members = groups_of(rank, size)

    def all_to_all(
        self, data: Bytes, sent: list[int], expected: list[int], timeout: timedelta
    ) -> Bytes:
        """Send each rank so many of the bytes in turn, and return theirs in turn."""
        for group in self._groups:
            group._set_default_timeout(timeout)
        if len(self._groups) == 1:
            return swap(self._groups[0], data, sent, expected)
        return self._down_column(self._along_row(split(data, sent)), expected)

    def _along_row(self, parts: list[Bytes]) -> list[list[Bytes]]:
        """Return what this row has for each rank of this column."""
        group = self._groups[0]
        row, column = self._members
        bundles = [parts[place :: column.step] for place in range(column.step)]
        sizes = np.zeros((len(row), len(bundles[0])), "<i8")
        for own, bundle in zip(sizes, bundles, strict=False):
            own[: len(bundle)] = list(map(len, bundle))
        each = [sizes[0].nbytes] * len(row)
        heard = swap(group, sizes.ravel().view(np.uint8), each, each).view("<i8")
        data = np.concatenate([part for bundle in bundles for part in bundle])
        data = swap(group, data, sizes.sum(1).tolist(), heard.reshape(sizes.shape).sum(1).tolist())
        arrived = split(data, heard.tolist())
        return [arrived[place :: sizes.shape[1]] for place in range(len(column))]

    def _down_column(self, bundles: list[list[Bytes]], expected: list[int]) -> Bytes:
        data = np.concatenate([part for bundle in bundles for part in bundle])
        sent = [sum(map(len, bundle)) for bundle in bundles]
        by_row = [sum(expected[row.start : row.stop]) for row in _rows(self._size)]
        left_over = [0] * (len(bundles) - len(by_row))
        return swap(self._groups[1], data, sent, by_row + left_over)


def swap(group: Gloo, data: Bytes, sent: list[int], expected: list[int]) -> Bytes:
    received = np.empty(sum(expected), np.uint8)
    if not data.flags.writeable:
        data = data.copy()  # or torch would warn
    group.alltoall_base(torch.from_numpy(received), torch.from_numpy(data), expected, sent).wait()
    return received
