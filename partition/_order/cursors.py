"""What a loader asks of whatever orders its rows.

    RowMap   which rows a dataset's indices stand for
    Cursor   knows the epoch, opens passes, and saves and loads the place in them
    Pass     one run through an epoch: hands out indices, and counts the batches received
    Run      the indices of a few batches

`ScheduleCursor` makes the loader's own orders, and `SamplerCursor` follows a user's sampler.
"""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol
from weakref import WeakSet

import numpy as np

from partition._order.fold import Fold
from partition._order.sharding import History
from partition._order.shuffles import Index
from partition._order.state import Json
from partition._order.world import World
from partition._system.pickles import Stored

SeedSource = Callable[[Json], int | None]  # is given what names the rows
CUT_SHORT = "An earlier error or interrupt has lost batches of this pass. Begin another."
LOOK = 16  # batches, up to which a pass may be only a look at the data


class RowMap(Protocol):
    """The rows that a cursor runs over. A PreloadedDataset's Placement is one."""

    world: World
    is_whole: bool  # whether a rank may visit any row, and not just its fold's
    is_default: bool  # whether nobody chose the fold
    seed: int  # the fold's first, whatever an exchange makes of it
    source: str | None  # a digest of the data

    @property
    def fold(self) -> Fold: ...

    @property
    def generation(self) -> int | None:
        """What changes with the rows, if they can change."""

    def expect(self, generation: int | None) -> None:
        """Raise unless the rows are still those of `generation`."""

    def connect(self) -> None:
        """Raise now if `follow` could not reach the other ranks later. Collective."""

    def follow(self, history: History, seed: int) -> None:
        """Become the fold at the end of `history`."""


class Batching(NamedTuple):
    """How a loader cuts an order into batches."""

    size: int = 1
    drop_last: bool = False
    keeps_padding: bool = True


class Run(NamedTuple):
    """The indices of a few batches, and each batch's part of them."""

    indices: Index
    cuts: Sequence[slice]
    fetched: Mapping[int, Any] = {}  # by dataset, the Block that came from other machines
    keys: Sequence[object] | None = None  # a sampler's batch as it came, if it is no good indices
    error: Exception | None = None  # why it is not
    is_even: bool = False  # whether several batches are known to have one size


Fetch = Callable[[Iterator[Run]], Iterator[Run]]  # adds other machines' rows, well ahead


class Pass(ABC):
    """One run through an epoch's order, and how much of it the caller has received."""

    steps: int | None = None  # a user's sampler does not say

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.received = 0  # batches, those that raised too
        self.failed: list[int] = []  # the steps that raised
        self.is_ordered = True  # false if batches overtake each other
        self.is_left = False  # whether its iterator has ended, or has been dropped
        self.siblings = WeakSet([self])  # the live passes since an epoch or a state was set

    @property
    def progress(self) -> int:
        """How many of the epoch's batches lie behind it."""
        return self.received

    def join(self, siblings: WeakSet[Pass]) -> None:
        siblings.add(self)
        self.siblings = siblings

    def has_rival(self) -> bool:
        """Whether another pass is open, which may be the one that the caller trains on."""
        least = 0 if self.is_left else min(self.progress, LOOK)
        others = (each for each in self.siblings if each.progress != self.progress)
        return any(each.progress > least and not each.is_finished for each in others)

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether its last batch has been received."""

    @abstractmethod
    def runs(self, rows: int) -> Iterator[Run]:
        """Yield what is left, in runs of up to about that many rows."""

    def fetched_runs(self, rows: int, fetch: Fetch) -> Iterator[Run]:
        """Yield the same, with the rows that lie on other machines."""
        return fetch(self.runs(rows))

    def keep_up(self, batches: int) -> None:  # noqa: B027
        """Leave a user's sampler as it is once a stock loader has asked for that many batches."""

    @abstractmethod
    def end(self) -> None:
        """Note that no batch is to come, or raise why."""

    @abstractmethod
    def _first(self, steps: int) -> tuple[Index, Index]:
        """Return the indices of the first batches, and the size of each."""

    def expected_steps(self) -> int | None:
        """Return how many batches it will have had at its end, as far as that is known."""
        return self.steps

    def delivered(self, steps: int | None = None) -> Index:
        """Return the indices that the caller has been given, in up to that many first batches."""
        if not self.is_ordered:
            raise RuntimeError(
                "With in_order=False the loader does not know which rows each batch held. Leave "
                "the option out."
            )
        indices, sizes = self._first(self.received if steps is None else min(steps, self.received))
        if not self.failed:
            return indices
        return indices[np.repeat(~np.isin(np.arange(len(sizes)), self.failed), sizes)]

    def require_countable(self) -> None:
        if not self.is_ordered and self.received:
            raise RuntimeError("With in_order=False a state can be saved only between epochs.")


class Cursor(Stored, ABC):
    """The one owner of a loader's epoch, and of how far that has come."""

    _packed: ClassVar[tuple[str, ...]] = ("current", "last", "counts_from_zero")
    is_own_order = False  # then all ranks have one state, which any number of ranks can go on from
    rows: RowMap
    epoch: int
    resume: object = None  # a state that is loaded, and not begun yet
    last: Pass | None = None  # the pass that began last, or has gone on since
    current: Pass | None = None  # the same, unless an epoch or a state has been set since
    counts_from_zero = False  # whether the epochs that it is told ignore a loaded state's
    offset = 0  # from those to the true ones

    @property
    def world(self) -> World:
        return self.rows.world

    @property
    def has_loaded_state(self) -> bool:
        return self.resume is not None

    @property
    @abstractmethod
    def resumes_inside(self) -> bool:
        """Whether the next pass goes on inside an epoch."""

    def suggest_seed(self, source: SeedSource) -> None:
        """Take a framework's seed, if the order needs one and nobody has chosen it."""

    def batches_left(self) -> int | None:
        """Return the most batches that any rank has in the next pass, if that is known."""
        return None

    @abstractmethod
    def identity(self) -> Json:
        """Return what a state must have been saved with."""

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def steps(self, batching: Batching) -> int:
        """Return the number of batches in a whole epoch."""

    @abstractmethod
    def open(self, batching: Batching) -> Pass | None:
        """Return the pass that `iter()` stands for, if it can be known yet. It need never begin."""

    @abstractmethod
    def begin(self, batching: Batching, opened: Pass | None = None) -> Pass:
        """Start a pass at its first batch: the opened one, unless that is out of date."""

    def return_to(self, earlier: Pass) -> None:
        """Note that a pass goes on after a later one has begun, as after a look at a batch."""
        current = self.current
        if current is None or earlier not in current.siblings or earlier.epoch != current.epoch:
            return
        # A look after a finished pass must not keep the next epoch from coming.
        if not current.is_finished or earlier.progress >= min(current.progress, LOOK):
            self.current = self.last = earlier

    def require_one_place(self) -> None:
        """Raise if a state could be meant for either of two passes."""
        if self.current is None or not self.current.has_rival():
            return
        gc.collect()  # which shows whether the program still holds that iterator
        if self.current.has_rival():
            raise RuntimeError(
                "Two iterators over this loader are at different batches, and a state holds one "
                "place. `del` the one that you are done with, give each a loader of its own, or "
                "save before you take a batch from the second."
            )

    @abstractmethod
    def skip(self, batches: int) -> None:
        """Make the next pass begin after that many batches of this epoch."""

    @abstractmethod
    def state_dict(self, pending: int = 0) -> Json:
        """Return where the caller is, as if the last `pending` batches had not been received."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, object]) -> None: ...

    def _pack(self) -> dict[str, object]:
        return {}

    def _unpack(self, values: dict[str, Any]) -> None:
        self.current = None
