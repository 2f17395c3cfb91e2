"""The base of the placements."""

from __future__ import annotations

from typing import Any

from partition._order.fold import Fold, origin_of
from partition._order.sharding import History
from partition._system.pickles import released_names

__getattr__ = released_names(__name__)


class Holder:
    """The rows that a cursor runs over. As it is, this is a fold that stays where it is."""

    is_whole = False  # whether an index is a row of the data, and not a position in the fold
    source: str | None = None  # a digest of the data
    is_default = False  # whether nobody chose the fold, so that a framework's seed may count
    known: Any = None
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
