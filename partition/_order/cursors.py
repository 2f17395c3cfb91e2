"""What a loader asks of whatever orders its rows.

    Cursor   knows the epoch, opens passes, and saves and loads the place in them
    Pass     one run through an epoch: hands out indices, and counts the batches received
    Run      the indices of a few batches

`ScheduleCursor` makes the loader's own orders, and `SamplerCursor` follows a user's sampler.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from partition._order.shuffles import Index
from partition._order.world import World

SeedSource = Callable[[dict[str, Any]], int | None]  # is given what names the rows
CUT_SHORT = "An earlier error or interrupt has lost batches of this pass. Begin another."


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
    keys: Sequence[Any] | None = None  # a sampler's batch as it came, if it is no good indices
    error: Exception | None = None  # why it is not


class Pass(ABC):
    """One run through an epoch's order, and how much of it the caller has received."""

    steps: int | None = None  # a user's sampler does not say

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.received = 0  # batches, those that raised too
        self.failed: list[int] = []  # the steps that raised
        self.is_ordered = True  # false if batches overtake each other
        self.is_hidden = False  # whether it is read further ahead than a stock loader would
        self.error: Exception | None = None  # that will end it, once all before it is received

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether its last batch has been received."""

    @abstractmethod
    def runs(self, rows: int) -> Iterator[Run]:
        """Yield what is left, in runs of up to about that many rows."""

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


class Cursor(Protocol):
    """The one owner of a loader's epoch, and of how far that has come."""

    is_own_order: bool  # then all ranks have one state, which any number of ranks can go on from
    counts_from_zero: bool  # whether the epochs that it is told ignore a loaded state's

    @property
    def world(self) -> World: ...

    @property
    def epoch(self) -> int: ...

    @property
    def current(self) -> Pass | None:
        """The pass that began last, unless an epoch or a state has been set since."""

    @property
    def last(self) -> Pass | None:
        """The pass that began last."""

    @property
    def has_loaded_state(self) -> bool: ...

    @property
    def resumes_inside(self) -> bool:
        """Whether the next pass goes on inside an epoch."""

    def suggest_seed(self, source: SeedSource) -> None:
        """Take a framework's seed, if the order needs one and nobody has chosen it."""

    def identity(self) -> dict[str, Any]:
        """Return what a state must have been saved with."""

    def set_epoch(self, epoch: int) -> None: ...

    def steps(self, batching: Batching) -> int:
        """Return the number of batches in a whole epoch."""

    def open(self, batching: Batching) -> Pass | None:
        """Return the pass that `iter()` stands for, if it can be known yet. It need never begin."""

    def begin(self, batching: Batching, opened: Pass | None = None) -> Pass:
        """Start a pass at its first batch: the opened one, unless that is out of date."""

    def skip(self, batches: int) -> None:
        """Make the next pass begin after that many batches of this epoch."""

    def batches_left(self) -> int | None:
        """Return the most batches that any rank has in the next pass, if that is known."""

    def state_dict(self, pending: int = 0) -> dict[str, Any]:
        """Return where the caller is, as if the last `pending` batches had not been received."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
