"""Ranks compare their passes, and none waits for another.

Now and then, and as it exits, a rank posts its tally and reads its neighbours'. Whichever of two
ranks posts later sees both tallies, and raises if they conflict.

A rank may be any distance behind another, and may look at a few batches alone. So a whole pass is
missing on a rank only if that has not even begun it, and has provably come further.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

import torch.distributed as dist

from partition._frameworks.guards import callers
from partition._frameworks.lightning import modules
from partition._order.content import SAME_SOURCE
from partition._order.cursors import LOOK
from partition._order.fold import FoldSpec
from partition._order.held import are_on
from partition._order.world import World, calls_made, group_is_up
from partition._peers import bulletin
from partition._peers.bulletin import Bulletin, Note

SPLIT = "content that a sampler splits"  # the fact of a dataset that may be a fold in disguise
_STOPS_AT_LENGTH = (*modules("utilities.combined_loader"), "partition.integrations._evaluation")
_LONGEST_GAP = 1000  # batches between two comparisons
_MOST_DATASETS = 256  # a program that makes more has been compared long enough
_EVERY_RANK = (
    "Run it on every rank and gather() the results. To go through all rows on one rank, build that "
    "dataset with fold=partition(source, rank=0, world_size=1, shuffle=False), or over a whole "
    f"dataset pass sampler=range(len(dataset)). To look at up to {LOOK} batches, use "
    "islice(loader, min(n, len(loader)))."
)


@dataclass
class Passes:
    """One rank's passes over one dataset."""

    facts: dict[str, object]
    begun: int = 0
    whole: int = 0
    epoch: int | None = None  # the highest that was begun
    others_before: int = 0  # passes over other data that were begun when the first was whole
    # How many collective calls had been made when the last pass began, and the last whole one.
    begun_at: float = 0
    whole_at: float = 0

    def has_one_more(self, other: Passes) -> bool:
        """Whether a whole pass has no counterpart, for which a look might be mistaken."""
        is_later = self.whole_at > other.begun_at and self.begun > other.begun
        return self.whole > other.begun or (is_later and self.whole > other.whole)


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
    if SPLIT in mine and SPLIT in theirs:
        return (
            f"A sampler is splitting a dataset that holds other rows on rank {one.rank} than on "
            f"rank {other.rank}, and is as long as a fold, so most rows would never be visited. "
            "Keep the fold in the dataset, as self.fold, and use FoldLoader(dataset)."
        )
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
        f"rows would be visited twice and others never. {SAME_SOURCE}"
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
        is_missed = own.has_one_more(other.of(name)) and SPLIT not in own.facts
        if is_missed and (in_step or other.has_exited or is_further):
            return (
                f"Rank {one.rank} made a whole pass alone, which rank {other.rank} left out, so it "
                f"saw only its 1/{size} of the {own.facts.get('row count')} rows. {_EVERY_RANK}"
            )
    return None


class _Comparison:
    """This rank's part in the comparisons among some ranks of the job."""

    def __init__(self, notes: Bulletin, members: tuple[int, ...]) -> None:
        self.tally = Tally(members.index(notes.rank))
        self.exempt: set[str] = set()  # data of which this process goes through other ranks' folds
        self._notes = notes
        self._members = members
        self._topic = f"passes/{_digest(members)}"
        self._has_ended = False
        notes.at_exit(self._exit)

    def compare(self) -> None:
        self._compare(partial(self._notes.swap, are_in_step=self.tally.step is not None))

    def _exit(self) -> None:
        self.tally.step = None
        self.tally.has_exited = True
        self._compare(self._notes.swap_last)

    def _compare(self, swap: Callable[[str, Note, tuple[int, ...]], list[Note]]) -> None:
        if self._has_ended or len(self.tally.passes) > _MOST_DATASETS:
            return
        for theirs in swap(self._topic, _posted(self.tally), self._members):
            if message := conflict(self.tally, _parsed(theirs), len(self._members)):
                self._has_ended = True
                raise RuntimeError(message)


@lru_cache(maxsize=1)
def _comparisons(notes: Bulletin) -> dict[tuple[int, ...], _Comparison]:
    """Return a job's, by their members. A rank that never makes a pass has its part in one too."""
    everyone = tuple(range(notes.size))
    return {everyone: _Comparison(notes, everyone)}


def join_job() -> None:
    if are_on() and (notes := bulletin.current()) is not None:
        _comparisons(notes)


def join(world: World) -> _Comparison | None:
    """Return the comparison among the world's ranks, if they are those of a process group."""
    notes = bulletin.current() if world.size > 1 and are_on() else None
    if notes is None or (world.is_chosen and not notes.is_up):
        return None
    groups = dist.distributed_c10d._world.pg_group_ranks  # without those that have ended
    members = tuple(range(notes.size) if world.group is None else groups.get(world.group, ()))
    if len(members) != world.size:
        return None
    known = _comparisons(notes)
    if members not in known:
        known[members] = _Comparison(notes, members)
    return known[members]


class Check:
    """Follows one pass."""

    def __init__(self, comparison: _Comparison | None, name: str, world: World | None = None):
        self._comparison = comparison
        self._name = name
        self._group = world.group if world else None
        self._collectives = calls_made(self._group) if comparison else 0
        self._begun_at = comparison.tally.of(name).begun_at if comparison else 0
        self._batches = 0
        self._may_be_a_look = False
        self._due = 2 if comparison else -1

    def poll(self) -> None:
        """Call before each batch but the last is handed out."""
        self._batches += 1
        if self._batches == self._due:
            self._due += min(3 * self._due, _LONGEST_GAP)
            self._compare(is_whole=False)

    def finish(self) -> None:
        """Call before the last batch is handed out, and again when asked for one more."""
        if self._batches < LOOK and not (self._may_be_a_look or any(callers(*_STOPS_AT_LENGTH))):
            self._may_be_a_look = True
            self.poll()
            return
        self._compare(is_whole=True)
        self._comparison = None

    def _compare(self, is_whole: bool) -> None:
        if (comparison := self._comparison) is None:
            return
        tally, collectives = comparison.tally, calls_made(self._group)
        tally.current = self._name
        tally.step = [self._batches, collectives] if collectives > self._collectives else None
        if is_whole:
            passes = tally.of(self._name)
            passes.whole += 1
            passes.whole_at = self._begun_at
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
    passes.begun_at = calls_made(world.group) if group_is_up() else math.inf
    if epoch is not None:
        passes.epoch = epoch if passes.epoch is None else max(epoch, passes.epoch)
    return Check(comparison, name, world)


def begin_over(spec: FoldSpec) -> Check:
    """Count a pass over a fold that no epoch bears on."""
    return begin(spec.world, {**spec.sharding.identity, "content": spec.content}, None)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _posted(tally: Tally) -> Note:
    return vars(tally) | {"passes": {name: vars(each) for name, each in tally.passes.items()}}


def _parsed(fields: Note) -> Tally:
    fields["passes"] = {name: Passes(**passes) for name, passes in fields["passes"].items()}
    return Tally(**fields)
