"""Cursor: the one owner of a loader's epoch, and of how far that has come."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from partition._order import guards
from partition._order.checks import whole_number
from partition._order.fold import Fold, origin_of
from partition._order.schedule import Known, Order, Schedule
from partition._order.sharding import History, Sharding
from partition._order.state import LoaderState
from partition.integrations import _lightning


class Holder:
    """The rows that a cursor runs over. As it is, this is a fold that stays where it is."""

    is_whole = False  # whether an index is a row of the data, and not a position in the fold
    source: str | None = None  # a digest of the data
    is_default = False  # whether nobody chose the fold, so that a framework's seed may count
    known: Known = None
    generation: Any = None  # changes with the rows, if they can change

    def __init__(self, fold: Fold) -> None:
        sharding, self.world, _, _ = origin_of(fold)
        self.length = sharding.count if self.is_whole else sharding.length(self.world.rank)
        self._fold, self.seed = fold, fold.seed  # its first, whatever an exchange makes of it

    @property
    def fold(self) -> Fold:
        return self._fold

    def follow(self, history: History, seed: int) -> None:
        """Become the fold at the end of `history`."""
        raise NotImplementedError

    def connect(self) -> None:
        """Raise now if `follow` could not reach the other ranks later. Collective."""

    def expect(self, generation: Any) -> None:
        """Raise unless the rows are still those of `generation`."""


@dataclass(eq=False)
class Pass:
    """One run through an epoch's order, and how much of it the caller has received."""

    start: LoaderState
    order: Order
    generation: Any
    received: int = 0
    is_counted: bool = False  # a sampler cannot know what has left its loader
    is_ordered: bool = True
    unit: int = 1  # what a batch adds to `received`

    @property
    def steps(self) -> int:
        """How many batches this rank has in it."""
        order = self.order
        return -(-len(order.indices) // self.unit) if order.edges is None else order.longest

    def before(self, batches: int) -> Pass:
        """Return it as it was that many batches ago, if need be in an equal pass before."""
        taken = min(-(-self.received // self.unit), self.steps)
        return replace(self, received=(taken - batches) % max(1, self.steps) * self.unit)

    @property
    def left(self) -> int:
        return max(0, self.order.longest - self.received)


class Cursor:
    def __init__(self, holder: Holder, shuffle: bool) -> None:
        self.holder, self.shuffle, self.exchange = holder, shuffle, 0.0
        self.epoch, self.world = holder.fold.epoch, holder.world
        self.seed: int | None = None
        self.make_schedule: Callable[[Sharding, int, bool], Schedule] = Schedule
        self.facts: dict[str, Any] = {}  # what else the order follows from
        self._steps: tuple[Any, int] = None, 0
        self.resume: LoaderState | None = None  # loaded, and not begun yet
        self.current: Pass | None = None
        self._passes = 0  # since set_epoch
        self._offset = 0
        self._has_warned = self._has_framework = False

    def suggest_seed(self, seed: int | None) -> None:
        """Take a framework's seed, unless the user has chosen a seed or a fold."""
        if self.seed is None and self.holder.is_default:
            self.seed = seed

    @property
    def sharding(self) -> Sharding:
        """The holder's, under the seed of the order."""
        sharding = origin_of(self.holder.fold).sharding
        if self.seed in (None, sharding.seed) or not (self.shuffle or self.exchange):
            return sharding
        return replace(sharding, seed=self.seed)

    @property
    def schedule(self) -> Schedule:
        holder = self.holder  # a fixed fold keeps the rows of its own seed
        sharding = self.sharding if holder.is_whole else origin_of(holder.fold).sharding
        return self.make_schedule(sharding, self.world.rank, holder.is_whole)

    @property
    def resumes_inside(self) -> bool:
        return self.resume is not None and bool(self.resume.consumed)

    def steps(self) -> int:
        """Return the length of this epoch, for a schedule that makes its own batches."""
        schedule: Any = self.schedule
        key = (self.epoch, self.seed, self.holder.generation) if schedule.budget.rows_change else ()
        if self._steps[0] != key:
            self._steps = key, schedule.steps(self.fresh())
        return self._steps[1]

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch)
        guards.check_split(self.world)
        self._has_framework = _lightning.consult(self, self._has_framework)
        if _lightning.is_fabric_counting():
            self._offset = self._offset if self.resume is None else self.resume.epoch - epoch
            epoch += self._offset
        last, self.current = self.current, None
        self.epoch, self._passes = epoch, 0
        if last is not None and last.left and last.start.split(self.world.size)[0]:
            guards.warn_cut_short(last.start.epoch, last.left)
        if not self._is_over():
            self._settle()
        if self.exchange:
            self.holder.connect()

    def _is_over(self) -> bool:
        """Whether this is the epoch at whose end the loaded state was saved."""
        resume = self.resume
        return resume is not None and resume.follows_end and self.epoch == resume.epoch - 1

    def _settle(self) -> None:
        """Bring the holder to the rows of this epoch."""
        if self.exchange:
            guards.check_world(self.world)
            sharding, history = self.sharding, origin_of(self.holder.fold).history
            history = history if self.resume is None else self._here(self.resume).history
            self.holder.follow(sharding.advance(history, self.epoch, self.exchange), sharding.seed)
        if self.resume is not None and self.resume.epoch != self.epoch:
            self.resume = None

    def _here(self, state: LoaderState) -> LoaderState:
        """Return a state for this world, which deals anew unless trades must be replayed."""
        fresh = self.sharding.start(state.history[0].epoch)
        return replace(state, history=fresh) if len(state.history) == 1 else state

    def fresh(self) -> LoaderState:
        """Return the start of this epoch."""
        sharding, (own, _, history, _) = self.sharding, origin_of(self.holder.fold)
        seed = None if sharding.seed == self.holder.seed else sharding.seed
        is_other = self.shuffle and (self.epoch != history[-1].epoch or sharding.seed != own.seed)
        if self.holder.is_whole and self.shuffle and (is_other or not own.shuffle):
            return LoaderState(
                self.epoch, sharding.start(self.epoch), mixed=not own.shuffle, seed=seed
            )
        return LoaderState(self.epoch, history, mixed=is_other, seed=seed)

    def begin(self) -> Pass:
        """Start a pass: from the loaded state if there is one, else from the epoch's start."""
        guards.check_world(self.world)
        self._has_framework = _lightning.consult(self, self._has_framework)
        self._passes += 1
        if self._passes == 2 and (self.shuffle or self.exchange) and not self._has_warned:
            self._has_warned = True
            if not _lightning.is_cycling():
                guards.warn_repeated_order(self.epoch)
        if self.resume is not None and self._is_over() and self._passes == 1:
            return Pass(self.resume, Order(self.holder.fold.indices[:0], 0), None)
        self._settle()
        start, resume, self.resume = self.fresh(), self.resume, None
        if resume is not None and resume.consumed:
            if self._here(resume).history != start.history and not self.holder.is_whole:
                raise ValueError(
                    f"The state was saved on the fold of epoch {resume.history[-1].epoch}, but "
                    f"this dataset holds another, of epoch {start.history[-1].epoch}. Build it "
                    "and exchange its rows as in the run that saved the state."
                )
            guards.check_skip()
            start = self._here(resume)
        fold, known, items = self.holder.fold, None, None
        if self.sharding.seed == fold.seed:
            known = self.holder.known
            if self.sharding.rows is None and origin_of(fold).history == start.history:
                items = fold.indices  # which spares a second permutation of all rows
        order = self.schedule.at(start, known, items)
        self.current = Pass(start, order, self.holder.generation)
        return self.current

    def reached(self, current: Pass) -> LoaderState:
        return current.start.after(self.world.size, min(current.received, current.order.longest))

    def identity(self) -> dict[str, Any]:
        return {
            **self.schedule.identity(),
            "seed": self.holder.seed,
            "source": self.holder.source,
        } | self.facts

    def state_dict(self, pending: int = 0) -> dict[str, Any]:
        """Return where the caller is, as if the last `pending` batches had not been received."""
        return self._state(pending).to_json(self.identity())

    def _state(self, pending: int) -> LoaderState:
        current = self.current
        if self.resume is not None or current is None:
            return self.resume or self.fresh()
        current = current.before(pending) if pending else current
        if not current.is_counted:
            raise RuntimeError(
                "The loader has not counted these batches: they came from a batch_sampler=, or "
                "from another loader over its sampler. Pass batch_size=, and iterate this loader."
            )
        if not current.left:
            start = current.start
            return LoaderState(start.epoch + 1, start.history, follows_end=True, seed=start.seed)
        if not current.is_ordered:
            raise RuntimeError("With in_order=False a state can be saved only between epochs.")
        return self.reached(current)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load(LoaderState.from_json(state, self.identity()))

    def load(self, state: LoaderState) -> None:
        self.resume, self.epoch, self._passes, self.current = state, state.epoch, 0, None
        self.seed = self.holder.seed if state.seed is None else state.seed
