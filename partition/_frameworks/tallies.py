"""What a rank has counted of its passes, and what two such counts prove. This is pure.

A rank may be any distance behind another, and may look at a few batches alone. So a whole pass is
missing on a rank only if that has not even begun it, and has provably come further.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

_EVERY_RANK = (
    "Run it on every rank and gather() the results. To go through all rows on one rank, build that "
    "dataset with fold=partition(source, rank=0, world_size=1, shuffle=False), or over a whole "
    "dataset pass sampler=range(len(dataset))."
)


@dataclass
class Passes:
    """One rank's passes over one dataset."""

    facts: dict[str, Any]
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


def _unshared(one: Tally, other: Tally, in_step: bool) -> list[dict[str, Any]]:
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
