"""One copy in the job: each machine holds its ranks' stretches, and lends copies to the others.

rows     0 1 | 2 3 | 4 5 | 6 7      Stored rows never move. A rank takes its machine's from
rank      0  |  1  |  2  |  3       shared memory, and asks one rank of each other machine
machine      a     |     b          for the rest.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partition._comm.channel import channel_for
from partition._comm.collective import Collective
from partition._comm.service import RowService, service_for
from partition._load.placement import Placement
from partition._order.fold import Fold
from partition._order.shuffles import Index, inverse
from partition._store.block import Block
from partition._store.fields import field, joined_fields
from partition._store.lengths import Lengths, lengths_of, scattered
from partition._store.schema import interleave
from partition._store.store import Store

_GRACE = 0.5  # seconds for which a pass waits to hear that the other ranks' samplers have started


class Share:
    """What the other ranks may ask of this one."""

    def __init__(self, store: Store) -> None:
        self._store, self.passes = store, 0
        self.failures: list[tuple[int, str]] = []  # other ranks' samplers': the step and the cause

    def take(self, positions: Index) -> Block:
        return self._store.take(positions).pack()

    def field(self, name: Any, rows: Index | slice) -> NDArray[Any]:
        return field(self._store.rows, name, rows)

    def lengths(self, rows: slice) -> Lengths:
        return lengths_of(self._store.rows.take(rows))

    def begun(self) -> int:
        return self.passes

    def fail(self, step: int, message: str) -> None:
        logging.getLogger("partition").error(message)  # this rank may be waiting in an all-reduce
        self.failures.append((step, message))


class JobPlacement(Placement, stored_as="JobPlacement"):
    """For several `machines`. The store has the stretches of this one's ranks, end to end."""

    is_remote = True
    _service: RowService | None = None

    def __init__(
        self,
        fold: Fold,
        store: Store,
        source: str | None,
        ranks: Collective,
        machines: list[tuple[int, ...]],
    ) -> None:
        super().__init__(fold, store, source)
        self._share = Share(store)
        self._edges = np.array([self.length * rank // ranks.size for rank in range(ranks.size + 1)])
        # For each rank's stretch: whom this rank asks for it, and where it begins in that store.
        self._servers, self._bases = np.zeros((2, ranks.size), np.int64)
        for machine in map(list, machines):
            sizes = np.diff(self._edges)[machine]
            self._servers[machine] = (
                ranks.rank if ranks.rank in machine else machine[ranks.rank % len(machine)]
            )
            self._bases[machine] = np.cumsum(sizes) - sizes
        pooled = ranks.all_gather((store.nbytes, len(store), store.needs_decoding))
        sizes, counts, decodes = np.transpose(pooled)
        self._row_bytes, self._decodes = sizes.sum() / max(1, counts.sum()), bool(decodes.any())
        self._at_hand: dict[int, tuple[Block, int]] = {}
        self._heard: dict[int, int] = {}
        self._has_failed = False
        self._service = service_for(channel_for(self.world, 'shared="job"'))
        self._number = max(ranks.all_gather(self._service.count))
        self._service.offer(self._number, self._share, self)

    @property
    def row_bytes(self) -> float:
        return float(self._row_bytes)

    @property
    def needs_decoding(self) -> bool:
        return self._decodes

    def _connected(self) -> RowService:
        if self._service is None or self._service.pid != os.getpid():
            raise RuntimeError(
                'This row of a shared="job" dataset lies on another machine, which a worker or a '
                "pickled copy cannot reach. Use FoldLoader, which fetches rows for its workers; "
                "or num_workers=0; or shared=True."
            )
        return self._service

    def _ask(self, server: int, method: str, *arguments: Any) -> Any:
        if server == self.world.rank:
            return getattr(self._share, method)(*arguments)
        return self._connected().call(server, self._number, method, *arguments)

    def _locate(self, indices: Index) -> list[tuple[int, Index, Index]]:
        """Return whom to ask, for which of the indices, and their positions in that store."""
        stretches = np.searchsorted(self._edges, indices, "right") - 1
        servers = self._servers[stretches]
        positions = indices - self._edges[stretches] + self._bases[stretches]
        # Each rank starts with the next, or all would ask the same one first.
        order = np.argsort((servers - self.world.rank - 1) % self.world.size, kind="stable")
        runs = np.split(order, np.flatnonzero(np.diff(servers[order])) + 1) if len(order) else []
        return [(int(servers[run[0]]), run, positions[run]) for run in runs]

    def prepare(self, indices: Index) -> Callable[[], Block]:
        service, requests = self._connected(), self._locate(indices)
        parts = [service.pool.submit(self._ask, rank, "take", rows) for rank, _, rows in requests]

        def join() -> Block:
            blocks = [parts.pop(0).result() for _ in requests]
            return interleave(blocks, [which for _, which, _ in requests])

        return service.joiner.submit(join).result

    def take(self, indices: Index) -> Block:
        servers, which, positions = zip(*self._locate(indices), strict=True)
        return interleave(list(map(self._ask, servers, ["take"] * len(servers), positions)), which)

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

    def _from_all(self, method: str, *arguments: Any) -> Iterator[tuple[slice, Any]]:
        for rank in np.flatnonzero(np.diff(self._edges)).tolist():
            (start, stop), base = self._edges[rank : rank + 2].tolist(), int(self._bases[rank])
            yield (
                slice(start, stop),
                self._ask(
                    int(self._servers[rank]), method, *arguments, slice(base, base + stop - start)
                ),
            )

    def array(self, name: Any) -> NDArray[Any]:
        if not self.length:
            return super().array(name)
        return joined_fields([values for _, values in self._from_all("field", name)])

    def column(self, name: Any) -> NDArray[Any]:
        items = self.own_indices()
        requests = self._locate(items)
        parts = [self._ask(server, "field", name, rows) for server, _, rows in requests]
        return joined_fields(parts)[inverse(np.concatenate([items[:0], *(r[1] for r in requests)]))]

    def lengths(self) -> Lengths:
        return scattered(self.length, list(self._from_all("lengths")))

    def begin_pass(self) -> None:
        if self._has_failed:  # whatever was reported since belongs to the pass that failed
            self._share.failures.clear()
        self._has_failed = False

    def await_samplers(self) -> None:
        """Give the other ranks a moment to report a sampler that fails at once."""
        self._share.passes += 1
        deadline = time.monotonic() + _GRACE
        for peer in self._connected().peers:
            while (begun := self._ask(peer, "begun")) <= self._heard.get(
                peer, 0
            ) and time.monotonic() < deadline:
                time.sleep(0.001)
            self._heard[peer] = begun

    def report(self, step: int, error: Exception) -> None:
        """Tell the other ranks that this one's pass will fail at `step`."""
        message = f"The sampler of rank {self.world.rank} failed: {type(error).__name__}: {error}"
        self._has_failed = True
        self._connected().tell_all(self._number, "fail", step, message)

    def check(self, step: float) -> None:
        """Raise if another rank's pass fails by this step, so that all stop at the same one."""
        if self._share.failures and (first := min(self._share.failures))[0] <= step:
            self._has_failed = True
            raise RuntimeError(first[1])

    def _pack(self) -> dict[str, Any]:
        layout = self._edges, self._servers, self._bases, self._row_bytes, self._decodes
        return super()._pack() | {"layout": layout}

    def _unpack(self, values: dict[str, Any]) -> None:
        super()._unpack(values)
        self._edges, self._servers, self._bases, self._row_bytes, self._decodes = values["layout"]
        self.is_remote = bool((self._servers != self.world.rank).any())
        self._share = Share(self.store)
        self._at_hand = {}
        self._heard = {}
        self._has_failed = False
