"""Run a Batcher through torch's own workers, and the thread that pins their batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, get_worker_info

from partition._order.cursors import Run
from partition._serve.batcher import Batcher
from partition._serve.pinning import pinned
from partition._store.collate import map_leaves
from partition._system.orphans import end_with_parent
from partition._system.pages import trim_heap

_WORTH_A_WORKER = 1 << 20  # gathering less takes less time than receiving it from a worker would
# Below this a tensor crosses faster through the pipe than as a shared-memory file.
_WORTH_SHARING = 1 << 19
OPTIONS = (
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def are_needed(loader: DataLoader[object], batcher: Batcher, batch_size: float) -> bool:
    """Whether workers could do more than slow the batches down."""
    if not batcher.is_pure or loader.worker_init_fn is not None:
        return True
    stores = [placement.store for placement in batcher.placements]
    on_disk = sum(store.nbytes for store in stores if store.segment.folder)
    return (
        batcher.row_bytes * batch_size >= _WORTH_A_WORKER
        or on_disk > psutil.virtual_memory().available / 16
        or any(placement.needs_decoding for placement in batcher.placements)
    )


class Workers(Iterator[object]):
    """An inner DataLoader whose indices are Runs. Its processes end when it is dropped."""

    def __init__(self, loader: DataLoader[object], batcher: Batcher, generator: torch.Generator):
        options = {name: getattr(loader, name) for name in OPTIONS if hasattr(loader, name)}
        self._feed = _Feed()
        self._seeds = generator.get_state()
        self._inner = DataLoader(
            batcher,
            batch_size=None,
            sampler=self._feed,
            num_workers=loader.num_workers,
            collate_fn=_Outcomes,
            worker_init_fn=partial(_start, loader.worker_init_fn),
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            generator=generator,
            **options,
        )
        # Where random numbers may be drawn, each batch must go to the worker that stock's would.
        # Padding and wider types make a batch several times as large as its stored rows.
        nbytes = _WORTH_SHARING // (8 if batcher.is_padded else 2)
        self.rows_at_once = batcher.rows_in(nbytes) if batcher.is_pure else 1
        self._runs: Iterator[_Outcomes] = iter(())
        self._ready: deque[object] = deque()

    def start(self, runs: Iterator[Run]) -> Workers:
        """Leave the last runs, and work on these."""
        self._feed.runs = runs
        self._runs = iter(())
        self._ready.clear()
        self._inner.generator.set_state(self._seeds)
        if self._inner._iterator is None:
            trim_heap()  # or each fork would keep a copy of what is already free
        self._runs = iter(self._inner)
        return self

    def __next__(self) -> object:
        if not self._ready:
            self._ready.extend(next(self._runs).outcomes)
        return self._ready.popleft()


class _Outcomes:
    """The batches of a run, on their way from a worker."""

    def __init__(self, outcomes: list[object]) -> None:
        self.outcomes = [map_leaves(_crossing, outcome) for outcome in outcomes]

    def pin_memory(self) -> _Outcomes:
        self.outcomes = list(map(pinned, self.outcomes))
        return self


class _Feed:
    runs: Iterator[Run]

    def __iter__(self) -> Iterator[Run]:
        return self.runs


def _start(hook: Callable[[int], None] | None, worker: int) -> None:
    end_with_parent()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own
    if hook is not None:
        hook(worker)


class _AsArray:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[object, ...]:
        return torch.from_numpy, (self._array,)


def _crossing(value: object) -> object:
    """Have a small tensor leave a worker as a NumPy array."""
    if type(value) is not torch.Tensor:
        return value
    try:
        is_plain = value.nbytes < _WORTH_SHARING and value.is_contiguous()  # or strides change
        return _AsArray(value) if is_plain else value
    except (TypeError, RuntimeError):  # a type, layout or device that NumPy lacks
        return value
