"""What the call stack shows of a framework that splits or skips a dataset, and never says so."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_DEPTH = 14


class Split(NamedTuple):
    who: str
    fix: str
    parts: int | None = None  # None for all the ranks of the job


_TORCH = Split(
    "DistributedSampler",
    "Use FoldLoader(dataset), or sampler=FoldSampler(dataset). Lightning and Fabric add a "
    "DistributedSampler to any other loader.",
)
_ACCELERATE = Split(
    "accelerator.prepare()",
    "Use partition.integrations.accelerate.prepare_loader(loader, accelerator), or under "
    "Hugging Face's Trainer, partition.integrations.transformers.FoldTrainer.",
)


def callers(*modules: str) -> Iterator[FrameType]:
    """Yield the nearby frames that belong to these modules."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            return
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def second_split() -> Split | None:
    """Return what is splitting the dataset that called us."""
    for frame in callers("torch.utils.data.distributed", "accelerate.data_loader"):
        splitter = frame.f_locals.get("self")
        if frame.f_globals["__name__"].startswith("torch") and frame.f_code.co_name == "__init__":
            return _TORCH._replace(parts=getattr(splitter, "num_replicas", 1))
        if type(splitter).__name__ == "BatchSamplerShard":
            return _ACCELERATE._replace(parts=getattr(splitter, "num_processes", 1))
        if type(splitter).__name__ == "DataLoaderDispatcher":
            return _ACCELERATE
    return None


def is_skipping() -> bool:
    owners = (frame.f_locals.get("self") for frame in callers("accelerate.data_loader"))
    return any(type(owner).__name__ == "SkipBatchSampler" for owner in owners)
