"""Folds, as earlier releases pickled them."""

from __future__ import annotations

from typing import Any

from partition._legacy.stand_in import StandIn
from partition._order.fold import Fold
from partition._order.sharding import Exchange, Sharding
from partition._order.world import World

NAMES: dict[str, Any] = {
    "_folds.discovery.Seat": World,
    "_folds.fold.Fold": Fold,
    "_folds.passes.Leg": StandIn,
    "_folds.passes.Pass": StandIn,
    "_folds.plan.Step": Exchange,
    "_folds.plan.Deal": StandIn,
    "_folds.plan.Plan": Sharding,
}
