"""Send samples to the ranks that will hold them, in bounded rounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

import numpy as np

from partition._comm.collective import Collective
from partition._order.shuffles import Index
from partition._store.block import Block
from partition._store.schema import concatenate
from partition._store.writer import Writer

_ROUND_BYTES = 4 << 20
_PEER_BYTES = 128 << 10  # each peer's part of a round must be worth the cost of handling it

# For some items: which of them to send, to which ranks, and for which positions there.
Destinations = Callable[[Index], tuple[Index, Index, Index]]


def round_bytes(ranks: Collective) -> int:
    return _ROUND_BYTES * min(16, max(1, ranks.size * _PEER_BYTES >> 22))


def move(
    ranks: Collective, blocks: Iterable[Block], items: Index, where: Destinations, writer: Writer
) -> None:
    """Send `blocks`, whose rows are `items`, and give `writer` what any rank sends here."""
    for parcels in chain(_parcels(ranks.size, blocks, items, where), repeat([None] * ranks.size)):
        received = [parcel for parcel in ranks.all_to_all(parcels) if parcel is not None]
        if not received:
            return
        parts, positions = zip(*received, strict=True)
        writer.append(concatenate(parts), np.concatenate(positions))


def _parcels(
    world_size: int, blocks: Iterable[Block], items: Index, where: Destinations
) -> Iterator[list[Any]]:
    done = 0
    for block in blocks:
        which, owners, positions = where(items[done : done + len(block)])
        done += len(block)
        order = np.argsort(owners.astype(np.min_scalar_type(world_size)), kind="stable")
        runs = np.split(order, np.cumsum(np.bincount(owners, minlength=world_size))[:-1])
        yield [(block.take(which[run]).pack(), positions[run]) for run in runs]
