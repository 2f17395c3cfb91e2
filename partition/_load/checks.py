"""Check what we assume about `load`: that a sample depends on its row alone.

    before the load    the first rows, twice: is it random?
    after it           those again: has it changed with what it has seen?
                       rows from all over, twice: is it random for some?
                       if it has filled a table: would another order have given other numbers?
    among the ranks    those same rows: do all get the same numbers?

Only the first rows go before, and in their order, since a load that numbers labels as it meets them
must meet them as in a plain loop. Rows that all ranks loaded first would agree whatever it did.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import torch.distributed as dist

from partition._comm.collective import Collective
from partition._disk.key import digest_of
from partition._load.pipeline import Parcels, Pipeline
from partition._load.probe import Probe
from partition._memo.repeats import Repeater
from partition._memo.sameness import (
    OTHER_BATCH,
    OTHER_MACHINE,
    SAME_CALL,
    Outline,
    Snapshot,
    difference,
    outline_of,
    outlines_differ,
    snapshot,
)
from partition._order.held import are_on
from partition._order.sharding import Sharding
from partition._order.world import World, group_is_up
from partition._sources.files import FilesSource
from partition._sources.tabular import TableSource
from partition._store.spans import Index
from partition._system.generators import generators_kept

# A load that is pure is called 3 * 2 + 2 + 4 * 2 = 16 more times.
_FIRST, _AGAIN, _SPREAD = 3, 2, 4
_FIRST_BATCH, _SPREAD_BATCH = 16, 32
_NEAR = 1 << 14  # a batched load is so fast that reading on through its file would show
_SUSPECTS = 256  # the rows that are tried if some draw random numbers, or number their labels
_STRETCH = 1024  # rows, after which a load looks whether the generators have moved
_SECONDS, _SHARE = 1.0, 0.02  # of the load's time, after which further rows are left out
_ADVICE = (
    "Move augmentation to transform=, or wrap a Dataset that augments in CachedDataset instead. "
    "To keep the first draw on purpose, pass freeze=True."
)
_RANDOM = (
    "the second time",
    "It is random, or keeps a state that changes, and one draw would be used in every epoch.",
)
_STATEFUL = (
    "after other rows",
    "It keeps a state that changes, such as a running mean, or labels that are numbered as they "
    "are met. Work that out beforehand, from all of the rows.",
)
_BATCHED = (
    "beside other rows of a batch",
    "Work out means and the like beforehand, from all rows, and leave padding to the loader.",
)
_Table: TypeAlias = dict[Any, Any] | list[Any]
_built = Counter[str]()  # datasets, by what they are and where they were built


class LoadChecks:
    """One rank's checks. They raise ValueError, and ignore a row that simply fails to load."""

    def __init__(self, is_on: bool) -> None:
        self.outline: Outline = {}
        self.rounding = OTHER_MACHINE  # by which another rank's may differ
        self.first_drawn: set[int] = set()  # the global generators by which `load` set itself up
        self._is_on = is_on

    def of(self, parcels: Parcels, pipeline: Pipeline, rows: Index, sharding: Sharding) -> Parcels:
        with self.around(pipeline, rows, sharding) as note_progress:
            for parcel in parcels:
                note_progress(len(parcel[0]))
                yield parcel

    @contextlib.contextmanager
    def around(
        self, pipeline: Pipeline, rows: Index, sharding: Sharding
    ) -> Iterator[Callable[[int], object]]:
        """Check before and after the load of these rows. Yield what takes note of its progress."""
        if not (self._is_on and len(rows) and (pipeline.load or pipeline.users_fetch)):
            yield int
            return
        trials = _Trials(pipeline, rows, sharding)
        if pipeline.workers:
            self.outline, self.rounding = trials.in_workers()
            yield int
        else:
            trials.before()
            self.first_drawn = trials.first_drawn
            yield trials.note_progress
            self.outline, self.rounding = trials.after(), trials.rounding_among_ranks()

    def compare(self, ranks: Collective, world: World, name: str) -> None:
        """Compare with another rank. Unless they load together, neither waits for the other."""
        if world.size == 1 or not are_on():
            return
        own = json.dumps([world.rank, self.outline])
        if ranks.size > 1:
            first = ranks.all_gather("" if ranks.rank else own)[0]
        else:
            first = self._first_posted(world, name, own)
        rank, theirs = json.loads(first)
        cause = f"on rank {world.rank} than on rank {rank}", _STATEFUL[1]
        _refuse("load", outlines_differ(self.outline, theirs, rounding=self.rounding), cause)

    def _first_posted(self, world: World, name: str, own: str) -> str:
        """Return what the first rank to have built this dataset left in the group's store."""
        group = (world.group or dist.group.WORLD) if group_is_up() else None
        if group is None or (dist.get_rank(group), group.size()) != (world.rank, world.size):
            return own
        # One rank may build datasets that the others do not, so each line of code counts its own.
        # torchrun's store outlives a restart.
        start = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        key = digest_of([name, _callers(), dist.get_process_group_ranks(group), start])
        _built[key] += 1
        if not self.outline:
            return own
        try:
            store = dist.distributed_c10d._get_default_store()
            return store.compare_set(f"partition/load/{key}/{_built[key]}", "", own).decode()
        except RuntimeError:  # rank 0 has left, and its store with it
            return own


class _Trials:
    """A *call* is the rows that `load` gets at once. Its snapshot is of their samples, by row."""

    def __init__(self, pipeline: Pipeline, rows: Index, sharding: Sharding) -> None:
        self._pipeline = pipeline
        self._rows = rows
        self._sharding = sharding
        self._probe = Probe(pipeline)
        data = pipeline.source.data if pipeline.users_fetch else None
        self._subject = "load" if pipeline.load else f"The {type(data).__name__}"
        self._repeater = Repeater(pipeline.apply.load, data)
        # Labels may be numbered as they are met where this process meets all, at every start.
        is_alone = len(rows) >= sharding.count and pipeline.folder is None
        held = () if is_alone else self._repeater.reached
        self._tables = [(each, len(each)) for each in held if isinstance(each, dict | list)]
        if pipeline.apply.batched:
            among = _NEAR if isinstance(pipeline.source, TableSource) else sharding.count
            self._first = [_lowest(rows, _FIRST_BATCH)]
            self._common = [sorted(self._spread(_SPREAD_BATCH, among))]
        else:
            self._first = [[row] for row in _lowest(rows, _FIRST)]
            self._common = [[row] for row in self._spread(_SPREAD, sharding.count)]
        tried = [row for call in self._first + self._common for row in call]
        if isinstance(pipeline.source, FilesSource):  # one pass over an archive serves both
            pipeline.source.expect(np.union1d(rows, tried))
        self._probe.read(tried)
        self._start = time.monotonic()

    def before(self) -> None:
        calls = self._in_time(self._first)
        first = self._check(next(calls))
        # A table that the first call has filled for good, such as a vocabulary, numbers nothing.
        self._filled = [(each, len(each)) for each, _ in self._tables]
        self._samples = [first, *map(self._check, calls)][:_AGAIN]
        # Where the generators stand, unless `load` seeds them, which moves them in any case.
        self._states = None if self._repeater.moved else self._repeater.states()
        self.first_drawn = self._repeater.first_drawn
        self._item = self._dataset_item()
        self._has_drawn = False
        self._stretch = range(0)  # of the rows in turn: none before it has drawn a random number

    def note_progress(self, count: int) -> None:
        if not self._has_drawn:
            self._stretch = range(self._stretch.start, self._stretch.stop + count)
            if len(self._stretch) >= _STRETCH:
                self._has_drawn = self._states != self._repeater.states()
                if not self._has_drawn:
                    self._stretch = range(self._stretch.stop, self._stretch.stop)

    def rounding_among_ranks(self) -> float:
        is_compared = self._sharding.world_size > 1
        return self._repeater.rounding(OTHER_MACHINE) if is_compared else OTHER_MACHINE

    def after(self) -> Outline:
        is_by_row = not self._pipeline.apply.batched
        if is_by_row and self._states not in (None, self._repeater.states()):
            self._look_for_draws()
        if self._has_edited_its_dataset():
            return {}
        for call, first in zip(self._in_time(self._first), self._samples, strict=False):
            self._require_alike(first, self._once(call), SAME_CALL, _STATEFUL)
        common = list(map(self._check, self._in_time(self._common)))
        outline = outline_of(common) if self._sharding.world_size > 1 else {}
        if not any(len(each) > was and _is_numbering(each) for each, was in self._filled):
            return outline
        calls = [*self._first[: len(self._samples)], *self._common]
        with _as_if_met_first([(each, was) for each, was in self._tables if len(each) > was]):
            for call, first in zip(calls, self._samples + common, strict=False):
                self._require_alike(first, self._once(call), SAME_CALL, _STATEFUL)
        if not is_by_row or self._sharding.world_size == 1:
            return outline
        # Ranks may differ in only a few labels.
        suspects = self._suspects(np.array(self._spread(_SUSPECTS, self._sharding.count)))
        return outline_of(map(self._once, suspects), only_short=True) | outline

    def _look_for_draws(self) -> None:
        """Try rows from all over, and then those among which the first number was drawn."""
        for call in self._suspects(self._rows):
            self._check(call, only_if_it_draws=True)
        stretch = np.sort(self._rows)[self._stretch.start : self._stretch.stop].tolist()
        probe = self._probe
        for at, call in enumerate(self._in_time([[row] for row in stretch]) if stretch else ()):
            if not at % _SUSPECTS:  # a row may be large, so only a few are held
                self._probe = Probe(self._pipeline)
                self._probe.read(stretch[at : at + _SUSPECTS])
            self._check(call, only_if_it_draws=True)
        self._probe = probe

    def in_workers(self) -> tuple[Outline, float]:
        """Each worker has a state of its own, so two meet the same rows in opposite orders."""
        one, rounding = self._probe.where_load_runs(self._in_first_worker)
        other = self._probe.where_load_runs(self._in_second_worker, b"other seeds")
        _refuse(self._subject, outlines_differ(one, other, rounding=rounding), _STATEFUL)
        return one, max(rounding, OTHER_MACHINE)

    def _in_first_worker(self) -> tuple[Outline, float]:
        self.before()
        outline = outline_of(map(self._once, self._in_time(self._common[::-1])))
        return outline, self._repeater.rounding(SAME_CALL)

    def _in_second_worker(self) -> Outline:
        is_by_row = not self._pipeline.apply.batched
        calls = self._in_time(self._common)
        return outline_of(self._check(call, only_if_it_draws=is_by_row) for call in calls)

    def _spread(self, count: int, among: int) -> list[int]:
        """Return rows that all ranks choose alike, from the last, whose label is met latest."""
        among = min(among, self._sharding.count)
        items = np.linspace(among - 1, 0, min(count, among)).astype(np.int64)
        return list(dict.fromkeys(self._sharding.row_numbers(items).tolist()))

    def _suspects(self, rows: Index) -> Iterator[list[int]]:
        chosen = np.random.default_rng(0).choice(rows, min(len(rows), _SUSPECTS), False).tolist()
        self._probe.read(chosen)
        return self._in_time([[row] for row in chosen])

    def _in_time(self, calls: list[list[int]]) -> Iterator[list[int]]:
        """Yield the first call, and the others unless `load` is slow."""
        now = time.monotonic()
        deadline = now + max(_SECONDS, _SHARE * (now - self._start))
        yield calls[0]
        yield from takewhile(lambda _: time.monotonic() < deadline, calls[1:])

    def _once(self, call: list[int]) -> Snapshot | None:
        try:
            return self._repeater.run(partial(self._probe.samples, call))
        except Exception:
            return None

    def _check(self, call: list[int], only_if_it_draws: bool = False) -> Snapshot | None:
        """Return the samples, which must come again, and must not depend on each other."""
        first = self._once(call)
        if first is None or (only_if_it_draws and not self._repeater.moved):
            return first
        try:
            field = self._repeater.difference(partial(self._probe.samples, call), first)
        except Exception as error:
            if self._once(call) is not None:
                return first  # as a network may fail now and then
            raise ValueError(
                f"{self._subject} worked for row {call[0]} once, and then raised {error!r}. So it "
                "keeps a state, and cannot be checked. If it is right, pass freeze=True."
            ) from error
        _refuse(self._subject, field, _RANDOM)
        if len(call) > 1 and not self._pipeline.apply.flatten:  # which may join rows on purpose
            size = min(2, len(call) - 1)
            for part in (call[:size], call[-size:]):
                self._require_alike(first, self._once(part), OTHER_BATCH, _BATCHED)
        return first

    def _require_alike(
        self, first: Snapshot | None, again: Snapshot | None, usual: float, cause: tuple[str, str]
    ) -> None:
        if first is not None and again is not None and difference(first, again, usual, True):
            rounding = self._repeater.rounding(usual)
            _refuse(self._subject, difference(first, again, rounding, loosely=True), cause)

    def _dataset_item(self, is_loaded: bool = False) -> Snapshot | None:
        """Return what a Dataset gives `load` for the first row, or what `load` leaves of that."""
        load = self._pipeline.load
        if load is None or self._pipeline.users_fetch is None:
            return None
        with generators_kept(), contextlib.suppress(Exception):
            item = self._probe.item(self._first[0][0])
            if is_loaded:
                load([item] if self._pipeline.apply.batched else item)
            return snapshot(item)
        return None

    def _has_edited_its_dataset(self) -> bool:
        """Say whether `load` works in place on what a Dataset holds, whose rows are then gone."""
        now = self._dataset_item()
        if self._item is None or now is None or not difference(self._item, now):
            return False
        left = self._dataset_item(is_loaded=True)
        return left is None or difference(now, left) is not None


def _refuse(subject: str, field: str | None, cause: tuple[str, str]) -> None:
    if field is not None:
        row, _, inside = field.removeprefix("sample[").partition("]")
        raise ValueError(
            f"{subject} gave another sample for row {row} {cause[0]}: sample{inside} differs. "
            f"{cause[1]} {_ADVICE}"
        )


@contextlib.contextmanager
def _as_if_met_first(grown: list[tuple[_Table, int]]) -> Iterator[None]:
    """Leave each table only the last of its new entries. A memo gives the same without the rest."""
    whole = [table.copy() for table, _ in grown]
    for table, was in grown:
        for key in list(table)[was:-1] if isinstance(table, dict) else [slice(was, -1)]:
            del table[key]
    try:
        yield
    finally:
        for (table, _), entries in zip(grown, whole, strict=True):
            table.clear()
            refill = table.update if isinstance(table, dict) else table.extend
            refill(entries)


def _is_numbering(table: _Table) -> bool:
    """Say whether it looks like labels and their numbers, or a list of labels."""
    members, kind = (table, str) if isinstance(table, list) else (list(table.values()), int)
    return set(map(type, members)) == {kind} and len(set(members)) == len(members)


def _lowest(rows: Index, count: int) -> list[int]:
    lowest = rows if len(rows) <= count else np.partition(rows, count)[:count]
    return sorted(set(lowest.tolist()))


def _callers() -> list[tuple[str, int]]:
    """Return the user's lines that have led to this package."""
    lines: list[tuple[str, int]] = []
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if str(frame.f_globals.get("__name__")).startswith("partition."):
            lines.clear()
        elif "-packages" not in path:
            lines.append((os.path.basename(path), line))
    return lines[:3]
