"""LoaderState: how far an epoch has come, in a form that any rank of any world can go on from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from partition._order.sharding import Exchange, History, Sharding

VERSION = 1
Json = dict[str, Any]


class Consumed(NamedTuple):
    """A stretch of an epoch: each of `world_size` ranks consumed `samples` samples."""

    world_size: int
    samples: int


@dataclass(frozen=True)
class LoaderState:
    epoch: int  # the one to run next
    history: History
    consumed: tuple[Consumed, ...] = ()
    mixed: bool = False  # whether each rank shuffles its fold
    follows_end: bool = False  # saved after the last batch of the epoch before
    seed: int | None = None  # of the order, if it is not the fold's
    ascending: bool = False  # whether each rank goes by the source's order, and not the sampler's

    def seed_over(self, sharding: Sharding) -> int:
        return sharding.seed if self.seed is None else self.seed

    @property
    def following(self) -> LoaderState:
        """The start of the next epoch, once this one has ended."""
        return LoaderState(self.epoch + 1, self.history, follows_end=True, seed=self.seed)

    def dealt_by(self, sharding: Sharding) -> LoaderState:
        """Return it for a world that deals its own folds, unless trades must be replayed."""
        if len(self.history) > 1:
            return self
        return replace(self, history=sharding.start(self.history[0].epoch))

    def after(self, world_size: int, samples: int) -> LoaderState:
        """Return the state once each rank has consumed that many more."""
        earlier, done = self.split(world_size)
        consumed = *earlier, Consumed(world_size, done + samples)
        return replace(self, consumed=consumed, follows_end=False) if samples else self

    def split(self, world_size: int) -> tuple[tuple[Consumed, ...], int]:
        """Return the stretches before this world took over, and the samples since."""
        if self.consumed and self.consumed[-1].world_size == world_size:
            return self.consumed[:-1], self.consumed[-1].samples
        return self.consumed, 0

    def to_json(self, identity: Mapping[str, object]) -> Json:
        """Return plain JSON values. Trades in consecutive epochs are written as one run."""
        runs: list[list[Any]] = []
        for epoch, fraction, world_size in self.history:
            if runs and runs[-1][1:] == [epoch - 1, fraction, world_size]:
                runs[-1][1] = epoch
            else:
                runs.append([epoch, epoch, fraction, world_size])
        state = {
            "version": VERSION,
            "epoch": self.epoch,
            "follows_end": self.follows_end,
            "legs": [list(leg) for leg in self.consumed],
            "mixed": self.mixed,
            "route": runs,
            "data": dict(identity),
        }
        if self.seed is not None:
            state["seed"] = self.seed
        if self.ascending:
            state["ascending"] = True
        return state

    @classmethod
    def from_json(cls, state: Mapping[str, Any], identity: Mapping[str, object]) -> LoaderState:
        """Read a state, refusing one that was saved for other rows."""
        with read_state(state, identity):
            history = tuple(
                Exchange(epoch, fraction, world_size)
                for first, last, fraction, world_size in state["route"]
                for epoch in range(first, last + 1)
            )
            legs = tuple(Consumed(*leg) for leg in state["legs"])
            if not history or any(leg.world_size < 1 or leg.samples < 0 for leg in legs):
                raise TypeError("impossible counts")
            found = cls(state["epoch"], history, legs, state["mixed"], state["follows_end"])
        return replace(found, seed=state.get("seed"), ascending=state.get("ascending", False))


@contextmanager
def read_state(state: Mapping[str, Any], identity: Mapping[str, Any]) -> Iterator[None]:
    """Refuse a state of other rows or another order, and one whose parts are not as expected."""
    try:
        if state["version"] != VERSION:
            raise ValueError(
                f"The loader state has version {state['version']!r}, and this release reads "
                f"version {VERSION}. Upgrade torch-partition."
            )
        _require_same(state["data"], identity)
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"This is not a loader state ({error!r}). Pass what state_dict() returned."
        ) from None


def _require_same(saved: Mapping[str, object], identity: Mapping[str, object]) -> None:
    # A fact that a state lacks is None, so that a release can add one.
    for name in dict.fromkeys(["sampler", *identity, *saved]):
        theirs, ours = saved.get(name), identity.get(name)
        if theirs != ours and not (name == "source" and None in (theirs, ours)):
            escape = " If only the file's form changed, set state['data']['source'] = None."
            raise ValueError(
                f"The loader state was saved with {name} {theirs!r}, but this dataset has "
                f"{ours!r}. Build it as before, or start without the state."
                + (escape if name == "source" else "")
            )
