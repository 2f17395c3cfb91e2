"""What an object of a class that is gone unpickles to."""

from __future__ import annotations

from typing import Any


class StandIn(list[Any]):
    """Keeps the old object's attributes, or its fields if it was a named tuple."""

    state_dict = load_state_dict = None  # the first release's loader held these bound methods

    def __new__(cls, *fields: object) -> StandIn:
        self = super().__new__(cls)
        self.extend(fields)
        return self
