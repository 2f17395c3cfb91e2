"""RowMap: which rows a dataset's indices stand for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from partition._order.fold import Fold, spec_of
from partition._order.sharding import History
from partition._order.shuffles import Index
from partition._order.world import World


class RowMap(ABC):
    """The rows that a ScheduleCursor runs over. As it is, their fold never moves."""

    _positions: tuple[Fold, Index | None] | None = None

    @property
    @abstractmethod
    def fold(self) -> Fold: ...

    @property
    @abstractmethod
    def seed(self) -> int:
        """The fold's first seed, whatever an exchange makes of it."""

    @property
    def world(self) -> World:
        return spec_of(self.fold).world

    @property
    def is_whole(self) -> bool:
        """Whether a rank may visit any row, and not just its fold's."""
        return False

    @property
    def is_default(self) -> bool:
        """Whether nobody chose the fold."""
        return False

    @property
    def is_sorted(self) -> bool:
        """Whether the dataset shows in the source's order a fold that is dealt shuffled."""
        return False

    @property
    def source(self) -> str | None:
        """A digest of the data."""
        return None

    @property
    def length(self) -> int:
        """The number of rows that this rank may visit."""
        sharding = spec_of(self.fold).sharding
        return sharding.count if self.is_whole else sharding.length(self.world.rank)

    @property
    def generation(self) -> int | None:
        """What changes with the rows, if they can change."""
        return None

    def guard(self) -> Callable[[], None]:
        """Return what raises once the rows are no longer those of now."""
        return lambda: None

    def indices(self, places: Index) -> Index:
        """Return the dataset's indices for a schedule's places."""
        if self.is_whole:
            return places
        if self._positions is None or self._positions[0] is not self.fold:
            self._positions = self.fold, spec_of(self.fold).sampler_positions()
        positions = self._positions[1]
        return places if positions is None else positions.take(places)

    def connect(self) -> None:  # noqa: B027
        """Raise now if `follow` could not reach the other ranks later. Collective."""

    def follow(self, history: History, seed: int) -> None:
        """Become the fold at the end of `history`."""
        raise NotImplementedError
