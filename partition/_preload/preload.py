"""The steps from PreloadedDataset's arguments to its Placement."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from partition._cache.key import entry_for
from partition._comm.collective import Collective, alone, together
from partition._order import guards
from partition._order.checks import whole_number
from partition._order.fold import Fold, origin_of, partition
from partition._order.sharding import digest
from partition._order.world import ARGUMENTS, World, find_world, local_size
from partition._preload.budget import Limits, parse_size
from partition._preload.pipeline import Pipeline
from partition._preload.placements import FoldPlacement, Load, MachinePlacement, Placement
from partition._preload.resources import share_of_cores
from partition._sources.kinds import parse_columns, parse_source
from partition._store.pages import trim_heap


@dataclass(frozen=True)
class Options:
    fold: Fold | None
    threads: int | None
    progress: bool | None
    cooperative: bool
    shared: bool
    cache: str | os.PathLike[str] | None
    cache_key: Any
    max_memory: int | str | None

    def __post_init__(self) -> None:
        if self.fold is not None and not isinstance(self.fold, Fold):
            raise TypeError(
                f"fold= takes what partition() returns, not a {type(self.fold).__name__}. "
                "To choose rows, pass partition(source, rows=...)."
            )
        if self.cache_key is not None and self.cache is None:
            raise ValueError("cache_key= names an entry of a cache. Pass cache=DIR as well.")

    def fold_of(self, total: int) -> Fold:
        if self.fold is not None and self.fold.total != total:
            raise ValueError(
                f"The fold was made for {self.fold.total} rows, but the source has {total}. "
                "Make it with partition(source); rows= picks a subset."
            )
        return partition(total) if self.fold is None else self.fold


def preload(
    data: Any, columns: Any, load: Callable[[Any], Any] | None, options: Options
) -> Placement:
    kind = MachinePlacement if options.shared else FoldPlacement
    world = find_world() if options.fold is None else origin_of(options.fold).world
    purpose = kind.purpose or ("cooperative=True" if options.cooperative else "")
    with ExitStack() as on_failure:
        with together(world, purpose) if purpose else nullcontext(alone()) as ranks:
            guards.check_source(data, world)
            placement = _place(kind, data, columns, load, options, world, ranks, on_failure)
        on_failure.pop_all()
    trim_heap()
    return placement


def _place(
    kind: type[Placement],
    data: Any,
    columns: Any,
    load: Callable[[Any], Any] | None,
    options: Options,
    world: World,
    ranks: Collective,
    on_failure: ExitStack,
) -> Placement:
    fields = parse_columns(columns)
    source = parse_source(data, fields, is_stored=load is None)
    sampled = source.sampled_identity()
    modes = {"cooperative": bool(options.cooperative), "cache": options.cache is not None}
    ranks.require_equal(
        {"source": sampled, "columns": fields, "load": load is not None, "modes": modes}
    )
    limits, entry, found = _limits(options, world, sampled, load), None, None
    threads = 1 if options.threads is None else whole_number("threads", options.threads, least=1)

    def note(fold: Fold) -> dict[str, Any]:
        """What an entry remembers, so that the default fold is known without counting the rows."""
        return {"total": fold.total, "fold": None if kind.is_whole else digest(fold.indices)}

    if options.cache is not None:
        rows, cores = kind.rows_held(options.fold, world), min(16, share_of_cores(limits.ranks))
        entry = entry_for(
            options.cache, source, fields, load, options.cache_key, rows, cores, ranks.all_gather
        )
        if (found := entry.open()) and found.note != note(
            fold := options.fold_of(found.note["total"])
        ):
            found = None
    # Ranks that work together must all load, or none.
    if not all(ranks.all_gather(found is not None)):
        if ranks.size > 1:
            source.share_passes(ranks.rank, ranks.size, ranks.all_gather)
        fold, found = options.fold_of(len(source)), None
    ranks.require_equal({**origin_of(fold).sharding.identity, "epoch": fold.epoch})
    folder = entry.folder if entry else None
    pipeline = Pipeline(source, load, ranks, world.rank, limits, folder, threads, options.progress)
    job = Load(ranks, pipeline, fold, entry, entry and note(fold), options.cooperative, on_failure)
    return kind(fold, found.store if found else kind.fill(job), sampled, job)


def _limits(options: Options, world: World, sampled: str | None, load: Any) -> Limits:
    # Explicit ranks may mean that the job's other processes build nothing.
    ranks = min(local_size(), world.size) if world.source == ARGUMENTS else local_size()
    rows = None if options.fold is None else origin_of(options.fold).sharding.identity
    tag = hashlib.sha256(repr((sampled, rows, getattr(load, "__qualname__", None))).encode())
    most = None if options.max_memory is None else parse_size(options.max_memory)
    return Limits(ranks, most, tag.hexdigest()[:16])
