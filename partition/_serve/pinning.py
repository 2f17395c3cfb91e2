"""Pin batches that were gathered in the training process, on a thread of their own."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory


def _devices() -> Any:
    """Return torch's module for this machine's accelerator, if it has one."""
    return next(
        (
            each
            for each in (torch.cuda, getattr(torch, "xpu", None))
            if each and each.is_available()
        ),
        None,
    )


def can_pin() -> bool:
    if _devices() is None:
        warnings.warn(
            "pin_memory=True, but there is no accelerator to pin memory for.", stacklevel=2
        )
    return _devices() is not None


def pinned_ahead(batches: Iterator[Any], count: int) -> Iterator[Any]:
    """Yield the batches pinned, keeping `count` more under way."""
    if not count:
        yield from map(pin_memory, batches)
        return
    # A new thread starts on device 0, where every rank would then open a context.
    start = _devices().set_device, (_devices().current_device(),)
    with ThreadPoolExecutor(1, "partition-pin", *start) as pool:
        waiting: deque[Future[Any]] = deque()
        while True:
            try:
                for batch in islice(batches, count + 1 - len(waiting)):
                    waiting.append(pool.submit(pin_memory, batch))
            except Exception as error:  # it belongs to a later step
                waiting.append(Future())
                waiting[-1].set_exception(error)
                batches = iter(())
            if not waiting:
                return
            yield waiting.popleft().result()
