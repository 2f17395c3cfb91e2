"""One copy in the job: each machine holds its ranks' stretches, and lends copies to the others.

rows     0 1 | 2 3 | 4 5 | 6 7      Stored rows never move. A rank takes its machine's from
rank      0  |  1  |  2  |  3       shared memory, and has its machine's row server fetch
machine      a     |     b          the rest.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partition._comm.collective import Collective
from partition._comm.lending import seal
from partition._comm.row_client import RowClient, RowRequest, client_for
from partition._load.placement import Placement
from partition._order.fold import Fold
from partition._order.shuffles import Index, inverse
from partition._store.block import Block
from partition._store.fields import field, joined_fields
from partition._store.lengths import Lengths, scattered
from partition._store.schema import interleave
from partition._store.store import Store

# A window costs a request to every machine, and each should be worth its handling.
_REQUEST_BYTES = 256 << 10
LEAST_WINDOW = 4 << 20
_MOST_WINDOW = 48 << 20
_SMALL_ROW = 1024  # bytes. Models go through such rows so fast that this handling shows
_SPARE = 1.125  # rows vary in size, and their numbers may be wider than in the store


class _Layout(NamedTuple):
    """Where each rank's stretch lies."""

    edges: Index
    holders: Index  # this rank if it has the stretch in its store, or else a rank that has
    starts: Index  # in that store
    row_bytes: float
    needs_decoding: bool


class _StoreRows(NamedTuple):
    """Those of some indices that lie in one store."""

    holder: int
    places: Index  # among the indices
    positions: Index  # in the store


class JobPlacement(Placement, stored_as="JobPlacement"):
    """For several `machines`. The store has the stretches of this one's ranks, end to end."""

    is_remote = True
    _client: RowClient | None = None

    def __init__(
        self,
        fold: Fold,
        store: Store,
        source: str | None,
        ranks: Collective,
        machines: list[tuple[int, ...]],
    ) -> None:
        super().__init__(fold, store, source)
        edges = np.array([self.length * rank // ranks.size for rank in range(ranks.size + 1)])
        holders, starts = np.zeros((2, ranks.size), np.int64)
        for machine in map(list, machines):
            sizes = np.diff(edges)[machine]
            holders[machine] = ranks.rank if ranks.rank in machine else machine[0]
            starts[machine] = np.cumsum(sizes) - sizes
        pooled = ranks.all_gather((store.nbytes, len(store), store.needs_decoding))
        nbytes, rows, decoding = np.sum(pooled, axis=0).tolist()
        self._layout = _Layout(edges, holders, starts, nbytes / max(1, rows), bool(decoding))
        self._at_hand: dict[int, tuple[Block, int]] = {}
        self._client = client_for(ranks, machines)
        self._number = self._client.lend(ranks, store, self)

    @property
    def row_bytes(self) -> float:
        return self._layout.row_bytes

    @property
    def needs_decoding(self) -> bool:
        return self._layout.needs_decoding

    @property
    def window_bytes(self) -> int:
        """How much a loader should fetch at a time."""
        machines = len(np.unique(self._layout.holders))
        least = LEAST_WINDOW if self.row_bytes > _SMALL_ROW else LEAST_WINDOW * 3 // 2
        return min(_MOST_WINDOW, max(least, machines * _REQUEST_BYTES))

    def _connected(self) -> RowClient:
        if self._client is None or self._client.pid != os.getpid():
            raise RuntimeError(
                'This row of a shared="job" dataset lies on another machine, which a worker or a '
                "pickled copy cannot reach. Use FoldLoader, which fetches rows for its workers; "
                "or num_workers=0; or shared=True."
            )
        return self._client

    def _locate(self, indices: Index) -> list[_StoreRows]:
        edges, holders, starts = self._layout[:3]
        size = len(holders)
        stretches = (indices.astype(np.int64) * size + (size - 1)) // self.length
        found = holders.astype(np.min_scalar_type(size)).take(stretches)  # which sorts by radix
        order = np.argsort(found, kind="stable")
        positions = (indices + (starts - edges[:-1]).take(stretches)).take(order)
        stops = np.searchsorted(found.take(order), np.arange(size, dtype=found.dtype), "right")
        return [
            _StoreRows(holder, order[start:stop], positions[start:stop])
            for holder, (start, stop) in enumerate(pairwise([0, *stops.tolist()]))
            if stop > start
        ]

    def prepare(self, indices: Index) -> Callable[[], Block]:
        """Start to bring rows here, and return the function that gives them."""
        return self._connected().submit(lambda: self._fetch(self._locate(indices)))

    def take(self, indices: Index) -> Block:
        parts = self._locate(indices)
        if any(part.holder != self.world.rank for part in parts):
            return self._connected().submit(partial(self._fetch, parts))()
        return self.store.take(parts[0].positions if parts else indices)

    def _fetch(self, parts: list[_StoreRows]) -> Block:
        client = self._connected()
        remote = [part for part in parts if part.holder != self.world.rank]
        local = [part for part in parts if part.holder == self.world.rank]
        each = _SPARE * self._layout.row_bytes
        requests = {
            holder: RowRequest("take", (positions.tobytes(),), int(each * len(positions)))
            for holder, _, positions in remote
        }
        # Joining several parts copies them.
        blocks: list[Block] = client.ask(self._number, requests, copy=len(parts) == 1)
        blocks += [self.store.take(part.positions).pack() for part in local]
        if len(blocks) == 1:
            return blocks[0]
        return interleave(blocks, [part.places for part in remote + local])

    def sample(self, index: int) -> Any:
        if index in self._at_hand:
            block, place = self._at_hand[index]
            return block.sample(place)
        return self.take(np.array([index])).sample(0)

    @contextlib.contextmanager
    def at_hand(self, indices: Index, block: Block) -> Iterator[None]:
        """Serve these rows from `block` for a while, to a `__getitem__` of the user's own."""
        self._at_hand = {index: (block, place) for place, index in enumerate(indices.tolist())}
        try:
            yield
        finally:
            self._at_hand = {}

    def _ask(self, holder: int, method: str, *arguments: object) -> Any:
        client = self._connected()
        ask = partial(client.ask, self._number, {holder: RowRequest(method, arguments)})
        return client.submit(ask)()[0]

    def _stretches(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield each one's holder, indices and positions."""
        edges, holders, starts = (each.tolist() for each in self._layout[:3])
        for holder, (first, last), start in zip(holders, pairwise(edges), starts, strict=True):
            if last > first:
                yield holder, slice(first, last), slice(start, start + last - first)

    def _field_at(self, holder: int, name: object, positions: Index | slice) -> NDArray[Any]:
        if holder == self.world.rank:
            return field(self.store.rows, name, positions)
        key = name if seal(name) is name else None  # with None, whole samples come
        return field(self._ask(holder, "take_field", key, positions), name, slice(None))

    def array(self, name: object) -> NDArray[Any]:
        parts = [self._field_at(holder, name, own) for holder, _, own in self._stretches()]
        return joined_fields(parts) if parts else super().array(name)

    def column(self, name: object) -> NDArray[Any]:
        parts = self._locate(self.own_indices())
        if not parts:
            return field(self.store.rows, name, slice(0, 0))
        values = [self._field_at(part.holder, name, part.positions) for part in parts]
        return joined_fields(values)[inverse(np.concatenate([part.places for part in parts]))]

    def lengths(self) -> Lengths:
        if not self.is_remote:  # an earlier release's, from one machine
            return super().lengths()
        parts = [
            (rows, self._ask(holder, "lengths", own)) for holder, rows, own in self._stretches()
        ]
        return scattered(self.length, parts)

    def _pack(self) -> dict[str, object]:
        return super()._pack() | {"layout": tuple(self._layout)}

    def _unpack(self, values: dict[str, Any]) -> None:
        super()._unpack(values)
        self._layout = _Layout(*values["layout"])
        self.is_remote = bool((self._layout.holders != self.world.rank).any())
        self._at_hand = {}
