"""The cursor over a loader's own orders, which follow from a seed and the epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from partition._order.checks import whole_number
from partition._order.cursors import CUT_SHORT, Batching, Cursor, Pass, RowMap, Run, SeedSource
from partition._order.fold import Fold, rows_of, sampler_positions, spec_of
from partition._order.schedule import Floats, Order, Schedule, WeightedSchedule
from partition._order.sharding import Exchange, History, Sharding
from partition._order.shuffles import Index, index_type
from partition._order.state import Json, LoaderState
from partition._order.tokens import TokenBudget, TokenSchedule
from partition._order.world import World
from partition._system.pages import trim_heap

_TAKEN = 1 << 14  # `take` is the fastest way to index, but first copies its indices as int64


@lru_cache(maxsize=8)
def _cuts(count: int, size: int) -> list[slice]:
    return [slice(at, at + size) for at in range(0, count, size)]


class SchedulePass(Pass):
    steps: int

    def __init__(self, start: LoaderState, order: Order, batching: Batching, fold: Fold) -> None:
        super().__init__(start.epoch)
        size = batching.size
        if not batching.keeps_padding:
            order = order.without_padding()
        if batching.drop_last:
            kept = order.indices[: len(order.indices) // size * size]
            order = order._replace(indices=kept, longest=order.longest // size * size)
        self.start = start
        self.order = order
        self.fold = fold  # that the dataset held
        self.unit = size if order.edges is None else 1  # what a batch adds to a state's count
        self.steps = -(-len(order.indices) // size) if order.edges is None else order.longest
        self.is_counted = True  # a sampler cannot know what has left its loader
        self.has_ended = False

    @property
    def is_finished(self) -> bool:
        return self.received >= self.steps

    @property
    def progress(self) -> int:
        return self.received + sum(count for _, count in self.start.consumed) // self.unit

    def runs(self, rows: int) -> Iterator[Run]:
        indices, edges = self.order.indices, self.order.edges
        if edges is None:
            step = self.unit * max(1, rows // self.unit)
            for at in range(0, len(indices), step):
                part = indices[at : at + step]
                yield Run(part, _cuts(len(part), self.unit), is_even=not len(part) % self.unit)
            return
        step = max(1, rows * self.steps // max(1, len(indices)))
        for at in range(0, self.steps, step):
            own = edges[at : at + step + 1]
            cuts = [slice(*pair) for pair in pairwise((own - own[0]).tolist())]
            yield Run(indices[own[0] : own[-1]], cuts)

    def end(self) -> None:
        if not self.is_finished:
            raise RuntimeError(CUT_SHORT)
        self.has_ended = True

    def cut(self, step: int) -> slice:
        """Return one batch's part of the indices."""
        if self.order.edges is None:
            return slice(step * self.unit, min((step + 1) * self.unit, len(self.order.indices)))
        return slice(*self.order.edges[step : step + 2].tolist())

    def batch(self, step: int) -> Index:
        return self.order.indices[self.cut(step)]

    def padding(self, step: int) -> range:
        """Return where in one batch a row is only repeated."""
        cut, padding = self.cut(step), self.order.padding
        own = padding[(cut.start <= padding) & (padding < cut.stop)] - cut.start
        return range(own[0], own[-1] + 1) if len(own) else range(0)

    def _first(self, steps: int) -> tuple[Index, Index]:
        indices, edges = self.order.indices, self.order.edges
        if edges is None:
            edges = np.minimum(np.arange(steps + 1) * self.unit, len(indices))
        return indices[: edges[steps]], np.diff(edges[: steps + 1])

    def count(self, pending: int = 0) -> int:
        """Return how far it had come that many batches ago, if need be in an equal pass before."""
        if pending:
            return (self.received - pending) % max(1, self.steps) * self.unit
        if self.has_ended:
            return self.order.longest
        return min(self.received * self.unit, self.order.longest)


class ScheduleCursor(Cursor, stored_as="ScheduleCursor"):
    """`by_row` is for a dataset with no fold, whose indices are the rows that are dealt."""

    _packed = (*Cursor._packed, "budget", "batching", "resume", "reached", "_steps", "_positions")
    is_own_order = True
    current: SchedulePass | None = None
    last: SchedulePass | None = None
    resume: LoaderState | None = None
    reached: LoaderState | None = None  # by the pass during which it was pickled
    batching = Batching()  # its loader's
    exchange = 0.0
    seed: int | None = None
    weights: Callable[[ScheduleCursor], Floats] | None = None  # of the places, as they are now
    budget: TokenBudget | None = None
    is_told_epochs = False  # until it is, each finished pass begins the next
    has_asked_seed = has_repeated_end = False
    _steps: tuple[object, int] = None, 0
    _positions: tuple[Fold | None, Index | None] = None, None

    def __init__(self, rows: RowMap, shuffle: bool, epoch: int, by_row: bool = False) -> None:
        self.rows = rows
        self.shuffle = shuffle
        self.epoch = epoch
        self.by_row = by_row
        self.facts: Json = {}  # what else the order follows from

    @property
    def resumes_inside(self) -> bool:
        return self.resume is not None and bool(self.resume.consumed)

    @property
    def _is_shuffled(self) -> bool:
        return self.shuffle or self.exchange > 0

    def suggest_seed(self, source: SeedSource) -> None:
        is_wanted = self.seed is None and self.rows.is_default and self._is_shuffled
        if is_wanted and not self.has_asked_seed:
            self.has_asked_seed = True
            self.seed = source(self.sharding.identity)

    @property
    def _is_sorted(self) -> bool:
        """Whether the dataset made its own fold, so that only `shuffle=True` may shuffle it."""
        return self.rows.is_default and not self.by_row

    @property
    def _dealing(self) -> Sharding:
        """How the rows are dealt under the fold's seed."""
        sharding = spec_of(self.rows.fold).sharding
        return (
            sharding if sharding.shuffle or not self._is_sorted else replace(sharding, shuffle=True)
        )

    @property
    def sharding(self) -> Sharding:
        """How the rows are dealt under the seed of the order."""
        sharding = self._dealing
        if self.seed is None or self.seed == sharding.seed or not self._is_shuffled:
            return sharding
        return replace(sharding, seed=self.seed)

    @property
    def _schedule(self) -> Schedule:
        is_whole = self.rows.is_whole
        # A fixed fold keeps the rows of its own seed.
        sharding = self.sharding if is_whole or self.exchange else self._dealing
        if self.budget is not None:
            return TokenSchedule(sharding, self.world.rank, is_whole, self.budget)
        if self.weights is not None:
            return WeightedSchedule(
                sharding, self.world.rank, is_whole, partial(self.weights, self)
            )
        return Schedule(sharding, self.world.rank, is_whole)

    @property
    def _places(self) -> int:
        fold = self.rows.fold
        return spec_of(fold).sharding.count if self.rows.is_whole else len(fold)

    def indices(self, places: Index | None = None) -> Index:
        """Turn a schedule's places, by default all of them, into the dataset's indices in place."""
        fold = self.rows.fold
        places = np.arange(self._places) if places is None else places
        if self.rows.is_whole:
            return places
        if self._positions[0] is not fold:
            self._positions = fold, rows_of(fold) if self.by_row else sampler_positions(fold)
        if (positions := self._positions[1]) is None:
            return places
        found: Index = places.astype(index_type(fold.total), copy=False)
        for first in range(0, len(places), _TAKEN):
            found[first : first + _TAKEN] = positions.take(places[first : first + _TAKEN])
        return found

    def identity(self) -> Json:
        rows = {"seed": self.rows.seed, "source": self.rows.source}
        return self._dealing.identity | rows | self.facts

    def common_facts(self) -> tuple[World, Json, int | None]:
        """Return which ranks must agree on what for the next pass, and on which epoch if any."""
        spec = spec_of(self.rows.fold)
        facts = self.identity() | {"content": spec.content}
        if not (self.rows.is_whole or self.exchange):
            return self.world, facts | {"fold's epoch": spec.history[-1].epoch}, None
        epoch = self._next_epoch if self._is_shuffled else None
        return self.world, facts | {"order's seed": self.sharding.seed}, epoch

    def steps(self, batching: Batching) -> int:
        if not batching.keeps_padding:
            return self._pass(self._fresh(self._next_epoch), batching).steps
        if self.budget is None:
            length = self._dealing.length(self.world.rank)
            return length // batching.size if batching.drop_last else -(-length // batching.size)
        key = (self._next_epoch, self.seed, self.rows.generation) if self.budget.rows_change else ()
        schedule = self._schedule
        if self._steps[0] != key and isinstance(schedule, TokenSchedule):
            self._steps = key, schedule.steps(self._fresh(self._next_epoch))
        return self._steps[1]

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch)
        if self.counts_from_zero:
            if self.resume is not None:
                self.offset = self.resume.epoch - epoch
            epoch += self.offset
        self.epoch = epoch
        self.is_told_epochs = True
        self.current = self.reached = None
        self.has_repeated_end = False
        if not self._repeats_end:
            self._settle()
        if self.exchange:
            self.rows.connect()

    @property
    def _next_epoch(self) -> int:
        if self.current is not None:
            is_over = self.current.is_finished
        else:
            is_over = self.reached is not None and self.reached.follows_end
        return self.epoch + (is_over and not self.is_told_epochs)

    @property
    def _repeats_end(self) -> bool:
        """Whether this is the epoch at whose end the loaded state was saved."""
        resume = self.resume
        if resume is None or self.has_repeated_end:
            return False
        return resume.follows_end and self.epoch == resume.epoch - 1

    def _history_at(self, epoch: int) -> History:
        """Return the fold that an exchange before every epoch leads to."""
        sharding = self.sharding
        history = spec_of(self.rows.fold).history
        if self.resume is not None:
            history = self.resume.dealt_by(sharding).history
        advanced = sharding.advance(history, epoch, self.exchange)
        is_stuck = self.exchange == 1 and not (sharding.shuffle or self.rows.is_whole)
        if self.shuffle and is_stuck and history[-1].epoch != epoch:
            # Dealing an unshuffled fold anew would move no row, and trading all of it does.
            return (*sharding.start(epoch), Exchange(epoch, 1.0, sharding.world_size))
        return advanced

    def _settle(self) -> None:
        """Bring the dataset to the rows of this epoch."""
        if self.exchange:
            self.rows.follow(self._history_at(self.epoch), self.sharding.seed)
        if self.resume is not None and self.resume.epoch != self.epoch:
            self.resume = None

    def _fresh(self, epoch: int) -> LoaderState:
        """Return the start of an epoch."""
        spec, sharding = spec_of(self.rows.fold), self.sharding
        seed = None if sharding.seed == self.rows.seed else sharding.seed
        history = self._history_at(epoch) if self.exchange else spec.history
        state = LoaderState(epoch, history, seed=seed)
        if not self.shuffle:
            is_sorted = self._is_sorted and not self.exchange
            history = sharding.start(0) if is_sorted and self.rows.is_whole else history
            return replace(state, history=history, ascending=is_sorted)
        # A fold's own order serves for the one epoch and seed that it was shuffled for.
        is_dealt = epoch == history[-1].epoch and sharding.seed == spec.sharding.seed
        is_dealt = is_dealt or self.exchange > 0
        if self.rows.is_whole and not (is_dealt and sharding.shuffle):
            return replace(state, history=sharding.start(epoch), mixed=not sharding.shuffle)
        return replace(state, mixed=not (is_dealt and (sharding.shuffle or len(history) > 1)))

    def _pass(self, start: LoaderState, batching: Batching) -> SchedulePass:
        schedule = self._schedule
        is_plain = type(schedule) is Schedule and not start.split(self.world.size)[0]
        if is_plain and start.ascending and spec_of(self.rows.fold).ascending:
            order = schedule.at(replace(start, ascending=False))  # which spares sorting twice
        else:
            order = schedule.at(start)
            order = order._replace(indices=self.indices(order.indices))
        return SchedulePass(start, order, batching, self.rows.fold)

    def open(self, batching: Batching) -> SchedulePass | None:
        spec, epoch = spec_of(self.rows.fold), self._next_epoch
        if self.resume is not None:
            return None
        held = spec.history, spec.sharding.seed
        if self.exchange and (self._history_at(epoch), self.sharding.seed) != held:
            return None
        return self._pass(self._fresh(epoch), batching)

    def begin(self, batching: Batching, opened: Pass | None = None) -> SchedulePass:
        if self.resume is not None and self._repeats_end:
            self.has_repeated_end = True
            nothing = Order(np.empty(0, np.int64), 0)
            return SchedulePass(self.resume, nothing, batching, self.rows.fold)
        is_unasked = self.epoch != self._next_epoch
        self.epoch = self._next_epoch
        siblings = self.current and self.current.siblings
        self.current = self.last = self.reached = None
        try:
            self._settle()
        except RuntimeError as error:
            if not is_unasked:
                raise
            raise RuntimeError(
                "Without set_epoch, a new pass begins with an exchange, in which every rank must "
                f"take part. To look at a batch on one rank, call set_epoch on all first. {error}"
            ) from error
        start = self._start()
        self.resume = None
        if not (
            isinstance(opened, SchedulePass)
            and opened.start == start
            and opened.fold is self.rows.fold
        ):
            opened = self._pass(start, batching)
        if siblings:
            opened.join(siblings)
        self.current = self.last = opened
        if self._places > 1 << 18:
            trim_heap()  # of the last pass's order, and of all ranks', needed for a moment
        return opened

    def _start(self) -> LoaderState:
        """Return where the next pass starts, once the dataset holds this epoch's rows."""
        fresh = self._fresh(self.epoch)
        if self.resume is None or not self.resume.consumed:
            return fresh
        start = self.resume.dealt_by(self.sharding)
        if start.history != fresh.history and not self.rows.is_whole:
            raise ValueError(
                f"The state was saved on the fold of epoch {start.history[-1].epoch}, but this "
                f"dataset holds another, of epoch {fresh.history[-1].epoch}. Build it and exchange "
                "its rows as in the run that saved the state."
            )
        return start

    def skip(self, batches: int) -> None:
        unit = self.batching.size if self.budget is None else 1
        self.load(self._fresh(self.epoch).after(self.world.size, batches * unit))

    def batches_left(self) -> int:
        start = self._fresh(self._next_epoch)
        if self.resume is not None and self.resume.consumed:
            start = self.resume.dealt_by(self.sharding)
        rest = SchedulePass(start, self._schedule.at(start), self.batching, self.rows.fold)
        return -(-rest.order.longest // rest.unit)

    def position(self, current: SchedulePass | None, pending: int = 0) -> LoaderState:
        """Return how far a pass has come, or without one, where the next would start."""
        if current is None:
            return self.resume or self.reached or self._fresh(self.epoch)
        return current.start.after(self.world.size, current.count(pending))

    def state_dict(self, pending: int = 0) -> Json:
        self.require_one_place()
        if (current := self.current) is not None:
            if not current.is_counted:
                raise RuntimeError(
                    "The loader has not counted these batches: they came from a batch_sampler=, or "
                    "from another loader over its sampler. Pass batch_size=, and iterate this one."
                )
            if current.count(pending) == current.order.longest:
                return current.start.following.to_json(self.identity())
            current.require_countable()
        return self.position(current, pending).to_json(self.identity())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self.load(LoaderState.from_json(state, self.identity()))

    def load(self, state: LoaderState) -> None:
        self.resume = state
        self.epoch = state.epoch
        self.seed = self.rows.seed if state.seed is None else state.seed
        self.current = self.reached = None
        self.has_repeated_end = False

    def _pack(self) -> dict[str, object]:
        current, reached = self.current, self.reached
        if current is not None and current.is_finished:
            reached = current.start.following
        elif current is not None and current.is_counted and current.is_ordered:
            reached = self.position(current)
        return {
            "batching": tuple(self.batching),
            "budget": self.budget and astuple(self.budget),
            "resume": self.resume and self.resume.to_json({}),
            "reached": reached and reached.to_json({}),
        }

    def _unpack(self, values: dict[str, Any]) -> None:
        self.batching = Batching(*values["batching"])
        self.budget = values["budget"] and TokenBudget(*values["budget"])
        self.resume = values["resume"] and LoaderState.from_json(values["resume"], {})
        self.reached = values["reached"] and LoaderState.from_json(values["reached"], {})
