"""Guards against training on the wrong rows. PARTITION_GUARDS=0 switches them all off.

A framework that splits a dataset again never says so, but it shows in the call stack when it
asks for the dataset's length or starts its sampler. docs/frameworks.md lists what this misses.
"""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from partition._order.world import NO_LAUNCHER, World, job_world
from partition.integrations import _callers


def _are_on() -> bool:
    return os.environ.get("PARTITION_GUARDS") != "0"


def check_split(world: World) -> None:
    """Raise if the caller is dividing this rank's fold among ranks again."""
    if world.size == 1 or not (split := _callers.second_split()) or not _are_on():
        return
    parts = split.parts or job_world().size
    # One fold a machine, divided among its ranks, is a split in two levels and loses nothing.
    if parts > 1 and not (world.is_chosen and parts * world.size == job_world().size):
        raise RuntimeError(
            f"{split.who} is splitting a dataset that already holds only rank {world.rank}'s 1/"
            f"{world.size} of the rows, so only 1/{parts} of them would be trained on. {split.fix}"
        )


def _fold_of(dataset: Any) -> Any:
    fold = getattr(dataset, "fold", None)
    return fold if hasattr(fold, "is_padding") else None


def check_owner(length: int) -> None:
    """Do the same for the dataset whose `__len__` is asking a list of this length."""
    caller = sys._getframe(2)
    if caller.f_code.co_name == "__len__" and _callers.second_split():
        fold = _fold_of(caller.f_locals.get("self"))
        if fold is not None and len(fold.indices) == length:
            len(fold)


def check_source(source: Any, world: World) -> None:
    """Raise if a dataset that is one rank's fold is about to be divided among ranks."""
    fold = _fold_of(source)
    if fold is None or min(fold.world_size, world.size) == 1:
        return
    if len(source) == len(fold.indices) < fold.total and not world.is_chosen and _are_on():
        raise ValueError(
            f"The source already holds only rank {fold.rank}'s fold, and would be split again. "
            "To keep all of it, pass fold=partition(source, rank=0, world_size=1, shuffle=False)."
        )


def check_world(world: World) -> None:
    """Raise if a fold's rank was inferred before the launcher had set it."""
    now = world if world.is_chosen else job_world()
    if (now.rank, now.size) != (world.rank, world.size) and now.source != NO_LAUNCHER and _are_on():
        raise RuntimeError(
            f"This fold was made as rank {world.rank} of {world.size} ({world.source}), "
            f"but the process is now rank {now.rank} of {now.size}. Build the dataset once "
            "the ranks exist: in Lightning in setup(), in Fabric after launch(). If the fold is "
            "meant as it is, pass rank= and world_size= to partition()."
        )


def check_skip() -> None:
    """Raise if batches are being skipped in a pass that has resumed already."""
    if _callers.is_skipping() and _are_on():
        raise RuntimeError(
            "The loaded state has already left out the batches that were trained on, and "
            "skip_first_batches would leave out more. Iterate the prepared loader itself."
        )


def warn_cut_short(epoch: int, samples: int) -> None:
    if _are_on():
        warnings.warn(
            f"Epoch {epoch} was resumed on another number of ranks, and left with up to {samples} "
            "samples a rank to go. Lightning and Trainer end an epoch by their own step count; "
            "under them, change the number of ranks between epochs.",
            stacklevel=4,
        )


def warn_repeated_order(epoch: int) -> None:
    if _are_on():
        warnings.warn(
            f"A second pass repeats the order of epoch {epoch}. Call set_epoch(epoch) on the "
            "loader or sampler before each epoch to reshuffle.",
            stacklevel=4,
        )
