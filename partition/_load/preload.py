"""The steps from PreloadedDataset's arguments to its Placement."""

from __future__ import annotations

import gc
import hashlib
import os
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from partition._comm.collective import Collective, alone, together
from partition._disk.entry import Entry
from partition._disk.entry_file import Found
from partition._disk.key import entry_for
from partition._load import uneven
from partition._load.budget import Limits, parse_size
from partition._load.fold_placement import FoldPlacement
from partition._load.job_placement import JobPlacement
from partition._load.loading import Loader
from partition._load.machine_placement import MachinePlacement
from partition._load.options import Options
from partition._load.pipeline import Pipeline
from partition._load.placements import Load, Placement
from partition._load.twins import Twin, load_name
from partition._order import guards
from partition._order.fold import Fold, note_content, origin_of
from partition._order.sharding import digest
from partition._order.world import ARGUMENTS, World, find_world, local_size
from partition._sources.kinds import parse_columns, parse_source
from partition._sources.mistakes import warn_of_slips
from partition._sources.objects import Unmade
from partition._sources.source import Source
from partition._system.limits import share_of_cores
from partition._system.pages import trim_heap


def _kind(shared: Any) -> type[Placement]:
    if isinstance(shared, str) and shared != "job":
        raise ValueError(
            f'shared={shared!r} is no mode. Pass False, True (a copy a machine) or "job".'
        )
    return JobPlacement if shared == "job" else MachinePlacement if shared else FoldPlacement


def preload(data: Any, options: Options) -> Placement:
    kind, fold = _kind(options.shared), options.fold
    world = find_world() if fold is None else origin_of(fold).world
    purposes = {
        "build_once()": isinstance(data, Unmade),
        kind.purpose: kind.purpose,
        "flatten=True": options.flatten,
        "max_errors=": options.max_errors,
        "cooperative=True": options.cooperative,
    }
    purpose = next((name for name, is_asked in purposes.items() if is_asked), "")
    with ExitStack() as on_failure:
        with together(world, purpose) if purpose else nullcontext(alone()) as ranks:
            placement = _Preload(data, options, kind, world, ranks, on_failure).run()
        on_failure.pop_all()
    trim_heap()
    if options.flatten and not placement.fold.total:
        warnings.warn("The source has no row, or load gave no sample for any.", stacklevel=3)
    if placement.errors:
        (row, cause), count = placement.errors[0], len(placement.errors)
        warnings.warn(
            f"{count} row{'s' * (count > 1)} could not be loaded and "
            f"{'are' if count > 1 else 'is'} "
            f"left out, first row {row} ({cause[:200]}). dataset.errors lists them.",
            stacklevel=3,
        )
    return placement


class _Preload:
    def __init__(
        self,
        data: Any,
        options: Options,
        kind: type[Placement],
        world: World,
        ranks: Collective,
        on_failure: ExitStack,
    ) -> None:
        self.options, self.kind, self.world = options, kind, world
        self.ranks, self.on_failure = ranks, on_failure
        self.split_among = guards.check_source(data, world)
        self.fields = parse_columns(options.columns)
        self.source = data if isinstance(data, Unmade) else self._parsed(data)
        self.is_uneven = bool(options.flatten or options.max_errors or isinstance(data, Unmade))

    def _parsed(self, data: Any) -> Source:
        warn_of_slips(data, self.options.load, self.options.flatten)
        return parse_source(
            data, self.fields, is_stored=self.options.load is None and not self.options.flatten
        )

    def run(self) -> Placement:
        options, ranks, source = self.options, self.ranks, self.source
        sampled, content = source.sampled_identity(), None
        if self.world.size > 1:
            text = ascii((source.content(), self.fields))
            content = hashlib.sha256(text.encode()).hexdigest()[:16]
        self._agree(sampled, content)
        limits = self._limits(sampled)
        entry = None if options.cache is None else self._entry(limits)
        (found, fold), made = self._found(entry), None
        loader = Loader(
            source.fetch,
            options.load,
            self.world.rank,
            options.batched,
            options.flatten,
            options.max_errors > 0,
        )
        folder, threads = entry.folder if entry else None, options.threads or 1
        pipeline = Pipeline(
            source, loader, ranks, limits, folder, threads, options.num_workers, options.progress
        )
        if found is not None:
            note = found.note
        elif isinstance(source, Unmade):
            total, made = self._build_once(source, pipeline)
            note = {"total": total}
        else:
            source.share_passes(ranks.rank, ranks.size, ranks.all_gather)
            note = {"total": len(source)}
            if entry is None and options.fold is None:
                limits.check_rows(-(-len(source) // self.world.size), len(source))
        fold = options.fold_of(note["total"]) if fold is None else fold
        ranks.require_equal({**origin_of(fold).sharding.identity, "epoch": fold.epoch})
        if self.is_uneven:
            if found is None:
                made = made or self._load_share(pipeline, fold, ranks.size)
                note |= {"samples": made.total, "errors": made.errors}
            uneven.require_few(note["errors"], options.max_errors)
            fold = uneven.fold_over(fold, note["samples"], note["errors"], options.flatten)
        note = note | {"fold": self._fold_name(fold)} if entry and not found else note
        load = Load(ranks, pipeline, fold, entry, note, options.cooperative, made, self.on_failure)
        placement = self.kind(fold, found.store if found else self.kind.fill(load), sampled, load)
        placement.errors, placement.split_among = tuple(note.get("errors", ())), self.split_among
        placement.is_default = options.fold is None
        if content is not None:
            note_content(fold, source.rows_digest())
            if isinstance(placement, FoldPlacement):
                placement.twin = Twin.register(f"{content} of {fold.total} rows", options.load)
        return placement

    def _agree(self, sampled: str | None, content: str | None) -> None:
        options = self.options
        names = ("cooperative", "batched", "flatten", "max_errors")
        modes = {name: int(getattr(options, name)) for name in names} | {
            "cache": options.cache is not None
        }
        load = load_name(options.load) if guards.are_on() else options.load is not None
        facts = {"source": sampled, "columns": self.fields, "source and its order": content}
        self.ranks.require_equal(facts | {"load": load, "modes": modes})

    def _limits(self, sampled: str | None) -> Limits:
        options, world = self.options, self.world
        # Explicit ranks may mean that the job's other processes build nothing.
        ranks = min(local_size(), world.size) if world.source == ARGUMENTS else local_size()
        rows = None if options.fold is None else origin_of(options.fold).sharding.identity
        tag = hashlib.sha256(repr((sampled, rows, load_name(options.load))).encode())
        most = None if options.max_memory is None else parse_size(options.max_memory)
        return Limits(ranks, most, tag.hexdigest()[:16], 24 if self.source.is_sequential else 16)

    def _entry(self, limits: Limits) -> Entry:
        options, fold = self.options, self.options.fold
        assert options.cache is not None
        rows = self.kind.rows_held(
            fold, self.world, self.ranks, os.path.abspath(os.path.expanduser(options.cache))
        )
        if self.is_uneven or options.batched:
            rows += [bool(options.batched), bool(options.flatten), options.max_errors > 0]
        if options.flatten:  # a list of shards, which are the data more than their names are
            rows += self.source.named_files()
        if self.is_uneven and fold is not None:  # its own rows do not say which samples it gets
            dealt = origin_of(fold).sharding.identity, fold.epoch, fold.rank, fold.world_size
            rows += [] if self.kind.is_whole else dealt
        cores = min(16, share_of_cores(limits.ranks))
        return entry_for(
            options.cache,
            self.source,
            self.fields,
            options.load,
            options.cache_key,
            rows,
            cores,
            self.ranks.all_gather,
        )

    def _fold_name(self, fold: Fold) -> str | None:
        return None if self.kind.is_whole else digest(fold.indices)

    def _found(self, entry: Entry | None) -> tuple[Found, Fold] | tuple[None, None]:
        """Return this rank's entry if all have theirs, since ranks that work together all load.

        Its note holds the number of rows, so that the fold of those is known without counting.
        """
        if entry is None:
            return None, None
        found, shared = entry.open(), None
        if found is not None:
            note, fold = found.note, self.options.fold_of(found.note["total"])
            held = fold
            if self.is_uneven:
                held = uneven.fold_over(fold, note["samples"], note["errors"], self.options.flatten)
            shared = note | {"fold": None} if note["fold"] == self._fold_name(held) else None
        pooled = self.ranks.all_gather(shared)
        is_usable = shared is not None and all(theirs == shared for theirs in pooled)
        return (found, fold) if found and is_usable else (None, None)

    def _load_share(self, pipeline: Pipeline, fold: Fold, parts: int) -> uneven.Made:
        sharding = origin_of(fold).sharding
        chosen = range(sharding.total) if sharding.rows is None else sharding.rows
        options = self.options
        made = uneven.load_share(pipeline, chosen, parts, options.max_errors, options.cooperative)
        self.on_failure.enter_context(made.writer)
        return made

    def _build_once(self, source: Unmade, pipeline: Pipeline) -> tuple[int, uneven.Made]:
        """Have rank 0 make the samples. The original is gone before they travel."""
        options, ranks, fold = self.options, self.ranks, self.options.fold
        data = uneven.built(source.make) if ranks.rank == 0 else []
        is_plain = not (options.load or self.fields or options.flatten or options.max_errors)
        is_plain = is_plain and (fold is None or origin_of(fold).sharding.rows is None)
        if ranks.all_gather(is_plain and not uneven.is_indexed(data))[0]:
            made = uneven.load_stream(pipeline, data, self.on_failure)
            total = made.total
        else:
            rows = self._parsed(data if uneven.is_indexed(data) else list(data))
            total = ranks.all_gather(len(rows))[0]
            alone_here = replace(pipeline.limits, ranks=1)
            own = replace(
                pipeline,
                source=rows,
                loader=replace(pipeline.loader, fetch=rows.fetch),
                limits=alone_here,
            )
            made = self._load_share(own, options.fold_of(total), 1)
            del rows, own
        del data
        gc.collect()
        trim_heap()
        return total, made
