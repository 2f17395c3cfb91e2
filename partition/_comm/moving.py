"""Send samples to the ranks that will hold them, in bounded rounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from partition._comm.collective import Collective
from partition._order.shuffles import Index
from partition._store.block import Block, detached
from partition._store.schema import concatenate
from partition._store.spans import edges_of

_ROUND_BYTES = 3 << 20
_PEER_BYTES = 128 << 10  # each peer's part of a round must be worth the cost of handling it

# For some items: which of them to send, to which ranks, and for which positions there.
Destinations = Callable[[Index], tuple[Index, Index, Index]]


def round_bytes(ranks: Collective) -> int:
    return _ROUND_BYTES * min(16, max(1, ranks.size * _PEER_BYTES // _ROUND_BYTES))


def in_rounds(ranks: Collective, blocks: Iterable[Block]) -> Iterator[Block]:
    """Join small blocks, since every round waits for every rank."""
    rest = iter(blocks)

    # Functions and map(), where a generator would hold one round while the next is made.
    def join() -> Block | None:
        waiting, size = list[Block](), 0
        while size < round_bytes(ranks) and (block := next(rest, None)) is not None:
            waiting.append(block)
            size += int(block.sizes().sum()) + 16 * len(block)
        return concatenate(waiting) if waiting else None

    return iter(join, None)


def move(
    ranks: Collective, blocks: Iterable[Block], items: Index, where: Destinations
) -> Iterator[tuple[Block, Index]]:
    """Send `blocks`, whose rows are `items`. Yield what any rank sends here, and its positions."""
    rounds = _parcels(ranks, blocks, items, where)
    while arrived := _swap(ranks, next(rounds, [None] * ranks.size)):
        while arrived:  # none is kept while the next round is made
            yield arrived.pop(0)


def _swap(ranks: Collective, parcels: list[Any]) -> list[tuple[Block, Index]]:
    received = [parcel for parcel in ranks.all_to_all(parcels) if parcel is not None]
    if len(received) > 1 and all(part.sizes().sum() < _PEER_BYTES for part, _ in received):
        parts, positions = zip(*received, strict=True)
        return [(concatenate(parts), np.concatenate(positions))]
    return received


def _parcels(
    ranks: Collective, blocks: Iterable[Block], items: Index, where: Destinations
) -> Iterator[list[Any]]:
    done = 0

    def split(block: Block) -> list[Any]:
        nonlocal done
        which, owners, positions = where(items[done : done + len(block)])
        done += len(block)
        order = np.argsort(owners.astype(np.min_scalar_type(ranks.size)), kind="stable")
        which, positions = which.take(order), positions.take(order)
        edges = edges_of(np.bincount(owners, minlength=ranks.size)).tolist()
        runs = list(starmap(slice, pairwise(edges)))
        parts = [block.take(which[run]).pack() for run in runs]
        parts[ranks.rank] = detached(parts[ranks.rank])  # its store is about to be written over
        return [(part, positions[run]) for part, run in zip(parts, runs, strict=True)]

    return map(split, blocks)
