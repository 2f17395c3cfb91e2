"""Gather one step's values from all ranks, for each real row once.

Accelerate cuts padding from the end of the last batch. A fold's lies on several ranks, batches
under a token budget differ in size, and tensor-parallel peers hold the same rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, NamedTuple

import torch

from partition.integrations._ranks import from_all

Kept = list[list[bool]]  # for each process, which samples of its batch count


class Batch(NamedTuple):
    """What the other processes must know of this one's batch."""

    size: int
    padding: range  # its places that only repeat a row
    row: int = -1  # its only row, if that may be in another batch too


def kept_of_all(accelerator: Any, batch: Batch, peers: int, seen: set[int]) -> Kept:
    """Pool which samples count. Collective.

    Args:
        peers: How many neighbouring processes have the same batch. The first of them counts.
        seen: The `row` of each batch so far in the pass. This step's are added.
    """
    own = [[batch.size, batch.padding.start, batch.padding.stop, batch.row]]
    kept, pooled = [], accelerator.gather(torch.tensor(own, device=accelerator.device)).tolist()
    for process, (size, start, stop, row) in enumerate(pooled):
        counts = process % peers == 0 and row not in seen
        kept.append([counts and not start <= place < stop for place in range(size)])
        seen.update([row] if row >= 0 else [])
    return kept


def are_tensors(values: Any) -> bool:
    if isinstance(values, Mapping | list | tuple):
        return all(map(are_tensors, values.values() if isinstance(values, Mapping) else values))
    return isinstance(values, torch.Tensor)


def each(function: Callable[[Any], Any], values: Any, leaves: Any = torch.Tensor) -> Any:
    """Apply a function to the leaves of nested lists, tuples and mappings."""
    if isinstance(values, leaves) or not isinstance(values, Mapping | list | tuple):
        return function(values)
    kind: Any = type(values)
    if isinstance(values, Mapping):
        return kind({key: each(function, held, leaves) for key, held in values.items()})
    return getattr(kind, "_make", kind)([each(function, held, leaves) for held in values])


def gather_tensors(accelerator: Any, values: Any, kept: Kept) -> Any:
    """Gather nested tensors. Those with one entry a sample lose the samples that do not count."""
    most = max(map(len, kept))
    mask = torch.tensor([flag for flags in kept for flag in flags + [False] * (most - len(flags))])
    is_uneven = any(len(flags) != most for flags in kept)

    def gather(tensor: torch.Tensor) -> Any:
        padded = accelerator.pad_across_processes(tensor) if is_uneven else tensor
        gathered = accelerator.gather(padded.contiguous())
        has_rows = tensor.ndim and gathered.shape[:1] == mask.shape
        return gathered[mask.to(gathered.device)] if has_rows else gathered

    return each(gather, values)


def gather_objects(values: Any, kept: Kept) -> list[Any]:
    """Join the processes' sequences, as `gather_object` does, without what does not count."""
    pooled = list(zip(from_all(values), kept, strict=True))
    if any(len(theirs) != len(flags) for theirs, flags in pooled):
        return [held for theirs, _ in pooled for held in theirs]
    return [held for theirs, flags in pooled for held in compress(theirs, flags)]
