"""Pin batches as DataLoader would, and the dataclasses that our collation makes too."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from partition._serve.batcher import Failure
from partition._store.collate import field_names, map_leaves


def can_pin() -> bool:
    if hasattr(torch, "accelerator"):
        device = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        is_able = isinstance(device, torch.device) and device.type != "mps"
    else:  # before torch 2.6
        is_able = torch.cuda.is_available()
    if not is_able:
        message = "pin_memory=True, but there is no accelerator to pin memory for."
        warnings.warn(message, stacklevel=2)
    return is_able


def pinned(outcome: object) -> object:
    """Return a batch in pinned memory, or its Failure."""
    try:
        return map_leaves(_pinned, outcome)
    except Exception as error:
        return Failure(error)


def _pinned(value: object) -> object:
    if not dataclasses.is_dataclass(type(value)) or hasattr(value, "pin_memory"):
        return pin_memory(value)
    record = copy.copy(value)
    for name in field_names(value):
        object.__setattr__(record, name, map_leaves(_pinned, getattr(value, name)))
    return record


def pinned_ahead(outcomes: Iterator[object], count: int) -> Iterator[object]:
    """Yield the batches pinned by a thread, which keeps `count` more under way."""
    # A new thread starts on device 0, where every rank would then open a context.
    if hasattr(torch, "accelerator"):
        go_to = partial(
            torch.accelerator.set_device_index, torch.accelerator.current_device_index()
        )
    else:
        go_to = partial(torch.cuda.set_device, torch.cuda.current_device())

    def start() -> None:
        torch.set_num_threads(1)
        go_to()

    with ThreadPoolExecutor(1, "partition-pin", start) as pool:
        futures = (pool.submit(pinned, outcome) for outcome in outcomes)
        waiting = deque(islice(futures, count))
        while waiting:
            waiting.extend(islice(futures, 1))
            yield waiting.popleft().result()
