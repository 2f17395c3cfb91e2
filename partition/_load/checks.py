"""Check what we assume about `load`: that a sample depends on its row alone.

    before the load    the first rows, twice: is it random?
    after it           those again: has it changed with what it has seen?
                       rows from all over, twice: is it random for some?
    among the ranks    those same rows: do all get the same numbers?

Only the first rows go before, and in their order, since a load that numbers labels as it meets them
must meet them as in a plain loop. Rows that all ranks loaded first would agree whatever it did.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist

from partition._comm.collective import Collective
from partition._load.pipeline import Parcels, Pipeline
from partition._load.probe import Probe
from partition._memo.sameness import Repeater, Snapshot, difference, reachable, snapshot, spreads_of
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
_SECONDS, _SHARE = 1.0, 0.02  # of the load's time, after which further rows are left out
_FIELDS, _VALUES = 16, 64  # of a sample, in what ranks compare

Outline = dict[str, dict[str, list[Any]]]  # by row and field, as JSON holds it
_ADVICE = (
    "Move augmentation to transform=, or wrap a Dataset that augments in CachedDataset instead. "
    "To keep the first draw on purpose, pass freeze=True."
)


class LoadChecks:
    """One rank's checks. They raise ValueError, and ignore a row that simply fails to load."""

    def __init__(self, is_on: bool) -> None:
        self.outline: Outline = {}
        self._is_on = is_on

    def of(self, parcels: Parcels, pipeline: Pipeline, rows: Index, sharding: Sharding) -> Parcels:
        with self.around(pipeline, rows, sharding):
            yield from parcels

    @contextlib.contextmanager
    def around(self, pipeline: Pipeline, rows: Index, sharding: Sharding) -> Iterator[None]:
        """Check before and after the load of these rows."""
        if not (self._is_on and len(rows) and (pipeline.load or pipeline.users_fetch)):
            yield
            return
        kind = _BatchChecks if pipeline.apply.batched else _RowChecks
        checks = kind(pipeline, rows, sharding)
        checks.before()
        yield
        self.outline = checks.after()

    def compare(self, ranks: Collective, world: World, name: str) -> None:
        """Compare with another rank. Unless they load together, neither waits for the other."""
        if world.size == 1 or not are_on() or not (self.outline or ranks.size > 1):
            return
        own = json.dumps([world.rank, self.outline])
        if ranks.size > 1:
            first = ranks.all_gather("" if ranks.rank else own)[0]
        else:
            first = _first_posted(world, name, own)
        rank, theirs = json.loads(first)
        for row in self.outline.keys() & theirs.keys():
            one, other = _from_outlines(self.outline[row], theirs[row])
            if field := difference(one, other, True, spreads_of([one, other])):
                raise ValueError(
                    f"Ranks {rank} and {world.rank} get different samples for row {row}: {field} "
                    "differs. So load depends on the rank, or keeps a state that changes, as when "
                    "it numbers labels as it meets them. Fix the numbers beforehand, from all of "
                    f"the rows. {_ADVICE}"
                )


class _Checks:
    def __init__(self, pipeline: Pipeline, rows: Index) -> None:
        self._pipeline = pipeline
        self._rows = rows
        self._probe = Probe(pipeline)
        data = pipeline.source.data if self._probe.fetch else None
        self._code = pipeline.apply.load, data
        self._repeater = Repeater(*self._code)
        self._subject = "load" if pipeline.apply.load else f"The {type(data).__name__}"
        self._start = time.monotonic()
        self._deadline = self._start + _SECONDS

    def _read(self, rows: list[int]) -> None:
        if isinstance(self._pipeline.source, FilesSource):  # one pass over an archive serves both
            self._pipeline.source.expect(np.union1d(self._rows, rows))
        self._probe.read(rows)

    def _in_time(self, rows: Sequence[int]) -> Iterator[int]:
        """Yield the first row, and the others unless `load` is slow."""
        for place, row in enumerate(rows):
            if not place or time.monotonic() < self._deadline:
                yield row

    def _resume(self) -> None:
        now = time.monotonic()
        self._deadline = now + max(_SECONDS, _SHARE * (now - self._start))

    def _once(self, call: Callable[[], Any]) -> Snapshot | None:
        try:
            return self._repeater.run(call)
        except Exception:
            return None

    def _twice(self, call: Callable[[], Any], where: str) -> Snapshot | None:
        first = self._once(call)
        if first is not None:
            self._repeat(call, first, where)
        return first

    def _repeat(self, call: Callable[[], Any], first: Snapshot, where: str) -> None:
        try:
            field = self._repeater.difference(call, first)
        except Exception as error:
            if self._once(call) is not None:
                return  # as a network may fail now and then
            raise ValueError(
                f"{self._subject} worked for {where} once, and then raised {error!r}. So it keeps "
                "a state that changes, and cannot be checked. If it is right, pass freeze=True."
            ) from error
        if field is not None:
            raise ValueError(
                f"{self._subject} gave another sample for {where} the second time: {field} "
                "differs. It is random, or keeps a state that changes, and one draw would be used "
                f"in every epoch. {_ADVICE}"
            )

    def _require_same(self, row: int, first: Snapshot | None, again: Snapshot | None) -> None:
        if first is None or again is None:
            return
        if field := difference(first, again, True, spreads_of([first, again])):
            raise ValueError(
                f"{self._subject} gave another sample for row {row} after other rows: {field} "
                "differs. It keeps a state that changes, such as a running mean, or labels that "
                f"are numbered as they are met. Work that out beforehand. {_ADVICE}"
            )


class _RowChecks(_Checks):
    def __init__(self, pipeline: Pipeline, rows: Index, sharding: Sharding) -> None:
        super().__init__(pipeline, rows)
        self._first = _lowest(rows, _FIRST)
        self._common = _spread(sharding, sharding.count, _SPREAD)
        self._read(self._first + self._common)
        self._samples: dict[int, Snapshot | None] = {}
        self._sharding = sharding
        held = reachable(self._code) if sharding.world_size > 1 else ()
        self._tables = [(each, len(each)) for each in held if isinstance(each, dict | list)]
        self._outline: Outline = {}
        self._item: Snapshot | None = None
        self._seeds_itself = False
        self._states: list[object] = []

    def _call(self, row: int) -> Callable[[], Any]:
        return partial(self._probe.sample, row)

    def before(self) -> None:
        if self._pipeline.workers:
            # Each worker has a state of its own, so two meet the same rows in opposite orders.
            forwards = self._probe.where_load_runs(self._in_first_worker)
            self._outline = self._probe.where_load_runs(partial(self._in_second_worker, forwards))
        else:
            self._check_first()
            self._seeds_itself = bool(self._repeater.moved)
            self._states = self._repeater.states()
            if self._probe.fetch and self._pipeline.apply.load:
                self._item = self._once(partial(self._probe.item, self._first[0]))

    def _check_first(self) -> None:
        for row in self._in_time(self._first):
            self._samples[row] = self._twice(self._call(row), f"row {row}")

    def _in_first_worker(self) -> dict[int, Snapshot | None]:
        self._check_first()
        self._resume()
        samples = {row: self._once(self._call(row)) for row in self._in_time(self._common[::-1])}
        return {row: sample and _portable(sample) for row, sample in samples.items()}

    def _in_second_worker(self, forwards: dict[int, Snapshot | None]) -> Outline:
        for row in reversed(forwards):
            again = self._once(self._call(row))
            if again is not None and self._repeater.moved:
                self._repeat(self._call(row), again, f"row {row}")
            self._require_same(row, forwards[row], again and _portable(again))
        return _outline(forwards)

    def after(self) -> Outline:
        if self._pipeline.workers:
            return self._outline
        has_drawn = self._repeater.states() != self._states and not self._seeds_itself
        self._resume()
        if has_drawn:
            self._find_random_rows()
        if self._has_edited_its_dataset():
            return {}
        for row in self._in_time(list(self._samples)[:_AGAIN]):
            self._require_same(row, self._samples[row], self._once(self._call(row)))
        rows = self._in_time(self._common)
        outline = _outline({row: self._twice(self._call(row), f"row {row}") for row in rows})
        if any(len(each) > length and _is_numbering(each) for each, length in self._tables):
            return self._labels() | outline
        return outline

    def _labels(self) -> Outline:
        """Return the short fields of many rows, since ranks may differ in only a few labels."""
        rows = _spread(self._sharding, self._sharding.count, _SUSPECTS)
        rows = [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]
        self._read_more(rows)
        outlines = (_outline({row: self._once(self._call(row))}) for row in self._in_time(rows))
        return {
            row: {path: values for path, values in fields.items() if len(values) < _VALUES}
            for outline in outlines
            for row, fields in outline.items()
        }

    def _read_more(self, rows: list[int]) -> None:
        self._probe.read([row for row in rows if row not in self._first + self._common])

    def _find_random_rows(self) -> None:
        places = np.random.default_rng(0).choice(len(self._rows), _SUSPECTS)
        rows = list(dict.fromkeys(self._rows[places].tolist()))
        self._read_more(rows)
        for row in self._in_time(rows):
            first = self._once(self._call(row))
            if first is not None and self._repeater.moved:
                self._repeat(self._call(row), first, f"row {row}")

    def _has_edited_its_dataset(self) -> bool:
        """Say whether `load` works in place on what a Dataset holds, whose rows are then gone."""
        if self._item is None:
            return False
        row = self._first[0]
        now = self._once(partial(self._probe.item, row))
        if now is None or not difference(self._item, now):
            return False
        with generators_kept(), contextlib.suppress(Exception):
            item = self._probe.item(row)
            self._probe.apply(item)
            return difference(now, snapshot(item)) is not None
        return True


class _BatchChecks(_Checks):
    def __init__(self, pipeline: Pipeline, rows: Index, sharding: Sharding) -> None:
        super().__init__(pipeline, rows)
        is_file = isinstance(pipeline.source, TableSource)
        self._first = _lowest(rows, _FIRST_BATCH)
        count = min(sharding.count, _NEAR) if is_file else sharding.count
        self._common = _spread(sharding, count, _SPREAD_BATCH)[::-1]
        self._read(self._first + self._common)
        self._samples: list[Snapshot] | None = None

    def before(self) -> None:
        self._samples = self._probe.where_load_runs(partial(self._check, self._first))

    def after(self) -> Outline:
        return self._probe.where_load_runs(self._after)

    def _after(self) -> Outline:
        samples = self._check(self._common)
        if self._pipeline.apply.flatten:
            return {}
        again = self._batch(self._first) or []
        for row, first, second in zip(self._first, self._samples or [], again, strict=False):
            self._require_same(row, first, second)
        by_row = list(zip(self._common, samples or [], strict=False))
        return _outline(dict(by_row[:: -_SPREAD_BATCH // _SPREAD]))

    def _batch(self, rows: list[int]) -> list[Snapshot] | None:
        with generators_kept(), contextlib.suppress(Exception):
            return [_portable(snapshot(sample)) for sample in self._probe.batch(rows)]
        return None

    def _check(self, rows: list[int]) -> list[Snapshot] | None:
        """Return the rows' samples, which must not depend on which rows share their call."""
        where = f"the {len(rows)} rows from row {rows[0]} on"
        self._twice(partial(self._probe.batch, rows), where)
        whole = None if self._pipeline.apply.flatten else self._batch(rows)  # it may join rows
        if whole is None:
            return None
        spreads = spreads_of(whole)
        for part in (slice(0, 2), slice(-2, None)) if len(rows) > 2 else (slice(1, 2),):
            apart = self._batch(rows[part]) or []
            for row, one, other in zip(rows[part], whole[part], apart, strict=False):
                if field := difference(one, other, True, spreads):
                    raise ValueError(
                        f"With batched=True, load gave another sample for row {row} beside other "
                        f"rows: {field} differs. Work out means and the like beforehand, from all "
                        f"of the rows, and leave padding to the loader. {_ADVICE}"
                    )
        return whole


def _is_numbering(table: dict[Any, Any] | list[Any]) -> bool:
    """Say whether it looks like labels and their numbers, or a list of labels."""
    if isinstance(table, list):
        return set(map(type, table)) == {str} and len(set(table)) == len(table)
    numbers = list(table.values())
    return set(map(type, numbers)) == {int} and len(set(numbers)) == len(numbers)


def _lowest(rows: Index, count: int) -> list[int]:
    lowest = rows if len(rows) <= count else np.partition(rows, count)[:count]
    return sorted(set(lowest.tolist()))


def _spread(sharding: Sharding, among: int, count: int) -> list[int]:
    """Return rows that all ranks choose alike, from the last, whose label is met latest."""
    items = np.linspace(among - 1, 0, min(count, among)).astype(np.int64)
    return list(dict.fromkeys(sharding.row_numbers(items).tolist()))


def _portable(sample: Snapshot) -> Snapshot:
    return Snapshot(sample.fields, sample.kinds)


def _outline(samples: dict[int, Snapshot | None]) -> Outline:
    """Return the samples' numbers, in brief. Texts may hold paths, which differ by machine."""
    return {str(row): dict(_numbers(sample)) for row, sample in samples.items() if sample}


def _numbers(sample: Snapshot) -> Iterator[tuple[str, list[Any]]]:
    arrays = {path: np.ravel(held) for path, held in sample.fields.items() if _is_numeric(held)}
    for path in sorted(arrays, key=lambda path: (arrays[path].dtype.kind == "f", path))[:_FIELDS]:
        values = arrays[path]
        if len(values) > _VALUES:
            parts = np.array_split(np.nan_to_num(values.astype(np.float64)), _VALUES)
            values = np.array([part.mean() for part in parts])
        yield path, values.tolist()


def _is_numeric(value: object) -> bool:
    return np.asarray(value).dtype.kind in "biuf" if isinstance(value, int | np.ndarray) else False


def _from_outlines(*samples: dict[str, list[Any]]) -> list[Snapshot]:
    kinds = {path: "array" for path in samples[0] if path in samples[1]}
    return [Snapshot({path: np.array(each[path]) for path in kinds}, kinds) for each in samples]


_posted: dict[str, int] = {}


def _first_posted(world: World, name: str, own: str) -> str:
    """Return what the first rank to have built this dataset left in the process group's store."""
    group = (world.group or dist.group.WORLD) if group_is_up() else None
    if group is None or (dist.get_rank(group), group.size()) != (world.rank, world.size):
        return own
    # One rank may build datasets that the others do not, so each line of code counts its own.
    facts = name, _callers(), dist.get_process_group_ranks(group)
    key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
    _posted[key] = _posted.get(key, 0) + 1
    start = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store outlives a restart
    try:
        store = dist.distributed_c10d._get_default_store()
        return store.compare_set(f"partition/load/{start}/{key}/{_posted[key]}", "", own).decode()
    except RuntimeError:  # rank 0 has left, and its store with it
        return own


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
