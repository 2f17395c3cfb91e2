"""What the call stack shows of a framework that splits or skips a dataset, and never says so."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

_DEPTH = 14


class Split(NamedTuple):
    who: str
    fix: str
    parts: int | None = None  # None for all the ranks of the job


_WHOLE = (
    "To draw by weight, pass FoldLoader weights=. For any other sampler, a Subset or a "
    'ConcatDataset, make the datasets whole, with shared=True or shared="job".'
)
_TORCH = Split(
    "DistributedSampler",
    "Use FoldLoader(dataset), or sampler=FoldSampler(dataset). Lightning and Fabric add a "
    "DistributedSampler to any other loader. " + _WHOLE,
)
_ACCELERATE = Split(
    "accelerator.prepare()",
    "Use partition.integrations.accelerate.prepare_loader(FoldLoader(dataset), accelerator), or "
    "under Hugging Face's Trainer, partition.integrations.transformers.FoldTrainer. " + _WHOLE,
)


def callers(*modules: str, depth: int = _DEPTH) -> Iterator[FrameType]:
    """Yield the nearby frames that belong to these modules."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(depth):
        if frame is None:
            return
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame
        frame = frame.f_back


def is_called_by(module: str, function: str) -> bool:
    return any(frame.f_code.co_name == function for frame in callers(module, depth=4))


def extras(loader: Any) -> list[str]:
    """Return the options of a FoldLoader that a plain DataLoader in its place would lose."""
    names = ("max_tokens", "pad", "batch_transform")
    return [f"{name}=" for name in names if getattr(loader, name) is not None]


def check_replacement(loader: Any) -> None:
    """Raise if Accelerate is about to make a plain DataLoader of one that does more."""
    if extras(loader) and is_called_by("accelerate.accelerator", "prepare_data_loader"):
        raise RuntimeError(
            f"accelerator.prepare() would make a plain DataLoader of this FoldLoader, without "
            f"{' and '.join(extras(loader))}. Use "
            "partition.integrations.accelerate.prepare_loader(loader, accelerator)."
        )


def second_split() -> Split | None:
    """Return what is splitting the dataset that called us."""
    for frame in callers("torch.utils.data.distributed", "accelerate.data_loader", depth=24):
        splitter = frame.f_locals.get("self")
        if frame.f_globals["__name__"].startswith("torch") and frame.f_code.co_name == "__init__":
            return _TORCH._replace(parts=getattr(splitter, "num_replicas", 1))
        if type(splitter).__name__ == "BatchSamplerShard":
            return _ACCELERATE._replace(parts=getattr(splitter, "num_processes", 1))
        if type(splitter).__name__ == "DataLoaderDispatcher":
            return _ACCELERATE
    return None


def is_fetching() -> bool:
    """Whether a DataLoader's fetcher is a few frames up. This is quick."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(10):
        if frame is None or frame.f_code.co_name == "fetch":
            break
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "fetch"


def splitting_loader() -> tuple[Any, Split] | None:
    """Return the dataset of the loader that is running, if it gives each rank a part of that.

    A forked worker still has the frames of the call that started it.
    """
    for frame in callers("torch.utils.data.dataloader", "torchdata.", depth=64):
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        sampler: Any = attributes.get("_index_sampler")
        if sampler is None:
            continue
        for _ in range(8):
            if type(sampler).__name__ == "BatchSamplerShard":
                return attributes["_dataset"], _ACCELERATE._replace(parts=sampler.num_processes)
            is_stock = isinstance(sampler, DistributedSampler) and hasattr(sampler, "dataset")
            if is_stock and not hasattr(sampler, "_cursor") and len(sampler) < len(sampler.dataset):
                return attributes["_dataset"], _TORCH._replace(parts=sampler.num_replicas)
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        return (attributes["_dataset"], split) if (split := second_split()) else None
    return None


def is_skipping() -> bool:
    owners = (frame.f_locals.get("self") for frame in callers("accelerate.data_loader"))
    return any(type(owner).__name__ == "SkipBatchSampler" for owner in owners)
