"""Guards against training on the wrong rows. PARTITION_GUARDS=0 switches them all off.

A framework that splits a dataset again never says so, but it shows in the call stack when it
asks for the dataset's length, starts its sampler or fetches a sample.
docs/frameworks.md lists what this misses.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from partition._order.world import NO_LAUNCHER, World, job_world
from partition.integrations import _callers


def are_on() -> bool:
    return os.environ.get("PARTITION_GUARDS") != "0"


def check_split(world: World) -> None:
    """Raise if the caller is dividing this rank's fold among ranks again."""
    if world.size > 1 and (split := _callers.second_split()):
        _refuse(world, split)


def _refuse(world: World, split: _callers.Split) -> None:
    parts = split.parts or job_world().size
    # One fold a machine, divided among its ranks, is a split in two levels and loses nothing.
    if parts > 1 and are_on() and not (world.is_chosen and parts * world.size == job_world().size):
        raise RuntimeError(
            f"{split.who} is splitting a dataset that already holds only rank {world.rank}'s 1/"
            f"{world.size} of the rows, so only 1/{parts} of them would be trained on. {split.fix}"
        )


def _fold_of(dataset: Any) -> Any:
    fold = getattr(dataset, "fold", None)
    return fold if hasattr(fold, "is_padding") else None


def _world_of(fold: Any) -> World:
    return fold._origin.world  # type: ignore[no-any-return]


def check_owner(length: int) -> None:
    """Do the same for the dataset whose `__len__` is asking a list of this length."""
    caller = sys._getframe(2)
    if caller.f_code.co_name == "__len__" and _callers.second_split():
        fold = _fold_of(caller.f_locals.get("self"))
        if fold is not None and len(fold.indices) == length:
            len(fold)


def _folds_in(data: Any, depth: int = 0) -> Iterator[World]:
    """Yield the world of each fold that `data` holds in place of all rows."""
    fold, attrs = _fold_of(data), getattr(data, "attrs", None)
    if hasattr(type(data), "_split_among"):  # one of ours
        yield from filter(None, [data._split_among()])
    elif fold is not None and hasattr(data, "__len__"):
        if fold.world_size > 1 and len(data) == len(fold.indices) < fold.total:
            yield _world_of(fold)
    elif isinstance(data, Subset | ConcatDataset):
        for member in data.datasets if isinstance(data, ConcatDataset) else [data.dataset]:
            yield from _folds_in(member, depth)
    elif isinstance(attrs, dict) and str(attrs.get(TAKEN)).startswith(f"{os.getpid()} "):
        rank, size, source = attrs[TAKEN].split(" ", 3)[1:]
        yield World(int(rank), int(size), source)
    elif isinstance(data, Dataset) and hasattr(data, "__len__") and depth < 3:
        for held in getattr(data, "__dict__", {}).values():  # a wrapper that adds a transform
            worlds = list(_folds_in(held, depth + 1))
            yield from worlds if worlds and len(held) == len(data) else ()


TAKEN = "partition.fold"


def mark_taken(frame: Any, fold: Any) -> None:
    """Note on a frame, and so on all that is made of it in this process, that it is a fold."""
    world = _world_of(fold)
    if world.size > 1:
        frame.attrs[TAKEN] = f"{os.getpid()} {world.rank} {world.size} {world.source}"


def check_source(source: Any, world: World) -> World | None:
    """Raise if one rank's fold is about to be divided again. If it is kept, return its world."""
    held = next(_folds_in(source), None)
    if held is not None and world.size > 1 and not world.is_chosen and are_on():
        raise ValueError(
            f"The source already holds only rank {held.rank}'s fold, and would be split again. "
            "Pass the whole source, such as the Table itself. To keep all that is here, pass "
            "fold=partition(source, rank=0, world_size=1, shuffle=False)."
        )
    return held


class LoaderWatch:
    """Raises if the DataLoader that is fetching splits a fold, however that is wrapped."""

    def __init__(self, length: int) -> None:
        self._period, self._left = min(16, length // 4), 0

    def fetching(self) -> None:
        if self._left:
            self._left -= 1
        elif _callers.is_fetching():
            check_loader()
            self._left = self._period


def unwatched(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes to pickle. A spawned worker will not see who started it."""
    if state.get("_watch") is not None:
        check_loader()
    return {name: held for name, held in state.items() if name != "_watch"}


def check_loader() -> None:
    if found := _callers.splitting_loader():
        for world in _folds_in(found[0]):
            _refuse(world, found[1])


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
    if _callers.is_skipping() and are_on():
        raise RuntimeError(
            "The loaded state has already left out the batches that were trained on, and "
            "skip_first_batches would leave out more. Iterate the prepared loader itself."
        )


def warn_cut_short(epoch: int, samples: int) -> None:
    if are_on():
        warnings.warn(
            f"Epoch {epoch} was resumed on another number of ranks, and left with up to {samples} "
            "samples a rank to go. Lightning and Trainer end an epoch by their own step count; "
            "under them, change the number of ranks between epochs.",
            stacklevel=4,
        )


def warn_repeated_order(epoch: int) -> None:
    if are_on():
        warnings.warn(
            f"A second pass repeats the order of epoch {epoch}. Call set_epoch(epoch) on the "
            "loader or sampler before each epoch to reshuffle.",
            stacklevel=4,
        )
