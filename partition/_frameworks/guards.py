"""Refusals of what would train on the wrong rows. PARTITION_GUARDS=0 switches them off."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, Subset

from partition._order.fold import Fold, rows_of, spec_of
from partition._order.held import are_on, folds_in, split_among
from partition._order.world import NO_LAUNCHER, World, job_world

_WHOLE = 'make the datasets whole, with shared=True or shared="job"'
_FIXES = {
    "DistributedSampler": "Use FoldLoader(dataset), or sampler=FoldSampler(dataset). Lightning "
    "and Fabric add a DistributedSampler to any other loader.",
    "accelerator.prepare()": "Use partition.integrations.accelerate.prepare_loader(FoldLoader("
    "dataset), accelerator), or under Hugging Face's Trainer, "
    "partition.integrations.transformers.FoldTrainer.",
}
_WORLD_SIZES = ("num_replicas", "world_size", "num_processes", "num_shards", "data_parallel_size")
_SUBSETS: weakref.WeakValueDictionary[int, Subset[object]] = weakref.WeakValueDictionary()


def callers(*modules: str, depth: int = 18) -> Iterator[FrameType]:
    """Yield the nearby frames of these modules, since a framework never says what it is doing."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(depth):
        if frame is None:
            return
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame
        frame = frame.f_back


def is_called_by(module: str, function: str) -> bool:
    return any(frame.f_code.co_name == function for frame in callers(module, depth=4))


def is_run_by(kind: str, *modules: str) -> bool:
    """Whether a method of an object whose class has this name is calling."""
    return any(type(frame.f_locals.get("self")).__name__ == kind for frame in callers(*modules))


def is_fold_sampler(sampler: object) -> bool:
    return hasattr(type(sampler), "_pass_facts")


def samplers_of(loader: DataLoader[object]) -> Iterator[Any]:
    """Yield a loader's batch sampler, and the samplers that are nested in it."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(8):
        yield sampler
        inner = getattr(sampler, "__dict__", {})
        sampler = inner.get("batch_sampler", inner.get("sampler"))
        if sampler is None:
            return


def check_sampler(sampler: DistributedSampler[int]) -> None:
    """Raise if a new DistributedSampler divides one rank's fold again."""
    if refusal := _refusal(
        split_among(sampler.dataset), "DistributedSampler", sampler.num_replicas
    ):
        raise RuntimeError(refusal)


def second_split(loader: DataLoader[object]) -> str | None:
    """Return the refusal of a stock loader that gives each rank a part of what is one rank's."""
    dealt = (each._cursor.world for each in samplers_of(loader) if is_fold_sampler(each))
    world = split_among(loader.dataset) or next(dealt, None)
    return None if world is None else _refusal(world, *splitter(loader))


def splitter(loader: DataLoader[object]) -> tuple[str, int]:
    """Return what divides a pass among ranks, and into how many parts."""
    samplers = list(samplers_of(loader))
    for sampler in samplers:
        if type(sampler).__name__ == "BatchSamplerShard":
            return "accelerator.prepare()", sampler.num_processes
        is_stock = isinstance(sampler, DistributedSampler) and not is_fold_sampler(sampler)
        if is_stock and hasattr(sampler, "dataset") and len(sampler) < len(sampler.dataset):
            return "DistributedSampler", sampler.num_replicas
    for sampler in samplers:
        if (parts := _parts_of(sampler, loader)) > 1:
            return type(sampler).__name__, parts
    is_dispatched = is_run_by("DataLoaderDispatcher", "accelerate.data_loader")
    return "accelerator.prepare()", job_world().size if is_dispatched else 1


def _parts_of(sampler: object, loader: DataLoader[Any]) -> int:
    """Return the number of ranks that a sampler knows, if it also has about one's share."""
    held = getattr(sampler, "__dict__", {})
    parts = next((held[name] for name in held if name.lstrip("_") in _WORLD_SIZES), 1)
    size = held.get("batch_size") if sampler is loader.batch_sampler else 1
    if is_fold_sampler(sampler) or not (type(parts) is type(size) is int and parts > 1):
        return 1
    try:
        is_share = 0 < len(sampler) * size * parts < len(loader.dataset) * (parts + 1) / 2  # type: ignore[arg-type]
    except (NotImplementedError, TypeError):  # it has no end
        return 1
    return parts if is_share else 1


def _refusal(world: World | None, who: str, parts: int) -> str | None:
    if world is None or world.size == 1 or parts == 1 or not are_on():
        return None
    if world.is_chosen and parts * world.size == job_world().size:
        return None  # one fold a machine, divided among its ranks, loses nothing
    fix = _FIXES.get(who, "Use FoldLoader(dataset).")
    return (
        f"{who} is splitting a dataset that already holds only rank {world.rank}'s 1/{world.size} "
        f"of the rows, so only 1/{parts} of them would be trained on. {fix} To draw by "
        f"weight, pass FoldLoader weights=. For any other sampler, or a ConcatDataset, {_WHOLE}."
    )


def check_subset(subset: Subset[object]) -> None:
    """Raise unless the indices of a new Subset mean the source's rows."""
    if refusal := wrong_choice(subset.dataset, "Subset or random_split"):
        raise ValueError(refusal)
    if are_on() and any(folds_in(subset.dataset)):
        _SUBSETS[id(subset)] = subset


def wrong_choice(dataset: object, what: str) -> str | None:
    """Return the refusal of what picks some indices, unless those mean the source's rows."""
    for world, fold in folds_in(dataset) if are_on() else ():
        if world.size > 1:
            return (
                f"A {what} of this dataset would choose among rank {world.rank}'s 1/{world.size} "
                "of the rows, and so take other rows on another number of ranks. Choose them "
                f"before the split, with partition(source, rows=...), or {_WHOLE}."
            )
        if fold is not None and not _is_ascending(fold):
            return (
                f"A {what} of this dataset would not hold the rows that its indices name, since "
                "the dataset's fold is not in the order of the source. Choose the rows with "
                "partition(source, rows=...), or make the fold with shuffle=False."
            )
    return None


def _is_ascending(fold: Fold) -> bool:
    return spec_of(fold).ascending or bool(np.all(rows_of(fold)[:-1] <= rows_of(fold)[1:]))


def check_exchange(fold: Fold) -> None:
    """Raise if a Subset counts on the order in which a dataset holds this fold."""

    def is_counted_on() -> bool:
        return any(held.fold is fold for each in _SUBSETS.values() for held in folds_in(each))

    if not is_counted_on():
        return
    gc.collect()
    if is_counted_on():
        raise RuntimeError(
            "An exchange would put other rows under the indices of this dataset's Subset. Choose "
            f"the rows with partition(source, rows=...), or leave out the exchange and {_WHOLE}."
        )


def check_world(world: World) -> None:
    """Raise if a fold's rank was inferred before the launcher had set it."""
    now = world if world.is_chosen else job_world()
    if (now.rank, now.size) != (world.rank, world.size) and now.source != NO_LAUNCHER and are_on():
        raise RuntimeError(
            f"This fold was made as rank {world.rank} of {world.size} ({world.source}), "
            f"but the process is now rank {now.rank} of {now.size}. Build the dataset once "
            "the ranks exist: in Lightning in setup(), in Fabric after launch(). If the fold is "
            "meant as it is, pass rank= and world_size= to partition()."
        )


def check_skip() -> None:
    """Raise if batches are being skipped in a pass that has resumed already."""
    if is_run_by("SkipBatchSampler", "accelerate.data_loader") and are_on():
        raise RuntimeError(
            "The loaded state has already left out the batches that were trained on, and "
            "skip_first_batches would leave out more. Iterate the prepared loader itself."
        )


def extras(loader: object) -> list[str]:
    """Return the options of a FoldLoader that a plain DataLoader in its place would lose."""
    names = ("max_tokens", "pad", "batch_transform")
    return [f"{name}=" for name in names if getattr(loader, name) is not None]


def check_replacement(loader: object) -> None:
    """Raise if Accelerate is about to make a plain DataLoader of one that does more."""
    if extras(loader) and is_called_by("accelerate.accelerator", "prepare_data_loader"):
        raise RuntimeError(
            f"accelerator.prepare() would make a plain DataLoader of this FoldLoader, without "
            f"{' and '.join(extras(loader))}. Use "
            "partition.integrations.accelerate.prepare_loader(loader, accelerator)."
        )
