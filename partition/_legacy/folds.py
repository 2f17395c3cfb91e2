"""Folds and PackedLists, as earlier releases pickled them."""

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
    # A Lightning module holds its trainer, and that its loops and loaders.
    "integrations._lightning_state._set_up_again": StandIn,
    "integrations._lightning._TokenBatches": StandIn,
}
_SHARDING = ("total", "world_size", "seed", "shuffle", "drop_last", "pad", "rows", "classes")


def fold_values(state: dict[str, Any]) -> dict[str, Any]:
    sharding, world = vars(state["_plan"]), state["_seat"]
    return {
        "sharding": {name: sharding[name] for name in _SHARDING},
        "world": (world.rank, world.size, world.source),
        "history": state["_route"],
        "ascending": False,
        "indices": state["_indices"],
    }


def packed_list_attributes(state: dict[str, Any]) -> dict[str, Any]:
    # The first release's records open as a store.
    return {"_store" if name == "_records" else name: held for name, held in state.items()}
