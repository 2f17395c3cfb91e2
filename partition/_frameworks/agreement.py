"""Ranks compare their passes through the process group's store, and none waits for another.

Now and then a rank posts its tally, and reads those of its two neighbours. Whichever of two ranks
posts later sees both tallies, and raises if they conflict.

A rank may be any distance behind another, and may look at a few batches alone. So a whole pass is
missing on a rank only if that has not even begun it, and has provably come further.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import socket
import sys
import weakref
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch.distributed as dist

from partition._order.fold import FoldSpec
from partition._order.held import are_on
from partition._order.world import World, group_is_up

_LONGEST_GAP = 1000  # batches between two comparisons
_MOST_DATASETS = 256  # a program that makes more has been compared long enough
_EVERY_RANK = (
    "Run it on every rank and gather() the results. To go through all rows on one rank, build that "
    "dataset with fold=partition(source, rank=0, world_size=1, shuffle=False), or over a whole "
    "dataset pass sampler=range(len(dataset))."
)


@dataclass
class Passes:
    """One rank's passes over one dataset."""

    facts: dict[str, object]
    begun: int = 0
    whole: int = 0
    epoch: int | None = None  # the highest that was begun
    others_before: int = 0  # passes over other data that were begun when the first was whole


@dataclass
class Tally:
    rank: int
    passes: dict[str, Passes] = field(default_factory=dict)  # by a digest of their facts
    current: str = ""
    # The numbers of the batch and of the last collective call, if the pass has seen such a call.
    # Two ranks with the same step are at the same point of the program.
    step: list[int] | None = None
    has_exited: bool = False

    def of(self, name: str) -> Passes:
        return self.passes.get(name) or Passes({})

    def others(self, name: str, count: str) -> int:
        return sum(getattr(passes, count) for key, passes in self.passes.items() if key != name)


def conflict(ours: Tally, theirs: Tally, size: int) -> str | None:
    """Return why two of `size` ranks cannot be running one program over one set of rows."""
    first, second = sorted((ours, theirs), key=lambda tally: tally.rank)
    in_step = first.step is not None and first.step == second.step
    if message := _other_data(first, second, in_step):
        return message
    in_step = in_step and first.current == second.current
    return (
        _other_epoch(first, second, in_step)
        or _other_epoch(second, first, in_step)
        or _alone(first, second, in_step, size)
        or _alone(second, first, in_step, size)
    )


def _unshared(one: Tally, other: Tally, in_step: bool) -> list[dict[str, object]]:
    """Return the facts of what one rank has gone through, and the other has never begun."""
    return [
        passes.facts
        for name, passes in one.passes.items()
        if name not in other.passes and (passes.whole or (in_step and name == one.current))
    ]


def _other_data(one: Tally, other: Tally, in_step: bool) -> str | None:
    own, others = _unshared(one, other, in_step), _unshared(other, one, in_step)
    if not own or not others:
        return None
    mine, theirs = own[0], others[0]
    name = next(key for key in [*mine, *theirs] if mine.get(key) != theirs.get(key))
    if name not in ("row count", "source", "content"):
        return (
            f"The ranks disagree about the {name} of a dataset or loader: rank {one.rank} has "
            f"{mine.get(name)!r} and rank {other.rank} has {theirs.get(name)!r}. Some rows would "
            "be visited twice and others never. Give every rank the same arguments."
        )
    counts = mine.get("row count"), theirs.get("row count")
    difference = "{} and {} rows".format(*counts) if name == "row count" else "other rows or orders"
    return (
        f"Ranks {one.rank} and {other.rank} have split different sources ({difference}), so some "
        "rows would be visited twice and others never. Give every rank the same, whole source: "
        "sort what os.listdir, glob or a set gives, seed any shuffle alike, and do not cut it to "
        "one rank's rows first. If only rounding differs, set PARTITION_GUARDS=0."
    )


def _other_epoch(one: Tally, other: Tally, in_step: bool) -> str | None:
    own, others = one.of(one.current), other.of(one.current)
    if own.epoch is None or others.epoch is None or own.epoch <= others.epoch:
        return None
    is_level = own.begun == own.whole == others.begun == others.whole
    if not (is_level or in_step):
        return None
    return (
        f"The ranks disagree about the epoch: rank {one.rank} is in epoch {own.epoch}, and rank "
        f"{other.rank} in epoch {others.epoch}. Call set_epoch with the same number on every rank, "
        "and let no rank finish a pass alone: without set_epoch, that begins its next epoch."
    )


def _alone(one: Tally, other: Tally, in_step: bool, size: int) -> str | None:
    for name, own in one.passes.items():
        begun = other.of(name).begun
        is_further = not begun and other.others(name, "whole") > own.others_before
        if own.whole > begun and (in_step or other.has_exited or is_further):
            return (
                f"Rank {one.rank} made a whole pass alone, which rank {other.rank} left out, so it "
                f"saw only its 1/{size} of the {own.facts.get('row count')} rows. {_EVERY_RANK}"
            )
    return None


class _Comparison:
    """This rank's part in the comparisons of one process group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = weakref.ref(group)
        self.tally = Tally(dist.get_rank(group))
        self.exempt: set[str] = set()  # data of which this process goes through other ranks' folds
        self.ranks = dist.get_process_group_ranks(group)
        self._prefix: str | None = None
        self._process = os.getpid()
        self._has_ended = False
        # Any other store would stay open in the way of the next init_process_group.
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._lasting = dist.distributed_c10d._get_default_store() if is_torchruns else None

    def collectives(self) -> int:
        """Return how many calls the group has made, or 0 if its backend does not count them."""
        try:
            return int(self.group()._get_sequence_number_for_group())  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):
            return 0

    def compare(self) -> None:
        is_many = len(self.tally.passes) > _MOST_DATASETS
        if self._has_ended or is_many or os.getpid() != self._process:
            return
        try:
            tallies = self._swap()
        except (OSError, RuntimeError):  # rank 0 has left, and its store with it
            tallies, self._has_ended = [], True
        for theirs in tallies:
            if message := conflict(self.tally, theirs, len(self.ranks)):
                self._has_ended = True
                raise RuntimeError(message)

    def _swap(self) -> list[Tally]:
        store = self._store()
        rank, size = self.tally.rank, len(self.ranks)
        if store is None:
            return []
        if self._prefix is None:  # torchrun's store outlives a restart
            members = f"partition/passes/{_digest(self.ranks)}"
            self._prefix = f"{members}/{store.add(f'{members}/starts/{rank}', 1)}"
        store.set(f"{self._prefix}/{rank}", json.dumps(asdict(self.tally)))
        neighbours = sorted({(rank - 1) % size, (rank + 1) % size})
        # Unlike get, compare_set does not wait for a key.
        posted = (store.compare_set(f"{self._prefix}/{each}", "", "") for each in neighbours)
        return [_parsed(text) for text in posted if text]

    def _store(self) -> Any:
        if self._lasting is not None or not group_is_up():
            return self._lasting
        store = dist.distributed_c10d._get_default_store()
        inner: Any = store
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        if hasattr(inner, "port") and self.tally.step is None:
            # Rank 0 may be done, and torch prints a C++ stack on finding its store gone.
            socket.create_connection((inner.host, inner.port), 5).close()
        return store

    def exit(self) -> None:
        if self._lasting is not None and not hasattr(sys, "last_value"):  # or it has failed anyway
            self.tally.step, self.tally.has_exited = None, True
            self.compare()


_COMPARISONS: list[_Comparison] = []


def join(world: World) -> _Comparison | None:
    """Return the comparison among the world's ranks, if they are those of a process group."""
    if world.size == 1 or not are_on():
        return None
    if not group_is_up():
        ended = (each for each in _COMPARISONS if len(each.ranks) == world.size)
        return None if world.is_chosen else next(ended, None)
    group = world.group or dist.group.WORLD
    if group is None or group.size() != world.size:
        return None
    known = next((each for each in _COMPARISONS if each.group() is group), None)
    if known is None:
        _COMPARISONS[:] = [each for each in _COMPARISONS if each.group() is not None]
        _COMPARISONS.append(known := _Comparison(group))
    return known


@atexit.register
def _exit() -> None:
    for comparison in _COMPARISONS:
        comparison.exit()


class Check:
    """Follows one pass."""

    def __init__(self, comparison: _Comparison | None, name: str) -> None:
        self._comparison = comparison
        self._name = name
        self._collectives = comparison.collectives() if comparison else 0
        self._batches = 0
        self._due = 2 if comparison else -1

    def poll(self) -> None:
        """Call before each batch but the last is handed out."""
        self._batches += 1
        if self._batches == self._due:
            self._due += min(3 * self._due, _LONGEST_GAP)
            self._compare(is_whole=False)

    def finish(self) -> None:
        """Call before the last batch is handed out, and again when asked for one more."""
        if not self._batches:  # so far it may be a look at the only batch
            self._batches = 1
            return
        self._compare(is_whole=True)
        self._comparison = None

    def _compare(self, is_whole: bool) -> None:
        if (comparison := self._comparison) is None:
            return
        tally, collectives = comparison.tally, comparison.collectives()
        tally.current = self._name
        tally.step = [self._batches, collectives] if collectives > self._collectives else None
        if is_whole:
            passes = tally.of(self._name)
            passes.whole += 1
            if passes.whole == 1:
                passes.others_before = tally.others(self._name, "begun")
        if is_whole or tally.step:
            comparison.compare()


def begin(world: World, facts: Mapping[str, object], epoch: int | None) -> Check:
    """Count a pass. All ranks must have its `facts`, and its `epoch` unless that is None."""
    comparison = join(world)
    if comparison is None:
        return Check(None, "")
    name = _digest(facts)
    if world.rank != comparison.tally.rank or name in comparison.exempt:
        comparison.exempt.add(name)
        comparison.tally.passes.pop(name, None)
        return Check(None, "")
    passes = comparison.tally.passes.setdefault(name, Passes(dict(facts)))
    passes.begun += 1
    if epoch is not None:
        passes.epoch = epoch if passes.epoch is None else max(epoch, passes.epoch)
    return Check(comparison, name)


def begin_over(spec: FoldSpec) -> Check:
    """Count a pass over a fold that no epoch bears on."""
    return begin(spec.world, {**spec.sharding.identity, "content": spec.content}, None)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _parsed(text: bytes) -> Tally:
    fields = json.loads(text)
    fields["passes"] = {name: Passes(**passes) for name, passes in fields["passes"].items()}
    return Tally(**fields)
