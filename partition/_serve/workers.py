"""Run a Batcher through torch's own workers, and the thread that pins their batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from partition._serve.batcher import Batcher, Run

# Below this a tensor crosses faster through the pipe than as a shared-memory file.
WORTH_SHARING = 1 << 19
OPTIONS = (
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


class Workers:
    """An inner DataLoader whose indices are Runs."""

    def __init__(self, loader: DataLoader[Any], batcher: Batcher, generator: Any):
        options = {name: getattr(loader, name) for name in OPTIONS if hasattr(loader, name)}
        self.batcher, self._feed = batcher, _Feed()
        self._inner = DataLoader(
            batcher,
            batch_size=None,
            sampler=self._feed,
            num_workers=loader.num_workers,
            collate_fn=_crossing,
            worker_init_fn=partial(_start, loader.worker_init_fn),
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            generator=generator,
            **options,
        )

    def batches(self, runs: Iterator[Run]) -> Iterator[Any]:
        self._feed.runs = runs
        return chain.from_iterable(iter(self._inner))


class _Feed:
    runs: Iterator[Run]

    def __iter__(self) -> Iterator[Run]:
        return self.runs


def _start(hook: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own
    if hook is not None:
        hook(worker)


class _AsArray:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def _crossing(value: Any) -> Any:
    """Have small tensors leave a worker as NumPy arrays."""
    kind = type(value)
    if kind is dict:
        return {key: _crossing(held) for key, held in value.items()}
    if kind in (list, tuple):
        return kind(map(_crossing, value))
    if kind is torch.Tensor:
        try:
            is_plain = value.nbytes < WORTH_SHARING and value.is_contiguous()  # or strides change
            return _AsArray(value) if is_plain else value
        except (TypeError, RuntimeError):  # a type, layout or device that NumPy lacks
            return value
    return value
