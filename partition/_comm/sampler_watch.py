"""Under shared="job", a sampler that fails ends every rank's pass at that step, with its cause."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import numpy as np

from partition._comm.lending import SamplerFailure
from partition._comm.row_client import RowClient

_GRACE = 0.5  # seconds for which a pass waits to hear that the other ranks' samplers have started
_POLL = 0.002


class SamplerWatch:
    """One dataset's passes over the user's samplers. Ranks need not make equally many."""

    def __init__(self, client: RowClient, dataset: int) -> None:
        self._client = client
        self._dataset = dataset
        self._pass_number = 0
        self._heard = np.zeros(len(client.servers), np.int64)  # each rank's newest pass
        self._alongside = self._heard  # each rank's pass that goes with this one
        self._failures: list[SamplerFailure] = []
        self._failures_read = 0

    def begin_pass(self) -> None:
        self._pass_number += 1

    def report(self, step: int, error: Exception) -> None:
        """Tell the other ranks that this one's pass will fail at `step`."""
        rank = self._client.rank
        message = f"The sampler of rank {rank} failed: {type(error).__name__}: {error}"
        self._tell_all("fail", SamplerFailure(rank, self._pass_number, step, message))

    def await_samplers(self) -> None:
        """Give the other ranks a moment to report a sampler that fails at once."""
        self._tell_all("begin", self._client.rank, self._pass_number)
        deadline = time.monotonic() + _GRACE
        while (
            (passes := self._ask("passes")) <= self._heard
        ).any() and time.monotonic() < deadline:
            time.sleep(_POLL)
        self._alongside = np.maximum(passes, self._heard + 1)
        self._heard = passes
        self._failures_read = 0

    def check(self, step: float) -> None:
        """Raise if another rank's pass fails by this step."""
        if (heard := self._client.failures_heard) != self._failures_read:
            self._failures = sorted(self._ask("failures"), key=lambda failure: failure.step)
            self._failures_read = heard
        for failure in self._failures:
            is_ours = failure.pass_number == self._alongside[failure.rank]
            if is_ours and failure.step <= step and failure.rank != self._client.rank:
                raise RuntimeError(failure.message)

    def _tell_all(self, *request: object) -> None:
        self._client.submit(partial(self._client.tell_all, self._dataset, *request)).result()

    def _ask(self, *request: object) -> Any:
        client = self._client
        return client.submit(partial(client.ask, self._dataset, {client.server: request})).result()[
            0
        ]
