"""Has moved."""

from partition._peers.standstill import TICK, absence, watch

__all__ = ["TICK", "absence", "watch"]
