"""Gather one step's values from all ranks, for each real row once.

Accelerate cuts padding from the end of the last batch. A fold's lies on several ranks, batches
under a token budget differ in size, and tensor-parallel peers hold the same rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from partition._frameworks.ranks import from_all

Kept = list[list[bool]]  # for each process, which samples of its batch count


def kept_of_all(accelerator: Accelerator, size: int, padding: range, peers: int) -> Kept:
    """Pool which samples count. Collective.

    Args:
        size, padding: Of this process's batch.
        peers: How many neighbouring processes have the same batch. The first of them counts.
    """
    own = torch.tensor([[size, padding.start, padding.stop]], device=accelerator.device)
    return [
        [process % peers == 0 and not start <= place < stop for place in range(theirs)]
        for process, (theirs, start, stop) in enumerate(accelerator.gather(own).tolist())
    ]


def are_tensors(values: Any) -> bool:
    if isinstance(values, Mapping | list | tuple):
        return all(map(are_tensors, values.values() if isinstance(values, Mapping) else values))
    return isinstance(values, torch.Tensor)


def gather_tensors(accelerator: Accelerator, values: Any, kept: Kept) -> Any:
    """Gather nested tensors. Those with one entry a sample lose the samples that do not count."""
    most = max(map(len, kept))
    mask = torch.tensor([flag for flags in kept for flag in flags + [False] * (most - len(flags))])
    is_uneven = any(len(flags) != most for flags in kept)

    def gather(tensor: torch.Tensor) -> Any:
        padded = accelerator.pad_across_processes(tensor) if is_uneven else tensor
        gathered = accelerator.gather(padded.contiguous())
        has_rows = tensor.ndim and gathered.shape[:1] == mask.shape
        return gathered[mask.to(gathered.device)] if has_rows else gathered

    return recursively_apply(gather, values)


def gather_objects(values: Any, kept: Kept) -> list[Any]:
    """Join the processes' sequences, as `gather_object` does, without what does not count."""
    pooled = list(zip(from_all(values), kept, strict=True))
    if any(len(theirs) != len(flags) for theirs, flags in pooled):
        return [held for theirs, _ in pooled for held in theirs]
    return [held for theirs, flags in pooled for held in compress(theirs, flags)]
