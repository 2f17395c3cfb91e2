"""From PreloadedDataset's arguments to its Placement:

    plan -> read -> load -> route -> write

`cooperative=True` routes the rows before `load`. `flatten`, `max_errors` and `build_once` route
the samples after it, since only then is their number known. A cache entry stands for all of it.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import logging
import os
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property

from partition._comm import sharing
from partition._comm.collective import Collective, alone, together
from partition._disk.entry_file import Found, Note
from partition._disk.key import named_files
from partition._load import digests, filling, stripes, uneven
from partition._load.apply import Apply
from partition._load.arguments import Arguments
from partition._load.budget import Limits
from partition._load.caching import RankCache, require_support
from partition._load.checks import LoadChecks
from partition._load.fold_placement import FoldPlacement
from partition._load.job_placement import JobPlacement
from partition._load.pipeline import Parcels, Pipeline
from partition._load.placement import Placement
from partition._load.plan import FoldPlan, Plan, StretchPlan, slots_of
from partition._load.recording import Recording
from partition._load.uneven import Unrouted
from partition._order.fold import Fold, note_content, rows_of, spec_of
from partition._order.held import are_on, check_source
from partition._order.sharding import digest
from partition._order.world import ARGUMENTS, World, find_world, local_size
from partition._sources.kinds import parse_columns, parse_source, refuse_slips, takes_any_order
from partition._sources.objects import Deferred
from partition._sources.source import Source
from partition._sources.tabular import TableSource
from partition._store.store import Store
from partition._store.writer import BlockSpool
from partition._system.limits import share_of_cores
from partition._system.pages import trim_heap
from partition._system.sizes import parse_size


def preload(data: object, arguments: Arguments) -> Placement:
    world = find_world() if arguments.fold is None else spec_of(arguments.fold).world
    purposes = {
        "build_once()": isinstance(data, Deferred),
        'shared="job"': arguments.shared == "job",
        "shared=True": arguments.shared,
        "flatten=True": arguments.flatten,
        "max_errors=": arguments.max_errors,
        "cooperative=True": arguments.cooperative,
    }
    purpose = next((name for name, is_asked in purposes.items() if is_asked), "")
    with ExitStack() as on_failure:
        with together(world, purpose) if purpose else nullcontext(alone()) as ranks:
            placement = _Preload(data, arguments, world, ranks, on_failure).run()
        on_failure.pop_all()
    trim_heap()
    if placement.errors:
        row, cause = placement.errors[0]
        logging.getLogger("partition").warning(
            "max_errors= left out %d of the rows, first row %d (%s). dataset.errors lists them.",
            len(placement.errors),
            row,
            cause[:200],
        )
    return placement


class _Preload:
    def __init__(
        self,
        data: object,
        arguments: Arguments,
        world: World,
        ranks: Collective,
        on_failure: ExitStack,
    ) -> None:
        self.arguments = arguments
        self.world = world
        self.ranks = ranks
        self.on_failure = on_failure
        self.split_among = check_source(data, world)
        self.fields = parse_columns(arguments.columns)
        self.source = data if isinstance(data, Deferred) else self._parsed(data)
        self.is_uneven = bool(arguments.flatten or arguments.max_errors or self.source is data)
        self.state_digest = digests.state_digest(self.source)
        self.checks = LoadChecks(is_on=not arguments.freeze)
        self.folder = None
        if arguments.cache is not None:
            require_support()
            self.folder = os.path.abspath(os.path.expanduser(arguments.cache))

    def _parsed(self, data: object) -> Source:
        load, flatten = self.arguments.load, self.arguments.flatten
        if not flatten:
            refuse_slips(data, self.arguments.transform if load is None else load)
        return parse_source(data, self.fields, is_stored=load is None and not flatten)

    def run(self) -> Placement:
        arguments = self.arguments
        rows = content = None
        if self.world.size > 1:
            rows = digests.rows_digest(self.source)
            content = digests.values_digest(self.source, rows)
        self._agree(content)
        pipeline = self._pipeline()
        self.name = f"{content} by {digests.load_name(arguments.load)}"
        cache = None if self.folder is None else self._cache(pipeline)
        fold, store, note = self._reopen(cache) or self._load(pipeline, cache)
        placement = self._place(fold, store, pipeline)
        placement.errors = tuple(note.get("errors", ()))
        placement.lists = note.get("lists", ())
        placement.split_among = self.split_among
        placement.is_default = arguments.fold is None
        note_content(fold, rows)
        if content is not None and isinstance(placement, FoldPlacement):
            content = f"{content} of {fold.total} rows"
            placement.name = digests.DatasetName.register(content, arguments.load)
        return placement

    def _agree(self, content: str | None) -> None:
        arguments = self.arguments
        names = ("cooperative", "batched", "flatten", "max_errors")
        modes = {name: int(getattr(arguments, name)) for name in names}
        load = digests.load_name(arguments.load) if are_on() else arguments.load is not None
        self.ranks.require_equal(
            {
                "source": self.state_digest,
                "columns": self.fields,
                "source and its order": content,
                "load": load,
                "modes": modes | {"cache": arguments.cache is not None},
            }
        )

    def _pipeline(self) -> Pipeline:
        arguments = self.arguments
        apply = Apply(
            arguments.load,
            self.world.rank,
            arguments.batched,
            arguments.flatten,
            skips_errors=arguments.max_errors > 0,
        )
        return Pipeline(
            self.source,
            apply,
            self.ranks,
            self._limits(),
            self.folder,
            arguments.threads or 1,
            arguments.num_workers,
            arguments.progress,
            None if self.folder is None else Recording(arguments.cache_key is not None),
        )

    def _limits(self) -> Limits:
        arguments, world = self.arguments, self.world
        # Explicit ranks may mean that the job's other processes build nothing.
        ranks = min(local_size(), world.size) if world.source == ARGUMENTS else local_size()
        rows = None if arguments.fold is None else spec_of(arguments.fold).sharding.identity
        facts = self.state_digest, rows, digests.load_name(arguments.load)
        tag = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        most = None if arguments.max_memory is None else parse_size(arguments.max_memory)
        return Limits(ranks, most, tag, 24 if isinstance(self.source, TableSource) else 16)

    @cached_property
    def _machines(self) -> list[tuple[int, ...]]:
        """The groups of ranks that can share a store. Collective."""
        if self.folder is not None:
            with contextlib.suppress(OSError):  # the entry will say what is wrong with it
                os.makedirs(self.folder, mode=0o700, exist_ok=True)
        return sharing.machines(self.ranks, self.folder)

    @property
    def _mates(self) -> tuple[int, ...]:
        return next(machine for machine in self._machines if self.ranks.rank in machine)

    @property
    def _is_remote(self) -> bool:
        return self.arguments.shared == "job" and len(self._machines) > 1

    def _held(self) -> list[object]:
        """Return what names this rank's samples in a cache key, without counting the source."""
        arguments, fold = self.arguments, self.arguments.fold
        identity = None if fold is None else spec_of(fold).sharding.identity
        chosen = identity and identity["rows"]
        held: list[object]
        if self._is_remote:
            held = ["job", chosen, self.ranks.size, list(self._mates)]
        elif arguments.shared:
            held = ["whole", chosen]
        elif fold is None:
            held = ["default", self.world.rank, self.world.size]
        else:
            held = ["fold", fold.total, digest(rows_of(fold))]
        if self.is_uneven or arguments.batched:
            held += [bool(arguments.batched), bool(arguments.flatten), arguments.max_errors > 0]
        if arguments.flatten:  # a list of shards, which are the data more than their names are
            held += named_files(self.source)
        if self.is_uneven and fold is not None and not arguments.shared:
            # Its own rows do not say which samples it gets.
            held += [identity, fold.epoch, fold.rank, fold.world_size]
        return held

    def _cache(self, pipeline: Pipeline) -> RankCache:
        threads = min(16, share_of_cores(pipeline.limits.ranks))
        return RankCache(pipeline, self.arguments, self.fields, self._held(), self.checks, threads)

    def _reopen(self, cache: RankCache | None) -> tuple[Fold, Store, Note] | None:
        """Return this rank's entry if all have theirs, since ranks that work together all load.

        Its note holds the number of rows, so that the fold of those is known without counting.
        """
        if cache is None:
            return None
        found = cache.open(self._mates if self._is_remote else None)
        opened = None if found is None else self._as_held(found)
        note = None if opened is None else opened[2] | {"fold": None, "lists": None}
        if any(theirs != note for theirs in self.ranks.all_gather(note)) or opened is None:
            return None
        self._agree_on(opened[0])
        self.checks.compare(self.ranks, self.world, self.name)
        uneven.require_few(opened[2].get("errors", []), self.arguments.max_errors)
        return opened

    def _as_held(self, found: Found) -> tuple[Fold, Store, Note] | None:
        store, note = found
        fold = self._final_fold(self.arguments.fold_of(note["total"]), note)
        if self.arguments.shared:
            return fold, store, note
        if not isinstance(note["fold"], str):
            name, count = note["fold"]
            held = store.with_slots(slots_of(fold, count, len(store)))
            return (fold, held, note) if name == digest(rows_of(fold)) else None
        from partition._legacy.datasets import in_sampler_order

        released = in_sampler_order(store, fold, note["fold"])
        return None if released is None else (fold, released, note)

    def _agree_on(self, fold: Fold) -> None:
        self.ranks.require_equal({**spec_of(fold).sharding.identity, "epoch": fold.epoch})

    def _final_fold(self, fold: Fold, note: Note) -> Fold:
        if not self.is_uneven:
            return fold
        return uneven.fold_over(fold, note["samples"], note["errors"], self.arguments.flatten)

    def _load(self, pipeline: Pipeline, cache: RankCache | None) -> tuple[Fold, Store, Note]:
        arguments, ranks = self.arguments, self.ranks
        unrouted = None
        if isinstance(self.source, Deferred):
            fold, unrouted = self._build_once(pipeline)
        else:
            fold = self._fold_of_source(pipeline)
        if self.is_uneven and unrouted is None:
            unrouted = self._load_share(pipeline, fold, ranks.size)
        note: Note = {"total": fold.total}
        if unrouted is not None:
            uneven.require_few(unrouted.errors, arguments.max_errors)
            uneven.require_samples(fold, unrouted, arguments.flatten)
            note |= {"samples": unrouted.total, "errors": unrouted.errors}
            fold = self._final_fold(fold, note)
        note["lists"] = pipeline.list_paths()
        if cache is not None:
            # Two folds may have the same rows, of which only one ends in padding.
            layout = digest(rows_of(fold)), self._in_order(fold)
            note["fold"] = None if arguments.shared else layout
        return fold, self._fill(pipeline, fold, unrouted, cache, note), note

    def _in_order(self, fold: Fold) -> int:
        """Return how many of the fold's rows are stored in the source's order."""
        return 0 if takes_any_order(self.source) else spec_of(fold).real

    def _fold_of_source(self, pipeline: Pipeline) -> Fold:
        source, ranks = self.source, self.ranks
        if isinstance(source, TableSource):
            source.survey(ranks.rank, ranks.size, ranks.all_gather)
        if self.folder is None and self.arguments.fold is None:
            pipeline.limits.check_rows(-(-len(source) // self.world.size), len(source))
        fold = self.arguments.fold_of(len(source))
        self._agree_on(fold)
        return fold

    def _load_share(self, pipeline: Pipeline, fold: Fold, parts: int) -> Unrouted:
        arguments = self.arguments
        spool = self.on_failure.enter_context(closing(BlockSpool(pipeline.scratch())))
        return uneven.load_share(
            pipeline, self.checks, spool, fold, parts, arguments.max_errors, arguments.cooperative
        )

    def _build_once(self, pipeline: Pipeline) -> tuple[Fold, Unrouted]:
        """Have rank 0 make the samples. The original is gone before they travel."""
        arguments, ranks = self.arguments, self.ranks
        data = uneven.built(self.source.data, pipeline.recording) if ranks.rank == 0 else []
        has_rows = arguments.fold is not None and spec_of(arguments.fold).sharding.rows is not None
        has_steps = arguments.load or self.fields or arguments.flatten or arguments.max_errors
        pipeline = replace(pipeline, limits=replace(pipeline.limits, ranks=1))
        if ranks.all_gather(not (has_rows or has_steps or uneven.is_indexed(data)))[0]:
            spool = self.on_failure.enter_context(closing(BlockSpool(pipeline.scratch())))
            unrouted = uneven.load_stream(pipeline, spool, data)
            fold = arguments.fold_of(unrouted.total)
        else:
            source = self._parsed(data if uneven.is_indexed(data) else list(data))
            fold = arguments.fold_of(ranks.all_gather(len(source))[0])
            unrouted = self._load_share(replace(pipeline, source=source), fold, 1)
            del source
        del data
        gc.collect()
        trim_heap()
        self._agree_on(fold)
        return fold, unrouted

    def _fill(
        self,
        pipeline: Pipeline,
        fold: Fold,
        unrouted: Unrouted | None,
        cache: RankCache | None,
        note: Note,
    ) -> Store:
        arguments, ranks = self.arguments, self.ranks
        sharding = spec_of(fold).sharding
        plan: Plan
        if arguments.shared:
            plan = StretchPlan(fold, [range(ranks.size)] if self._is_remote else self._machines)
            limits = replace(pipeline.limits, ranks=max(len(self._mates), pipeline.limits.ranks))
            pipeline = replace(pipeline, limits=limits)
        else:
            # A sample that was loaded for the job cannot be loaded again.
            plan = FoldPlan(fold, self._in_order(fold), keeps_cut=unrouted is not None)
        # Only a file would be read twice, and a batched load takes its frames straight from it.
        is_dealt = arguments.cooperative and ranks.size > 1 and not arguments.batched
        if unrouted is not None:
            parcels = filling.received_samples(pipeline, plan, unrouted)
        elif is_dealt and isinstance(self.source, TableSource) and not arguments.shared:
            parcels = filling.dealt_samples(pipeline, plan, sharding)
        else:
            parcels = filling.own_samples(pipeline, plan)
        if unrouted is None:
            parcels = self.checks.of(parcels, pipeline, plan.rows, sharding)
        parcels = self._then_pooled(parcels, cache)
        entry = None if cache is None else cache.entry
        destination = filling.Destination(pipeline, entry, note, self.on_failure)
        if isinstance(plan, FoldPlan):
            return destination.write_alone(parcels, plan.length).with_slots(plan.fold_slots)
        if arguments.shared != "job":
            sharing.warn_of_copies(ranks, self._mates)
        if len(self._machines) == ranks.size:
            return destination.write_alone(parcels, plan.length)
        has_all_rows = not (self.is_uneven or self._is_remote) and sharding.rows is None
        if has_all_rows and (fields := stripes.striped_fields(pipeline)):
            return stripes.in_stripes(pipeline, fields, self._mates)
        return destination.write_with(self._mates, parcels, plan.length)

    def _then_pooled(self, parcels: Parcels, cache: RankCache | None) -> Parcels:
        """Once all samples have come, and before any is committed, the ranks compare notes."""
        yield from parcels
        self.checks.compare(self.ranks, self.world, self.name)
        if cache is not None:
            cache.pool_reads()

    def _place(self, fold: Fold, store: Store, pipeline: Pipeline) -> Placement:
        if self._is_remote:
            return JobPlacement(fold, store, self.state_digest, self.ranks, self._machines)
        if self.arguments.shared:
            return Placement(fold, store, self.state_digest)
        placement = FoldPlacement(fold, store, self.state_digest, self.folder)
        if len(store) < spec_of(fold).sharding.real(fold.rank):
            placement.pipeline = replace(pipeline, ranks=alone(), progress=False, recording=None)
        return placement
